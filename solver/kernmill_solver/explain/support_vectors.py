"""Decodes support vectors to training rows, and measures their influence on scores."""

from functools import cached_property
from typing import Any

import numpy as np

from kernmill_solver.common.types import Matrix
from kernmill_solver.explain.columns import ColumnDecoder
from kernmill_solver.explain.kernel_products import GroupedKernelProducts
from kernmill_solver.model.explanation_data import ExplanationData, find_classes_by_sign
from kernmill_solver.model.predictor import Predictor
from kernmill_solver.tables.matrix import to_dense

_MAX_BATCH_CELLS = 2**22


def compute_similarities(kernel: GroupedKernelProducts, X: Matrix) -> np.ndarray:
    """Return the kernel values of `X` with the support vectors, less the minimum of each row.

    The stump and perceptron kernels are negative, and largest in magnitude for distant rows. The
    shift makes the nearest rows the largest, and cancels if the coefficients sum to zero.
    """
    values = kernel.compute_kernel_values(X)
    return values - values.min(axis=1, keepdims=True) if values.size else values


class SupportVectorExplainer:
    """A model's support vectors.

    Parameters
    ----------
    predictor : Predictor
    decoder : ColumnDecoder
    data : ExplanationData
    """

    def __init__(self, predictor: Predictor, decoder: ColumnDecoder, data: ExplanationData) -> None:
        self._machine = predictor.machine
        self._n_classes = predictor.decision.n_classes
        self._decoder = decoder
        self._row_numbers = data.support_row_numbers
        self._stored_classes = data.support_classes

    def compute_influences(self, sample: Matrix | None) -> np.ndarray:
        """Return each one's mean absolute term in the scores of `sample`, or else coefficient."""
        machine = self._machine
        magnitudes = abs(machine.coefficients).sum(axis=0) / max(1, self._n_classes - 1)
        if sample is None:
            return magnitudes
        kernel = GroupedKernelProducts.from_machine(machine)
        n_rows = sample.shape[0]
        batch_size = max(1, _MAX_BATCH_CELLS // max(1, machine.n_support))
        totals = np.zeros(machine.n_support)
        for start in range(0, n_rows, batch_size):
            totals += compute_similarities(kernel, sample[start : start + batch_size]).sum(axis=0)
        return magnitudes * totals / n_rows

    def to_records(
        self, indices: np.ndarray, influences: np.ndarray, labels: np.ndarray
    ) -> list[list[dict[str, Any]]]:
        """Return a list of records for each row of `indices`, in which −1 is padding."""
        label_list = labels.tolist()
        distinct_indices = np.unique(indices[indices >= 0]).tolist()
        records = {index: self._build_record(index, label_list) for index in distinct_indices}
        return [
            [
                records[index] | {"influence": influence}
                for index, influence in zip(row_indices, row_influences, strict=True)
                if index >= 0
            ]
            for row_indices, row_influences in zip(
                indices.tolist(), influences.tolist(), strict=True
            )
        ]

    def _build_record(self, index: int, labels: list[Any]) -> dict[str, Any]:
        row = to_dense(self._machine.support[index : index + 1])[0]
        return {
            "row": None if self._row_numbers is None else int(self._row_numbers[index]),
            "label": labels[self._class_indices[index]] if self._n_classes else None,
            "values": self._decoder.decode_row(row, self._is_column_stored),
        }

    @cached_property
    def _class_indices(self) -> np.ndarray:
        """The class of each support vector."""
        if self._stored_classes is not None:
            return self._stored_classes
        return find_classes_by_sign(self._machine.coefficients)

    @cached_property
    def _is_column_stored(self) -> np.ndarray:
        """With a precomputed kernel, a machine stores only the columns that its kernels read."""
        if self._machine.has_precomputed_kernel:
            return self._machine.find_used_columns()
        return np.ones(self._machine.n_features, bool)
