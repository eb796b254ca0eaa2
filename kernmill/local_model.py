"""Loads an exported model file, to predict and explain in this process."""

from functools import cached_property
from os import PathLike, fspath
from typing import IO, Any, BinaryIO, NamedTuple, cast

import numpy as np

from kernmill.client.payloads import is_data_frame
from kernmill.explaining import ExplanationMixin
from kernmill_solver.evaluation.monitoring import evaluate_model
from kernmill_solver.evaluation.permutation_importance import compute_permutation_importance
from kernmill_solver.explain.explainer import Document, Explainer
from kernmill_solver.model.model import Model
from kernmill_solver.readers import (
    ReadOptions,
    read_array,
    read_columns,
    read_dataframe,
    read_json_rows,
    read_table,
)
from kernmill_solver.tables import Table


class IntervalPrediction(NamedTuple):
    """A regression's `Prediction`, with `intervals` of shape (n_rows, 2)."""

    predictions: np.ndarray
    scores: np.ndarray
    probabilities: None
    warnings: list[str]
    intervals: np.ndarray


class LocalModel(Model, ExplanationMixin):
    """The model that `kernmill.load` returns. It adds file input, explanations and ONNX export.

    Attributes
    ----------
    classes : list or None
        The sorted labels of a classifier.
    columns : list of str
        The columns of a row to predict, in order.
    """

    @cached_property
    def explainer(self) -> Explainer:
        return Explainer(self)

    def predict(self, table: Any, *, coverage: float | None = None, **options: Any) -> Any:
        """Predict some rows.

        Parameters
        ----------
        table : path, list of rows, array, data frame, or dict of columns
        coverage : float, optional
            For regression, the fraction of rows that `intervals` should cover.
        **options
            How to read a file, as for an upload.

        Returns
        -------
        Prediction or IntervalPrediction
            With `predictions`, `scores`, `probabilities`, `warnings`, and any `intervals`.
        """
        prediction = super().predict(self._read_input(table, **options))
        if coverage is None:
            return prediction
        intervals = self.compute_intervals(prediction.predictions, coverage)
        return IntervalPrediction(
            prediction.predictions, prediction.scores, None, prediction.warnings, intervals
        )

    def importances(
        self, held_out: Any = None, *, metric: str | None = None, repeats: int = 3, **options: Any
    ) -> Document:
        """Rank the features, most important first.

        Parameters
        ----------
        held_out : optional
            Rows with the target, in any form that `predict` takes, on which to measure permutation
            importance. By default, the model's own importances are returned.
        metric : str, optional
            The metric whose deterioration is measured.
        repeats : int, default=3
            The number of permutations of each feature.
        **options
            How to read a file, as for an upload.

        Returns
        -------
        dict
            `items` holds the features, and `method` names the measure.
        """
        if held_out is None:
            return super().importances()
        measured = compute_permutation_importance(
            self, self._read_input(held_out, **options), metric, repeats
        )
        return self.explainer.rank_features(measured)

    def evaluate(self, data: Any, **options: Any) -> Document:
        """Score the model on new rows, and measure each column's drift since training.

        Parameters
        ----------
        data : object
            Rows with or without the target, in any form that `predict` takes.
        **options
            How to read a file, as for an upload.

        Returns
        -------
        dict
            `metrics`, `training_metrics`, `change`, `drift` and `warnings`.
        """
        return evaluate_model(self, self._read_input(data, **options))

    def to_onnx(self, coverage: float | None = None) -> bytes:
        """Return the content of an ONNX file that holds the model and its preprocessing.

        For regression, `coverage` adds the output `intervals`.
        """
        from kernmill_solver.onnx_export.export import export_to_onnx  # Importing onnx is slow.

        return export_to_onnx(self, coverage)

    def _get_explainer(self) -> Explainer:
        return self.explainer

    def _read_input(self, data: Any, **options: Any) -> Table:
        if isinstance(data, Table):
            return data
        if isinstance(data, str | PathLike):
            read_options = ReadOptions(**options)
            return read_table(data, name=fspath(data), options=read_options, schema=self.schema)
        if isinstance(data, list | tuple):
            return read_json_rows(data, self.schema)
        if isinstance(data, dict):
            return read_columns(data, self.schema)
        if is_data_frame(data):
            return read_dataframe(data, self.schema)
        return read_array(data, self.schema)


def load(file: str | PathLike[str] | IO[bytes]) -> LocalModel:
    """Read a model file. It holds only arrays and JSON, so loading it executes no code from it.

    Parameters
    ----------
    file : path or binary file

    Returns
    -------
    LocalModel

    Raises
    ------
    InputError
        If the file is corrupt, or has a format newer than this release reads.
    """
    if isinstance(file, str | PathLike):
        with open(file, "rb") as stream:
            return LocalModel.load(stream)
    return LocalModel.load(cast(BinaryIO, file))
