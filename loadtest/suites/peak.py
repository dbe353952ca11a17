"""The fraction of a core's peak integer multiplication rate that the fused engine reaches."""

import ctypes
import timeit

import numpy as np
from llvmlite import ir

from ccformer.loadtest.baselines.unoptimized_graph import UnoptimizedGraph
from ccformer.loadtest.harness.preparation import load_trained_model
from ccformer.loadtest.harness.report import Row
from ccformer.loadtest.harness.workspace import Workspace
from ccformer.runtime.engines.fused import instruction_sets
from ccformer.runtime.engines.fused.simd import INT32, LANES, POINTER, Buffer, Function, Variable

_ITERATIONS = 1_000_000


def compare_with_peak(workspace: Workspace, precision: str, engine_ms: float) -> Row:
    flops = UnoptimizedGraph(load_trained_model(workspace)).count_flops(
        workspace.workload.candidates
    )
    isa = instruction_sets.list_host_instruction_sets()[0]
    peak = _measure_peak_rate(isa, 8 if precision == "int8" and isa.has_int8_dot else 16)
    return {
        "instructions": f"{isa.name} {precision}",
        "Mop a request": flops / 1e6,
        "peak Gop/s": peak / 1e9,
        "ms at peak": 1000 * flops / peak,
        "engine ms": engine_ms,
        "% of peak": 100 * 1000 * flops / peak / engine_ms,
    }


def _measure_peak_rate(isa: instruction_sets.InstructionSet, bits: int) -> float:
    """Return the operations a second of the bare multiply instruction, on registers alone."""
    chain_count = 12 if "avx512vnni" in isa.features else 6  # Enough to hide its latency.
    function = Function(module := ir.Module(), "multiply", [POINTER])
    data = Buffer(function.arguments[0], INT32)
    factor = data.load_vector(chain_count * LANES)
    chains = [Variable(data.load_vector(index * LANES)) for index in range(chain_count)]
    for _ in function.loop(0, _ITERATIONS):
        for chain in chains:
            if isa.has_int8_dot:
                chain.value = isa.accumulate_dot(chain.value, factor, factor, bits)
            else:
                chain.value = instruction_sets.multiply_pairs(chain.value, factor)
    for index, chain in enumerate(chains):
        data[index * LANES] = chain.value
    function.return_status()

    engine = instruction_sets.compile_module(module)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("multiply"))
    operands = np.random.default_rng(0).integers(
        2**31, size=(chain_count + 1) * LANES, dtype=np.int32
    )
    seconds = min(timeit.repeat(lambda: run(operands.ctypes.data), number=1, repeat=20))
    return 2 * _ITERATIONS * chain_count * LANES * (32 // bits) / seconds
