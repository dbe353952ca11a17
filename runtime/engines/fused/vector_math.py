"""Elementary functions for the kernel language."""

import math

from llvmlite import ir

from ccformer.runtime.engines.fused.simd import FLOAT, INT32, Operand, Value

LOG2_E = 1 / math.log(2)
ROUNDER = 1.5 * 2**23
"""Adding this to a float leaves the rounded integer in the low bits of the mantissa."""

# Polynomials for 2 ** x on [-0.5, 0.5], lowest degree first, with relative errors of 1.1e-4
# (about int16's own rounding) and 2.5e-6.
_FAST_EXP2 = (1, 0.69328293, 0.24221096, 0.05500893)
_PRECISE_EXP2 = tuple(math.log(2) ** degree / math.factorial(degree) for degree in range(6))
_MAX_EXPONENT = 100


def maximum(value: Value, other: Operand) -> Value:
    """A NaN `value` gives `other`."""
    return (value > other).select(value, other)


def minimum(value: Value, other: Operand) -> Value:
    return (value < other).select(value, other)


def absolute(value: Value) -> Value:
    return (value.reinterpret(INT32) & 0x7FFFFFFF).reinterpret(FLOAT)


def sqrt(value: Value) -> Value:
    type_ = value.ir.type
    suffix = f"v{type_.count}f32" if isinstance(type_, ir.VectorType) else "f32"
    return value.function.call_intrinsic(f"llvm.sqrt.{suffix}", type_, value)


def exp2_negative(exponent: Value, factor: float = 1) -> Value:
    """Return `factor` * 2 ** `exponent`, for an exponent that is at most 0."""
    return _evaluate_exp2(exponent, [factor * term for term in _FAST_EXP2])


def exp2(exponent: Value) -> Value:
    return _evaluate_exp2(minimum(exponent, _MAX_EXPONENT), list(_PRECISE_EXP2))


def log2(value: Value) -> Value:
    """For a positive, normal value, by the series of 2 * atanh((m - 1) / (m + 1))."""
    bits = value.reinterpret(INT32)
    exponent = (bits - 0x3F3504F3) >> 23  # The bits of sqrt(0.5), to center the mantissa on 1.
    mantissa = (bits - (exponent << 23)).reinterpret(FLOAT)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _evaluate_polynomial(ratio * ratio, [2 * LOG2_E / odd for odd in (1, 3, 5, 7)])
    return ratio * series + exponent.convert(FLOAT)


def silu(value: Value) -> Value:
    exponent = minimum(value * -LOG2_E, _MAX_EXPONENT)
    return value / (_evaluate_exp2(exponent, list(_FAST_EXP2)) + 1)


def relu(value: Value) -> Value:
    return maximum(value, 0)


def sigmoid(value: Value) -> Value:
    return 1 / (exp2(value * -LOG2_E) + 1)


def _evaluate_exp2(exponent: Value, coefficients: list[float]) -> Value:
    exponent = maximum(exponent, -_MAX_EXPONENT)
    rounded = exponent + ROUNDER
    power = _evaluate_polynomial(exponent - (rounded - ROUNDER), coefficients)
    return (power.reinterpret(INT32) + (rounded.reinterpret(INT32) << 23)).reinterpret(FLOAT)


def _evaluate_polynomial(value: Value, coefficients: list[float]) -> Value:
    result = value * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * value + coefficient
    return result
