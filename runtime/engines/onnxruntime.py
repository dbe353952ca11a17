"""ONNX Runtime, on the CPU or through CUDA."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ccformer.features.arrays import Array
from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.engines.base import EngineConfig, EngineUnavailableError
from ccformer.runtime.engines.graph_engine import GraphEngine
from ccformer.runtime.engines.graph_inputs import CARRY, HISTORY_GRAPH, SCORE_GRAPH, STATE_PREFIX

_CUDA = "CUDAExecutionProvider"


def open_session(graph: Path | bytes, device: str) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if device == "cpu":
        return ort.InferenceSession(graph, options, ["CPUExecutionProvider"])
    if _CUDA not in ort.get_available_providers():
        raise EngineUnavailableError("onnxruntime has no CUDA: install the `gpu` extra, not `cpu`")
    ort.preload_dlls()  # The `gpu` extra installs CUDA and cuDNN outside the loader's search path.
    # TF32 keeps ten bits of a product's inputs, which is not fp32.
    session = ort.InferenceSession(graph, options, [(_CUDA, {"use_tf32": 0})])
    if _CUDA not in session.get_providers():  # It falls back to the CPU silently.
        raise EngineUnavailableError(
            "onnxruntime could not start CUDA: there is no device, the driver is too old (CUDA 13"
            " needs driver 580), or a CUDA library is missing. Its log on stderr names which"
        )
    session.disable_fallback()
    return session


class OnnxRuntimeEngine(GraphEngine):
    def __init__(self, version: Version, config: EngineConfig) -> None:
        super().__init__(version, config)
        self._sessions = {}
        for graph in (HISTORY_GRAPH, SCORE_GRAPH):
            path = version.directory / f"{graph}.onnx"
            source = _convert_to_fp16(path) if config.precision == "fp16" else path
            self._sessions[graph] = open_session(source, config.device)
        self._input_names = {
            graph: [port.name for port in session.get_inputs()]
            for graph, session in self._sessions.items()
        }

    def run_graph(self, graph: str, inputs: Mapping[str, Any]) -> list[Array]:
        used = {name: inputs[name] for name in self._input_names[graph]}
        return list(self._sessions[graph].run(None, used))

    def copy_to_device(self, array: Array) -> Any:
        if self.config.device == "cpu":
            return array
        return ort.OrtValue.ortvalue_from_numpy(array, "cuda")


def _convert_to_fp16(path: Path) -> bytes:
    """State tensors stay in fp16 between the graphs. Other inputs and outputs stay in fp32."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.load(path)
    names = [port.name for port in (*model.graph.input, *model.graph.output)]
    fp32_names = [name for name in names if not name.startswith((STATE_PREFIX, CARRY))]
    converted = convert_float_to_float16(model, keep_io_types=fp32_names, max_finite_val=65_504.0)
    return bytes(converted.SerializeToString())
