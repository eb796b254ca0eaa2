"""Importance sampling of rows, and the selection of centers."""

from typing import NamedTuple

import numpy as np

from kernmill_solver.common.errors import InputError
from kernmill_solver.optimize.losses import SmoothLoss
from kernmill_solver.optimize.problem import DualProblem, ProblemBatch

_EXACT_FIT_ROWS, _MIN_EXACT_PROBLEM_ROWS = 2000, 100


def draw_sample(
    importances: np.ndarray, size: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw about `size` positions independently, and return them with their probabilities."""
    if size >= len(importances):
        positions = importances.nonzero()[0]
        return positions, np.ones(len(positions))
    probabilities = importances
    for _ in range(2):  # the second iteration redistributes most of what the first one clips
        probabilities = np.minimum(probabilities * (size / (probabilities.sum() or 1.0)), 1)
    positions = (rng.random(len(probabilities)) < probabilities).nonzero()[0]
    return positions, probabilities[positions]


class WeightedRows(NamedTuple):
    """The rows of a problem, or a sample of them with adjusted costs."""

    loss: SmoothLoss
    rows: np.ndarray  # indices into the training matrix
    targets: np.ndarray
    costs: np.ndarray

    @staticmethod
    def from_problem(problem: DualProblem) -> "WeightedRows":
        assert problem.loss is not None
        return WeightedRows(problem.loss, problem.rows, problem.targets, problem.costs)

    def select_rows(self, positions: np.ndarray, factors: np.ndarray | float) -> "WeightedRows":
        """Return the rows at `positions`, with their costs multiplied by `factors`."""
        costs = self.costs[positions] * factors
        return WeightedRows(self.loss, self.rows[positions], self.targets[positions], costs)

    def draw_balanced_sample(
        self, size: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw about `size` positions, favoring a rare class or extreme targets.

        Also returns the factors for their costs that undo this preference, and average about 1.
        """
        deviations = np.abs(self.targets - np.average(self.targets, weights=self.costs))
        importances = self.costs * (deviations + (deviations.mean() or 1.0))
        positions, probabilities = draw_sample(importances, size, rng)
        return positions, min(size / len(importances), 1.0) / probabilities


def sample_problems(problems: ProblemBatch) -> tuple[list[DualProblem], float]:
    """Return samples that are small enough for an exact fit, and their fraction of the rows."""
    rng, samples = np.random.default_rng(0), []
    fraction = min(_EXACT_FIT_ROWS / problems.count_distinct_rows(), 1.0)
    for problem in problems:
        size = max(fraction * len(problem.rows), _MIN_EXACT_PROBLEM_ROWS)
        positions, factors = WeightedRows.from_problem(problem).draw_balanced_sample(size, rng)
        sample = problem.select_rows(positions)
        samples.append(sample._replace(lower=sample.lower * factors, upper=sample.upper * factors))
    return samples, fraction


def find_first_occurrences(keys: np.ndarray) -> np.ndarray:
    """Return the increasing positions at which a key occurs for the first time."""
    return np.sort(np.unique(keys, return_index=True)[1])


class CenterSelector:
    """Grows one set of centers for all problems. A problem uses those that are among its rows.

    Rows that belong to the same problems form a group, which in one-vs-one problems is a class.
    Every group gets a center, and the centers of a group are distinct.

    Parameters
    ----------
    problems : ProblemBatch
    fingerprints : ndarray of shape (n_rows,)
    max_count : int
        The final number of centers.

    Attributes
    ----------
    centers : ndarray
        Row indices. New centers are appended.
    """

    def __init__(self, problems: ProblemBatch, fingerprints: np.ndarray, max_count: int) -> None:
        self._rng, self._fingerprints = np.random.default_rng(0), fingerprints
        problem_keys = np.repeat(self._rng.random(len(problems)), problems.sizes)
        self._groups = np.bincount(problems.stacked.rows, problem_keys).view(np.uint64)
        self._max_count, self.centers = max_count, np.empty(0, np.intp)

    def add_centers(self, rows: np.ndarray, importances: np.ndarray, count: int) -> None:
        """Draw from `rows`, which may repeat, until there are `count` centers or no rows left."""
        # Sorting by these keys samples without replacement, in proportion to the importances.
        keys = self._rng.exponential(size=len(rows)) / np.maximum(importances, 1e-300)
        rows = np.concatenate((self.centers, rows[keys.argsort()]))
        rows = rows[find_first_occurrences(self._fingerprints[rows] ^ self._groups[rows])]
        required = find_first_occurrences(self._groups[rows])
        if len(required) > self._max_count:
            raise InputError(
                f'"centers" must be at least the number of classes ({len(required)}), '
                f"not {self._max_count}.",
                code="invalid_spec",
                field="centers",
            )
        is_optional = np.ones(len(rows), bool)
        is_optional[required] = is_optional[: len(self.centers)] = False
        optional_count = max(0, count - np.count_nonzero(~is_optional))
        self.centers = rows[~is_optional | (is_optional.cumsum() <= optional_count)]

    def select_centers_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the distinct centers among a problem's `rows`, in the order of their addition."""
        centers = self.centers[np.isin(self.centers, rows, kind="table")]
        return centers[find_first_occurrences(self._fingerprints[centers])]
