"""Requests for the Triton baseline. They use binary tensors, its fastest format."""

import socket
from collections.abc import Mapping
from http.client import HTTPResponse

import numpy as np
import orjson

from ccformer.common.errors import UserError
from ccformer.features.arrays import Array, Floats
from ccformer.loadtest.baselines.model import HOST
from ccformer.service.open_inference.binary import HEADER_LENGTH_FIELD, split_body

_DATATYPES = {"float32": "FP32", "int32": "INT32"}


def format_triton_request(graph_inputs: Mapping[str, Array]) -> bytes:
    """Return a complete HTTP request."""
    tensors = [
        {
            "name": name,
            "datatype": _DATATYPES[array.dtype.name],
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in graph_inputs.items()
    ]
    header = orjson.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}})
    body = b"".join([header, *(array.tobytes() for array in graph_inputs.values())])
    http_header = (
        f"POST /v2/models/rank/infer HTTP/1.1\r\nhost: {HOST}\r\ncontent-length: {len(body)}\r\n"
        f"{HEADER_LENGTH_FIELD.decode()}: {len(header)}\r\n\r\n"
    )
    return http_header.encode() + body


def fetch_triton_scores(port: int, graph_inputs: Mapping[str, Array]) -> Floats:
    """Return the probabilities, [candidates, tasks]."""
    with socket.create_connection((HOST, port), timeout=60) as connection:
        connection.sendall(format_triton_request(graph_inputs))
        with HTTPResponse(connection) as response:
            response.begin()
            body = response.read()
    if response.status != 200:
        raise UserError(f"Triton returned status {response.status}: {body[:500]!r}")
    header, data = split_body(body, response.headers[HEADER_LENGTH_FIELD.decode()].encode())
    return np.frombuffer(data, np.float32).reshape(orjson.loads(header)["outputs"][0]["shape"])
