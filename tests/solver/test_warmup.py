"""Nothing is left to compile after the warm-up."""

import json
import subprocess
import sys

N_SIGNATURES = {"copy_blocks": 4}  # for a contiguous matrix and for a view
SCRIPT = """
import json, sys
from numba.core.dispatcher import Dispatcher
from kernmill_solver.warmup import is_cold, warm_up
import kernmill_solver.pipeline.train, kernmill_solver.explain.explainer

warm_up()
assert not is_cold()
modules = [module for name, module in sys.modules.items() if name.startswith("kernmill_solver.")]
dispatchers = [f for module in modules for f in vars(module).values() if isinstance(f, Dispatcher)]
entry_points = [f for f in dispatchers if not f.targetoptions.get("no_cpython_wrapper")]
print(json.dumps({f.__name__: list(map(str, f.signatures)) for f in entry_points}))
"""


def test_warm_up_compiles_every_function_in_both_precisions():
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True).stdout
    signatures = json.loads(output)
    assert len(signatures) > 20
    assert len(signatures.pop("_solve_stacked")) == 1  # it is float64 only
    for name in ("_evaluate_kernel", "_sum_weighted_terms"):  # float32 only
        assert len(signatures.pop(name)) == 1
    for name, compiled_signatures in signatures.items():
        assert compiled_signatures, name
        if "Rows" in compiled_signatures[0] or "float32" in "".join(compiled_signatures):
            n_float32 = sum("float32" in signature for signature in compiled_signatures)
            assert 2 * n_float32 == len(compiled_signatures) == N_SIGNATURES.get(name, 2), name
