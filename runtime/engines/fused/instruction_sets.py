"""The instructions that differ between CPUs, and compilation for the host."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import llvmlite.binding as llvm
from llvmlite import ir

from ccformer.runtime.engines.fused.simd import INT16, INT32, INTS, LANES, Value, concatenate
from ccformer.runtime.engines.fused.vector_math import ROUNDER

_HALF_INTS = ir.VectorType(INT32, LANES // 2)
_SHORTS = ir.VectorType(INT16, LANES)


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: tuple[str, ...]
    """LLVM's names of the CPU features that it needs."""
    tile_rows: int
    tile_panels: int
    """A tile's accumulators, `tile_rows` by `tile_panels` vectors, fit in the registers."""
    has_int8_dot: bool
    is_emulated: bool = False

    @property
    def uses_winograd(self) -> bool:
        return not (self.has_int8_dot or self.is_emulated)

    def emulate(self) -> Self:
        """Return the same arithmetic and tiling in instructions that every CPU has."""
        return replace(self, is_emulated=True)

    def accumulate_dot(self, total: Value, activations: Value, weights: Value, bits: int) -> Value:
        """Add each lane's dot product: of two int16 pairs, or of four uint8 with four int8.

        It needs VNNI or emulation. AVX2 has `multiply_pairs`.
        """
        call = total.function.call_intrinsic
        if self.is_emulated:
            for shift in range(32 - bits, -1, -bits):
                left, right = ((x << shift) >> (32 - bits) for x in (activations, weights))
                total = total + (left & 0xFF if bits == 8 else left) * right
            return total
        name = "llvm.x86.avx512." + ("vpdpbusd" if bits == 8 else "vpdpwssd")
        if "avx512vnni" in self.features:
            return call(f"{name}.512", INTS, total, activations, weights)
        halves = zip(total.split(), activations.split(), weights.split(), strict=True)
        return concatenate([call(f"{name}.256", _HALF_INTS, *half) for half in halves])

    def round_to_int16(self, values: Value) -> Value:
        """Round to nearest, for values within int16's range."""
        if self.is_emulated or "avx512vnni" in self.features:
            return (values + ROUNDER).reinterpret(INT32).convert(INT16)
        call = values.function.call_intrinsic
        halves = (call("llvm.x86.avx.cvt.ps2dq.256", _HALF_INTS, x) for x in values.split())
        packed = call("llvm.x86.avx2.packssdw", _SHORTS, *halves)
        return packed.shuffle([*range(4), *range(8, 12), *range(4, 8), *range(12, 16)])


def multiply_pairs(left: Value, right: Value) -> Value:
    """Return each word's dot product of two int16 pairs, with AVX2."""
    if left.ir.type != _HALF_INTS:
        return concatenate([*map(multiply_pairs, left.split(), right.split())])
    operands = left.bitcast(_SHORTS), right.bitcast(_SHORTS)
    return left.function.call_intrinsic("llvm.x86.avx2.pmadd.wd", _HALF_INTS, *operands)


INSTRUCTION_SETS = (
    InstructionSet("avx512_vnni", ("avx512f", "avx512bw", "avx512vl", "avx512vnni"), 8, 2, True),
    InstructionSet("avx_vnni", ("avx2", "fma", "avxvnni"), 4, 1, True),
    InstructionSet("avx2", ("avx2", "fma"), 4, 1, False),
)
"""Fastest first."""


@cache
def list_host_instruction_sets() -> list[InstructionSet]:
    features = llvm.get_host_cpu_features()
    return [isa for isa in INSTRUCTION_SETS if all(map(features.get, isa.features))]


def create_target_machine(cpu: str | None = None) -> Any:
    """For the host, or for the CPU that LLVM names `cpu`."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = "" if cpu else llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(cpu or llvm.get_host_cpu_name(), features, opt=2, jit=True)


def optimize_module(module: Any, machine: Any) -> Any:
    """The kernels are already unrolled and vectorized, so few passes are worth their time."""
    # This uses LLVM's global context. The garbage collector can finalize a private context before
    # the execution engine, and both would then free the module.
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return parsed


def compile_module(module: Any) -> Any:
    """Return LLVM's execution engine, which owns the native code."""
    machine = create_target_machine()
    execution_engine = llvm.create_mcjit_compiler(optimize_module(module, machine), machine)
    execution_engine.finalize_object()
    return execution_engine
