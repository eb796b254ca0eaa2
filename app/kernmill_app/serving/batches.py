"""Prediction in batches, which bounds its memory and lets a cancelled request stop early."""

from collections.abc import Iterable, Iterator

from kernmill_app.core.cancellation import raise_if_cancelled
from kernmill_app.serving.json_rows import merge_warnings
from kernmill_app.serving.model_cache import LoadedModel
from kernmill_app.serving.prediction_metrics import record_predictions
from kernmill_solver.model.model import Prediction
from kernmill_solver.tables import Table

_MAX_BATCH_SCORES = 1 << 18
# In bytes read, as `row_cost_bytes`. Smaller batches would not amortize the per-call overhead.
_MAX_BATCH_COST = 1 << 34
_MIN_BATCH_ROWS = 64
_SHORT_REQUESTS_PER_BATCH = 16
_INVALID_ROWS_WARNING = "Some rows are invalid. Each has an error in place of a prediction."


def compute_batch_size(loaded: LoadedModel) -> int:
    """Return the number of rows to predict in one call."""
    model = loaded.model
    kernels_per_column = max(1, model.n_kernels // len(model.columns))
    rows_by_cost = _MAX_BATCH_COST // max(1, loaded.row_cost_bytes * kernels_per_column)
    rows_by_memory = _MAX_BATCH_SCORES // max(2, len(model.labels))
    return max(_MIN_BATCH_ROWS, min(rows_by_cost, rows_by_memory))


def is_short_request(loaded: LoadedModel, row_count: int) -> bool:
    """Return whether `row_count` rows need neither batches nor cancellation."""
    return row_count * _SHORT_REQUESTS_PER_BATCH <= compute_batch_size(loaded)


class PredictionBatches:
    """A single-use iterable of `(batch, prediction)` pairs. Rows with `errors` are not predicted.

    Parameters
    ----------
    loaded : LoadedModel
        The model to predict with.
    tables : iterable of Table
        The input rows, in order.

    Attributes
    ----------
    warnings : list of str
        The distinct warnings of the batches yielded so far.
    """

    def __init__(self, loaded: LoadedModel, tables: Iterable[Table]) -> None:
        self._loaded = loaded
        self._tables = tables
        self.warnings: list[str] = []

    def __iter__(self) -> Iterator[tuple[Table, Prediction]]:
        batch_size = compute_batch_size(self._loaded)
        for table in self._tables:
            for batch in table.iter_batches(batch_size):
                raise_if_cancelled()
                valid_rows = batch
                if batch.errors and any(batch.errors):
                    valid_rows = batch.take(
                        [i for i, error in enumerate(batch.errors) if not error]
                    )
                    self.warnings.insert(0, _INVALID_ROWS_WARNING)
                prediction = self._loaded.model.predict(valid_rows)
                record_predictions(self._loaded, prediction)
                self.warnings = merge_warnings(self.warnings + prediction.warnings)
                yield batch, prediction
