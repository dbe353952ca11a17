"""The logic that all baseline servers share: pre-encoded JSON in, probabilities out.

The *_server.py modules run in their own environments, which have one engine and few of ccformer's
other dependencies. So they import nothing from `runtime`.
"""

import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pybase64

from ccformer.features.arrays import Array, Floats

INPUTS = ("rows", "actions", "gaps", "ages", "mask", "user", "context", "candidates", "counters")
HOST = "127.0.0.1"
GRAPH_VARIABLE, PRECISION_VARIABLE = "BASELINE_GRAPH", "BASELINE_OPENVINO_PRECISION"

GraphInputs = dict[str, Array]
RunGraph = Callable[[GraphInputs], Array]


def get_graph_inputs(request: Any) -> GraphInputs:
    """Name the arrays of an EncodedRequest."""
    arrays = zip(INPUTS, (*request.history, *request[1:]), strict=True)
    return {name: array for name, array in arrays if array.size}  # A model may have no counters.


def make_baseline_body(request: Any) -> dict[str, Any]:
    """Return the JSON that is fastest to parse: each array's bytes in base64."""
    inputs = {
        name: [array.dtype.name, array.shape, pybase64.b64encode_as_string(array.tobytes())]
        for name, array in get_graph_inputs(request).items()
    }
    return {"inputs": inputs}


def parse_inputs(inputs: Mapping[str, Any]) -> GraphInputs:
    """Invert `make_baseline_body`."""
    return {
        name: np.frombuffer(pybase64.b64decode_as_bytearray(data, validate=True), dtype).reshape(
            shape
        )
        for name, (dtype, shape, data) in inputs.items()
    }


class BaselineModel:
    def __init__(self, run_graph: RunGraph) -> None:
        self._run_graph = run_graph

    @classmethod
    def from_environment(cls) -> Self:
        graph, precision = Path(os.environ[GRAPH_VARIABLE]), os.environ.get(PRECISION_VARIABLE)
        return cls(
            load_openvino_graph(graph, precision) if precision else load_onnxruntime_graph(graph)
        )

    def rank(self, inputs: Mapping[str, Any]) -> Floats:
        """Return [candidates, tasks], in request order."""
        probabilities: Floats = 1 / (1 + np.exp(-self._run_graph(parse_inputs(inputs))))
        return probabilities


def open_cpu_session(graph: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def load_onnxruntime_graph(graph: Path) -> RunGraph:
    session = open_cpu_session(graph)
    names = [port.name for port in session.get_inputs()]
    return lambda inputs: session.run(None, {name: inputs[name] for name in names})[0]


def get_int8_graph_path(graph: Path) -> Path:
    return graph.with_suffix(".int8.xml")


def load_openvino_graph(graph: Path, precision: str) -> RunGraph:
    """Compile for each exact shape, which is OpenVINO's fastest form."""
    import openvino

    core = openvino.Core()
    model = core.read_model(get_int8_graph_path(graph) if precision == "int8" else graph)
    properties = {
        "INFERENCE_PRECISION_HINT": "f32" if precision == "fp32" else "bf16",
        "INFERENCE_NUM_THREADS": 1,
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,
    }

    @cache
    def compile_shapes(*shapes: tuple[int, ...]) -> Any:
        fixed = model.clone()
        fixed.reshape({name: list(shape) for name, shape in zip(INPUTS, shapes, strict=True)})
        return core.compile_model(fixed, "CPU", properties).create_infer_request()

    def run_graph(inputs: GraphInputs) -> Array:
        request = compile_shapes(*(array.shape for array in inputs.values()))
        logits: Array = request.infer(inputs, share_inputs=True, share_outputs=True)[0]
        return logits

    return run_graph
