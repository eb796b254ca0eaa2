"""`gather_levels` has two implementations, and a CPU compiles only one of them by default."""

import os
import subprocess
import sys

import pytest

from tests.servers import REPOSITORY_ROOT

SCRIPT = """
import numba, numpy as np
from kernmill_solver.kernels.cpu.lookup_tables import pack_level_tables
from kernmill_solver.jit.simd import count_lanes, gather_levels, store

@numba.njit
def gather_all(table, offset, levels):
    out = np.empty(len(levels), table.dtype)
    for start in range(0, len(levels), count_lanes(table)):
        store(out, start, gather_levels(table, offset, levels, start))
    return out

rng = np.random.default_rng(0)
levels = np.concatenate([rng.permutation(size) for size in (32, 64, 80, 256)]).astype(np.uint8)
for dtype in (np.float32, np.float64):
    values = rng.random((2, 256)).astype(dtype)
    tables = pack_level_tables(values)
    print(np.array_equal(gather_all(tables, tables.shape[1], levels), values[1, levels]))
"""


@pytest.mark.parametrize(
    "environment", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["host", "generic"]
)
def test_gather_levels_returns_table_entries(environment):
    command = [sys.executable, "-c", SCRIPT]
    output = subprocess.check_output(
        command, env=os.environ | environment, cwd=REPOSITORY_ROOT, text=True
    )
    assert output.split() == ["True", "True"]
