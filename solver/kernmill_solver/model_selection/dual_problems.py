"""The reduction of each task to dual problems. Every call to the optimizer is in this module."""

import math

import numpy as np

from kernmill_solver.distributed.context import ExecutionContext
from kernmill_solver.distributed.serialization import register_serializable
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.model.decision import DecisionRule, get_class_pairs
from kernmill_solver.model.machine import KernelMachine
from kernmill_solver.model_selection.hyperparameters import Hyperparameters
from kernmill_solver.optimize.problem import DualProblem, ProblemBatch
from kernmill_solver.optimize.solve import DualSolution, SolverSettings, solve
from kernmill_solver.spec import JobSpec, LossName, has_fixed_weights
from kernmill_solver.targets.targets import Targets

# The relative duality gap of fits that only rank candidates or provide calibration scores.
_APPROXIMATE_TOLERANCE = 1e-2
# With more class pairs, it is faster to pack the support vectors once for all of them.
_MAX_UNPACKED_PROBLEMS = 6

register_serializable(DualSolution)


class DualProblems:
    """The dual problems of some training rows, at any `C`. Classification is one-vs-one.

    Parameters
    ----------
    targets : Targets
        For all rows of the kernel matrix, with class weights included in the row weights.
    rows : ndarray of shape (n_training_rows,)
        The indices of the training rows.
    spec : JobSpec
    loss : str or None
    """

    def __init__(
        self, targets: Targets, rows: np.ndarray, spec: JobSpec, loss: LossName | None
    ) -> None:
        self._depends_on_C = targets.task != "one_class"
        self._offsets = np.array([0, len(rows)])
        if targets.task == "classification":
            rows, signs, self._offsets = _expand_one_vs_one(np.sort(rows), targets)
            build_problem = (
                DualProblem.build_logistic
                if loss == "logistic"
                else DualProblem.build_classification
            )
            problem = build_problem(rows, signs, targets.weights[rows])
        elif loss == "squared":
            problem = DualProblem.build_least_squares(
                rows, targets.values[rows], targets.weights[rows]
            )
        elif targets.task == "regression":
            assert spec.epsilon is not None
            values, weights = targets.values[rows], targets.weights[rows]
            problem = DualProblem.build_regression(rows, values, weights, spec.epsilon)
        else:
            assert spec.nu is not None
            problem = DualProblem.build_one_class(rows, targets.weights[rows], spec.nu)
        self._unit_problem = problem  # All problems concatenated, at C = 1.

    def build_batch(self, C: float) -> ProblemBatch:
        """Return the problems with their box constraints scaled by `C`."""
        problem = self._unit_problem
        if self._depends_on_C:
            problem = problem._replace(lower=C * problem.lower, upper=C * problem.upper)
        return ProblemBatch(problem, self._offsets)

    def is_interior(self, solution: DualSolution, C: float) -> bool:
        """Return whether no coefficient is near `C`, so that a larger `C` has the same solution."""
        problem = self._unit_problem
        return problem.loss is None and bool(
            (np.abs(solution.beta) < 0.9 * C * problem.costs).all()
        )


def solve_batch(
    kernels: KernelSet,
    batch: ProblemBatch,
    hyperparameters: Hyperparameters,
    spec: JobSpec,
    context: ExecutionContext,
    *,
    approximate: bool = False,
    warm_start: DualSolution | None = None,
) -> DualSolution:
    """Run the optimizer. An `approximate` solve has a loose tolerance and no certificate."""
    tolerance = max(hyperparameters.tolerance, _APPROXIMATE_TOLERANCE if approximate else 0)
    settings = SolverSettings(
        math.inf if has_fixed_weights(hyperparameters.kernels) else hyperparameters.p,
        spec.rho,
        spec.solver,
        tolerance,
        context.deadline,
        verify_in_float64=not approximate,
        # A search makes many small fits, for which a GPU may be slower.
        device="auto" if approximate and spec.device == "cuda" else spec.device,
        centers=hyperparameters.centers,
    )
    return solve(kernels, batch, settings, warm_start, context.make_solver_monitor())


def compute_held_out_scores(
    solution: DualSolution, kernels: KernelSet, rows: np.ndarray, decision: DecisionRule
) -> np.ndarray:
    """Return the decision values at the indices `rows`: (n_rows,) or (n_rows, n_classes)."""
    if decision.n_problems > _MAX_UNPACKED_PROBLEMS:
        machine, X = KernelMachine.from_solution(kernels, solution), kernels.matrix[rows]
        return decision.compute_scores_in_batches(
            lambda chunk: machine.compute_outputs(X[chunk]), len(rows)
        )
    return decision.compute_scores_in_batches(
        lambda chunk: solution.compute_decision_values(kernels, rows[chunk]), len(rows)
    )


def _expand_one_vs_one(
    rows: np.ndarray, targets: Targets
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the concatenated rows and ±1 labels of all class pairs, and each pair's offset."""
    labels, n_classes = targets.values[rows], targets.n_classes
    if n_classes == 2:
        return rows, 2.0 * labels - 1, np.array([0, len(rows)])
    first, second = get_class_pairs(n_classes)
    # NumPy radix-sorts narrow integer types in linear time.
    pairs_by_class = np.empty((n_classes, n_classes - 1), np.min_scalar_type(len(first)))
    pairs_by_class[first, second - 1] = pairs_by_class[second, first] = np.arange(len(first))
    indices = pairs_by_class[labels].ravel().argsort(kind="stable") // (n_classes - 1)
    class_sizes = np.bincount(labels, minlength=n_classes)
    pair_sizes = class_sizes[first] + class_sizes[second]
    signs = 2.0 * (labels[indices] == second.repeat(pair_sizes)) - 1
    return rows[indices], signs, np.concatenate(([0], pair_sizes.cumsum()))
