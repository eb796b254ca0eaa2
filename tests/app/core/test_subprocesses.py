import os
import signal

import pytest

from kernmill_app.core.subprocesses import run_in_subprocess
from kernmill_solver.common.errors import InputError


def test_subprocess_call_propagates_results_and_exceptions():
    assert run_in_subprocess(os.getpid) != os.getpid()
    with pytest.raises(ZeroDivisionError):
        run_in_subprocess(divmod, 1, 0)


def test_subprocess_starts_with_preloaded_modules():
    # The fork server ignores a module that fails to import, and each child would import it.
    module_names = run_in_subprocess(eval, "set(__import__('sys').modules)")
    assert {
        "kernmill_app.preload",
        "kernmill_app.ingest.uploads",
        "kernmill_app.jobs.validation",
    } <= module_names


def test_killed_or_out_of_memory_subprocess_raises_too_large():
    for call in ((signal.raise_signal, signal.SIGKILL), (bytearray, 2**60)):
        with pytest.raises(InputError, match="out of memory") as error_info:
            run_in_subprocess(*call)
        assert error_info.value.code == "too_large"
