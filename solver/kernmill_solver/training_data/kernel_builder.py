"""Construction of the solver's kernels from a spec's kernels."""

from typing import Any

import numpy as np

from kernmill_solver.common.messages import quote_values
from kernmill_solver.common.types import Matrix
from kernmill_solver.kernels.bank import KernelBank, KernelRequest, build_bank
from kernmill_solver.kernels.cpu.fingerprints import hash_rows
from kernmill_solver.kernels.cpu.kernel_set import KernelSet
from kernmill_solver.model.features import FeaturePipeline
from kernmill_solver.spec import KernelSpec, Normalize, as_list
from kernmill_solver.targets.spec_errors import make_spec_error
from kernmill_solver.training_data.resolved_job import ResolvedJob
from kernmill_solver.training_data.views import require_columns

# Enough to hold the winner of the refinement stage until the final fit.
_MAX_CACHED_BANKS = 4


def check_scale_columns(job: ResolvedJob) -> None:
    """Raise an `InputError` if `scales` names an unknown column, or scales a non-feature."""
    features = set(job.feature_names)
    for index, kernel in enumerate(job.spec.kernels or []):
        if isinstance(kernel.scales, dict):
            field = f"kernels[{index}].scales"
            require_columns(job.data.table, list(kernel.scales), field)
            unused = [
                name for name, scale in kernel.scales.items() if scale and name not in features
            ]
            if unused:
                message = (
                    f"{quote_values(unused)} is not a feature of any kernel. Remove its scale."
                )
                raise make_spec_error(field, message)


class KernelBuilder:
    """Builds kernels on one encoded matrix.

    Recent banks are memoized, because normalizing a kernel combination can take as long as a fit.

    Parameters
    ----------
    job : ResolvedJob
    features : FeaturePipeline
        The fitted encoding that produced `X`.
    X : ndarray or sparse matrix of shape (n_rows, n_columns)
    gram_indices : ndarray of shape (n_rows,)
        Each row's index among the rows that `features` was fitted on, which is the offset of its
        column in a precomputed Gram matrix.
    """

    def __init__(
        self, job: ResolvedJob, features: FeaturePipeline, X: Matrix, gram_indices: np.ndarray
    ) -> None:
        self.features = features
        self.X = X
        self._job = job
        self._gram_indices = gram_indices
        self._recent_banks: list[tuple[list[KernelSpec], Normalize, KernelBank]] = []
        self._row_hashes: np.ndarray | None = None

    def select_rows(self, rows: np.ndarray) -> "KernelBuilder":
        return KernelBuilder(self._job, self.features, self.X[rows], self._gram_indices[rows])

    def build_bank(self, kernels: list[KernelSpec], normalize: Normalize) -> KernelBank:
        """Expand `kernels`, and compute their default gammas and normalization factors."""
        for cached_kernels, cached_normalize, bank in self._recent_banks:
            # Lists are compared by identity, because they can have 100,000 entries.
            if cached_kernels is kernels and cached_normalize == normalize:
                return bank
        bank = build_bank(self.X, [self._build_request(kernel) for kernel in kernels], normalize)
        self._recent_banks = [(kernels, normalize, bank), *self._recent_banks][:_MAX_CACHED_BANKS]
        return bank

    def build_kernel_set(self, kernels: list[KernelSpec], normalize: Normalize) -> KernelSet:
        """Return `kernels` on the rows of `X`, in the form that the solver takes."""
        return KernelSet(self.X, self.build_bank(kernels, normalize), self.get_row_hashes)

    def get_row_hashes(self, compact_matrix: Matrix | None = None) -> np.ndarray:
        """Return the memoized row hashes. `compact_matrix` is `X` in a faster format."""
        if self._row_hashes is None:
            self._row_hashes = hash_rows(self.X if compact_matrix is None else compact_matrix)
        return self._row_hashes

    def _build_request(self, kernel: KernelSpec) -> KernelRequest:
        parameters: dict[str, Any] = {
            name: as_list(value) for name, value in kernel.parameters.items()
        }
        if "gamma" in parameters:
            gammas = parameters["gamma"]
            parameters["gamma"] = [None if gamma == "scale" else gamma for gamma in gammas]
        return KernelRequest(
            kernel.family,
            self._resolve_column_sets(kernel),
            scales=self._resolve_scales(kernel),
            weight=kernel.weight or 1.0,
            **parameters,
        )

    def _resolve_scales(self, kernel: KernelSpec) -> np.ndarray | None:
        """Return the scale of each column of `X`. Scales that are yet to be learned are all 1."""
        if not isinstance(kernel.scales, dict):
            return None
        encoder = self.features.encoder
        assert encoder is not None
        scales = np.ones(self.X.shape[1])
        scales[: self.features.encoded_width] = [
            kernel.scales.get(name, 1.0) for name in encoder.source_features
        ]
        return scales

    def _resolve_column_sets(self, kernel: KernelSpec) -> list[np.ndarray] | None:
        """Return the sets of column indices that `kernel` applies to, or None for all of `X`."""
        features, job = self.features, self._job
        if kernel.type == "precomputed":
            return [
                features.get_gram_offset(kernel.dataset or job.spec.dataset) + self._gram_indices
            ]
        assert features.encoder is not None
        if kernel.columns == "all":
            return [np.arange(features.encoded_width)] if features.gram_columns else None
        if kernel.columns == "each":
            return [features.encoder.get_output_indices([name]) for name in job.feature_names]
        columns = kernel.columns
        names = job.views[columns] if isinstance(columns, str) else dict.fromkeys(columns)
        return [features.encoder.get_output_indices(names)]
