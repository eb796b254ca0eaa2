"""Merges rows with equal features and targets into one row with the sum of their bounds."""

from typing import NamedTuple

import numpy as np

from kernmill_solver.optimize.problem import DualProblem

_MAX_DISTINCT_FRACTION = 0.98


class MergedProblem(NamedTuple):
    """A problem before and after merging."""

    original: DualProblem
    merged: DualProblem
    inverse: np.ndarray | None = None  # each original row's position in `merged`, if any differs

    @staticmethod
    def from_fingerprints(problem: DualProblem, fingerprints: np.ndarray) -> "MergedProblem":
        """Merge duplicates, unless there are too few to save time."""
        keys = fingerprints[problem.rows] ^ problem.targets.view(np.uint64)
        order = keys.argsort()
        is_first = np.concatenate(([True], keys[order[1:]] != keys[order[:-1]]))
        if is_first.sum() > _MAX_DISTINCT_FRACTION * len(keys):
            return MergedProblem(problem, problem)
        inverse = np.empty(len(keys), np.intp)
        inverse[order] = is_first.cumsum() - 1
        merged = problem.select_rows(order[is_first])._replace(
            lower=np.bincount(inverse, problem.lower), upper=np.bincount(inverse, problem.upper)
        )
        return MergedProblem(problem, merged, inverse)

    def merge_beta(self, beta: np.ndarray) -> np.ndarray:
        return beta if self.inverse is None else np.bincount(self.inverse, beta)

    def split_beta(self, beta: np.ndarray) -> np.ndarray:
        """Divide each merged coefficient among its rows, in proportion to their bounds."""
        if self.inverse is None:
            return beta
        bounds = np.where(beta > 0, self.merged.upper, self.merged.lower)
        fractions = np.divide(beta, bounds, out=np.zeros(len(beta)), where=beta != 0)
        original_bounds = np.where(beta[self.inverse] > 0, self.original.upper, self.original.lower)
        return fractions[self.inverse] * original_bounds
