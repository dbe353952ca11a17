"""The wire format and the error handling of the REST and gRPC endpoints."""

import gzip
import json
import socket
import struct

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccformer.service.open_inference.binary import decode_bytes_tensor, encode_bytes_tensor
from ccformer.service.open_inference.grpc_messages import MESSAGE_CLASSES
from support.server import run_ccformer

MODEL_PATH = "/v2/models/ccformer"
TWO_IDS = struct.pack("<I2sI2s", 2, b"i1", 2, b"i2")


def build_tensor(name="candidates", data=("i1", "i2"), **fields):
    return {"name": name, "datatype": "BYTES", "shape": [len(data)], "data": list(data), **fields}


def build_binary_tensor(size=None, **fields):
    parameters = {"binary_data_size": len(TWO_IDS) if size is None else size}
    return build_tensor(parameters=parameters, **fields) | {"data": None}


def post_infer(server, inputs, binary_data=b"", headers=None, path=MODEL_PATH, **fields):
    header = json.dumps({"inputs": inputs, **fields}).encode()
    headers = {"inference-header-content-length": str(len(header))} | (headers or {})
    return server.client.post(f"{path}/infer", content=header + binary_data, headers=headers)


def call_infer(server, message=None, key=None, **fields):
    if message is None:
        fields = {"model_name": "ccformer"} | fields
        message = MESSAGE_CLASSES["ModelInferRequest"](**fields).SerializeToString()
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        metadata = [("authorization", f"Bearer {key or server.rank_key}")]
        return MESSAGE_CLASSES["ModelInferResponse"].FromString(infer(message, 60, metadata))


GRPC_TENSOR = {"name": "candidates", "datatype": "BYTES", "shape": [2]}
GRPC_REQUEST = {"inputs": [GRPC_TENSOR], "raw_input_contents": [TWO_IDS]}


def test_request_mixes_binary_and_json_tensors(inference_server, exported):
    response = post_infer(
        inference_server,
        [build_tensor("user_id", [["u1"]], shape=[1, 1]), build_binary_tensor(shape=[2, 1])],
        TWO_IDS,
        id="",
        model_name="ignored",
        parameters={"binary_data_output": True, "content_type": "np"},
        outputs=[{"name": "known", "parameters": {"binary_data": False}}, {"name": "score"}],
    )
    header_length = int(response.headers["inference-header-content-length"])
    header = json.loads(response.content[:header_length])
    request_id = response.headers["x-request-id"]
    assert header == {
        "model_name": "ccformer",
        "model_version": exported.first,
        "id": "",
        "parameters": {"request_id": request_id, "tasks": "click,like,share"},
        "outputs": [
            {"name": "known", "datatype": "BOOL", "shape": [2], "data": [True, True]},
            {
                "name": "score",
                "datatype": "FP32",
                "shape": [2],
                "parameters": {"binary_data_size": 8},
            },
        ],
    }
    items = inference_server.rank(user_id="u1", candidates=["i1", "i2"])["items"]
    expected = [item["score"] for item in sorted(items, key=lambda item: item["item_id"])]
    assert np.frombuffer(response.content[header_length:], "<f4") == pytest.approx(
        expected, abs=1e-5
    )


@given(st.lists(st.text() | st.text(min_size=256, max_size=300), max_size=5))
def test_bytes_tensor_round_trips(elements):
    data = encode_bytes_tensor(element.encode() for element in elements)
    assert decode_bytes_tensor(data, len(elements), "candidates") == elements


def test_empty_candidates_and_empty_optional_inputs_are_valid(inference_server):
    inputs = [build_tensor(data=[]), build_tensor("user_id", [""]), build_tensor("weights", [""])]
    outputs = post_infer(inference_server, inputs).json()["outputs"]
    assert [(output["shape"], output["data"]) for output in outputs] == [
        ([0], []),
        ([0, 3], []),
        ([0], []),
    ]


def test_version_path_serves_only_loaded_versions(inference_server, exported):
    for version, status in ((exported.first, 200), (exported.second, 404)):
        path = f"{MODEL_PATH}/versions/{version}"
        assert post_infer(inference_server, [build_tensor()], path=path).status_code == status
        for suffix in ("", "/ready", "/config"):
            assert inference_server.client.get(path + suffix).status_code == status


@pytest.mark.parametrize(
    ("inputs", "binary_data", "expected"),
    [
        ([], b"", "candidates: Field required"),
        ([build_tensor("items")], b"", "inputs.0.name: Input should be 'candidates', 'user_id'"),
        ([build_tensor(datatype="INT64")], b"", "inputs.0.datatype: Input should be 'BYTES'"),
        ([build_tensor(), build_tensor()], b"", "candidates: The request has two inputs"),
        ([build_tensor(shape=[3])], b"", "candidates: `data` has 2 elements"),
        ([build_tensor(shape=[-1])], b"", "inputs.0.shape.0"),
        ([build_tensor(data="abcd", shape=[2, 2])], b"", "must be [N] or [N, 1]"),
        ([build_tensor(data=["i1", ""])], b"", "candidates.1: An id"),
        ([build_tensor(), build_tensor("user_id")], b"", "user_id: The shape must be [1]"),
        ([build_tensor(), build_tensor("context", ["tab=1"])], b"", "context: The element must"),
        ([build_tensor(), build_tensor("weights", ['{"buy": 1}'])], b"", "weights.buy: Unknown"),
        ([build_binary_tensor(shape=[10**12])], TWO_IDS, "N <= 10000"),
        ([build_binary_tensor(shape=[3])], TWO_IDS, "are not 3 BYTES elements"),
        ([build_binary_tensor(shape=[1])], TWO_IDS, "are not 1 BYTES elements"),
        ([build_binary_tensor(11)], TWO_IDS[:-1], "are not 2 BYTES elements"),
        ([build_binary_tensor(13)], TWO_IDS, "total 13 bytes, but 12 follow"),
        ([build_binary_tensor()], TWO_IDS + b"x", "total 12 bytes, but 13 follow"),
        ([build_binary_tensor()], TWO_IDS[:-1] + b"\xff", "not valid UTF-8"),
        ([build_binary_tensor()], TWO_IDS.replace(b"i1", b"\xff1"), "not valid UTF-8"),
        ([build_binary_tensor()], b"\xff" * 12, "are not 2 BYTES elements"),
    ],
)
def test_invalid_tensor_error_names_the_cause(inference_server, inputs, binary_data, expected):
    response = post_infer(inference_server, inputs, binary_data)
    assert response.status_code == 422
    assert expected in response.json()["error"]


@pytest.mark.parametrize(
    ("headers", "body", "status", "expected"),
    [
        ({"inference-header-content-length": "3"}, b"{}", 422, "from 0 to the body's 2"),
        ({"inference-header-content-length": "-1"}, b"{}", 422, "must be an integer"),
        ({"content-encoding": "br"}, b"{}", 422, "gzip or deflate"),
        ({"content-encoding": "gzip"}, b"{}", 422, "not valid gzip"),
        ({"content-encoding": "gzip"}, gzip.compress(bytes(9 * 2**20), 1), 422, "expands beyond"),
        ({}, bytes(8 * 2**20 + 1), 413, "8 MB"),
        ({"authorization": ""}, b"{}", 401, "API key"),
        ({"authorization": "Bearer write-key"}, b"{}", 403, "--rank-key"),
    ],
    ids=range(8),
)
def test_invalid_http_request_gets_a_string_error(
    inference_server, headers, body, status, expected
):
    response = inference_server.client.post(f"{MODEL_PATH}/infer", content=body, headers=headers)
    assert response.status_code == status
    assert expected in response.json()["error"]


def test_rest_and_grpc_count_in_the_ranking_metrics(inference_server):
    labels = {"route": "rank", "model": "ccformer", "status": "200"}
    initial_count = inference_server.get_metric("ccformer_requests_total", **labels)
    post_infer(inference_server, [build_tensor()]).raise_for_status()
    response = call_infer(inference_server, id="r1", outputs=[{"name": "known"}], **GRPC_REQUEST)
    assert (response.id, list(response.raw_output_contents)) == ("r1", [b"\1\1"])
    assert inference_server.get_metric("ccformer_requests_total", **labels) == initial_count + 2


@pytest.mark.parametrize(
    ("fields", "code", "expected"),
    [
        ({"key": "write-key"}, "PERMISSION_DENIED", "--rank-key"),
        ({"model_name": "../../v1/rank"}, "NOT_FOUND", "ccformer"),
        ({"model_version": "1"}, "NOT_FOUND", "not loaded"),
        ({"model_name": ""}, "INVALID_ARGUMENT", "empty"),
        ({"message": b"\xff"}, "INVALID_ARGUMENT", "pars"),
        ({"raw_input_contents": [b"", b""]}, "INVALID_ARGUMENT", "2 entries for 1 inputs"),
        ({"raw_input_contents": [b"x"]}, "INVALID_ARGUMENT", "not 2 BYTES elements"),
        ({"outputs": [{"name": "rank"}]}, "INVALID_ARGUMENT", "'score', 'scores' or 'known'"),
        ({"raw_input_contents": [bytes(9 * 2**20)]}, "RESOURCE_EXHAUSTED", "8388608"),
    ],
    ids=range(9),
)
def test_grpc_error_has_a_status_code_and_a_cause(inference_server, fields, code, expected):
    with pytest.raises(grpc.RpcError) as caught:
        call_infer(inference_server, **GRPC_REQUEST | fields)
    assert caught.value.code().name == code
    assert expected in caught.value.details()


def test_serve_fails_if_the_grpc_port_is_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as listener:
        port = listener.getsockname()[1]
        options = "--home", tmp_path, "--workers", 1, "--port", 0, "--grpc-port", port
        result = run_ccformer("serve", *options)
    assert result.returncode == 1
    assert f"cannot listen on 127.0.0.1:{port}" in result.stderr
    assert "Traceback" not in result.stderr
