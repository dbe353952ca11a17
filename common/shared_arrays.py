"""Read-only arrays that sibling worker processes share, and that no file operation can break.

A mapped file kills its reader with SIGBUS when it is truncated, as `cp` and `rsync --inplace` do.
So an array is copied to a sealed in-memory file, which the other workers find through /proc.
"""

import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

_MIN_SHARED_BYTES = 2**18


def load_array(path: Path) -> NDArray[Any]:
    return share_array(np.load(path, mmap_mode="r"))


def share_array(array: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only, page-aligned copy of `array`."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if content.size >= _MIN_SHARED_BYTES and _supports_sealed_files():
        memory = _map_sealed_copy(content)
    else:
        memory = mmap.mmap(-1, max(content.size, 1))
        memory.write(content.data)
    return np.ndarray(array.shape, array.dtype, memoryview(memory).toreadonly())


def _supports_sealed_files() -> bool:
    """A Python that was built for an old glibc, as many of uv's are, lacks them on Linux too."""
    return (
        sys.platform == "linux"
        and hasattr(os, "memfd_create")
        and hasattr(import_module("fcntl"), "F_ADD_SEALS")
    )


def _map_sealed_copy(content: NDArray[np.uint8]) -> mmap.mmap:
    import fcntl

    digest = xxh3_128_hexdigest(content.data)
    name = f"ccformer-{digest}"
    seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE
    with ExitStack() as stack:
        with suppress(OSError):  # Siblings load a version at once, and only one should copy it.
            lock = os.open(f"/proc/{os.getppid()}", os.O_RDONLY)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
        for link in _list_sibling_descriptors():
            with suppress(OSError, ValueError):  # The descriptor may be closed at any moment.
                if link.readlink().name == f"memfd:{name} (deleted)":
                    with link.open("rb") as file:
                        if fcntl.fcntl(file, fcntl.F_GET_SEALS) & seals == seals:
                            memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
                            if xxh3_128_hexdigest(memory) == digest:
                                return memory
        descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        with os.fdopen(descriptor, "wb") as file:
            file.write(content.data)
            file.flush()
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
            return mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE, mmap.PROT_READ)


def _list_sibling_descriptors() -> Iterator[Path]:
    for task in Path(f"/proc/{os.getppid()}/task").glob("*"):
        with suppress(OSError):
            for pid in (task / "children").read_text().split():
                with suppress(OSError):
                    yield from Path(f"/proc/{pid}/fd").iterdir()
