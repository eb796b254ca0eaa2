"""The dual problem that classification, regression and one-class models share.

With signed coefficients β and the quadratic forms sₖ = βᵀKₖβ:

    maximize  targetsᵀβ − epsilon·‖β‖₁ − R(s)   subject to  lower ≤ β ≤ upper,  Σβ = total

R(s) is ½s for one kernel; see `mkl.penalty` for several. If several problems share the kernel
weights, each sₖ is summed over them.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.optimize.losses import SmoothLoss


class DualProblem(NamedTuple):
    """One dual problem.

    Attributes
    ----------
    rows : ndarray of shape (n_rows,)
        Indices into the training matrix.
    targets, lower, upper : ndarray of shape (n_rows,)
    epsilon : float
        The half-width of the insensitive zone in regression.
    total : float
        The sum of the coefficients, which is 0 except in one-class problems.
    loss : SmoothLoss or None
        None for the hinge and ε-insensitive losses, whose duals have only the box constraints.
    """

    rows: np.ndarray
    targets: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    epsilon: float = 0.0
    total: float = 0.0
    loss: SmoothLoss | None = None

    @staticmethod
    def build_logistic(rows: np.ndarray, signs: np.ndarray, C: Any) -> "DualProblem":
        """Build kernel logistic regression, whose dual has the same bounds as C-SVC."""
        return DualProblem.build_classification(rows, signs, C)._replace(loss=SmoothLoss.LOGISTIC)

    @staticmethod
    def build_least_squares(rows: np.ndarray, targets: np.ndarray, C: Any) -> "DualProblem":
        """Build kernel ridge regression. Its dual is unbounded, so the bounds only hold ±`C`."""
        return DualProblem.build_regression(rows, targets, C, 0.0)._replace(loss=SmoothLoss.SQUARED)

    @staticmethod
    def build_classification(rows: np.ndarray, signs: np.ndarray, C: Any) -> "DualProblem":
        """Build C-SVC for labels `signs` of ±1. `C` is a scalar or has one value per row."""
        signs = np.array(signs, np.float64)
        bounds = signs * C
        return DualProblem(_as_indices(rows), signs, np.minimum(bounds, 0), np.maximum(bounds, 0))

    @staticmethod
    def build_regression(
        rows: np.ndarray, targets: np.ndarray, C: Any, epsilon: float
    ) -> "DualProblem":
        """Build ε-SVR. `C` is a scalar or has one value per row."""
        upper = np.ones(len(rows)) * C
        return DualProblem(
            _as_indices(rows), np.array(targets, np.float64), -upper, upper, float(epsilon)
        )

    @staticmethod
    def build_one_class(rows: np.ndarray, sample_weight: Any, nu: float) -> "DualProblem":
        """Build a one-class ν-SVM."""
        upper, zeros = np.ones(len(rows)) * sample_weight, np.zeros(len(rows))
        return DualProblem(_as_indices(rows), zeros, zeros, upper, 0.0, float(nu * upper.sum()))

    @property
    def costs(self) -> np.ndarray:
        """The factor of each row's loss in the primal objective: `C` times the row's weight."""
        return np.maximum(self.upper, -self.lower)

    def select_rows(self, positions: np.ndarray | slice) -> "DualProblem":
        """Return the problem on the rows at `positions`, with the same `total`."""
        rows, targets, lower, upper = self[:4]
        return DualProblem(
            rows[positions], targets[positions], lower[positions], upper[positions], *self[4:]
        )

    def create_initial_beta(self) -> np.ndarray:
        """Return feasible coefficients."""
        beta = np.zeros(len(self.rows))
        if self.total:
            order = np.random.default_rng(0).permutation(len(beta))
            preceding_sums = np.cumsum(self.upper[order]) - self.upper[order]
            beta[order] = np.clip(self.total - preceding_sums, 0, self.upper[order])
        return beta

    def rescale_beta(self, previous: "DualProblem", beta: np.ndarray) -> np.ndarray:
        """Adapt the coefficients of a `previous` problem on the same rows to this one's bounds."""
        ratio = float(((self.upper - self.lower) / (previous.upper - previous.lower)).min())
        if self.total:
            is_unchanged = (ratio, self.total) == (1, previous.total)
            return beta.copy() if is_unchanged else self.create_initial_beta()
        is_bounded = (beta == previous.upper) | (beta == previous.lower)
        if ratio > 1 and not beta[is_bounded].any():
            return beta.copy()
        # Scaling keeps bounded coefficients at their bounds, up to rounding, which is removed.
        beta = beta * ratio
        for bound in (self.lower, self.upper):
            beta = np.where(np.abs(beta - bound) <= 1e-14 * np.abs(bound), bound, beta)
        return beta

    def compute_linear_term(self, beta: np.ndarray) -> float:
        """Return targetsᵀβ − epsilon·‖β‖₁."""
        # Σβ = 0 unless the targets are 0, so an offset in them would only add rounding error.
        value = float(beta @ (self.targets - self.targets[0]))
        return value - self.epsilon * float(np.abs(beta).sum()) if self.epsilon else value


def create_overflow_error() -> InputError:
    """Return the error for a problem whose objective is not finite."""
    return InputError(
        "The kernel values overflow. Scale the columns, or reduce gamma, degree or C.",
        code="overflow",
        field="kernels",
    )


def _as_indices(rows: np.ndarray) -> np.ndarray:
    return np.require(rows, np.intp, ("C", "W"))


class ProblemBatch(Sequence[DualProblem]):
    """Problems of one task in concatenated arrays, because 100 classes make 4,950 of them.

    Parameters
    ----------
    stacked : DualProblem
        Its `total` may be non-zero only if there is one problem.
    offsets : ndarray of shape (n_problems + 1,)
        DualProblem k is the rows `offsets[k]:offsets[k + 1]` of `stacked`.
    """

    def __init__(self, stacked: DualProblem, offsets: np.ndarray) -> None:
        self.stacked, self.offsets = stacked, offsets

    @staticmethod
    def from_problems(problems: Sequence[DualProblem]) -> "ProblemBatch":
        if isinstance(problems, ProblemBatch):
            return problems
        rows, targets, lower, upper = map(np.concatenate, list(zip(*problems, strict=True))[:4])
        stacked = DualProblem(rows, targets, lower, upper, *problems[0][4:])
        return ProblemBatch(stacked, np.cumsum([0, *(len(problem.rows) for problem in problems)]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        return self.stacked.select_rows(slice(self.offsets[index], self.offsets[index + 1]))

    def __iter__(self) -> Iterator[DualProblem]:
        return map(self.stacked.select_rows, self.iter_slices())

    def iter_slices(self) -> Iterator[slice]:
        return itertools.starmap(slice, itertools.pairwise(self.offsets.tolist()))

    @property
    def sizes(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def count_distinct_rows(self) -> int:
        return int(np.count_nonzero(np.bincount(self.stacked.rows)))

    def reindex_rows(self) -> tuple[np.ndarray, "ProblemBatch"]:
        """Return the distinct rows, and the same problems with indices into those."""
        is_used = np.bincount(self.stacked.rows) > 0
        stacked = self.stacked._replace(rows=(is_used.cumsum() - 1)[self.stacked.rows])
        return is_used.nonzero()[0], ProblemBatch(stacked, self.offsets)

    def to_coefficient_matrix(self, beta: np.ndarray, rows: np.ndarray) -> sparse.csr_array:
        """Convert stacked `beta` to shape (n_problems, len(rows)). `rows` covers its support."""
        support, columns = beta.nonzero()[0], np.empty(self.stacked.rows.max() + 1, np.intp)
        columns[rows] = np.arange(len(rows))
        arrays = (
            beta[support],
            columns[self.stacked.rows[support]],
            support.searchsorted(self.offsets),
        )
        return sparse.csr_array(arrays, shape=(len(self), len(rows)))


class DualPoint(NamedTuple):
    """Feasible coefficients and the gradient targets − Kβ. Solvers update both in place."""

    beta: np.ndarray
    gradient: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    epsilon: float

    def select_rows(self, positions: np.ndarray) -> "DualPoint":
        beta, gradient, lower, upper, epsilon = self
        return DualPoint(
            beta[positions], gradient[positions], lower[positions], upper[positions], epsilon
        )

    def find_free(self) -> np.ndarray:
        """Return the positions of the coefficients that are neither 0 nor at a bound."""
        return ((self.beta > self.lower) & (self.beta < self.upper) & (self.beta != 0)).nonzero()[0]

    def compute_gain(self, beta: np.ndarray, gradient: np.ndarray) -> float:
        """Return the objective at `beta`, with its `gradient`, minus that at this point."""
        norm_change = np.abs(beta).sum() - np.abs(self.beta).sum()
        return float(
            (beta - self.beta) @ (gradient + self.gradient) / 2 - self.epsilon * norm_change
        )
