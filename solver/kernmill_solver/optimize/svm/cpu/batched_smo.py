"""One compiled loop that runs SMO on many small problems, in float64."""

from typing import NamedTuple

import numpy as np

from kernmill_solver.jit.decorators import compile_cached, compile_helper
from kernmill_solver.kernels.cpu.metrics import PADDING, PackedRows, pack_panel_into
from kernmill_solver.kernels.cpu.planner import CombinedKernel
from kernmill_solver.kernels.cpu.products import run_in_chunks
from kernmill_solver.kernels.cpu.tiles import EvaluationPlan, allocate_workspace, fill_tile
from kernmill_solver.optimize.duality_gap import compute_duality_gap
from kernmill_solver.optimize.monitor import SolverMonitor
from kernmill_solver.optimize.problem import DualPoint, DualProblem, ProblemBatch
from kernmill_solver.optimize.svm.backend import BASE_STEP_LIMIT, BatchResult, StoppingCriteria
from kernmill_solver.optimize.svm.cpu.smo import WorkingSet, run_smo


class _StackedArrays(NamedTuple):
    problem: DualProblem
    beta: np.ndarray
    diagonal: np.ndarray


def solve_problems(
    kernel: CombinedKernel,
    problems: ProblemBatch,
    beta: np.ndarray,
    tolerance: float,
    monitor: SolverMonitor,
) -> BatchResult:
    """Implement `Backend.solve_batch`, with chunks of problems on threads."""
    diagonal = kernel.planner.compute_diagonals(kernel, problems.stacked.rows)[0]
    stacked = _StackedArrays(problems.stacked, beta, diagonal)
    results = np.empty((len(problems), 5))

    def solve_chunk(span: slice) -> None:
        offsets = problems.offsets[span.start : span.stop + 1]
        chunk_tolerance = np.inf if monitor.is_timed_out() else tolerance
        _solve_stacked(
            kernel.planner.rows, kernel.plan, stacked, offsets, chunk_tolerance, results[span]
        )

    problem_cost = 1e4 + (kernel.cost + 5) * (len(beta) / len(problems)) ** 2
    run_in_chunks(solve_chunk, len(problems), problem_cost, monitor.check_cancelled)
    linear, quadratic, gap, stalled_count, _ = results.sum(axis=0).tolist()
    return BatchResult(linear, quadratic, gap, stalled_count > 0, results[:, 4])


@compile_helper
def _recompute_gradient(
    gram: np.ndarray, point: DualPoint, targets: np.ndarray
) -> tuple[float, float]:
    """Set the gradient for the targets minus `targets[0]`, and return the linear term and βᵀKβ.

    The rows of `gram` with a non-zero coefficient must have been computed.
    """
    for j in range(len(targets)):
        point.gradient[j] = targets[j] - targets[0]
    for i in range(len(targets)):
        if point.beta[i] != 0:
            gram_row, beta = gram[i], point.beta[i]
            for j in range(len(targets)):
                point.gradient[j] -= beta * gram_row[j]
    linear = quadratic = 0.0
    for j in range(len(targets)):
        beta, target = point.beta[j], targets[j] - targets[0]
        linear += beta * target - point.epsilon * abs(beta)
        quadratic += beta * (target - point.gradient[j])
    return linear, quadratic


@compile_cached
def _solve_stacked(
    rows: PackedRows,
    plan: EvaluationPlan,
    stacked: _StackedArrays,
    offsets: np.ndarray,
    tolerance: float,
    out: np.ndarray,
) -> None:
    """Set each problem's row of `out` to the fields of `BatchResult`."""
    problem, max_width = stacked.problem, 0
    for index in range(len(offsets) - 1):
        max_width = max(max_width, offsets[index + 1] - offsets[index] + PADDING)
    gram_buffer = np.empty(max_width * max_width)
    panel_buffer = np.empty(max_width * rows.dense.shape[1])
    for index in range(len(offsets) - 1):
        start, stop = offsets[index], offsets[index + 1]
        count, panel = stop - start, pack_panel_into(rows, problem.rows[start:stop], panel_buffer)
        gram = gram_buffer[: count * panel.width].reshape(count, -1)
        diagonal, is_computed = np.zeros(panel.width), np.zeros(count, np.bool_)
        for i in range(count):
            diagonal[i] = stacked.diagonal[start + i]
        lower, upper = problem.lower[start:stop], problem.upper[start:stop]
        point = DualPoint(stacked.beta[start:stop], np.empty(count), lower, upper, problem.epsilon)
        targets, workspace = problem.targets[start:stop], allocate_workspace(panel)
        batch_size = count if count <= PADDING else 1  # a tiny problem needs nearly all its rows
        for first in range(0, count, batch_size):
            if batch_size > 1 or point.beta[first] != 0:
                span = slice(first, first + batch_size)
                fill_tile(rows, panel.sources[span], panel, plan, gram[span], workspace)
                for i in range(first, first + batch_size):
                    is_computed[i] = True
        linear, quadratic = _recompute_gradient(gram, point, targets)
        max_steps = BASE_STEP_LIMIT + 2 * count if tolerance < np.inf else 0
        working_set = WorkingSet(gram, is_computed, diagonal, rows, panel, plan)
        criteria = StoppingCriteria(linear - quadratic / 2, tolerance, 0.0, max_steps)
        step_count = run_smo(working_set, point, criteria)[1]
        out[index, 0], out[index, 1] = _recompute_gradient(gram, point, targets)
        gap, bias, _ = compute_duality_gap(point)
        out[index, 2], out[index, 3], out[index, 4] = (
            gap,
            step_count == max_steps,
            bias + targets[0],
        )
