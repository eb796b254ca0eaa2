"""Inner solvers: they solve all the problems of a fit at the weights that an outer loop sets."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from kernmill_solver.common.threads import map_in_parallel
from kernmill_solver.optimize.monitor import StopCallback
from kernmill_solver.optimize.svm.backend import Backend
from kernmill_solver.optimize.svm.newton import MAX_FREE_COUNT
from kernmill_solver.optimize.svm.problem_state import DecompositionOptions, ProblemState


class InnerSolver(ABC):
    """What `AlternatingMKLSolver` requires of an SVM solver. Weights have shape (n_kernels,).

    The methods with a default are those that a float64 solver does not need.
    """

    problem_count: int

    @property
    def is_float64(self) -> bool:
        return True

    @property
    def is_stalled(self) -> bool:
        """Whether further solves would not converge."""
        return False

    @property
    @abstractmethod
    def has_cheap_steps(self) -> bool:
        """Whether a tighter tolerance costs little compared with one more outer iteration."""

    @property
    @abstractmethod
    def biases(self) -> np.ndarray:
        """The bias of each problem."""

    @abstractmethod
    def set_weights(self, weights: np.ndarray) -> None:
        """Set the kernel weights. This must follow every method that changes the coefficients."""

    @abstractmethod
    def solve(self, tolerance: float, quadratic_offset: float, should_stop: StopCallback) -> None:
        """Improve each problem to the relative gap `tolerance`, keeping the weights set.

        `quadratic_offset` is a constant part of βᵀKβ, summed over the problems.
        """

    @abstractmethod
    def compute_totals(self) -> tuple[float, float, float]:
        """Return the linear term, βᵀKβ and the absolute gap, summed over the problems."""

    @abstractmethod
    def compute_quadratic_forms(self) -> np.ndarray:
        """Return βᵀKₖβ for every kernel, summed over the problems."""

    @abstractmethod
    def scale_coefficients(self, factor: float) -> None:
        """Multiply all coefficients by `factor`, which is between 0 and 1."""

    @abstractmethod
    def copy_coefficients(self) -> list[np.ndarray]:
        """Return a copy for `restore_coefficients`."""

    @abstractmethod
    def restore_coefficients(self, coefficients: list[np.ndarray]) -> None:
        """Return to a result of `copy_coefficients`."""

    def compute_hessian_root(self) -> np.ndarray:
        """Return V, with one column per kernel, such that VᵀV is the optimum's Hessian."""
        raise NotImplementedError(f"{type(self).__name__} does not support Newton weight updates")

    def verify_gap(self, target_gap: float) -> None:  # noqa: B027
        """Make the gap of `compute_totals` valid in float64."""

    def switch_to_float64(self) -> None:  # noqa: B027
        """Use float64 kernel values from now on. `set_weights` must follow."""


class DecompositionInnerSolver(InnerSolver):
    """Solves each problem by decomposition, in parallel.

    Parameters
    ----------
    backend : Backend
    states : list of ProblemState
    dtype : {np.float32, np.float64}
    learns_weights : bool
        Whether the weights will change, so that per-kernel products are worth caching.
    options : DecompositionOptions
    """

    def __init__(
        self,
        backend: Backend,
        states: list[ProblemState],
        dtype: type,
        learns_weights: bool,
        options: DecompositionOptions,
    ) -> None:
        self.states, self.problem_count = states, len(states)
        self._backend, self._learns_weights, self._options = backend, learns_weights, options
        self._zero_sum = not states[0].problem.total
        self._weights = np.ones(len(backend.kernels))
        self._reset_products(dtype)

    def _map_states(self, function: Callable[[ProblemState], Any]) -> list[Any]:
        if len(self.states) == 1:
            return [function(self.states[0])]
        return map_in_parallel(function, self.states)

    def _reset_products(self, dtype: type) -> None:
        self._template = self._backend.create_operator(dtype, self._zero_sum)
        for state in self.states:  # free all the old products before allocating new ones
            state.reset_products(self._template, use_cache=False)
        row_count = sum(len(state.operator) for state in self.states)
        if (
            self._learns_weights
            and row_count * self._template.basis.size <= self._options.max_cached_products
        ):
            self._map_states(lambda state: state.reset_products(self._template, use_cache=True))

    @property
    def is_float64(self) -> bool:
        return self._template.dtype is np.float64

    @property
    def has_cheap_steps(self) -> bool:
        return self._template.cost > max(len(state.operator) for state in self.states) / 4

    @property
    def biases(self) -> np.ndarray:
        return np.array([state.bias + state.target_offset for state in self.states])

    def set_weights(self, weights: np.ndarray) -> None:
        self._weights, self._template = weights, self._template.with_weights(weights)
        projected = self._template.basis.project_weights(weights) if self._learns_weights else None
        self._map_states(lambda state: state.set_kernel(self._template, projected))

    def solve(self, tolerance: float, quadratic_offset: float, should_stop: StopCallback) -> None:
        offset = quadratic_offset / self.problem_count
        self._map_states(
            lambda state: state.solve(tolerance, offset, should_stop, self._learns_weights)
        )

    def compute_totals(self) -> tuple[float, float, float]:
        return (
            sum(state.linear for state in self.states),
            sum(state.quadratic for state in self.states),
            sum(state.gap for state in self.states),
        )

    def compute_quadratic_forms(self) -> np.ndarray:
        return np.asarray(sum(self._map_states(ProblemState.compute_quadratic_forms)))

    def scale_coefficients(self, factor: float) -> None:
        for state in self.states:
            state.scale_beta(factor)

    def copy_coefficients(self) -> list[np.ndarray]:
        return [state.point.beta.copy() for state in self.states]

    def restore_coefficients(self, coefficients: list[np.ndarray]) -> None:
        for state, beta in zip(self.states, coefficients, strict=True):
            state.point.beta[:] = beta
        self._reset_products(self._template.dtype)

    def compute_hessian_root(self) -> np.ndarray:
        max_rows = max(50, min(MAX_FREE_COUNT, 2**24 // len(self._weights) // self.problem_count))
        return np.concatenate(self._map_states(lambda state: state.compute_hessian_root(max_rows)))

    def verify_gap(self, target_gap: float) -> None:
        template = self._template
        if not self.is_float64:
            template = self._backend.create_operator(np.float64, self._zero_sum).with_weights(
                self._weights
            )
        self._map_states(lambda state: state.verify_gradient(template, target_gap))

    def switch_to_float64(self) -> None:
        self._reset_products(np.float64)
