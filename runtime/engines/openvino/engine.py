"""OpenVINO on the CPU: in fp32, in bf16, or in bf16 with the history's products in INT8."""

import functools
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ccformer.features.arrays import Array
from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.engines.base import EngineConfig, EngineUnavailableError
from ccformer.runtime.engines.graph_engine import GraphEngine
from ccformer.runtime.engines.graph_inputs import (
    CARRY,
    HISTORY_GRAPH,
    RANGES_FILE,
    SCORE_GRAPH,
    STATE_PREFIX,
    GraphInputs,
)
from ccformer.runtime.engines.openvino.quantization import measure_ranges, quantize_model
from ccformer.runtime.engines.openvino.rewrites import rewrite_graph

_TYPES = {"int8": ov.Type.bf16, "bf16": ov.Type.bf16, "fp32": ov.Type.f32}


@functools.cache
def _get_core() -> Any:
    return ov.Core()


def has_bf16() -> bool:
    return "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def compile_for_one_core(model: Any, precision: str) -> Any:
    properties = {
        "INFERENCE_PRECISION_HINT": _TYPES[precision],
        "INFERENCE_NUM_THREADS": 1,
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,
    }
    return _get_core().compile_model(model, "CPU", properties)


def calibrate_int8(
    directory: Path, examples: Iterable[GraphInputs], exempt: Container[str]
) -> None:
    """Write a staged version's INT8 ranges, measured on inputs of its history graph."""
    model = _get_core().read_model(directory / f"{HISTORY_GRAPH}.onnx")
    measured = measure_ranges(_get_core(), model, examples)
    if ranges := {name: x for name, x in measured.items() if name not in exempt}:
        np.savez(directory / RANGES_FILE, allow_pickle=False, **ranges)


class OpenVinoEngine(GraphEngine):
    """Compiles each graph once per history length: fixed lengths run much faster."""

    compiles_shapes = True

    def __init__(self, version: Version, config: EngineConfig) -> None:
        super().__init__(version, config)
        precision = config.precision
        if precision != "fp32" and not has_bf16():
            raise EngineUnavailableError("this CPU has no bf16")
        if precision == "int8" and not (version.directory / RANGES_FILE).exists():
            raise EngineUnavailableError("this version has no INT8 scales")
        self._state_type = _TYPES[precision]
        self._models = {graph: self._read_graph(graph) for graph in (HISTORY_GRAPH, SCORE_GRAPH)}
        # The DLRM's score graph is the same for every length.
        self._depends_on_length = {
            graph: any(
                p.partial_shape.is_dynamic and not _is_per_candidate(p) for p in model.inputs
            )
            for graph, model in self._models.items()
        }
        self._compiled: dict[tuple[str, int], CompiledGraph] = {}

    def run_graph(self, graph: str, inputs: Mapping[str, Any]) -> list[Array]:
        return self._get_compiled_graph(graph, inputs)(inputs)

    def run_history_graph(self, inputs: Mapping[str, Any]) -> tuple[list[Array], list[Any]]:
        """The graph writes directly into the new arrays."""
        compiled = self._get_compiled_graph(HISTORY_GRAPH, inputs)
        arrays = [np.empty_like(output) for output in compiled.outputs]
        compiled.infer(inputs, tensors := [*map(self.copy_to_device, arrays)])
        return arrays, tensors

    def copy_to_device(self, array: Array) -> Any:
        return ov.Tensor(array, ov.Shape(array.shape), self._state_type)

    def _get_compiled_graph(self, graph: str, inputs: Mapping[str, Any]) -> "CompiledGraph":
        key = graph, len(inputs["mask"]) if self._depends_on_length[graph] else 0
        if key not in self._compiled:
            self._compiled[key] = CompiledGraph(self._models[graph], inputs, self.config.precision)
        return self._compiled[key]

    def _read_graph(self, graph: str) -> Any:
        model = _get_core().read_model(self.version.directory / f"{graph}.onnx")
        if self.config.precision == "int8" and graph == HISTORY_GRAPH:
            with np.load(self.version.directory / RANGES_FILE) as ranges:
                quantize_model(model, ranges)
        rewrite_graph(model)
        # State tensors pass from one graph to the other in the engine's own precision.
        ports = ov.preprocess.PrePostProcessor(model)
        for model_ports, get_port in ((model.inputs, ports.input), (model.outputs, ports.output)):
            for index, port in enumerate(model_ports):
                if any(name.startswith((STATE_PREFIX, CARRY)) for name in port.names):
                    get_port(index).tensor().set_element_type(self._state_type)
        return ports.build()


class CompiledGraph:
    """A graph with every shape fixed but the number of candidates."""

    def __init__(self, model: Any, example: Mapping[str, Any], precision: str) -> None:
        model = model.clone()
        fixed = [port.any_name for port in model.inputs if not _is_per_candidate(port)]
        model.reshape({name: list(example[name].shape) for name in fixed})
        self._request = request = compile_for_one_core(model, precision).create_infer_request()

        # Copying a small array into the request's own buffer is faster than binding it.
        self._buffers, self._bound = {}, {}
        for index, name in enumerate(port.any_name for port in model.inputs):
            if name in fixed and isinstance(example[name], np.ndarray):
                self._buffers[name] = request.get_input_tensor(index).data
            else:
                self._bound[name] = index
        self._is_dynamic = model.is_dynamic()
        self._own_tensors = self._bound_outputs = request.output_tensors
        self.outputs: list[Array] = [] if self._is_dynamic else self._read_outputs()

    def __call__(self, inputs: Mapping[str, Any]) -> list[Array]:
        self.infer(inputs, self._own_tensors)
        return self._read_outputs() if self._is_dynamic else self.outputs

    def infer(self, inputs: Mapping[str, Any], output_tensors: list[Any]) -> None:
        for name, buffer in self._buffers.items():
            buffer[...] = inputs[name]
        for name, index in self._bound.items():
            value = inputs[name]
            tensor = (
                ov.Tensor(value, shared_memory=True) if isinstance(value, np.ndarray) else value
            )
            self._request.set_input_tensor(index, tensor)
        if output_tensors is not self._bound_outputs:
            self._request.set_output_tensors(dict(enumerate(output_tensors)))
            self._bound_outputs = output_tensors
        # The wrapper around this call builds dictionaries that cost a tenth of a small request.
        super(ov.InferRequest, self._request).infer({}, True, False)  # type: ignore[misc]

    def _read_outputs(self) -> list[Array]:
        return [tensor.data for tensor in self._request.output_tensors]


def _is_per_candidate(port: Any) -> bool:
    return bool(port.any_name.startswith("candidate"))
