"""The fixture and helpers that the tests of readers, parsing and tables share."""

import io
from tempfile import NamedTemporaryFile

import pytest
from hypothesis import HealthCheck, settings

from kernmill_solver import tables
from kernmill_solver.common.limits import FileLimits
from kernmill_solver.readers import ReadOptions, read_table, text
from kernmill_solver.tables import spill

DEFAULT_LIMITS = FileLimits()
DETERMINISTIC = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)


def read_content(content, name="", schema=None, limits=DEFAULT_LIMITS, **options):
    """Read text or bytes as an uploaded file. Extra keywords are fields of `ReadOptions`."""
    with NamedTemporaryFile() as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        options = ReadOptions(**options)
        return read_table(file.name, name=name, options=options, schema=schema, limits=limits)


@pytest.fixture(params=["in memory", "spilled"])
def read(request, monkeypatch):
    """`read_content`, also with sizes that split the file into blocks and spill its arrays."""

    def read_in_blocks(content, *args, **options):
        if request.param == "spilled":
            monkeypatch.setattr(spill, "SPILL_THRESHOLD_BYTES", 0)
            monkeypatch.setattr(spill, "CHUNK_BYTES", 1 + len(content) // 8)
            monkeypatch.setattr(text, "BLOCK_SIZE", 1 + len(content) // 8)
        return read_content(content, *args, **options)

    return read_in_blocks


def describe_columns(table: tables.Table):
    """Return the type name and the cells of each column, in a form that compares by value."""
    return {
        name: (table.schema.get_type_name(name), table.get_strings(name)) for name in table.names
    }


def write_to_bytes(write, *args, **options):
    file = io.BytesIO()
    write(file, *args, **options)
    return file.getvalue()
