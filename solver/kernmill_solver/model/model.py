"""A trained model, which predicts without its dataset and is saved as one file."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from kernmill_solver.common.errors import InputError
from kernmill_solver.model.archive import make_corrupt_file_error, read_archive, write_archive
from kernmill_solver.model.catalog import KernelCatalog
from kernmill_solver.model.decision import (
    DecisionRule,
    EncodedPrediction,
    LogLink,
    check_finite_scores,
)
from kernmill_solver.model.explanation_data import ExplanationData
from kernmill_solver.model.features import FeaturePipeline
from kernmill_solver.model.input_ranges import InputRanges
from kernmill_solver.model.intervals import ConformalIntervals
from kernmill_solver.model.machine import KernelMachine
from kernmill_solver.model.metadata import ModelMetadata
from kernmill_solver.model.predictor import Predictor
from kernmill_solver.preprocessing.base import add_prefix, select_by_prefix
from kernmill_solver.preprocessing.encoder import Encoder
from kernmill_solver.readers import read_array, read_json_rows
from kernmill_solver.spec import MAX_CLASSES
from kernmill_solver.tables import Schema, Table
from kernmill_solver.targets.positive_class import find_positive_index

MAX_BATCH_CELLS = 2**23
MAX_WARNINGS = 20
_BYTES_PER_PYTHON_OBJECT = 200


class Prediction(NamedTuple):
    """The result of predicting some rows.

    Attributes
    ----------
    predictions : ndarray of shape (n_rows,)
        Labels, or values for regression.
    scores : ndarray of shape (n_rows,) or (n_rows, n_classes)
        Two-dimensional for three or more classes.
    probabilities : ndarray of shape (n_rows, n_classes) or None
        None unless the model is a calibrated classifier.
    warnings : list of str
    """

    predictions: np.ndarray
    scores: np.ndarray
    probabilities: np.ndarray | None
    warnings: list[str]


class Model:
    """A trained model, with its preprocessing and the description of its training.

    Parameters
    ----------
    metadata : ModelMetadata
    schema : Schema
        The columns and types with which input is read.
    predictor : Predictor
    catalog : KernelCatalog
    held_out_predictions : dict of str to ndarray
        The evaluation's predictions, by column. Empty if the model was not evaluated.
    row_hashes, id_hashes : ndarray of uint64
        Hashes of the encoded training rows and of their ids, for leakage checks.
    explanation_data : ExplanationData
    input_ranges : InputRanges, optional
        Without it, predictions do not warn of values outside the training range.

    Attributes
    ----------
    spec : JobSpec
    task : {"classification", "regression", "one_class"}
    classes : list or None
        The sorted labels of a classifier.
    labels : ndarray
        The label of each index that `predict_encoded` can return.
    threshold : float or None
        The probability of the second of two classes above which it is predicted.
    positive_index : int
        With two classes, the index of `positive_class`.
    """

    def __init__(
        self,
        metadata: ModelMetadata,
        schema: Schema,
        predictor: Predictor,
        catalog: KernelCatalog,
        held_out_predictions: dict[str, np.ndarray],
        row_hashes: np.ndarray,
        id_hashes: np.ndarray,
        explanation_data: ExplanationData,
        input_ranges: InputRanges | None = None,
    ) -> None:
        self.metadata = metadata
        self.schema = schema
        self.predictor = predictor
        self.catalog = catalog
        self.held_out_predictions = held_out_predictions
        self.row_hashes = row_hashes
        self.id_hashes = id_hashes
        self.explanation_data = explanation_data
        self.input_ranges = input_ranges
        self.spec = metadata.spec
        self.task = predictor.decision.task
        self.threshold = predictor.decision.threshold
        labels: list[Any] = metadata.labels
        self.classes = labels if self.task == "classification" else None
        self.positive_index = find_positive_index(self.spec, labels)
        self.labels = np.array(labels, object if labels and isinstance(labels[0], str) else None)
        self._batch_size = max(1, MAX_BATCH_CELLS // predictor.features.width)

    @property
    def columns(self) -> list[str]:
        """The columns of a row to predict, in order."""
        return self.schema.inputs.names

    @property
    def positive_class(self) -> Any:
        """The one of two classes that precision, recall and F1 refer to, or else None."""
        return (
            self.classes[self.positive_index] if self.classes and len(self.classes) == 2 else None
        )

    @property
    def decision_threshold(self) -> float | None:
        """The probability of `positive_class` above which it is predicted."""
        if self.threshold is None or self.positive_index == 1:
            return self.threshold
        return 1 - self.threshold

    @property
    def n_kernels(self) -> int:
        return len(self.catalog)

    @property
    def nbytes(self) -> int:
        """An estimate of the model's memory use."""
        components: list[Any] = [
            self.predictor.machine,
            *self.catalog.arrays.values(),
            *self.held_out_predictions.values(),
            self.row_hashes,
            self.id_hashes,
            self.explanation_data,
        ]
        object_count = (
            len(self.schema.names)
            + len(self.metadata.scored_ids)
            + len(self.catalog.kernels)
            + len(self.metadata.leaderboard)
            + self.predictor.features.width
        )
        array_bytes = sum(component.nbytes for component in components)
        return array_bytes + _BYTES_PER_PYTHON_OBJECT * object_count

    def predict(self, table: Table, *, strict_ranges: bool = False) -> Prediction:
        """Predict `table`, which must have been read with `schema` or converted to it."""
        encoded, warnings = self.predict_encoded(table, strict_ranges=strict_ranges)
        has_labels = self.task != "regression"
        predictions = self.labels.take(encoded.predicted) if has_labels else encoded.predicted
        return Prediction(predictions, encoded.scores, encoded.probabilities, warnings)

    def get_intervals(self, coverage: float) -> ConformalIntervals:
        """Return the calibrated intervals. Raise `InputError` if there are none for `coverage`."""
        intervals = self.predictor.decision.intervals
        if intervals is not None:
            intervals.check_coverage(coverage)
            return intervals
        if self.task != "regression":
            reason = f"intervals are for regression, and the task is {self.task}."
        elif self.spec.intervals:
            reason = "this model has no intervals, because it had too few rows to hold any out."
        else:
            reason = "this model has no intervals. Train it again with `intervals` set to true."
        raise InputError(f"coverage: {reason}", "invalid_request", "coverage")

    def compute_intervals(self, predictions: np.ndarray, coverage: float) -> np.ndarray:
        """Return [lower, upper] for each of this model's `predictions`, of shape (n_rows, 2)."""
        return self.get_intervals(coverage).compute_bounds(predictions, coverage)

    def predict_rows(
        self, rows: Sequence[Any], first: int = 0, *, strict_ranges: bool = False
    ) -> Prediction:
        """Predict rows of Python values.

        Parameters
        ----------
        rows : sequence of list or dict
            Each has its values in the order of `columns`, or by column name.
        first : int, default=0
            The index that a parsing error reports for `rows[0]`.
        strict_ranges : bool, default=False
            Whether one out-of-range value causes a warning, regardless of the number of rows.

        Returns
        -------
        Prediction
        """
        return self.predict(read_json_rows(rows, self.schema, first), strict_ranges=strict_ranges)

    def predict_array(self, X: Any) -> Prediction:
        """Predict a dense or sparse numeric matrix of shape (n_rows, len(columns))."""
        return self.predict(read_array(X, self.schema))

    def predict_encoded(
        self, table: Table, *, strict_ranges: bool = False
    ) -> tuple[EncodedPrediction, list[str]]:
        """Return the predictions for `table` as indices into `labels`, and any warnings."""
        predictor, batch_size = self.predictor, self._batch_size
        encoder, input_warnings = predictor.features.encoder, table.warnings
        if self.input_ranges:
            input_warnings = input_warnings + self.input_ranges.check_table(table, strict_ranges)
        if table.n_rows <= batch_size or (encoder and encoder.is_sparse):
            X, warnings = predictor.features.transform(table)
            prediction = predictor.predict_encoded(X)
            check_finite_scores(prediction.scores)
            return prediction, input_warnings + warnings
        batches, warnings = [], list(input_warnings)
        for start in range(0, table.n_rows, batch_size):
            batch = table.take(slice(start, start + batch_size))
            X, batch_warnings = predictor.features.transform(batch)
            prediction = predictor.predict_encoded(X)
            check_finite_scores(prediction.scores, start)
            batches.append(prediction)
            warnings += batch_warnings
        return EncodedPrediction.concatenate(batches), list(dict.fromkeys(warnings))[:MAX_WARNINGS]

    def describe(self) -> dict[str, Any]:
        """Return the description that `GET /v1/models/{model}` gives."""
        metadata = self.metadata
        spec = self.spec.model_dump(exclude={"kernels"})
        n_support = self.predictor.machine.n_support
        intervals = self.predictor.decision.intervals
        return {
            "task": self.task,
            "classes": self.classes,
            "threshold": self.threshold,
            "positive_class": self.positive_class,
            "decision_threshold": self.decision_threshold,
            "max_coverage": intervals.max_coverage if intervals else None,
            "columns": self.columns,
            "spec": spec
            | {"kernels": [kernel.to_resolved_json() for kernel in self.catalog.kernels]},
            "solution": metadata.solution.to_json() | {"support_vectors": n_support},
            "n_kernels": self.n_kernels,
            "metrics": metadata.metrics,
            "leaderboard": metadata.leaderboard,
            "warnings": metadata.warnings,
            "version": metadata.version,
        }

    def kernel_weights(self, start: int = 0, stop: int | None = None) -> list[dict[str, Any]]:
        """Describe the kernels from rank `start` up to `stop`, in decreasing order of weight."""
        indices = self.catalog.indices_by_weight[start:stop]
        return [self.catalog.describe_kernel(index) for index in indices]

    def out_of_fold(self) -> dict[str, list[Any]] | None:
        """Return the held-out predictions by column, or None if the model was not evaluated.

        An actual label that is absent from the training data is None.
        """
        if not self.held_out_predictions:
            return None
        columns = {name: values.tolist() for name, values in self.held_out_predictions.items()}
        if self.task != "regression":
            labels = [*self.metadata.labels, None]
            for name in ("actual", "predicted"):
                columns[name] = [labels[index] for index in columns[name]]
        if self.metadata.scored_ids:
            columns["id"] = self.metadata.scored_ids
        return columns

    def save(self, file: BinaryIO) -> None:
        """Write the model to the binary `file`. docs/export.md lists the data that this holds."""
        features, machine = self.predictor.features, self.predictor.machine
        decision = self.predictor.decision
        header = {
            **self.metadata.to_header(),
            "schema": self._redact_schema().to_json(),
            "grams": features.gram_columns,
            "slope": decision.slope,
            "intercept": decision.intercept,
            "cutoff": decision.cutoff,
            "log_link": asdict(decision.log_link) if decision.log_link else None,
            **self.explanation_data.to_header(),
        }
        arrays = {
            **add_prefix("encoder", features.encoder.to_arrays() if features.encoder else {}),
            **add_prefix("machine", machine.to_arrays()),
            **add_prefix("catalog", self.catalog.arrays),
            **add_prefix("out_of_fold", self.held_out_predictions),
            **add_prefix("evidence", self.explanation_data.to_arrays(machine)),
            **add_prefix("ranges", self.input_ranges.to_arrays() if self.input_ranges else {}),
            **add_prefix("intervals", decision.intervals.to_arrays() if decision.intervals else {}),
            "row_hashes": self.row_hashes,
            "id_hashes": self.id_hashes,
        }
        write_archive(file, header, arrays)

    def _redact_schema(self) -> Schema:
        """Return `schema` without the missing-value markers of unused columns: they are data."""
        schema, spec = self.schema, self.spec
        # Evaluating the model on another dataset reads these columns too.
        unused = schema.optional - {schema.target, spec.weight, spec.group, spec.id, spec.time}
        column_types = {
            name: replace(column_type, na_values=()) if name in unused else column_type
            for name, column_type in schema.column_types.items()
        }
        return replace(schema, column_types=column_types)

    @classmethod
    def load(cls, file: BinaryIO) -> Self:
        """Read a model file of any release. Raise `InputError` if `file` is invalid."""
        header, arrays = read_archive(file)
        try:
            model = cls._from_archive(header, arrays)
            model._check_consistency()
        except InputError as error:
            raise make_corrupt_file_error(str(error)) from error
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            reason = f"a field is missing or malformed ({type(error).__name__})"
            raise make_corrupt_file_error(reason) from error
        return model

    @classmethod
    def _from_archive(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        metadata = ModelMetadata.model_validate(header)
        spec = metadata.spec
        has_metric = spec.task == "one_class" or spec.search.metric is not None
        if spec.task is None or spec.kernels is None or not has_metric:
            raise InputError("its spec lacks `task`, `kernels` or `search.metric`")
        encoder_arrays = select_by_prefix("encoder", arrays)
        encoder = Encoder.from_arrays(encoder_arrays) if encoder_arrays else None
        features = FeaturePipeline(encoder, header["grams"])
        n_classes = len(metadata.labels) if spec.task == "classification" else 0
        slope = None if header["slope"] is None else float(header["slope"])
        log_link = LogLink(**header["log_link"]) if header.get("log_link") else None
        intervals = None
        if interval_arrays := select_by_prefix("intervals", arrays):
            log_offset = log_link.offset if log_link else None
            intervals = ConformalIntervals.from_arrays(interval_arrays, log_offset)
        intercept, cutoff = float(header["intercept"]), float(header.get("cutoff", 0))
        decision = DecisionRule(spec.task, n_classes, slope, intercept, log_link, cutoff, intervals)
        machine = KernelMachine.from_arrays(select_by_prefix("machine", arrays))
        explanation_arrays = select_by_prefix("evidence", arrays)
        schema, range_arrays = (
            Schema.from_json(header["schema"]),
            select_by_prefix("ranges", arrays),
        )
        return cls(
            metadata,
            schema,
            Predictor(features, machine, decision),
            KernelCatalog(
                spec.kernels, features.encoded_names, select_by_prefix("catalog", arrays)
            ),
            select_by_prefix("out_of_fold", arrays),
            arrays["row_hashes"],
            arrays["id_hashes"],
            ExplanationData.from_arrays(header, explanation_arrays, machine, features),
            InputRanges.from_arrays(range_arrays, schema) if range_arrays else None,
        )

    def _check_consistency(self) -> None:
        """Raise `InputError` naming the first component that is inconsistent with the others."""
        features, machine = self.predictor.features, self.predictor.machine
        decision, labels = self.predictor.decision, self.metadata.labels
        label_counts = {
            "classification": range(2, MAX_CLASSES + 1),
            "one_class": [2],
            "regression": [0],
        }
        if decision.slope is None:
            is_calibration_valid = not self.spec.probability
        else:
            is_finite = 0 < decision.slope < np.inf and abs(decision.intercept) < np.inf
            is_calibration_valid = bool(self.spec.probability) and is_finite
        checks = {
            "labels": len(labels) in label_counts[self.task] and len(set(labels)) == len(labels),
            "probabilities": is_calibration_valid,
            "threshold and positive class": self.positive_index < 2
            and (
                abs(decision.cutoff) < np.inf if decision.n_classes == 2 else decision.cutoff == 0
            ),
            "intervals": decision.intervals is None or self.task == "regression",
            "log link and task": decision.log_link is None or self.task == "regression",
            "columns": features.is_compatible(self.schema) and machine.n_features == features.width,
            "outputs": machine.n_problems == decision.n_problems,
            "kernels": self.catalog.is_consistent()
            and machine.has_consistent_kernels(features.encoded_width),
            "hashes": all(
                hashes.ndim == 1 and hashes.dtype == np.uint64
                for hashes in (self.row_hashes, self.id_hashes)
            ),
            "held-out predictions": self._has_valid_held_out_predictions(),
        }
        for component, is_valid in checks.items():
            if not is_valid:
                raise InputError(f"its {component} are inconsistent with the rest of the model")

    def _has_valid_held_out_predictions(self) -> bool:
        columns, id_count = self.held_out_predictions, len(self.metadata.scored_ids)
        if not columns:
            return id_count == 0
        n_rows, n_classes = len(columns["row"]), len(self.classes or [])
        expected_shapes: dict[str, tuple[int, ...]] = {
            "row": (n_rows,),
            "fold": (n_rows,),
            "actual": (n_rows,),
            "predicted": (n_rows,),
            "score": (n_rows, n_classes) if n_classes > 2 else (n_rows,),
        }
        if "probabilities" in columns:
            expected_shapes["probabilities"] = (n_rows, n_classes)
        if not n_rows or id_count not in (0, n_rows):
            return False
        if {name: values.shape for name, values in columns.items()} != expected_shapes:
            return False
        for name, values in columns.items():
            if name == "probabilities":
                is_valid = values.dtype == float and 0 <= values.min() <= values.max() <= 1
            elif name in ("actual", "predicted") and self.task != "regression":
                is_valid = values.dtype.kind == "i" and values.min() >= 0
                is_valid = is_valid and values.max() <= len(self.labels)
            else:
                is_valid = values.dtype.kind in "if" and np.isfinite(values).all()
            if not is_valid:
                return False
        return True
