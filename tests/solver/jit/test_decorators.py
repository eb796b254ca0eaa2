"""The on-disk cache of compiled functions."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernmill_solver

PACKAGE_DIRECTORY = Path(kernmill_solver.__file__).parent

CALLER_SOURCE = """
from kernmill_solver.jit.decorators import compile_cached
from kernmill_solver.constants import FACTOR

@compile_cached
def scale_value(value):
    return FACTOR * value
"""
SCRIPT = """
from kernmill_solver.caller import scale_value
print(scale_value(7), sum(scale_value.stats.cache_hits.values()))
"""


@pytest.fixture
def package_copy(tmp_path):
    """A copy of the package, with a compiled function that reads another module's constant."""
    copy = tmp_path / PACKAGE_DIRECTORY.name
    shutil.copytree(PACKAGE_DIRECTORY, copy, ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "caller.py").write_text(CALLER_SOURCE)
    (copy / "constants.py").write_text("FACTOR = 2\n")
    return copy


def call_in_new_process(package_copy):
    """Return the function's result and its number of cache hits."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(package_copy.parent / "cache")}
    output = subprocess.check_output(
        [sys.executable, "-B", "-c", SCRIPT], cwd=package_copy.parent, env=environment
    )
    return tuple(map(int, output.split()))


def test_change_in_module_without_numba_import_invalidates_cache(package_copy):
    assert call_in_new_process(package_copy) == (14, 0)
    (package_copy / "constants.py").write_text("FACTOR = 3\n")
    assert call_in_new_process(package_copy) == (21, 0)


@pytest.mark.parametrize(("suffix", "kept_bytes"), [("nbi", 0), ("nbc", 0), ("nbc", 100)])
def test_truncated_cache_file_is_recompiled_and_replaced(package_copy, suffix, kept_bytes):
    call_in_new_process(package_copy)
    (cache_file,) = package_copy.parent.glob(f"cache/**/*.{suffix}")
    os.truncate(cache_file, kept_bytes)

    assert call_in_new_process(package_copy) == (14, 0)
    assert call_in_new_process(package_copy) == (14, 1)
