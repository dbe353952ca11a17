import subprocess
import sys

COLLECT_COMPILED_MODULE = """
import gc
from llvmlite import ir
from ccformer.runtime.engines.fused.instruction_sets import compile_module
from ccformer.runtime.engines.fused.simd import Function
for _ in range(5):
    Function(module := ir.Module(), "kernel", []).return_status()
    cycle = [compile_module(module)]
    cycle.append(cycle)
    del cycle
    gc.collect()
"""


def test_compiled_module_in_a_reference_cycle_is_freed_once():
    assert subprocess.run([sys.executable, "-c", COLLECT_COMPILED_MODULE]).returncode == 0
