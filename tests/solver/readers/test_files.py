import random
from typing import get_args

import numpy as np
import pandas as pd
import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.limits import FileLimits
from kernmill_solver.readers.options import FileFormat
from kernmill_solver.readers.registry import FORMATS
from tests.solver.readers.helpers import describe_columns, write_to_bytes
from tests.solver.readers.samples import ARFF, EXPECTED, FILES


@pytest.mark.parametrize("format_name", FILES)
def test_every_format_gives_the_same_table(read, format_name):
    table = read(FILES[format_name])
    assert describe_columns(table) == EXPECTED
    assert table.format == format_name.split()[0]


@pytest.mark.parametrize("start", ["a,b\n1,", "1 1:2\n1 1:", '{"a": 1}\n{"a": ', ARFF + "02139,"])
def test_line_exceeding_max_length_is_rejected(read, monkeypatch, start):
    monkeypatch.setattr("kernmill_solver.readers.text.MAX_LINE_LENGTH", 1000)
    with pytest.raises(InputError, match="more than 1,000 characters"):
        read(start + "1" * 1_200_000)


@pytest.mark.parametrize(
    "file",
    [
        write_to_bytes(np.savez_compressed, X=np.zeros((100_000, 10))),
        write_to_bytes(pd.DataFrame({"x": ["long text " * 100] * 10_000}).to_parquet),
    ],
    ids=["npz", "parquet"],
)
def test_size_is_counted_after_decompression(read, file):
    assert len(file) < 100_000
    with pytest.raises(InputError, match="once unpacked"):
        read(file, limits=FileLimits(max_bytes=100_000))


FILES_TO_CORRUPT = FILES | {
    "arff": (ARFF + "02139,?,2024-01-31,0\n").encode(),
    "sparse arff": (ARFF + "{1 2,3 1}\n").encode(),
    "libsvm": b"1 1:0.5 3:2\n-1 2:1e3\n" * 3,
    "npz": write_to_bytes(np.savez, X=np.ones((3, 2)), y=np.ones(3)),
}


@pytest.mark.parametrize("format_name", FILES_TO_CORRUPT)
def test_corrupt_file_is_read_or_raises_input_error(read, format_name):
    rng = random.Random(0)
    rejected_count = 0
    for _ in range(40):
        file = bytearray(FILES_TO_CORRUPT[format_name])
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(file))
            file[offset : offset + rng.randint(0, 2)] = rng.choice(
                [b"", *(bytes([b]) for b in b'",:{[\n9\xff')]
            )
        try:
            assert read(bytes(file)).n_rows > 0
        except InputError:
            rejected_count += 1
    assert rejected_count > 0


def test_registry_lists_every_format_option():
    assert sorted(FORMATS) == sorted(get_args(FileFormat))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("format_name", ["csv", "jsonl", "json records"])
def test_byte_order_mark_is_skipped(read, format_name, encoding):
    assert describe_columns(read(FILES[format_name].decode().encode(encoding))) == EXPECTED
