"""Estimates from a few kernel values: the scale of the weights, and the precision needed."""

import math
from typing import NamedTuple

import numpy as np

from kernmill_solver.optimize.svm.backend import Backend
from kernmill_solver.optimize.svm.problem_state import ProblemState

_SAMPLE_SIZE = 16
_MIN_FLOAT32_CELLS = 2e5


class _ProblemSample(NamedTuple):
    block: np.ndarray
    median_bound: float
    target_range: float


def _sample_largest_problem(
    backend: Backend, states: list[ProblemState], weights: np.ndarray, dtype: type, zero_sum: bool
) -> _ProblemSample:
    state = max(states, key=lambda state: len(state.operator))
    positions = np.arange(0, len(state.operator), -(-len(state.operator) // _SAMPLE_SIZE))
    template = backend.create_operator(dtype, zero_sum).with_weights(weights, use_tables=False)
    block = state.operator.with_kernel_of(template).compute_block(positions)
    median_bound = float(np.median((state.point.upper - state.point.lower)[positions]))
    return _ProblemSample(block, median_bound, float(np.ptp(state.targets)) or 1.0)


def estimate_weight_scale(
    backend: Backend, states: list[ProblemState], weights: np.ndarray, rho: float
) -> float:
    """Return the optimal multiple of `weights` if the kernel were diagonal: βᵢ = min(C, 1/kᵢᵢ)."""
    block, bound, target_range = _sample_largest_problem(
        backend, states, weights, np.float64, zero_sum=True
    )
    variance = float(block.diagonal().mean() - block.mean())
    if not 0 < variance < np.inf:
        return 1.0
    factor = sum(len(state.operator) for state in states) / (2 * rho)
    return min(
        factor * bound * bound * variance,
        (factor * target_range * target_range / 4 / variance) ** (1 / 3),
    )


def should_use_float32(backend: Backend, states: list[ProblemState], weights: np.ndarray) -> bool:
    """Return whether the problems are large enough to gain from float32, and scaled well enough."""
    row_count, zero_sum = max(len(state.operator) for state in states), not states[0].problem.total
    if row_count * row_count * np.count_nonzero(weights) <= _MIN_FLOAT32_CELLS:
        return False
    if not states[0].operator.fits_float32:
        return False
    block, bound, target_range = _sample_largest_problem(
        backend, states, weights, np.float32, zero_sum
    )
    magnitude = float(np.abs(block).max())
    gradient_error = 1e-7 * magnitude * bound * math.sqrt(row_count)
    gradient_scale = target_range if zero_sum else magnitude
    return 1e-15 < magnitude < 1e15 and gradient_error < 0.01 * gradient_scale
