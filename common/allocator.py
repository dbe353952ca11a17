"""How the C library treats the memory of freed arrays."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_RETAINED_ARRAY_BYTES = 32 * 2**20


def retain_freed_memory(max_bytes: int) -> None:
    """Otherwise glibc returns freed arrays to the system, and the next ones cause page faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MAX_RETAINED_ARRAY_BYTES)
        mallopt(_M_TRIM_THRESHOLD, max_bytes)
