"""The CPU implementation of `Backend`."""

import threading
from typing import Any

import numpy as np

from kernmill_solver.jit.simd import allocate_aligned
from kernmill_solver.kernels.cpu.metrics import pack_panel
from kernmill_solver.kernels.cpu.operator import CpuKernelOperator
from kernmill_solver.kernels.cpu.symmetry import fill_square_block
from kernmill_solver.kernels.operator import KernelOperator
from kernmill_solver.optimize.monitor import SolverMonitor, StopCallback
from kernmill_solver.optimize.problem import DualPoint, ProblemBatch
from kernmill_solver.optimize.solution import Strategy
from kernmill_solver.optimize.svm.backend import Backend, BatchResult, StoppingCriteria, Surrogate
from kernmill_solver.optimize.svm.cpu.augmented_lagrangian import solve_augmented_lagrangian
from kernmill_solver.optimize.svm.cpu.batched_smo import solve_problems
from kernmill_solver.optimize.svm.cpu.smo import WorkingSet, run_smo
from kernmill_solver.optimize.svm.cpu.surrogate import fit_linear_surrogate
from kernmill_solver.optimize.svm.decomposition import MAX_WORKING_SET_BYTES

_thread_buffers = threading.local()


def _get_gram_buffer(row_count: int, width: int, dtype: Any) -> np.ndarray:
    """Return this thread's reusable buffer. New pages would cost more than a small solve."""
    byte_count = row_count * width * np.dtype(dtype).itemsize
    if byte_count > MAX_WORKING_SET_BYTES:  # too large to retain after the solve
        return allocate_aligned(row_count * width, dtype).reshape(row_count, width)
    if len(getattr(_thread_buffers, "gram", ())) < byte_count:
        _thread_buffers.gram = allocate_aligned(byte_count, np.uint8)
    return _thread_buffers.gram[:byte_count].view(dtype).reshape(row_count, width)


def as_cpu_operator(operator: KernelOperator) -> CpuKernelOperator:
    if not isinstance(operator, CpuKernelOperator):
        raise TypeError(f"operator must be a CpuKernelOperator, not {type(operator).__name__}")
    return operator


class CpuBackend(Backend):
    """Runs Numba-compiled SIMD code on a thread pool. It supports every strategy."""

    strategies = frozenset(Strategy)

    def create_operator(self, dtype: type, zero_sum: bool = True) -> CpuKernelOperator:
        return CpuKernelOperator(self.kernels, dtype, zero_sum, self.check_cancelled)

    def create_working_set(
        self, operator: KernelOperator, positions: np.ndarray | None, *, lazy: bool
    ) -> WorkingSet:
        operator = as_cpu_operator(operator)
        indices = operator.row_indices if positions is None else operator.row_indices[positions]
        kernel, indices = operator.merge_additive_groups(indices)
        planner = kernel.planner
        panel = pack_panel(planner.rows, indices)
        gram = _get_gram_buffer(len(indices), panel.width, planner.dtype)
        lazy = lazy and len(planner.terms) < 3  # a lookup table would offset the rows
        if lazy:
            diagonal = planner.compute_diagonals(kernel, indices)[0].astype(planner.dtype)
        else:
            fill_square_block(kernel, panel, gram, self.check_cancelled)
            diagonal = np.zeros(panel.width, planner.dtype)
            diagonal[: len(indices)] = gram.diagonal()
        return WorkingSet(
            gram, np.full(len(indices), not lazy), diagonal, planner.rows, panel, kernel.plan
        )

    def solve_working_set(
        self, working_set: WorkingSet, point: DualPoint, criteria: StoppingCriteria
    ) -> tuple[float, int]:
        return run_smo(working_set, point, criteria)

    def solve_batch(
        self,
        operator: KernelOperator,
        problems: ProblemBatch,
        beta: np.ndarray,
        tolerance: float,
        monitor: SolverMonitor,
    ) -> BatchResult:
        return solve_problems(as_cpu_operator(operator).kernel, problems, beta, tolerance, monitor)

    def supports_large_working_sets(self) -> bool:
        return True

    def supports_additive_solver(self, operator: KernelOperator) -> bool:
        return as_cpu_operator(operator).kernel.is_additive

    def solve_additive(
        self,
        operator: KernelOperator,
        point: DualPoint,
        objective: float,
        tolerance: float,
        should_stop: StopCallback,
        warm_start: Any,
    ) -> tuple[float, Any]:
        return solve_augmented_lagrangian(
            as_cpu_operator(operator), point, objective, tolerance, should_stop, warm_start
        )

    def fit_surrogate(self, operator: KernelOperator) -> Surrogate | None:
        return fit_linear_surrogate(as_cpu_operator(operator))
