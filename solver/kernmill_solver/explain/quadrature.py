"""The two quadratures behind Shapley values: over coalitions, and over a kernel's length scales.

References
----------
L. N. Trefethen, "Approximation Theory and Approximation Practice", theorem 19.3.
I. J. Schoenberg, "Metric spaces and completely monotone functions", 1938.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import roots_legendre

from kernmill_solver.kernels.definitions import EXP, SQRT

_RULE_GROWTH = 1.15
# The error bounds are tightest for relative errors near exp(−this).
_NOMINAL_LOG_PRECISION = 25
# Squared distances below this fraction of the diameter are not distinguished from 0.
_MIN_RELATIVE_DISTANCE = 1e-14


class LegendreRules(NamedTuple):
    """Gauss-Legendre rules on [0, 1] of increasing size, with bounds on their errors.

    Let the integrand be a product of factors that are linear in t and in [0, 1] at both ends, and
    R the sum of their absolute slopes. On the Bernstein ellipse of radius exp(θ) it is at most
    exp(R·sinh²(θ/2)), so a rule's error is at most exp(log_error + R·log_error_slope).

    Attributes
    ----------
    starts : ndarray of shape (n_rules + 1,)
        Rule i has the entries `starts[i]:starts[i + 1]` of `nodes` and `weights`.
    nodes, weights : ndarray
    log_errors, log_error_slopes : ndarray of shape (n_rules,)
    """

    starts: np.ndarray
    nodes: np.ndarray
    weights: np.ndarray
    log_errors: np.ndarray
    log_error_slopes: np.ndarray


def get_legendre_rules(factor_count: int) -> LegendreRules:
    """Return rules of which the last is exact for `factor_count` factors, or within 1e-24."""
    return _build_legendre_rules(math.ceil(min(factor_count / 2, 4 * math.sqrt(factor_count))))


@lru_cache(maxsize=256)
def _build_legendre_rules(max_size: int) -> LegendreRules:
    step_count = math.ceil(math.log(max_size, _RULE_GROWTH)) + 1
    sizes = np.unique(np.geomspace(1, max_size, step_count).round().astype(np.intp))
    nodes, weights = map(np.concatenate, zip(*map(roots_legendre, sizes), strict=True))
    ratios = _NOMINAL_LOG_PRECISION / (2 * sizes)
    angles = ratios + np.minimum(ratios, 1)
    log_errors = np.log(32 / 15 / np.expm1(2 * angles)) - 2 * (sizes - 1) * angles
    starts = np.append(0, sizes.cumsum())
    return LegendreRules(starts, (nodes + 1) / 2, weights / 2, log_errors, np.sinh(angles / 2) ** 2)


class ExponentialMixture(NamedTuple):
    """The function Σₖ weights[k]·exp(−gammas[k]·t) of a distance t. `gammas` is increasing."""

    gammas: np.ndarray
    weights: np.ndarray


def build_mixture(
    terms: np.ndarray, diameter: float, max_distance: float, precision: float
) -> ExponentialMixture:
    """Express a sum of kernel terms of one distance as a mixture, up to a constant.

    Parameters
    ----------
    terms : ndarray of dtype TERM_DTYPE
        Those with the profile exp(−gamma·t) are kept as they are. √t and exp(−gamma·√t) are
        integrals of it over log(gamma), where the trapezoid rule converges geometrically.
    diameter, max_distance : float
        Bounds on t among the training rows, and for all rows.
    precision : float
        The error of a term, relative to its range.

    Returns
    -------
    ExponentialMixture
    """
    is_exact = terms["profile"] == EXP
    components = [(terms["gamma"][is_exact], terms["weight"][is_exact])]
    for term in terms[~is_exact]:
        if term["profile"] == SQRT:
            gammas, weights = _expand_square_root(diameter, max_distance, precision)
        else:
            gammas, weights = _expand_root_exponential(term["gamma"], diameter, precision)
        components.append((gammas, term["weight"] * weights))
    all_gammas, all_weights = map(np.concatenate, zip(*components, strict=True))
    gammas, indices = np.unique(all_gammas, return_inverse=True)
    return ExponentialMixture(gammas, np.bincount(indices, all_weights))


def _discretize_levy_measure(
    min_gamma: float, max_gamma: float, precision: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the trapezoid rule for the measure dγ / (2√π·γ^1.5), and the ratio of its nodes.

    All terms get nodes from one grid, and the last weight includes those of all larger nodes.
    """
    step = math.pi**2 / math.log(3 / precision)
    indices = np.arange(math.log(min_gamma) // step, math.log(max_gamma) / step + 1)
    gammas = np.exp(step * indices)
    weights = step / (2 * np.sqrt(np.pi * gammas))
    weights[-1] /= -math.expm1(-step / 2)
    return gammas, weights, math.exp(step)


def _expand_square_root(
    diameter: float, max_distance: float, precision: float
) -> tuple[np.ndarray, np.ndarray]:
    """Expand √t = ∫ (1 − exp(−γt)) dγ / (2√π·γ^1.5)."""
    gammas, weights, ratio = _discretize_levy_measure(
        precision**0.4 / max_distance, 1 / (_MIN_RELATIVE_DISTANCE * diameter), precision
    )
    # One component with the same first two derivatives at t = 0 replaces all smaller nodes.
    slope = weights[0] * gammas[0] / (1 - ratio**-0.5)
    gammas[0] *= (1 - ratio**-0.5) / (1 - ratio**-1.5)
    weights[0] = slope / gammas[0]
    return gammas, -weights


def _expand_root_exponential(
    gamma: float, diameter: float, precision: float
) -> tuple[np.ndarray, np.ndarray]:
    """Expand exp(−gamma·√t) = gamma·∫ exp(−γt − gamma²/(4γ)) dγ / (2√π·γ^1.5)."""
    gammas, weights, _ = _discretize_levy_measure(
        gamma**2 / (4 * -math.log(precision)),
        max(gamma**2, 1 / diameter) / _MIN_RELATIVE_DISTANCE,
        precision,
    )
    return gammas, gamma * weights * np.exp(-(gamma**2) / (4 * gammas))
