"""The values of `gamma`, `p` and `C` that a search tries for one list of kernels."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.model_selection.candidates import RegularizationPath
from kernmill_solver.model_selection.hyperparameters import Hyperparameters
from kernmill_solver.spec import SMOOTH_LOSSES, KernelSpec, has_free_gamma
from kernmill_solver.training_data.training_set import TrainingSet

# Values of C · (kernel variance) / (target standard deviation).
_C_FACTORS = 4.0 ** np.arange(-2, 6)
_SMOOTH_C_FACTOR = 2.0
# Multiples of the gamma that "scale" gives.
_GAMMA_FACTORS = 4.0 ** np.arange(-3, 4)


class ParameterGrid(NamedTuple):
    """Regularization paths, and whether they are the automatic gammas in increasing order."""

    paths: list[RegularizationPath]
    is_automatic_gamma: bool


class _KernelVariant(NamedTuple):
    hyperparameters: Hyperparameters
    kernels: KernelSet
    variances: np.ndarray


def build_parameter_grid(training_set: TrainingSet, kernels: list[KernelSpec]) -> ParameterGrid:
    """Build one path for each `gamma` and `p`, from the spec's grids or else from the data."""
    spec = training_set.spec
    base = Hyperparameters.from_kernels(training_set, kernels)
    is_gamma_free = any(map(has_free_gamma, kernels))
    gammas = spec.search.gamma if is_gamma_free else None
    is_automatic_gamma = (
        base.is_single_kernel
        and is_gamma_free
        and not gammas
        and kernels[0].gamma is None
        and spec.C is None
    )
    if is_automatic_gamma:
        bank = training_set.kernel_builder.build_bank(kernels, base.normalize)
        gammas = list(bank.gamma[0] * _GAMMA_FACTORS)
    norms = list(dict.fromkeys(spec.search.p or [base.p])) if base.learns_weights else [base.p]
    paths = [
        RegularizationPath.from_grid(
            variant.kernels,
            replace(variant.hyperparameters, p=p),
            _compute_C_grid(
                training_set, variant.variances, p if base.learns_weights else math.inf
            ),
        )
        for variant in _build_gamma_variants(training_set, base, gammas)
        for p in norms
    ]
    return ParameterGrid(paths, is_automatic_gamma)


def _build_gamma_variants(
    training_set: TrainingSet, base: Hyperparameters, gammas: list[float] | None
) -> list[_KernelVariant]:
    if not gammas:
        return [_build_variant(training_set, base)]
    gammas = [float(gamma) for gamma in dict.fromkeys(gammas)]
    if not base.is_single_kernel:
        return [_build_variant(training_set, _with_gamma(base, gamma)) for gamma in gammas]
    # One bank holds all gammas, so that they share one copy of the rows.
    shared = _build_variant(training_set, _with_gamma(base, gammas))
    return [
        _KernelVariant(
            _with_gamma(base, gamma),
            shared.kernels.select_kernels([index]),
            shared.variances[index : index + 1],
        )
        for index, gamma in enumerate(gammas)
    ]


def _build_variant(training_set: TrainingSet, hyperparameters: Hyperparameters) -> _KernelVariant:
    spec, builder = training_set.spec, training_set.kernel_builder
    kernels = builder.build_kernel_set(hyperparameters.kernels, hyperparameters.normalize)
    variances = np.empty(0)
    if spec.C is None and not spec.search.C:  # Only the automatic grid of C needs them.
        bank = builder.build_bank(hyperparameters.kernels, hyperparameters.normalize)
        variances = np.zeros(len(bank))
        np.divide(bank.variance, bank.divisor, out=variances, where=bank.divisor > 0)
    return _KernelVariant(hyperparameters, kernels, variances)


def _with_gamma(hyperparameters: Hyperparameters, gamma: float | list[float]) -> Hyperparameters:
    kernels = [
        kernel.model_copy(update={"gamma": gamma}) if has_free_gamma(kernel) else kernel
        for kernel in hyperparameters.kernels
    ]
    return replace(hyperparameters, kernels=kernels)


def _compute_C_grid(training_set: TrainingSet, variances: np.ndarray, p: float) -> list[float]:
    """Return the values of `C`. `variances` has the variance of each normalized kernel."""
    spec = training_set.spec
    if spec.C is not None:
        return [spec.C]
    if spec.search.C:
        return spec.search.C
    # The variance of the combined kernel, with uniform weights of unit p-norm.
    variance = float(variances.sum()) * len(variances) ** (-1 / p)
    mean_weight = training_set.weighted_targets.weights.mean()
    # The squared loss scales with the targets as the regularizer does, so its C has no units.
    scale = (
        _SMOOTH_C_FACTOR if spec.loss in SMOOTH_LOSSES else training_set.fit_targets.compute_scale()
    )
    unit = scale / (variance if variance > 0 else 1) / mean_weight
    return [float(f"{C:.3g}") for C in np.clip(unit * _C_FACTORS, 1e-100, 1e100)]
