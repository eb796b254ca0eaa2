"""The Parquet reader."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from kernmill_solver.common.messages import quote_value
from kernmill_solver.parsing.raw_table import RawTable
from kernmill_solver.readers.arrow import convert_arrow_columns
from kernmill_solver.readers.input_file import InputFile
from kernmill_solver.tables.errors import EmptyFileError, InvalidFileError
from kernmill_solver.tables.spill import spill_batches

_BATCH_CELLS = 1 << 20
_STRING_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def read_parquet(file: InputFile) -> RawTable:
    """Read a Parquet file, after checking the size that its metadata declares."""
    try:
        metadata = parquet.read_metadata(file.path)
        file.limits.check_shape(metadata.num_rows, metadata.num_columns)
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        file.limits.check_bytes(sum(group.total_byte_size for group in row_groups))
        batches = spill_batches(_iter_batches(file, metadata))
        if not batches:
            raise EmptyFileError
        table = pa.Table.from_batches(batches)
        written = _read_written_schema(metadata)
        categoricals = {field.name for field in written if pa.types.is_dictionary(field.type)}
        columns = [
            column.dictionary_encode() if name in categoricals else column
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]
        raw = convert_arrow_columns(table.column_names, columns, "parquet")
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # A system error, not an invalid file.
            raise
        raise InvalidFileError(
            f"The Parquet file cannot be read: {quote_value(str(error))}."
        ) from None
    # An unnamed pandas index is dropped, unless it is a column of the model. A named one is an id.
    is_unnamed_index = re.compile(r"__index_level_\d+__").fullmatch
    raw.select_columns(
        [name for name in raw.names if not is_unnamed_index(name) or name in (file.schema or ())]
    )
    with suppress(LookupError, TypeError, ValueError):
        for name in filter(raw.names.__contains__, written.pandas_metadata["index_columns"]):
            raw.declared_types[name] = replace(raw.get_declared_type(name), is_id=True)
    return raw


def _read_written_schema(metadata: parquet.FileMetaData) -> pa.Schema:
    """Return the Arrow schema that the writer stored, since Parquet has no categorical type."""
    with suppress(LookupError, TypeError, ValueError):
        return pa.ipc.read_schema(
            pa.py_buffer(base64.b64decode(metadata.metadata[b"ARROW:schema"]))
        )
    return pa.schema([], metadata.metadata)


def _iter_batches(file: InputFile, metadata: parquet.FileMetaData) -> Iterator[pa.RecordBatch]:
    """Strings are read as dictionaries, so that their expanded size can be checked first."""
    schema = metadata.schema.to_arrow_schema()
    if any(pa.types.is_nested(field.type) for field in schema):
        file.limits.prepare_unbounded_read()
    batch_size = min(max(_BATCH_CELLS // max(1, len(schema)), 1024), 65_536)
    n_rows = total_bytes = 0
    with parquet.ParquetFile(
        file.path,
        metadata=metadata,
        read_dictionary=[field.name for field in schema if field.type in _STRING_TYPES],
        pre_buffer=False,
        buffer_size=1 << 16,
    ) as reader:
        for batch in reader.iter_batches(batch_size, use_threads=metadata.num_rows > batch_size):
            n_rows += len(batch)
            file.limits.check_shape(n_rows, len(schema))
            columns = []
            for column in batch.columns:
                is_encoded = _is_string_dictionary(column.type)
                total_bytes += _compute_expanded_size(column) if is_encoded else column.nbytes
                file.limits.check_bytes(total_bytes)
                columns.append(_expand_dictionary(column) if is_encoded else column)
            yield pa.record_batch(columns, batch.schema.names)


def _is_string_dictionary(data_type: pa.DataType) -> bool:
    return pa.types.is_dictionary(data_type) and data_type.value_type in _STRING_TYPES


def _compute_expanded_size(column: pa.DictionaryArray) -> int:
    return pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0


def _expand_dictionary(column: pa.DictionaryArray) -> pa.Array:
    dictionary = column.dictionary
    if dictionary.type != pa.large_binary():
        dictionary = dictionary.cast(pa.large_string())
    return dictionary.take(column.indices)
