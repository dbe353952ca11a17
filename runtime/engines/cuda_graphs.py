"""CUDA graph capture, for the engines that run on PyTorch."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ccformer.runtime.engines.base import EngineUnavailableError

_CAPTURE_LOCK = threading.Lock()  # CUDA allows one capture at a time in a process.


def require_device(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        cause = "found no CUDA device" if torch.version.cuda else "is a build without CUDA"
        raise EngineUnavailableError(f"torch {cause}")


class CapturedGraph:
    """A function's kernels for one set of shapes, launched in one call.

    Its outputs are valid until the next call of any graph that shares `pool`.
    """

    def __init__(self, function: Callable[..., Any], example: Sequence[Tensor], pool: Any) -> None:
        self._inputs = [tensor.to("cuda", copy=True) for tensor in example]
        self._graph = torch.cuda.CUDAGraph()
        with _CAPTURE_LOCK:
            function(*self._inputs)  # Libraries allocate on a first call, which a capture forbids.
            # PyTorch caches a cuBLAS workspace for the capture stream, and frees it when any graph
            # is destroyed. An empty cache puts this graph's workspace in `pool`, which outlives it.
            torch._C._cuda_clearCublasWorkspaces()
            with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
                self._outputs = function(*self._inputs)
            torch._C._cuda_clearCublasWorkspaces()

    def __call__(self, *inputs: Tensor) -> Any:
        for captured, value in zip(self._inputs, inputs, strict=True):
            captured.copy_(value)
        self._graph.replay()
        return self._outputs
