"""Calls a server with kserve, and prints the results as JSON.

Arguments: the HTTP address, the gRPC address, the API key, and the input tensors as JSON.
"""

import asyncio
import json
import sys
from pathlib import Path

import kserve
import kubernetes.client
import numpy as np
import yaml

http_address, grpc_address, api_key, inputs_json = sys.argv[1:]
HEADERS = {"authorization": f"Bearer {api_key}"}
INPUTS = {
    name: np.array([text.encode() for text in values], object)
    for name, values in json.loads(inputs_json).items()
}
MANIFEST_PATH = Path(__file__).parents[4] / "docker/kserve.yaml"


def build_kserve_request(is_binary):
    inputs = [kserve.InferInput(name, [len(data)], "BYTES") for name, data in INPUTS.items()]
    for tensor in inputs:
        tensor.set_data_from_numpy(INPUTS[tensor.name], binary_data=is_binary)
    return kserve.InferRequest("ccformer", inputs)


def read_kserve_outputs(response):
    return {output.name: output.as_numpy().tolist() for output in response.outputs}


async def call_kserve_rest(is_binary):
    client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
    url, request = f"http://{http_address}", build_kserve_request(is_binary)
    response = await client.infer(url, request, model_name="ccformer", headers=dict(HEADERS))
    readiness = [
        await client.is_server_live(url),
        await client.is_server_ready(url),
        *[await client.is_model_ready(url, name, HEADERS) for name in ("ccformer", "missing")],
    ]
    return {"outputs": read_kserve_outputs(response), "readiness": readiness}


async def call_kserve_grpc(is_binary):
    headers = list(HEADERS.items())
    async with kserve.InferenceGRPCClient(grpc_address) as client:
        response = await client.infer(build_kserve_request(is_binary), headers=headers)
        readiness = [
            await client.is_server_live(),
            await client.is_server_ready(),
            *[await client.is_model_ready(n, headers=headers) for n in ("ccformer", "missing")],
        ]
    return {"outputs": read_kserve_outputs(response), "readiness": readiness}


def list_unknown_manifest_fields():
    """KServe's predictor is a pod specification with additional fields."""
    predictor = yaml.safe_load(MANIFEST_PATH.read_text())["spec"]["predictor"]
    return [
        name
        for model, objects in (
            (kserve.V1beta1PredictorSpec, [predictor]),
            (kubernetes.client.V1Container, predictor["containers"]),
            (kubernetes.client.V1Volume, predictor["volumes"]),
        )
        for fields in objects
        for name in fields
        if name not in model.attribute_map.values()
    ]


results = {
    "kserve-json": asyncio.run(call_kserve_rest(False)),
    "kserve-binary": asyncio.run(call_kserve_rest(True)),
    "kserve-grpc-typed": asyncio.run(call_kserve_grpc(False)),
    "kserve-grpc-raw": asyncio.run(call_kserve_grpc(True)),
    "unknown_manifest_fields": list_unknown_manifest_fields(),
}
print(json.dumps(results))
