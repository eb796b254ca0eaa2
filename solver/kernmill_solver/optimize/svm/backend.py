"""The interface between the solvers and the hardware that evaluates kernels."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.operator import (
    CancellationCheck,
    KernelOperator,
    skip_cancellation_check,
)
from kernmill_solver.optimize.monitor import SolverMonitor, StopCallback
from kernmill_solver.optimize.problem import DualPoint, ProblemBatch
from kernmill_solver.optimize.solution import Strategy

BASE_STEP_LIMIT = 2000
"""A problem that needs more SMO steps than this, plus two per row, counts as ill-conditioned."""


class StoppingCriteria(NamedTuple):
    """SMO stops when any criterion holds. A `tolerance` or `violation_fraction` of 0 is off."""

    objective: float  # at the starting point
    tolerance: float  # the gap relative to the objective
    violation_fraction: float  # the maximal violation relative to its starting value
    max_steps: int


class BatchResult(NamedTuple):
    """The objective's terms and the absolute gap, summed over a batch, and each problem's bias."""

    linear: float
    quadratic: float
    gap: float
    is_stalled: bool  # whether any problem reached the step limit
    biases: np.ndarray


class Surrogate(Protocol):
    """An approximation of a kernel matrix whose dual problem is much cheaper to solve."""

    def select_rows(self, positions: np.ndarray) -> Self:
        """Return the approximation of the submatrix at `positions`."""

    def propose_step(
        self,
        start: DualPoint,
        bias: float,
        objective: float,
        tolerance: float,
        check_cancelled: CancellationCheck,
    ) -> DualPoint:
        """Return the surrogate's optimum from `start`, with the gradient that it predicts."""


class Backend(ABC):
    """Creates kernel operators and solves working sets, for one `KernelSet`.

    The three abstract methods provide the strategies DECOMPOSITION and ALTERNATING_MKL. The other
    methods are optional accelerations; a subclass that implements one adds it to `strategies`.

    Parameters
    ----------
    kernels : KernelSet
        The training matrix and the kernel table, in host memory.
    check_cancelled : CancellationCheck
    """

    strategies: ClassVar[frozenset[Strategy]] = frozenset(
        {Strategy.DECOMPOSITION, Strategy.ALTERNATING_MKL}
    )

    def __init__(
        self, kernels: KernelSet, check_cancelled: CancellationCheck = skip_cancellation_check
    ) -> None:
        self.kernels, self.check_cancelled = kernels, check_cancelled

    def with_kernels(self, kernels: KernelSet) -> Self:
        return type(self)(kernels, self.check_cancelled)

    @abstractmethod
    def create_operator(self, dtype: type, zero_sum: bool = True) -> KernelOperator:
        """Return the operator of the sum of the kernels on all rows. This must be cheap.

        `zero_sum` states that all coefficient vectors sum to zero, which allows centering.
        """

    @abstractmethod
    def create_working_set(
        self, operator: KernelOperator, positions: np.ndarray | None, *, lazy: bool
    ) -> Any:
        """Prepare the Gram matrix of the rows at `positions` (by default, all) for SMO.

        With `lazy`, kernel rows may be computed on first use. The result is opaque, and is valid
        until the same thread creates another working set.
        """

    @abstractmethod
    def solve_working_set(
        self, working_set: Any, point: DualPoint, criteria: StoppingCriteria
    ) -> tuple[float, int]:
        """Improve `point` in place, and return the objective's gain and the number of steps."""

    def solve_batch(
        self,
        operator: KernelOperator,
        problems: ProblemBatch,
        beta: np.ndarray,
        tolerance: float,
        monitor: SolverMonitor,
    ) -> BatchResult:
        """Improve the stacked `beta` in place, for BATCHED_SMO and BATCHED_MKL.

        `operator` is float64 and covers all rows. If `tolerance` is infinite or the deadline has
        passed, the problems are only evaluated.
        """
        raise NotImplementedError(f"{type(self).__name__} has no batched solver")

    def supports_large_working_sets(self) -> bool:
        """Return whether only memory limits the size of a working set."""
        return False

    def supports_additive_solver(self, operator: KernelOperator) -> bool:
        """Return whether `solve_additive` applies to `operator` at its current weights."""
        return False

    def solve_additive(
        self,
        operator: KernelOperator,
        point: DualPoint,
        objective: float,
        tolerance: float,
        should_stop: StopCallback,
        warm_start: Any,
    ) -> tuple[float, Any]:
        """Improve `point` in place, for AUGMENTED_LAGRANGIAN.

        Returns the objective's gain (0 on failure), and an opaque `warm_start` for the next call.
        """
        raise NotImplementedError(f"{type(self).__name__} has no additive solver")

    def fit_surrogate(self, operator: KernelOperator) -> Surrogate | None:
        """Return an approximation of `operator` for SURROGATE, or None if none is accurate."""
        return None
