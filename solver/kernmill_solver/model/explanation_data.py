"""The training data that a model keeps for explanations. Files of release 0.1 have none."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.types import Matrix
from kernmill_solver.kernels.normalization import sample_row_indices
from kernmill_solver.model.arrays import ArrayReader, check_array, convert_matrix_to_arrays
from kernmill_solver.model.decision import get_class_pairs
from kernmill_solver.model.features import FeaturePipeline
from kernmill_solver.model.machine import KernelMachine
from kernmill_solver.optimize.solution import DualSolution
from kernmill_solver.tables.matrix import to_dense

_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 100, 2048
_TARGET_SAMPLE_VALUES = 2**17
_ROW_NUMBER_LIMIT = 2**62


@dataclass(frozen=True)
class PermutationImportance:
    """The effect of permuting each feature among held-out rows.

    Attributes
    ----------
    metric : str
    rows : int
        The number of held-out rows.
    values : ndarray of shape (n_features, 4)
        The deterioration of `metric`, the lower and upper bounds of its confidence interval, and
        the mean absolute change of a score.
    views : PermutationImportance, optional
        The same for each view, if both were measured on a stored model.
    """

    metric: str
    row_count: int
    values: np.ndarray
    views: "PermutationImportance | None" = None

    @property
    def is_significant(self) -> np.ndarray:
        """Whether each deterioration exceeds 1.5 half-widths of its interval.

        Folds share training rows, so a pooled score can have twice the variance of its interval.
        """
        drops, lower_bounds = self.values[:, 0], self.values[:, 1]
        return drops > 1.5 * (drops - lower_bounds)


@dataclass(frozen=True)
class ExplanationData:
    """What explanations need beyond the predictor. Row numbers count from 1 in the dataset.

    Attributes
    ----------
    sample : ndarray or csr_array of shape (n_sampled, n_columns), or None
        Encoded training rows.
    sample_row_numbers : ndarray of shape (n_sampled,) or None
    support_row_numbers : ndarray of shape (n_support,) or None
    permutation_importance : PermutationImportance or None
    support_classes : ndarray of shape (n_support,) or None
        The class of each support vector. None if its coefficients' signs give it, as they do
        unless the fit is restricted to centers.
    views : dict of str to list of int
        The indices of each view's features. Empty unless the job had two views or more.
    view_importance : PermutationImportance or None
        A row for each of `views`, whose columns are permuted together.
    """

    sample: Matrix | None = None
    sample_row_numbers: np.ndarray | None = None
    support_row_numbers: np.ndarray | None = None
    permutation_importance: PermutationImportance | None = None
    support_classes: np.ndarray | None = None
    views: dict[str, list[int]] = field(default_factory=dict)
    view_importance: PermutationImportance | None = None

    @classmethod
    def from_solution(
        cls,
        X: Matrix,
        row_numbers: np.ndarray,
        solution: DualSolution,
        importance: PermutationImportance | None,
    ) -> Self:
        """Sample the encoded training rows `X`, which have the given `row_numbers`."""
        indices = _select_sample_indices(X, _MAX_SAMPLE_ROWS)
        support_numbers, classes = row_numbers[solution.support], _find_support_classes(solution)
        return cls(X[indices], row_numbers[indices], support_numbers, importance, classes)

    @property
    def nbytes(self) -> int:
        arrays: list[Any] = [self.sample, self.sample_row_numbers, self.support_row_numbers]
        arrays.append(self.support_classes)
        if self.permutation_importance:
            arrays.append(self.permutation_importance.values)
        arrays = [array for array in arrays if array is not None]
        return sum((12 if sparse.issparse(array) else 8) * array.size for array in arrays)

    def to_header(self) -> dict[str, Any]:
        """Return the fields that go in the JSON header of a model file."""
        header = {"permutations": _describe_importance(self.permutation_importance)}
        if not self.views:
            return header
        view_permutations = _describe_importance(self.view_importance)
        return header | {"views": self.views, "view_permutations": view_permutations}

    def to_arrays(self, machine: KernelMachine) -> dict[str, np.ndarray]:
        """Return the arrays to store, without the sampled rows that `machine` already holds."""
        if self.sample is None or self.support_row_numbers is None:
            return {}
        arrays = {"support_rows": self.support_row_numbers}
        if self.support_classes is not None:
            arrays["support_classes"] = self.support_classes
        stored_sample = self.sample
        # With a precomputed kernel, the machine holds only some columns of each support vector.
        if self.sample_row_numbers is not None and not machine.has_precomputed_kernel:
            arrays["sample_rows"] = self.sample_row_numbers
            is_support = np.isin(self.sample_row_numbers, self.support_row_numbers)
            stored_sample = stored_sample[np.flatnonzero(~is_support)]
        arrays |= convert_matrix_to_arrays("sample", stored_sample)
        if self.permutation_importance:
            arrays["permutations"] = self.permutation_importance.values
        if self.view_importance:
            arrays["view_permutations"] = self.view_importance.values
        return arrays

    @classmethod
    def from_arrays(
        cls,
        header: dict[str, Any],
        arrays: dict[str, np.ndarray],
        machine: KernelMachine,
        features: FeaturePipeline,
    ) -> Self:
        """Invert `to_header` and `to_arrays`, validating both against the rest of the model."""
        if not arrays:
            return cls()
        reader = ArrayReader(arrays)
        sample = reader.read_matrix("sample", machine.n_features)
        support_numbers = reader.read_integers("support_rows", _ROW_NUMBER_LIMIT, machine.n_support)
        sample_numbers = None
        if "sample_rows" in arrays:
            sample_numbers = reader.read_integers("sample_rows", _ROW_NUMBER_LIMIT)
            sample = _restore_sample(sample, sample_numbers, machine.support, support_numbers)
        if not 0 < sample.shape[0] <= _MAX_SAMPLE_ROWS:
            raise InputError(f"its sample must have from 1 to {_MAX_SAMPLE_ROWS} rows")
        n_features, views = len(features.column_names), header.get("views", {})
        for indices in views.values():
            is_valid = all(type(index) is int and 0 <= index < n_features for index in indices)
            check_array(is_valid, "views")
        importance = _read_importance(header, reader, "permutations", n_features)
        view_importance = _read_importance(header, reader, "view_permutations", len(views))
        classes = None
        if "support_classes" in arrays:
            n_classes = _count_classes(machine.n_problems)
            classes = reader.read_integers("support_classes", n_classes, machine.n_support)
        return cls(
            sample, sample_numbers, support_numbers, importance, classes, views, view_importance
        )


def _describe_importance(importance: PermutationImportance | None) -> dict[str, Any] | None:
    return {"metric": importance.metric, "rows": importance.row_count} if importance else None


def _read_importance(
    header: dict[str, Any], reader: ArrayReader, key: str, length: int
) -> PermutationImportance | None:
    if not header.get(key):
        return None
    metric, row_count = str(header[key]["metric"])[:40], int(header[key]["rows"])
    values = reader.read_floats(key, 4, ndim=2)
    if len(values) != length or not 0 < row_count < _ROW_NUMBER_LIMIT:
        raise InputError("its importances are inconsistent with its columns")
    return PermutationImportance(metric, row_count, values)


def find_classes_by_sign(values: sparse.csr_array) -> np.ndarray:
    """Return each column's class, given one-vs-one `values` that are positive for the second."""
    entries = values.tocoo()
    first_classes, second_classes = get_class_pairs(_count_classes(values.shape[0]))
    classes = np.zeros(values.shape[1], np.int64)
    classes[entries.col] = np.where(
        entries.data > 0, second_classes[entries.row], first_classes[entries.row]
    )
    return classes


def _count_classes(n_problems: int) -> int:
    return math.isqrt(2 * n_problems) + 1


def _find_support_classes(solution: DualSolution) -> np.ndarray | None:
    """Return the support vectors' classes, if a coefficient's sign differs from its ±1 target."""
    targets = solution.batch.stacked.targets
    if (np.abs(targets) != 1).any() or (solution.beta * targets >= 0).all():
        return None
    signs = targets * (solution.beta != 0)
    return find_classes_by_sign(solution.batch.to_coefficient_matrix(signs, solution.support))


def _restore_sample(
    stored_sample: Matrix, sample_numbers: np.ndarray, support: Matrix, support_numbers: np.ndarray
) -> Matrix:
    """Insert the sampled rows that are support vectors into `stored_sample`."""
    n_rows = len(sample_numbers)
    _, sample_indices, support_indices = np.intersect1d(
        sample_numbers, support_numbers, return_indices=True
    )
    restored_count = stored_sample.shape[0] + len(support_indices)
    check_array(restored_count == n_rows <= _MAX_SAMPLE_ROWS, "sample_rows")
    stored_indices = np.delete(np.arange(n_rows), sample_indices)
    order = np.argsort(np.concatenate([sample_indices, stored_indices]))
    support = support[support_indices]
    if isinstance(stored_sample, np.ndarray):
        return np.concatenate([to_dense(support), stored_sample])[order]
    return sparse.vstack([sparse.csr_array(support), stored_sample], format="csr")[order]


def _select_sample_indices(X: Matrix, max_rows: int) -> np.ndarray:
    n_rows = _TARGET_SAMPLE_VALUES * X.shape[0] // max(1, X.size)
    return sample_row_indices(X.shape[0], min(max_rows, max(_MIN_SAMPLE_ROWS, n_rows)))


def draw_sample(X: Matrix, max_rows: int = _MAX_SAMPLE_ROWS) -> Matrix:
    """Return a deterministic sample of about a megabyte of the rows of `X`."""
    indices = _select_sample_indices(X, max_rows)
    return X if len(indices) == X.shape[0] else X[indices]
