"""The names, parameters and weights of a model's kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from kernmill_solver.kernels.bank import KernelBank, estimate_variances
from kernmill_solver.spec import KernelSpec, has_fixed_weights

# These are keys of a model file.
_PARAMETER_KEYS = ("gamma", "degree", "coef0", "power")
_VECTOR_KEYS = ("request", "column_set", "divisor", *_PARAMETER_KEYS, "weight")
_FOLD_STATISTICS_KEY = "spread"
_VARIANCE_KEY = "variance"  # of the weighted kernels, if the weights are fixed
_MAX_VARIANCE_ROWS = 256
_FOLD_STATISTICS: dict[str, Callable[..., np.ndarray]] = {
    "mean": np.mean,
    "deviation": np.std,
    "min": np.min,
    "max": np.max,
}


@dataclass(frozen=True)
class KernelCatalog:
    """Every kernel of a model, as arrays. A bank can be large, so specs are built on demand.

    Attributes
    ----------
    kernels : list of KernelSpec
        The job spec's kernels, each of which may expand to many.
    column_names : list of str
        The features that `"columns": "each"` ranges over.
    arrays : dict of str to ndarray
        One row for each expanded kernel, by its key in a model file. `request` indexes `kernels`,
        and `column_set` indexes `column_names`.
    """

    kernels: list[KernelSpec]
    column_names: list[str]
    arrays: dict[str, np.ndarray]

    @classmethod
    def from_bank(
        cls,
        kernels: list[KernelSpec],
        column_names: list[str],
        bank: KernelBank,
        weights: np.ndarray,
    ) -> Self:
        """Build the catalog of the `bank` that `kernels` expand to, with its learned `weights`."""
        arrays = {
            "request": bank.request,
            "column_set": bank.column_set,
            "divisor": bank.divisor,
            "gamma": bank.gamma,
            "degree": bank.degree,
            "coef0": bank.coef0,
            "power": bank.power,
            "weight": weights * bank.weight,
        }
        if has_fixed_weights(kernels):
            arrays[_VARIANCE_KEY] = weights * estimate_variances(bank, _MAX_VARIANCE_ROWS)
        return cls(kernels, column_names, arrays)

    def __len__(self) -> int:
        return len(self.arrays["weight"])

    @cached_property
    def shares(self) -> np.ndarray:
        """The kernel weights, normalized to sum to 1.

        Fixed weights apply to kernels of any magnitude, so each is multiplied by its kernel's
        variance first, as `"normalize": "variance"` does for learned weights.
        """
        weights = self.arrays.get(_VARIANCE_KEY, self.arrays["weight"])
        return weights / (weights.sum() or 1)

    @cached_property
    def indices_by_weight(self) -> np.ndarray:
        """The kernel indices in decreasing order of share, and then of weight."""
        return np.lexsort((-self.arrays["weight"], -self.shares))

    def with_fold_statistics(self, fold_shares: np.ndarray) -> Self:
        """Return a copy with statistics of `fold_shares`, of shape (n_folds, n_kernels)."""
        statistics = [function(fold_shares, axis=0) for function in _FOLD_STATISTICS.values()]
        return replace(self, arrays=self.arrays | {_FOLD_STATISTICS_KEY: np.stack(statistics, 1)})

    def get_kernel(self, index: int) -> KernelSpec:
        """Return the spec of kernel `index` alone."""
        requested = self.kernels[self.arrays["request"][index]]
        values: dict[str, Any] = {
            name: float(self.arrays[name][index]) for name in requested.parameters
        }
        if "degree" in values:
            values["degree"] = int(values["degree"])
        if requested.columns == "each":
            name = self.column_names[self.arrays["column_set"][index]]
            values["columns"] = [name]
            if isinstance(requested.scales, dict):
                values["scales"] = {name: requested.scales.get(name, 1.0)}
        return requested.model_copy(update=values)

    def describe_kernel(self, index: int) -> dict[str, Any]:
        """Return kernel `index` as the API lists it."""
        kernel = self.get_kernel(index)
        share_over_folds = None
        if _FOLD_STATISTICS_KEY in self.arrays:
            statistics = self.arrays[_FOLD_STATISTICS_KEY][index].tolist()
            share_over_folds = dict(zip(_FOLD_STATISTICS, statistics, strict=True))
        return {
            "name": format_kernel_name(kernel),
            **kernel.to_resolved_json(),
            "weight": float(self.arrays["weight"][index]),
            "share": float(self.shares[index]),
            "divisor": float(self.arrays["divisor"][index]),
            "share_over_folds": share_over_folds,
        }

    def is_consistent(self) -> bool:
        """Return whether `describe_kernel` works for every index, given untrusted `arrays`."""
        arrays = self.arrays
        expected_shapes: dict[str, tuple[int, ...]] = dict.fromkeys(_VECTOR_KEYS, (len(self),))
        if _FOLD_STATISTICS_KEY in arrays:
            expected_shapes[_FOLD_STATISTICS_KEY] = (len(self), len(_FOLD_STATISTICS))
        if _VARIANCE_KEY in arrays:
            expected_shapes[_VARIANCE_KEY] = (len(self),)
        if {key: array.shape for key, array in arrays.items()} != expected_shapes:
            return False
        index_limits = {"request": len(self.kernels), "column_set": len(self.column_names) or 1}
        for key, limit in index_limits.items():
            indices = arrays[key]
            if indices.dtype.kind not in "iu" or not 0 <= indices.min() <= indices.max() < limit:
                return False
        for key in _PARAMETER_KEYS:
            is_used = np.array([key in kernel.formula.parameters for kernel in self.kernels])
            if not np.isfinite(arrays[key][is_used[arrays["request"]]]).all():
                return False
        for key in arrays.keys() & {"weight", "divisor", _VARIANCE_KEY, _FOLD_STATISTICS_KEY}:
            values = arrays[key]
            if not (values.dtype == float and values.min() >= 0 and values.sum() < np.inf):
                return False
        return bool(self.column_names) or all(kernel.columns != "each" for kernel in self.kernels)


def format_kernel_columns(kernel: KernelSpec) -> str:
    """Return a short name for the columns that `kernel` reads."""
    if kernel.type == "precomputed":
        return kernel.dataset or "the dataset"
    columns = kernel.columns
    if isinstance(columns, str):
        return columns
    return ", ".join(columns[:3]) + (f" and {len(columns) - 3} more" if len(columns) > 3 else "")


def format_kernel_name(kernel: KernelSpec) -> str:
    """Return a name such as `gaussian(gamma=0.5) on age`."""
    parameters = ", ".join(f"{name}={value:.4g}" for name, value in kernel.parameters.items())
    name = f"{kernel.family}({parameters})" if parameters else kernel.family
    reads_all_columns = kernel.columns == "all" and kernel.dataset is None
    return name if reads_all_columns else f"{name} on {format_kernel_columns(kernel)}"
