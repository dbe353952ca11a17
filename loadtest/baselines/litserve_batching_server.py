"""The GPU baseline: LitServe with dynamic batching, over the unoptimized graph on ONNX Runtime."""

import os
import sys
from typing import Any

import litserve
import numpy as np
import onnxruntime
from fastapi.responses import JSONResponse

from ccformer.features.arrays import Array
from ccformer.loadtest.baselines.model import (
    GRAPH_VARIABLE,
    HOST,
    INPUTS,
    GraphInputs,
    parse_inputs,
)

_MAX_BATCH_SIZE, _BATCH_TIMEOUT_SECONDS = 64, 0.002
_HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()


class Rank(litserve.LitAPI):  # type: ignore[misc]
    def setup(self, device: str) -> None:
        provider = "CUDAExecutionProvider" if _HAS_CUDA else "CPUExecutionProvider"
        if _HAS_CUDA:
            onnxruntime.preload_dlls()
        self.session = onnxruntime.InferenceSession(
            os.environ[GRAPH_VARIABLE], providers=[provider]
        )
        if provider not in self.session.get_providers():
            raise RuntimeError("ONNX Runtime could not start CUDA")

    def decode_request(self, request: dict[str, Any]) -> GraphInputs:
        return parse_inputs(request["inputs"])

    def batch(self, inputs: list[GraphInputs]) -> GraphInputs:
        return {name: _stack_padded([arrays[name] for arrays in inputs]) for name in INPUTS}

    def predict(self, inputs: GraphInputs) -> list[Array]:
        return list(1 / (1 + np.exp(-self.session.run(None, inputs)[0])))

    def encode_response(self, scores: Array) -> JSONResponse:
        return JSONResponse({"scores": scores.tolist()})


def _stack_padded(arrays: list[Array]) -> Array:
    shape = len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]
    stacked = np.zeros(shape, arrays[0].dtype)
    for rows, array in zip(stacked, arrays, strict=True):
        rows[: len(array)] = array
    return stacked


if __name__ == "__main__":
    api = Rank(
        api_path="/rank", max_batch_size=_MAX_BATCH_SIZE, batch_timeout=_BATCH_TIMEOUT_SECONDS
    )
    # Several inference workers share the GPU, because each also decodes its own requests.
    cores = len(os.sched_getaffinity(0))
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=max(1, cores // 2), fast_queue=True
    )
    server.run(HOST, int(sys.argv[1]), log_level="warning", generate_client_file=False)
