"""The settings and the result of a solve."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np

from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.cpu.operator import CpuKernelOperator
from kernmill_solver.optimize.problem import DualProblem, ProblemBatch


class Strategy(StrEnum):
    """A solution method. `strategy.select_strategy` documents when each is selected."""

    BATCHED_SMO = "batched_smo"
    BATCHED_MKL = "batched_mkl"
    DECOMPOSITION = "decomposition"
    AUGMENTED_LAGRANGIAN = "augmented_lagrangian"
    SURROGATE = "surrogate"
    ALTERNATING_MKL = "alternating_mkl"
    SMO_MKL = "smo_mkl"
    NEWTON_CG = "newton_cg"
    MATRIX_FREE_NEWTON_CG = "matrix_free_newton_cg"
    NYSTROM = "nystrom"

    @property
    def is_batched(self) -> bool:
        return self in (Strategy.BATCHED_SMO, Strategy.BATCHED_MKL)

    @property
    def is_newton_cg(self) -> bool:
        return self in (Strategy.NEWTON_CG, Strategy.MATRIX_FREE_NEWTON_CG)


@dataclass(frozen=True)
class SolverSettings:
    """The options of `solve`.

    Attributes
    ----------
    p : float
        The norm of the kernel weights. Infinity fixes all weights at 1.
    rho : float or None
        The strength of the penalty (rho/2)·‖d‖ₚ² on the weights d. None constrains ‖d‖ₚ to 1.
    method : {"auto", "smo"}
        The `solver` field of the job spec.
    tolerance : float
        The relative duality gap at which a solution has converged.
    deadline : float or None
        The value of `time.monotonic()` after which the best solution so far is returned.
    verify_in_float64 : bool
        Whether to check a gap that was computed from float32 kernel values.
    device : {"auto", "cpu", "cuda"}
        The `device` field of the job spec.
    centers : int or None
        The number of Nyström centers to restrict the model to, or None for the exact fit.
    """

    p: float = 1.33
    rho: float | None = None
    method: str = "auto"
    tolerance: float = 1e-4
    deadline: float | None = None
    verify_in_float64: bool = True
    device: str = "cpu"
    centers: int | None = None

    def compute_target_gap(self, objective: float, quadratic: float) -> float:
        """Return the relative gap at which to stop, given the quadratic term βᵀKβ.

        At small C, nearly all of the objective is the loss of a constant model, so the gap must
        also be small relative to the quadratic term.
        """
        if not (objective and quadratic):
            return self.tolerance
        return self.tolerance * min(1.0, max(30 * abs(quadratic / objective), 0.01))

    def can_learn_weights(self, active_kernel_count: int) -> bool:
        """Return whether the weights are variables. With `rho`, a single kernel's scale is one."""
        return self.p < np.inf and active_kernel_count > (1 if self.rho is None else 0)


def compute_relative_gap(objective: float, gap: float) -> float:
    """Return (P − D) / max(|P|, |D|) for the dual `objective` D and the primal P = D + gap."""
    scale = max(abs(objective), abs(objective + gap))
    return gap / scale if scale else 0.0


@dataclass(frozen=True)
class DualSolution:
    """The result of `solve`.

    Attributes
    ----------
    problems : sequence of DualProblem
    beta : ndarray
        The problems' coefficients, concatenated.
    biases : ndarray of shape (n_problems,)
    weights : ndarray of shape (n_kernels,)
    objective : float
        The dual objective D.
    duality_gap : float
        The relative gap (P − D) / max(|P|, |D|).
    converged : bool
        Whether `duality_gap` is at most the tolerance.
    strategy : Strategy
        The method that produced the solution, after any fallback.
    device : {"cpu", "cuda"}
        The device that computed the solution.
    """

    problems: Sequence[DualProblem]
    beta: np.ndarray
    biases: np.ndarray
    weights: np.ndarray
    objective: float
    duality_gap: float
    converged: bool
    strategy: Strategy
    device: str = "cpu"

    def __post_init__(self) -> None:
        # A solution that was serialized as JSON comes back with a plain string.
        object.__setattr__(self, "strategy", Strategy(self.strategy))

    @cached_property
    def batch(self) -> ProblemBatch:
        return ProblemBatch.from_problems(self.problems)

    @property
    def coefficients(self) -> list[np.ndarray]:
        """`beta`, split by problem."""
        return [self.beta[span] for span in self.batch.iter_slices()]

    @property
    def is_zero_sum(self) -> bool:
        return not self.batch.stacked.total

    @cached_property
    def support(self) -> np.ndarray:
        """The sorted indices of the rows with a non-zero coefficient in any problem."""
        return np.bincount(self.batch.stacked.rows[self.beta != 0]).nonzero()[0]

    def compute_decision_values(self, kernels: KernelSet, rows: np.ndarray) -> np.ndarray:
        """Score `rows` of the training matrix, returning shape (n_rows, n_problems)."""
        full_operator = CpuKernelOperator(kernels, np.float64, self.is_zero_sum).with_weights(
            self.weights
        )
        values = np.empty((len(rows), len(self.problems)))
        for index, (problem, beta) in enumerate(zip(self.problems, self.coefficients, strict=True)):
            support = beta.nonzero()[0]
            operator = full_operator.select_rows(np.concatenate((problem.rows[support], rows)))
            sources, targets = np.arange(len(support)), np.arange(len(support), len(operator))
            values[:, index] = operator.multiply(beta[support], sources, targets)
        return values + self.biases
