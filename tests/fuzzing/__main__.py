"""A fuzzing run, guided by coverage. It needs `pip install atheris`.

python -m tests.fuzzing TARGET [libFuzzer's options, such as -max_total_time=60]

It prints each distinct crash once, with the bytes that reproduce it in `targets.TARGETS`, and
continues. libFuzzer stops at a hang or segfault. NUMBA_BOUNDSCHECK=1, with an empty
XDG_CACHE_HOME, also checks the indices of compiled code.
"""

import re
import sys
import traceback
from pathlib import Path

import atheris

SOLVER_DIRECTORY = Path(__file__).parents[2] / "solver"
# Numba cannot compile instrumented code.
COMPILED = [
    ".".join(path.relative_to(SOLVER_DIRECTORY).with_suffix("").parts)
    for path in SOLVER_DIRECTORY.rglob("*.py")
    if re.search("kernmill_solver.jit|numba", path.read_text())
]

with atheris.instrument_imports(include=["kernmill_app", "kernmill_solver"], exclude=COMPILED):
    from tests.fuzzing import targets

target, reported_signatures = sys.argv.pop(1), set()


def run_input(data):
    try:
        targets.is_accepted(target, data)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A panic in Rust is no Exception.
        project_frames = [
            f for f in traceback.extract_tb(error.__traceback__) if "site-" not in f.filename
        ]
        if (
            signature := (type(error), project_frames[-1].filename, project_frames[-1].lineno)
        ) not in reported_signatures:
            reported_signatures.add(signature)
            print(f"CRASH {data.hex()} {signature[1]}:{signature[2]} {error!r:.300}", flush=True)


targets.build_model_files(), targets.build_table_files()
atheris.Setup(
    [sys.argv[0], "-max_len=48", "-len_control=0", "-timeout=30", *sys.argv[1:]], run_input
)
atheris.Fuzz()
