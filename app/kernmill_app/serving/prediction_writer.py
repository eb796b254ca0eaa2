"""JSON, CSV and Parquet predictions for any number of rows.

The response starts only when every row is predicted, so an invalid last row is still a plain 422.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, count
from typing import IO, NamedTuple

import pyarrow as pa
from pyarrow import parquet

from kernmill_app.ingest import uploads
from kernmill_app.serving import csv_writer
from kernmill_app.serving.batches import PredictionBatches, compute_batch_size
from kernmill_app.serving.json_codec import encode_json
from kernmill_app.serving.json_rows import iter_tables, read_rows
from kernmill_app.serving.model_cache import LoadedModel
from kernmill_app.serving.passthrough_columns import (
    extract_passthrough_columns,
    use_passthrough_schema,
)
from kernmill_app.serving.spooled_body import SpooledBody, append_json_items
from kernmill_solver.tables import Schema, Table

# A JSON body of up to this size becomes one table, which saves a model call for each chunk.
_MAX_SINGLE_TABLE_BYTES = 4 << 20


class OutputOptions(NamedTuple):
    """The query parameters that determine a response, with `format` resolved."""

    format: str
    keep: list[str]
    mark_invalid: bool = False
    escape_formulas: bool = True
    include_model: bool = False
    coverage: float | None = None


class EncodedPredictions(NamedTuple):
    """A complete response `body`, and the `warnings` of its predictions."""

    body: SpooledBody
    warnings: list[str]


def predict_file(
    loaded: LoadedModel, options: OutputOptions, file: uploads.TableFile
) -> EncodedPredictions:
    """Predict every row of an uploaded `file`, and encode the results."""
    file = file._replace(mark_invalid=options.mark_invalid)
    with (
        use_passthrough_schema(loaded.model.schema, options.keep) as schema,
        closing(uploads.read_batches(file, schema, compute_batch_size(loaded))) as tables,
    ):
        return _predict_tables(loaded, options, tables, file)


def predict_json_rows(
    loaded: LoadedModel, options: OutputOptions, body: bytes
) -> EncodedPredictions:
    """Like `predict_file`, for a JSON `body` of the form `{"rows": [...]}`."""
    with use_passthrough_schema(loaded.model.schema, options.keep) as schema:
        if len(body) <= _MAX_SINGLE_TABLE_BYTES and not options.mark_invalid:
            return _predict_tables(loaded, options, [read_rows(body, schema)])
        tables = iter_tables(body, schema, mark_invalid=options.mark_invalid)
        return _predict_tables(loaded, options, tables)


def _predict_tables(
    loaded: LoadedModel,
    options: OutputOptions,
    tables: Iterable[Table],
    file: uploads.TableFile | None = None,
) -> EncodedPredictions:
    batches = PredictionBatches(loaded, tables)
    with SpooledBody() as body:
        if options.format == "json":
            _write_json(body, loaded, batches, options.coverage)
            return EncodedPredictions(body, batches.warnings)
        buffer = body.create_buffer()
        body.sections.append(buffer)
        outputs = _iter_output_columns(loaded, options, batches)
        if options.format == "parquet":
            _write_parquet(buffer, outputs, file if options.keep else None, loaded.model.schema)
        else:
            for index, columns in enumerate(outputs):
                buffer.writelines(
                    csv_writer.iter_csv_chunks(columns, index == 0, options.escape_formulas)
                )
    return EncodedPredictions(body, batches.warnings)


def _iter_output_columns(
    loaded: LoadedModel, options: OutputOptions, batches: PredictionBatches
) -> Iterator[dict[str, pa.Array]]:
    for batch, prediction in batches:
        outputs = {
            "prediction": prediction.predictions,
            "score": prediction.scores,
            "probability": prediction.probabilities,
        }
        if options.coverage is not None:
            bounds = loaded.model.compute_intervals(prediction.predictions, options.coverage)
            outputs["lower"], outputs["upper"] = bounds.T
        columns = {
            name: pa.array(values, pa.string() if values.dtype == object else None)
            for name, values in csv_writer.flatten_class_columns(
                outputs, loaded.model.classes
            ).items()
        }
        if batch.errors:
            indices = pa.array(_list_prediction_indices(batch.errors), pa.int64())
            columns = {name: values.take(indices) for name, values in columns.items()}
            columns["error"] = pa.array(batch.errors, pa.string())
        if options.include_model or options.format == "parquet":
            columns["model"] = pa.repeat(loaded.id, batch.n_rows)
        yield extract_passthrough_columns(batch, options.keep, columns) | columns


def _list_prediction_indices(errors: list[str | None]) -> list[int | None]:
    """Return each row's index among the valid rows, or None if it is invalid."""
    indices = count()
    return [None if error else next(indices) for error in errors]


def _write_parquet(
    buffer: IO[bytes],
    outputs: Iterator[dict[str, pa.Array]],
    file: uploads.TableFile | None,
    model_schema: Schema,
) -> None:
    """Write one row group for each of `outputs`.

    A column that is integer in `file` stays so, unless it is a boolean or date feature, which
    `outputs` has as text such as "true".
    """
    tables = map(pa.table, outputs)
    first_table = next(tables)
    integer_fields = {}
    with suppress(pa.ArrowException, OSError):  # The file need not be Parquet.
        fields = parquet.read_schema(file.path) if file else []
        integer_fields = {
            field.name: field.with_nullable(True)
            for field in fields
            if pa.types.is_integer(field.type)
            if field.name in model_schema.optional
            or model_schema.get_column_type(field.name).type not in ("boolean", "date")
        }
    n_kept = first_table.column_names.index("prediction")
    schema = pa.schema(
        integer_fields.get(field.name, field) if index < n_kept else field
        for index, field in enumerate(first_table.schema)
    )
    with parquet.ParquetWriter(buffer, schema) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table.cast(schema, safe=False))


def _write_json(
    body: SpooledBody, loaded: LoadedModel, batches: PredictionBatches, coverage: float | None
) -> None:
    names = ["predictions", "scores", "probabilities", *(["intervals"] if coverage else [])]
    buffers = {name: body.create_buffer() for name in names}
    error_buffer = body.create_buffer()
    for batch, prediction in batches:
        outputs = prediction._asdict()
        if coverage:
            outputs["intervals"] = loaded.model.compute_intervals(prediction.predictions, coverage)
        for name, buffer in buffers.items():
            values = outputs[name]
            if values is not None and batch.errors:
                indices, items = _list_prediction_indices(batch.errors), values.tolist()
                values = [None if index is None else items[index] for index in indices]
            if values is not None:
                append_json_items(buffer, values)
        if batch.errors:
            append_json_items(error_buffer, batch.errors)
    body.sections.append(b'{"model":%b' % encode_json(loaded.id))
    for name, buffer in (
        buffers | ({"errors": error_buffer} if error_buffer.tell() else {})
    ).items():
        body.sections.append(b",%b:" % encode_json(name))
        body.sections += [b"[", buffer, b"]"] if buffer.tell() else [b"null"]
    body.sections.append(b',"warnings":%b}' % encode_json(batches.warnings))
