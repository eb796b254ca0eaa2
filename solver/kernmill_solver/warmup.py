"""Compiles, or loads from the cache, every function that training and prediction run."""

import hashlib
import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numba
import numpy as np
from filelock import FileLock
from llvmlite import binding as llvm
from scipy import sparse

from kernmill_solver.common.threads import count_available_cpus
from kernmill_solver.explain.product_game import ProductGame
from kernmill_solver.jit.decorators import CACHE_DIRECTORY
from kernmill_solver.kernels.bank import KernelRequest, build_bank
from kernmill_solver.kernels.cpu.additive import SortedColumns
from kernmill_solver.kernels.cpu.fingerprints import hash_rows
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.kernels.cpu.piecewise_linear import PiecewiseLinearFunctions
from kernmill_solver.kernels.definitions import MANHATTAN, Matrix
from kernmill_solver.kernels.operator import skip_cancellation_check
from kernmill_solver.model.decision import DecisionRule
from kernmill_solver.model.machine import KernelMachine
from kernmill_solver.optimize.duality_gap import compute_kkt_margins
from kernmill_solver.optimize.problem import DualPoint, DualProblem
from kernmill_solver.optimize.scales.batch_kernel import FAMILIES, BatchKernel, KernelParameters
from kernmill_solver.optimize.scales.features import CompactFeatures
from kernmill_solver.optimize.smooth.matrices import copy_blocks
from kernmill_solver.optimize.solution import DualSolution, SolverSettings
from kernmill_solver.optimize.solve import solve
from kernmill_solver.optimize.svm.cpu.augmented_lagrangian import apply_proximal_map
from kernmill_solver.optimize.svm.cpu.backend import CpuBackend
from kernmill_solver.optimize.svm.cpu.backfitting import solve_backfitting
from kernmill_solver.optimize.svm.newton import apply_newton_step
from kernmill_solver.preprocessing.robust_scaling import RobustScaler

# The same values invalidate Numba's own cache.
_BUILD_KEY = (
    __file__,
    sys.version,
    numba.__version__,
    llvm.get_host_cpu_name(),
    llvm.get_host_cpu_features().flatten(),
)
_BUILD_HASH = hashlib.sha256(str(_BUILD_KEY).encode()).hexdigest()[:16]
_COMPLETION_MARKER = Path(CACHE_DIRECTORY, f"complete-{_BUILD_HASH}")


def is_cold() -> bool:
    """Return whether `warm_up` must compile, which takes much longer than loading."""
    return not _COMPLETION_MARKER.exists()


def warm_up(include_training: bool = True) -> None:
    """Solve tiny problems that call every compiled function.

    If several processes start together, one compiles while the others wait, and then they load.
    Without `include_training`, only the float64 functions are loaded, which saves memory.
    """
    if is_cold():
        batches = [list(_STAGES)] if count_available_cpus() > 1 else [[stage] for stage in _STAGES]
        with FileLock(Path(CACHE_DIRECTORY, "compiling.lock")):
            if is_cold() and all(map(_compile_in_subprocesses, batches)):
                _COMPLETION_MARKER.touch()
    _warm_up_float64()
    if include_training:
        _warm_up_float32()


def _compile_in_subprocesses(stages: list[str]) -> bool:
    """Compile `stages` concurrently, because Numba uses one thread and never frees its memory.

    Returns whether all succeeded. If not, the caller compiles the rest, and raises any error.
    """
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(Path(CACHE_DIRECTORY).parents[1])}
    start_process = partial(
        subprocess.Popen,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    with ExitStack() as stack:
        children = [stack.enter_context(start_process([*command, stage])) for stage in stages]
        return {child.wait() for child in children} == {0}


def _terminate_with_parent() -> None:
    os.read(0, 1)  # Blocks until the parent's end of the pipe closes.
    os._exit(1)


def _make_matrix(row_count: int, column_count: int) -> np.ndarray:
    """Return three continuous columns, followed by sparse binary ones."""
    matrix = np.random.default_rng(0).random((row_count, column_count))
    matrix[:, 3:] = matrix[:, 3:] < 1 / column_count
    return matrix


def _solve_example(matrix: Matrix, requests: list[KernelRequest]) -> tuple[KernelSet, DualSolution]:
    kernels, rows = KernelSet(matrix, build_bank(matrix, requests)), np.arange(matrix.shape[0])
    problem = DualProblem.build_classification(rows, rows % 2 * 2 - 1, 0.1)
    for method in ("auto", "smo"):
        settings = SolverSettings(method=method, tolerance=0.5, verify_in_float64=False)
        solution = solve(kernels, [problem], settings)
    return kernels, solution


def _warm_up_float64() -> None:
    """Call the functions that small problems and all predictions use."""
    matrix = _make_matrix(70, 13)
    requests = [KernelRequest(name, gamma=[1.0]) for name in ("gaussian", "stump", "linear")]
    for data in (matrix, sparse.csr_array(matrix)):
        kernels, solution = _solve_example(data, requests)
        hash_rows(kernels.matrix)
        KernelMachine.from_solution(kernels, solution).compute_outputs(data)
    kernels, _ = _solve_example(matrix, requests[:1])
    pairs = [DualProblem.build_classification(np.arange(2), np.array([-1, 1]), 1.0)] * 3
    DecisionRule("classification", 3).compute_scores(
        KernelMachine.from_solution(kernels, solve(kernels, pairs)).compute_outputs(matrix)
    )
    functions = PiecewiseLinearFunctions.from_support_vectors(
        matrix, matrix[0], matrix[:, 0], matrix[:3], True
    )
    functions.evaluate_at(np.arange(13), matrix[0])
    game = ProductGame(MANHATTAN, matrix, np.arange(13), np.ones(1), matrix.T[:1], matrix, 1.0)
    game.compute_values(matrix[:1], skip_cancellation_check)
    RobustScaler(["x"], *np.ones((4, 1))).transform(np.ones((1, 1)), [])


def _warm_up_float32() -> None:
    """Call the float32 functions, and the storage formats and products that need 512 rows."""
    matrix = _make_matrix(520, 90) / 2
    requests = [
        KernelRequest("linear"),
        KernelRequest("gaussian", [np.arange(1), np.arange(3)], [1.0]),
        KernelRequest("stump", [np.arange(3)]),
    ]
    kernels, solution = _solve_example(matrix, requests)
    # `solve` reaches the following functions only on large or ill-conditioned problems.
    problem, backend = solution.problems[0], CpuBackend(kernels.select_kernels([0]))
    operator = backend.create_operator(np.float32)
    point = DualPoint(
        problem.targets / 20, problem.targets.copy(), problem.lower, problem.upper, problem.epsilon
    )
    compute_kkt_margins(point, 0.0)
    surrogate = backend.fit_surrogate(operator)
    if surrogate is not None:
        surrogate.propose_step(point, 0.0, 1.0, 1.0, operator.check_cancelled)
    apply_newton_step(operator, point)
    apply_proximal_map(point, point.upper, point.upper, 0.0, np.empty(len(operator)))
    columns = SortedColumns.from_values(matrix[:, :3]).select_rows(np.arange(2))
    solve_backfitting(columns, np.ones(3), np.ones(2), np.zeros(2))
    for dtype in (np.float32, np.float64):
        padded = np.zeros((3, 3), dtype)
        for gram in (padded, padded[:2, :2]):
            copy_blocks(gram, np.zeros((1, 1), np.intp), np.empty((1, 1, 1), dtype))
    features = CompactFeatures.from_matrix(matrix[:4, :1], np.zeros(1, np.intp), 1)
    parameters = KernelParameters(np.ones((1, 1)), np.ones(1), 1.0)
    batch_kernel = BatchKernel(features, np.arange(4), [FAMILIES["gaussian"]], parameters)
    batch_kernel.compute_gradient(np.eye(4))


_STAGES = {"float64": _warm_up_float64, "float32": _warm_up_float32}

if __name__ == "__main__":
    threading.Thread(target=_terminate_with_parent, daemon=True).start()
    _STAGES[sys.argv[1]]()
