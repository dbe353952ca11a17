"""Numba compilation with the settings that every kernel shares."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function: Function, **options: Any) -> Function:
    """Compile `function` on its first call, without the GIL, and cache it on disk if possible."""
    compile_function = cast(Any, numba.njit)
    try:
        return cast(Function, compile_function(function, cache=True, nogil=True, **options))
    except RuntimeError:  # No cache directory is writable, as in a read-only container.
        return cast(Function, compile_function(function, nogil=True, **options))
