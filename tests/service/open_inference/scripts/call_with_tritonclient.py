"""Calls a server with tritonclient, and prints the results as JSON.

Arguments: the HTTP address, the gRPC address, the API key, and the input tensors as JSON.
"""

import json
import sys

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

http_address, grpc_address, api_key, inputs_json = sys.argv[1:]
HEADERS = {"authorization": f"Bearer {api_key}"}
INPUTS = {
    name: np.array([text.encode() for text in values], object)
    for name, values in json.loads(inputs_json).items()
}
OUTPUTS = ("score", "scores", "known")


def call_triton(package, address, input_options=None, **infer_options):
    client = package.InferenceServerClient(address)
    inputs = [package.InferInput(name, [len(data)], "BYTES") for name, data in INPUTS.items()]
    for tensor in inputs:
        tensor.set_data_from_numpy(INPUTS[tensor.name()], **(input_options or {}))
    # `infer` adds to its `headers` argument.
    result = client.infer("ccformer", inputs, headers=dict(HEADERS), **infer_options)
    errors = []
    for model, headers in (("missing", dict(HEADERS)), ("ccformer", None)):
        try:
            client.infer(model, inputs, headers=headers)
        except InferenceServerException as error:
            errors.append(str(error))
    as_json = {"as_json": True} if package is tritonclient.grpc else {}
    return {
        "outputs": {name: result.as_numpy(name).tolist() for name in OUTPUTS},
        "readiness": [
            client.is_server_live(),
            client.is_server_ready(),
            client.is_model_ready("ccformer", headers=HEADERS),
            client.is_model_ready("missing", headers=HEADERS),
        ],
        "errors": errors,
        "server": client.get_server_metadata(headers=HEADERS, **as_json),
        "model": client.get_model_metadata("ccformer", headers=HEADERS, **as_json),
        "config": client.get_model_config("ccformer", headers=HEADERS, **as_json),
    }


json_outputs = [tritonclient.http.InferRequestedOutput(name, False) for name in OUTPUTS]
results = {
    "triton-binary": call_triton(tritonclient.http, http_address),
    "triton-json": call_triton(
        tritonclient.http, http_address, {"binary_data": False}, outputs=json_outputs
    ),
    "triton-gzip": call_triton(
        tritonclient.http, http_address, request_compression_algorithm="gzip"
    ),
    "triton-deflate": call_triton(
        tritonclient.http, http_address, request_compression_algorithm="deflate"
    ),
    "triton-grpc": call_triton(tritonclient.grpc, grpc_address),
}
print(json.dumps(results))
