"""A connection between a worker thread and the device process.

Arrays pass through shared memory. The socket carries only their shapes, and other small messages.
"""

import ctypes
import mmap
import os
import socket
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Self

import numpy as np

from ccformer.features.arrays import Array

_MEMORY_BYTES = 2**30
"""Address space. Only the pages that a batch touches are allocated."""
_ALIGNMENT = 64
_MFD_CLOEXEC = 1

ArrayLayout = list[tuple[tuple[int, ...], str, int]]
"""Each array's shape, dtype and offset."""


def _create_memory_file() -> int:
    """Call libc, because Python builds for older glibc versions lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(
        b"ccformer-batch", _MFD_CLOEXEC
    )
    if descriptor == -1:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor


class Channel:
    def __init__(self, peer: socket.socket, memory_descriptor: int) -> None:
        self.connection = Connection(peer.detach())
        self._memory = mmap.mmap(memory_descriptor, 0)
        os.close(memory_descriptor)

    @classmethod
    def connect(cls, address: str) -> Self:
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(address)
            os.ftruncate(descriptor := _create_memory_file(), _MEMORY_BYTES)
            socket.send_fds(peer, [b"\0"], [descriptor])
            return cls(peer, descriptor)

    @classmethod
    def accept(cls, peer: socket.socket) -> Self:
        (descriptor,) = socket.recv_fds(peer, 1, 1)[1]
        return cls(peer, descriptor)

    def write_arrays(self, arrays: Iterable[Array]) -> ArrayLayout:
        layout, offset = [], 0
        for array in arrays:
            np.ndarray(array.shape, array.dtype, self._memory, offset)[...] = array
            layout.append((array.shape, array.dtype.str, offset))
            offset += array.nbytes + -array.nbytes % _ALIGNMENT
        return layout

    def view_arrays(self, layout: ArrayLayout) -> list[Array]:
        """The views are valid until the next `write_arrays` on either side."""
        return [np.ndarray(shape, dtype, self._memory, offset) for shape, dtype, offset in layout]
