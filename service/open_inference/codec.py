"""Converts an inference request to a RankRequest, and a RankResult to an inference response."""

import math
import zlib
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import orjson
from pydantic import BaseModel, Field, StrictInt

from ccformer.common.errors import UserError
from ccformer.features.arrays import Array
from ccformer.service.open_inference.binary import (
    HEADER_LENGTH_FIELD,
    decode_bytes_tensor,
    split_body,
)
from ccformer.service.ranking.result import RankResult
from ccformer.service.schemas import MAX_CANDIDATES, RankRequest

MAX_TENSORS = 16
MAX_DIMENSIONS = 2

InputName = Literal["candidates", "user_id", "context", "weights"]
OutputName = Literal["score", "scores", "known"]

_INPUT_SHAPES = {"candidates": [-1], "user_id": [1], "context": [1], "weights": [1]}
_OUTPUT_DATATYPES: dict[OutputName, str] = {"score": "FP32", "scores": "FP32", "known": "BOOL"}
_Size = Annotated[StrictInt, Field(ge=0)]


class TensorParameters(BaseModel):
    binary_data_size: _Size | None = None
    binary_data: bool | None = None


class InputTensor(BaseModel):
    name: InputName
    datatype: Literal["BYTES"]
    shape: list[_Size] = Field(max_length=MAX_DIMENSIONS, fail_fast=True)
    parameters: TensorParameters | None = None
    data: list[Any] | None = Field(None, max_length=MAX_CANDIDATES)


class RequestedOutput(BaseModel):
    name: OutputName
    parameters: TensorParameters | None = None


class RequestParameters(BaseModel):
    binary_data_output: bool = False


class InferenceRequest(BaseModel):
    """Unknown fields and parameters are ignored, because clients add their own."""

    id: str | None = Field(None, max_length=1024)
    parameters: RequestParameters | None = None
    inputs: list[InputTensor] = Field(max_length=MAX_TENSORS, fail_fast=True)
    outputs: list[RequestedOutput] | None = Field(None, max_length=MAX_TENSORS, fail_fast=True)


class EncodedResponse(NamedTuple):
    body: bytes
    header_length: int | None
    """The length of the JSON header, or None if the body has no binary tensors."""


def describe_tensors(task_count: int) -> dict[str, list[dict[str, object]]]:
    """Return the `inputs` and `outputs` of a model's metadata."""
    return {
        "inputs": [{"name": n, "datatype": "BYTES", "shape": s} for n, s in _INPUT_SHAPES.items()],
        "outputs": [
            {"name": n, "datatype": datatype, "shape": [-1, task_count] if n == "scores" else [-1]}
            for n, datatype in _OUTPUT_DATATYPES.items()
        ],
    }


def describe_config(model_name: str) -> dict[str, object]:
    """Return the part of Triton's model configuration that its load generator reads."""
    inputs = [{"name": name, "optional": name != "candidates"} for name in _INPUT_SHAPES]
    return {"name": model_name, "max_batch_size": 0, "input": inputs}


class InferenceCodec:
    """The parse and serialize stages of one request."""

    def __init__(self, body: bytes, headers: dict[bytes, bytes], max_body_bytes: int) -> None:
        self._body, self._headers, self._max_body_bytes = body, headers, max_body_bytes

    def parse_request(self) -> RankRequest:
        header_length = self._headers.get(HEADER_LENGTH_FIELD)
        header, binary_data = split_body(self._decompress_body(), header_length)
        self._request = InferenceRequest.model_validate_json(header)
        tensors = _decode_inputs(self._request.inputs, binary_data)
        fields = {name: _convert_input(name, elements) for name, elements in tensors.items()}
        rank_request = RankRequest.model_validate(fields)
        self._candidates = rank_request.candidates
        return rank_request

    def serialize_response(self, result: RankResult) -> EncodedResponse:
        request, rows = self._request, self._find_result_rows(result)
        is_binary_default = bool(request.parameters and request.parameters.binary_data_output)
        requested = {output.name: output.parameters for output in request.outputs or ()}
        outputs, binary_tensors = [], []
        for name, parameters in (requested or dict.fromkeys(_OUTPUT_DATATYPES)).items():
            tensor: Array = getattr(result, name)[rows]
            output: dict[str, object] = {
                "name": name,
                "datatype": _OUTPUT_DATATYPES[name],
                "shape": tensor.shape,
            }
            is_binary = parameters.binary_data if parameters else None
            if is_binary_default if is_binary is None else is_binary:
                binary_tensors.append(tensor.tobytes())
                output["parameters"] = {"binary_data_size": tensor.nbytes}
            else:
                output["data"] = tensor.ravel()
            outputs.append(output)
        response = {
            "model_name": result.model,
            "model_version": result.version,
            "id": result.request_id if request.id is None else request.id,
            "parameters": {"request_id": result.request_id, "tasks": ",".join(result.tasks)},
            "outputs": outputs,
        }
        header = orjson.dumps(response, option=orjson.OPT_SERIALIZE_NUMPY)
        body = b"".join((header, *binary_tensors))
        return EncodedResponse(body, len(header) if binary_tensors else None)

    def _find_result_rows(self, result: RankResult) -> Array:
        """Return each candidate's row in `result`, which is sorted and has no duplicates."""
        rows = np.empty(len(result.item_ids), np.intp)
        rows[result.candidate_indices] = np.arange(len(rows))
        if len(rows) == len(self._candidates):
            return rows
        row_by_id = dict(zip(dict.fromkeys(self._candidates), rows.tolist(), strict=True))
        return np.array([row_by_id[item_id] for item_id in self._candidates], np.intp)

    def _decompress_body(self) -> bytes:
        encoding = self._headers.get(b"content-encoding", b"identity").lower()
        if encoding == b"identity":
            return self._body
        if encoding not in (b"gzip", b"deflate"):
            raise UserError("Content-Encoding must be gzip or deflate")
        decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Accepts both containers.
        try:
            body = decompressor.decompress(self._body, self._max_body_bytes)
        except zlib.error:
            raise UserError(f"The body is not valid {encoding.decode()} data") from None
        if not decompressor.eof:
            raise UserError(
                f"The compressed body is truncated, or expands beyond {self._max_body_bytes} bytes"
            )
        return body


def _decode_inputs(inputs: list[InputTensor], binary_data: bytes) -> dict[str, list[Any]]:
    tensors: dict[str, list[Any]] = {}
    offset = 0
    for tensor in inputs:
        name, shape, element_count = tensor.name, tensor.shape, math.prod(tensor.shape)
        if name in tensors:
            raise UserError("The request has two inputs with this name", name)
        if name != "candidates" and element_count != 1:
            raise UserError(f"The shape must be [1], not {shape}", name)
        if element_count > MAX_CANDIDATES or (len(shape) == 2 and 1 not in shape):
            message = f"The shape must be [N] or [N, 1] with N <= {MAX_CANDIDATES}, not {shape}"
            raise UserError(message, name)
        if tensor.parameters and (size := tensor.parameters.binary_data_size) is not None:
            tensors[name] = decode_bytes_tensor(
                binary_data[offset : offset + size], element_count, name
            )
            offset += size
        else:
            tensors[name] = _flatten_rows(tensor.data or [])
            if len(tensors[name]) != element_count:
                message = f"`data` has {len(tensors[name])} elements, but the shape is {shape}"
                raise UserError(message, name)
    if offset != len(binary_data):
        raise UserError(
            f"The inputs' binary_data_size values total {offset} bytes, but {len(binary_data)}"
            " follow the JSON header"
        )
    return tensors


def _flatten_rows(data: list[Any]) -> list[Any]:
    if data and all(isinstance(row, list) for row in data):
        return [element for row in data for element in row]
    return data


def _convert_input(name: str, elements: list[Any]) -> object:
    """Return the RankRequest field. An empty string omits an optional input."""
    if name == "candidates":
        return elements
    [element] = elements
    if element == "":
        return None
    try:
        return element if name == "user_id" else orjson.loads(element)
    except orjson.JSONDecodeError:
        raise UserError("The element must be a string that contains a JSON object", name) from None
