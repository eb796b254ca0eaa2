"""The inner solver of the smooth losses: precision, verification and the MKL interface."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from kernmill_solver.common.threads import map_in_parallel
from kernmill_solver.kernels.operator import KernelOperator
from kernmill_solver.optimize.monitor import StopCallback
from kernmill_solver.optimize.problem import ProblemBatch
from kernmill_solver.optimize.smooth.groups import ProblemGroup, group_problems
from kernmill_solver.optimize.smooth.matrices import GramStore, OperatorMatrices
from kernmill_solver.optimize.smooth.newton import Iterate, NewtonSolver
from kernmill_solver.optimize.svm.backend import Backend
from kernmill_solver.optimize.svm.inner_solver import InnerSolver

_MAX_CONCURRENT_ROWS = 2048  # larger problems are solved in turn, each on all threads
_MIN_FLOAT32_CELLS = 2e5
_VERIFICATION_SAMPLE_SIZE = 48
_MAX_REFINEMENTS = 4
_MAX_HESSIAN_ROWS, _MAX_HESSIAN_PROBLEMS = 1024, 48
_PROBLEM_CALL_COST = 5e5  # CPU cycles of Python in one problem's kernel product


class _GroupResult(NamedTuple):
    totals: np.ndarray  # see `InnerSolver.compute_totals`
    is_limited_by_precision: bool


def _reindex_rows(problems: ProblemBatch) -> tuple[np.ndarray, ProblemBatch]:
    """Like `ProblemBatch.reindex_rows`, but ordered by last use, so each class is contiguous."""
    rows, problems = problems.reindex_rows()
    last_uses = np.zeros(len(rows), np.intp)
    np.maximum.at(last_uses, problems.stacked.rows, np.arange(problems.offsets[-1]))
    order = last_uses.argsort()
    stacked = problems.stacked._replace(rows=order.argsort()[problems.stacked.rows])
    return rows[order], ProblemBatch(stacked, problems.offsets)


class SmoothInnerSolver(InnerSolver):
    """Solves problems with a smooth loss by Newton's method and conjugate gradients.

    Kernel values are float32 where that is accurate enough. Every result is verified in float64,
    and refined if necessary, so the outer loop sees a float64 solver.

    Parameters
    ----------
    backend : Backend
    problems : ProblemBatch
    beta : ndarray
        The stacked starting coefficients, which are updated in place.
    max_stored_bytes : int
        The memory for Gram matrices. Larger ones are evaluated in every product.
    """

    def __init__(
        self, backend: Backend, problems: ProblemBatch, beta: np.ndarray, max_stored_bytes: int
    ) -> None:
        self.beta, self.problem_count = beta, len(problems)
        self._backend, self._max_stored_bytes = backend, max_stored_bytes
        self._rows, self._problems = _reindex_rows(problems)
        self._groups = group_problems(self._problems)
        self._float64_operator = backend.create_operator(np.float64).select_rows(self._rows)
        self._weights = np.ones(len(backend.kernels))
        self._biases, self._curvatures = np.zeros(len(problems)), np.zeros(len(beta))
        self._allows_float32 = (problems.sizes**2).sum() > _MIN_FLOAT32_CELLS
        self._store: GramStore | None = None
        self._totals: np.ndarray | None = None

    @property
    def has_cheap_steps(self) -> bool:
        return self._store is None or self._store.is_shared

    @property
    def biases(self) -> np.ndarray:
        return self._biases

    def set_weights(self, weights: np.ndarray) -> None:
        self._float64_operator = self._float64_operator.with_weights(weights)
        self._weights, self._store, self._totals = weights, None, None

    def _create_operator(self) -> KernelOperator:
        """Return the float32 operator if its rounding errors are smaller than the ridge."""
        if self._allows_float32 and self._float64_operator.fits_float32:
            operator = self._backend.create_operator(np.float32).with_weights(self._weights)
            operator = operator.select_rows(self._rows)
            sample = np.arange(0, len(operator), -(-len(operator) // 16))
            magnitude = float(np.abs(operator.compute_block(sample)).mean())
            group = self._groups[0]
            curvature = group.costs.mean() * group.loss.compute_curvatures(np.zeros(1))[0]
            error_norm = np.finfo(np.float32).eps * magnitude * math.sqrt(group.rows.shape[1])
            if 1e-15 < magnitude < 1e15 and error_norm * curvature < 0.5:
                return operator
        return self._float64_operator

    def _run_groups(self, tolerance: float, should_stop: StopCallback) -> None:
        sizes = self._problems.sizes
        if tolerance == math.inf and not self.beta.any():  # needs no kernel values
            store = GramStore(self._float64_operator, sizes, max_bytes=0)
        else:
            store = self._store or GramStore(self._create_operator(), sizes, self._max_stored_bytes)
            self._store = store
        solve_group = partial(self._solve_group, store, tolerance, should_stop)
        large_count = sum(group.rows.shape[1] > _MAX_CONCURRENT_ROWS for group in self._groups)
        results = list(map(solve_group, self._groups[:large_count]))
        results += map_in_parallel(solve_group, self._groups[large_count:])
        self._totals = np.sum([result.totals for result in results], axis=0)
        if self._allows_float32 and any(result.is_limited_by_precision for result in results):
            self._allows_float32, self._store = False, None

    def _solve_group(
        self,
        store: GramStore,
        tolerance: float,
        should_stop: StopCallback,
        group: ProblemGroup,
    ) -> _GroupResult:
        """Solve by iterative refinement, or only evaluate the group if `tolerance` is infinite."""
        self._backend.check_cancelled()
        beta = np.where(group.costs > 0, self.beta[group.positions], 0)
        solver = NewtonSolver(group, store.create_matrices(group.rows), beta)
        is_evaluation = tolerance == math.inf
        for _ in range(_MAX_REFINEMENTS):
            if not is_evaluation:
                solver.solve(tolerance, should_stop)
            totals = np.sum(solver.compute_totals(solver.iterate), axis=(1, 2))
            curvatures = solver.linearize()[0]
            objective, gap = totals[0] - totals[1] / 2, totals[2]
            target_gap = gap if is_evaluation else tolerance * objective
            is_verified = self._verify_products(
                group, solver.iterate, curvatures, max(gap, target_gap / 4)
            )
            if not is_verified:
                exact = OperatorMatrices(self._float64_operator, group.rows)
                solver.set_products(exact.multiply(solver.iterate.beta))
                totals = np.sum(solver.compute_totals(solver.iterate), axis=(1, 2))
                objective, gap = totals[0] - totals[1] / 2, totals[2]
            is_finished = is_evaluation or gap <= target_gap or should_stop(objective, gap)
            if is_finished or is_verified:
                break
        positions = group.positions[~group.is_padding]
        self.beta[positions] = solver.iterate.beta[~group.is_padding]
        self._curvatures[positions] = curvatures[~group.is_padding]
        self._biases[group.indices] = solver.iterate.biases[:, 0] + group.bias_offsets
        return _GroupResult(totals, not is_finished)

    def _verify_products(
        self, group: ProblemGroup, iterate: Iterate, curvatures: np.ndarray, gap_scale: float
    ) -> bool:
        """Return whether a sample shows that the products' errors e are small beside `gap_scale`.

        They change the gap's square root by at most √(½ΣWe²), for the curvatures W, and the
        objective by ½βᵀe. The sample is from the problem with the largest coefficients, and
        includes its rows with the largest scores.
        """
        if not iterate.beta.any():
            return True
        index = int(np.vecdot(iterate.beta, iterate.beta).argmax())
        beta, products = iterate.beta[index], iterate.products[index]
        sample = np.arange(0, len(beta), -(-len(beta) // _VERIFICATION_SAMPLE_SIZE))
        extremes = np.argsort(curvatures[index] * products**2)[-_VERIFICATION_SAMPLE_SIZE // 4 :]
        sample = np.union1d(sample, extremes)
        operator = self._float64_operator.select_rows(group.rows[index])
        variance = np.mean((operator.multiply(beta, None, sample) - products[sample]) ** 2)
        added_gap = curvatures.sum() * variance / 2
        objective_error = math.sqrt(variance) * np.linalg.norm(iterate.beta) / 2
        return bool(added_gap <= 0.05**2 * gap_scale and objective_error <= 0.1 * gap_scale)

    def solve(self, tolerance: float, quadratic_offset: float, should_stop: StopCallback) -> None:
        self._run_groups(tolerance, should_stop)

    def compute_totals(self) -> tuple[float, float, float]:
        if self._totals is None:
            self._run_groups(math.inf, lambda objective, gap: False)
        assert self._totals is not None
        separable, quadratic, gap = self._totals.tolist()
        return separable, quadratic, gap

    def compute_quadratic_forms(self) -> np.ndarray:
        operator, problems = self._float64_operator, self._problems
        forms = np.zeros(len(self._weights))
        if not self.beta.any():
            return forms
        is_shared_faster = len(forms) * len(operator) ** 2 < len(problems) * _PROBLEM_CALL_COST
        if is_shared_faster and len(problems) > len(forms):
            return self._compute_shared_forms()

        def compute_forms(span: slice) -> np.ndarray:
            if not self.beta[span].any():
                return forms
            return operator.select_rows(problems.stacked.rows[span]).compute_quadratic_forms(
                self.beta[span]
            )

        return np.sum(map_in_parallel(compute_forms, problems.iter_slices()), axis=0)

    def _compute_shared_forms(self) -> np.ndarray:
        """Sum Kₖ ∘ BᵀB over chunks of rows, for the coefficient matrix B of all problems."""
        rows, forms = np.arange(len(self._rows)), np.zeros(len(self._weights))
        coefficients = self._problems.to_coefficient_matrix(self.beta, rows)
        transposed = coefficients.T.tocsr()
        active = self._backend.kernels.table.is_active.nonzero()[0]
        operators = [
            self._float64_operator.with_weights(1.0 * (np.arange(len(forms)) == k)) for k in active
        ]

        def compute_forms(chunk: np.ndarray) -> list[float]:
            outer_products = (transposed[chunk] @ coefficients).toarray()
            return [
                np.vdot(operator.compute_cross_block(chunk, rows), outer_products)
                for operator in operators
            ]

        chunks = np.array_split(rows, -(-len(rows) // 256))
        forms[active] = np.sum(map_in_parallel(compute_forms, chunks), axis=0)
        return forms

    def scale_coefficients(self, factor: float) -> None:
        self.beta *= factor

    def copy_coefficients(self) -> list[np.ndarray]:
        return [self.beta.copy()]

    def restore_coefficients(self, coefficients: list[np.ndarray]) -> None:
        self.beta[:] = coefficients[0]

    def compute_hessian_root(self) -> np.ndarray:
        """The Hessian is Vᵀ(K + W⁻¹)⁻¹V for V = (Kₖβ), estimated from a sample if it is large."""
        spans = [span for span in self._problems.iter_slices() if self.beta[span].any()]
        sample = spans[:: -(-len(spans) // _MAX_HESSIAN_PROBLEMS)]
        roots = map_in_parallel(self._compute_problem_hessian_root, sample)
        return np.concatenate(roots) * math.sqrt(len(spans) / len(sample))

    def _compute_problem_hessian_root(self, span: slice) -> np.ndarray:
        operator = self._float64_operator.select_rows(self._problems.stacked.rows[span])
        stride = -(-len(operator) // _MAX_HESSIAN_ROWS)
        sample = np.arange(0, len(operator), stride)
        roots = np.sqrt(stride * self._curvatures[span][sample])[:, None]
        weights = roots[:, 0] ** 2 / (roots**2).sum()

        def center_and_scale(matrix: np.ndarray) -> np.ndarray:
            return roots * (matrix - weights @ matrix)

        block = center_and_scale(center_and_scale(operator.compute_block(sample)).T)
        block[np.diag_indices(len(block))] += 1 + 1e-13 * np.trace(block)
        products = operator.multiply_basis(self.beta[span], None, sample)
        products = center_and_scale(operator.basis.to_kernel_products(products))
        try:
            return linalg.solve_triangular(np.linalg.cholesky(block), products, lower=True)
        except np.linalg.LinAlgError:  # an indefinite kernel; the damping alone limits the step
            return np.zeros((1, len(self._weights)))
