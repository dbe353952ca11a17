"""Numba compilation for the feature kernels.

A kernel has one explicit signature, so it is compiled (or read from Numba's cache) when its module
is imported, and never during a request. Numba invalidates a cached kernel only when its own file
changes: after editing a kernel that another module calls, delete that module's `__pycache__`.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from ccformer.common.jit import jit

P = ParamSpec("P")
R = TypeVar("R")

INT = numba.types.int64
BOOL = numba.types.boolean
# Without Numba's runtime a kernel cannot allocate, and passes arrays without reference counting.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}


def declare_input(dtype: DTypeLike, ndim: int = 1) -> Any:
    """Return the type of a C-contiguous array that may be read-only."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C", readonly=True)


def declare_output(dtype: DTypeLike, ndim: int = 1) -> Any:
    return declare_input(dtype, ndim).copy(readonly=False)


def declare_tuple(*member_types: Any) -> Any:
    return cast(Any, numba.types).Tuple(member_types)


def compile_kernel(*argument_types: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        kernel: Any = jit(function, **_OPTIONS)
        kernel.compile(argument_types)
        kernel.disable_compile()
        return cast("Callable[P, R]", kernel)

    return decorate


def inline_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a small function that only kernels call."""
    return cast("Callable[P, R]", numba.njit(forceinline=True, **_OPTIONS)(function))


def _define_prefetch(typing_context: Any, array: Any, row: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        fields = context.make_array(array)(context, builder, arguments[0])
        offset = builder.mul(arguments[1], builder.extract_value(fields.strides, 0))
        pointer_type, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        address = builder.gep(builder.bitcast(fields.data, pointer_type), [offset])
        function_type = ir.FunctionType(ir.VoidType(), [pointer_type, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer_type], function_type)
        builder.call(function, [address, int32(0), int32(3), int32(1)])  # Read, keep, data.

    return numba.types.void(array, INT), generate_code


prefetch_row: Callable[[Any, int], None] = cast(Any, intrinsic)(_define_prefetch)
"""In a kernel, start loading the cache line at `array[row]`. A row out of bounds is harmless."""
