"""The reader for LIBSVM and SVMlight files, whose lines are `label index:value index:value ...`.

NumPy tokenizes a block of lines at a time, and Arrow converts the tokens with correct rounding.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from kernmill_solver.common.limits import FileLimits
from kernmill_solver.common.messages import quote_value
from kernmill_solver.common.types import Matrix
from kernmill_solver.parsing.numbers import cast_floats
from kernmill_solver.parsing.raw_table import RawTable
from kernmill_solver.parsing.strings import build_strings, match_regex
from kernmill_solver.readers.input_file import InputFile
from kernmill_solver.readers.text import iter_numbered_blocks, open_text
from kernmill_solver.tables.errors import EmptyFileError, InvalidFileError
from kernmill_solver.tables.matrix import DENSITY_THRESHOLD, stack_columns, take_columns, to_dense
from kernmill_solver.tables.schema import ColumnType
from kernmill_solver.tables.spill import SpillBuffer, iter_row_slices, stack_chunks

_PAIR = re.compile(r"(\d+|qid):[^\s:;,|]*")
_NUMERIC_LABEL = re.compile(r"[-+]?[0-9.,]+")
_COLON, _NEWLINE, _SPACE = b":\n "


class _Block(NamedTuple):
    line_numbers: np.ndarray
    labels: pa.Array
    """Null for a line that has no label."""
    pair_counts: np.ndarray
    indices: np.ndarray
    values: np.ndarray


def is_libsvm(sample: str) -> bool:
    """Return whether over half of the tokens that follow the labels are `index:value` pairs."""
    tokenized = (line.partition("#")[0].split()[:50] for line in sample.splitlines()[:100])
    lines = [tokens for tokens in tokenized if tokens]
    if not lines:
        return False
    if not (_PAIR.fullmatch(lines[0][:2][-1]) or _NUMERIC_LABEL.fullmatch(" ".join(lines[0]))):
        return False
    features = [token for line in lines for token in line[0 if _PAIR.fullmatch(line[0]) else 1 :]]
    return sum(bool(_PAIR.fullmatch(token)) for token in features) > len(features) / 2


def read_libsvm(file: InputFile) -> RawTable:
    """Read the column `label`, and a column for each index from 1, or 0, to the largest."""
    warnings: list[str] = []
    value_buffer, index_buffer = SpillBuffer(), SpillBuffer(np.int32)
    line_chunks, label_chunks, count_chunks = [], [], []
    min_index, max_index, nonzero_count = int(file.options.first_index != 0), 0, 0
    for block in _iter_blocks(file, warnings):
        value_buffer.append(block.values)
        index_buffer.append(block.indices)
        line_chunks.append(block.line_numbers)
        label_chunks.append(block.labels)
        count_chunks.append(block.pair_counts)
        min_index = min(min_index, int(block.indices.min(initial=1)))
        max_index = max(max_index, int(block.indices.max(initial=0)))
        nonzero_count += int(np.count_nonzero(block.values))
    if not line_chunks:
        raise EmptyFileError
    line_numbers, labels = np.concatenate(line_chunks), pa.chunked_array(label_chunks)
    indptr = np.append(0, np.concatenate(count_chunks).cumsum())
    del line_chunks, count_chunks
    values, indices = value_buffer.to_array(), index_buffer.to_array()
    n_rows, n_features = len(line_numbers), max_index + 1 - min_index
    is_dense = nonzero_count >= DENSITY_THRESHOLD * n_rows * n_features

    names = list(map(str, range(min_index, max_index + 1)))
    raw = RawTable("libsvm", names, np.empty(0), warnings=warnings)
    raw.locate_row = lambda row_index: f"Line {line_numbers[row_index]}"
    label_values = _add_label_column(raw, labels) if labels.null_count < n_rows else None

    def build_chunk(rows: slice) -> Matrix:
        pairs = slice(indptr[rows.start], indptr[rows.stop])
        chunk_indptr = (indptr[rows.start : rows.stop + 1] - pairs.start).astype(np.int32)
        chunk = sparse.csr_array(
            (values[pairs].copy(), indices[pairs] - min_index, chunk_indptr),
            shape=(rows.stop - rows.start, n_features),
        )
        chunk.sort_indices()
        _check_unique_indices(chunk, min_index, line_numbers[rows])
        chunk.eliminate_zeros()
        features = chunk.toarray() if is_dense else chunk
        if label_values is None:
            return features
        return stack_columns([label_values[rows, None], features])

    raw.matrix = stack_chunks(map(build_chunk, iter_row_slices(n_rows, 16 * len(values))))
    if min_index == 0 and n_features == n_rows + 1 > 2:
        _detect_precomputed_kernel(raw)
    return raw


def _add_label_column(raw: RawTable, labels: pa.ChunkedArray) -> np.ndarray:
    """Add `label` as the first column of `raw`, and return its column of the matrix."""
    raw.names.insert(0, "label")
    values, is_numeric = cast_floats(labels)
    if not is_numeric.all():
        raw.text_columns["label"] = labels
        if match_regex(pc.unique(labels), ",").any():
            raw.declared_types["label"] = ColumnType("category")
            raw.warnings.append("Lines have several labels; each combination is one class.")
    return values


def _detect_precomputed_kernel(raw: RawTable) -> None:
    """The rows of a precomputed kernel start with `0:i`, where i is the row's own column."""
    index = raw.names.index("0")
    serial_numbers = to_dense(take_columns(raw.matrix, [index]))[:, 0]
    if np.array_equal(np.sort(serial_numbers), np.arange(1, len(serial_numbers) + 1)):
        raw.format = "precomputed"
        raw.declared_types["0"] = ColumnType(is_id=True)


def _check_unique_indices(
    chunk: sparse.csr_array, min_index: int, line_numbers: np.ndarray
) -> None:
    duplicates = np.flatnonzero(np.diff(chunk.indices) == 0) + 1
    duplicates = duplicates[~np.isin(duplicates, chunk.indptr)]
    if len(duplicates):
        row_index = np.searchsorted(chunk.indptr, duplicates[0], side="right") - 1
        index = chunk.indices[duplicates[0]] + min_index
        raise InvalidFileError(
            f"Line {line_numbers[row_index]}: index {index} appears twice. Keep one."
        )


def _iter_blocks(file: InputFile, warnings: list[str]) -> Iterator[_Block]:
    with open_text(file.path, file.options.encoding) as stream:
        for first_line, text in iter_numbered_blocks(stream):
            if "#" in text:
                text = re.sub(r"#.*", "", text)
            if "qid:" in text:
                text = re.sub(r"(?<=\s)qid:\d+", "", text)
                warnings[:] = ["The qid fields were skipped."]
            if "?" in text:
                text = re.sub(r":\?(?!\S)", ":nan", text)
            block = _parse_block(f"\n{text}\n".encode(), first_line, file.limits)
            if len(block.line_numbers):
                yield block


def _parse_block(text: bytes, first_line: int, limits: FileLimits) -> _Block:
    """Parse `text`, which starts and ends with an added newline."""
    data = np.frombuffer(text, np.uint8)
    is_colon = data == _COLON
    is_token_byte = (data > _SPACE) & ~is_colon
    edges = np.flatnonzero(is_token_byte[1:] != is_token_byte[:-1]) + 1
    starts, ends = edges[::2], edges[1::2]
    tokens = build_strings(data[is_token_byte], ends - starts)
    is_index, is_value = is_colon[ends], is_colon[starts - 1]

    line_offsets = np.searchsorted(starts, np.flatnonzero(data == _NEWLINE))
    token_counts = np.diff(line_offsets)
    line_indices = np.flatnonzero(token_counts)
    first_tokens = line_offsets[line_indices]
    has_label = ~(is_index[first_tokens] | is_value[first_tokens])

    indices, _ = cast_floats(tokens.filter(is_index))
    values, is_valid_value = cast_floats(tokens.filter(is_value))
    is_valid_index = (indices >= 0) & (indices < 1e18) & (indices == np.rint(indices))
    # Each token is a label, an index or a value, and each colon has a token on both sides.
    is_valid_token = is_index != is_value
    is_valid_token[first_tokens[has_label]] = True
    is_stray_colon = is_colon[1:-1] & ~(is_token_byte[:-2] & is_token_byte[2:])
    error_offsets = [np.flatnonzero(is_stray_colon) + 1]
    for token_mask, is_valid in (
        (slice(None), is_valid_token),
        (is_index, is_valid_index),
        (is_value, is_valid_value),
    ):
        if not is_valid.all():
            error_offsets.append(starts[token_mask][~is_valid])
    if any(map(len, error_offsets)):
        raise _make_token_error(text, int(np.concatenate(error_offsets).min()), first_line)

    limits.check_shape(len(line_indices), int(indices.max(initial=0)), sparse=True)
    return _Block(
        line_numbers=line_indices + first_line,
        labels=pc.if_else(has_label, tokens.take(first_tokens), None),
        pair_counts=token_counts[line_indices] // 2,
        indices=indices.astype(np.int32),
        values=values,
    )


def _make_token_error(text: bytes, offset: int, first_line: int) -> InvalidFileError:
    """Describe the whitespace-delimited token that includes `text[offset]`."""
    line_number = first_line + text.count(b"\n", 0, offset) - 1
    token_tail = text[offset:].split(maxsplit=1)[0]
    token = text[: offset + len(token_tail)].rsplit(maxsplit=1)[-1].decode()
    return InvalidFileError(
        f"Line {line_number}: {quote_value(token)} is not `index:value`, with an integer index "
        "from 0 and a number. Correct or remove the line."
    )
