import sys

import pytest
from numba.core.dispatcher import Dispatcher

from kernmill_solver.warmup import warm_up
from tests.solver.local_jobs import jobs
from tests.solver.readers.helpers import read

__all__ = ["jobs", "read"]


@pytest.fixture(scope="session", autouse=True)
def disable_compilation_after_warm_up():
    """Fail on any new argument type, which would delay a user's job by seconds of compilation."""
    warm_up()
    for name, module in list(sys.modules.items()):
        for member in vars(module).values() if name.startswith("kernmill_solver.") else ():
            is_compiled = isinstance(member, Dispatcher) and member.signatures
            if is_compiled and not member.targetoptions.get("no_cpython_wrapper"):
                member.disable_compile()
