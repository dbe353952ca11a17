"""TorchScript, on the CPU, or on a GPU as CUDA graphs."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ccformer.features.arrays import Array
from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.engines.base import EngineConfig
from ccformer.runtime.engines.cuda_graphs import CapturedGraph, require_device
from ccformer.runtime.engines.graph_engine import GraphEngine
from ccformer.runtime.engines.graph_inputs import HISTORY_GRAPH, SCORE_GRAPH


class TorchScriptEngine(GraphEngine):
    def __init__(self, version: Version, config: EngineConfig) -> None:
        super().__init__(version, config)
        _, precision, device = config
        require_device(device)
        torch.set_num_threads(1)
        self.compiles_shapes = device == "cuda"
        self._dtype = torch.float16 if precision == "fp16" else torch.float32
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._modules = {
                graph: torch.jit.load(version.directory / f"{graph}.pt", device).to(self._dtype)
                for graph in (HISTORY_GRAPH, SCORE_GRAPH)
            }
        self._captured: dict[object, CapturedGraph] = {}
        self._pool = torch.cuda.graph_pool_handle() if device == "cuda" else None

    def run_graph(self, graph: str, inputs: Mapping[str, Any]) -> list[Array]:
        tensors = [
            value if isinstance(value, Tensor) else self.copy_to_device(value)
            for value in inputs.values()
        ]
        # The optimizer recompiles for each new shape, and gains nothing on these graphs.
        unoptimized = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        with torch.inference_mode(), unoptimized:
            call = self._modules[graph]
            if self.config.device == "cuda":
                key = graph, *(tensor.shape for tensor in tensors)
                if key not in self._captured:
                    self._captured[key] = CapturedGraph(call, tensors, self._pool)
                call = self._captured[key]
            outputs = call(*tensors)
        return [x.cpu().numpy() for x in ([outputs] if isinstance(outputs, Tensor) else outputs)]

    def copy_to_device(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.to(
            self.config.device, self._dtype if tensor.is_floating_point() else tensor.dtype
        )
