"""The tritonclient and kserve packages against a real server.

They run in a separate environment, because they pin old releases of ccformer's dependencies, and in
separate processes, because they register the same protobuf names.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import typer
import yaml

from ccformer.cli.main import build_app
from support.deployment import DOCKER_DIRECTORY, run_program

REQUEST = {
    "candidates": ["i7", "i3", "unknown-é", "i7", "i150"],
    "user_id": "u1",
    "context": {"tab": "2"},
    "weights": {"click": 1, "like": 3},
}
MANIFEST_PATH = DOCKER_DIRECTORY / "kserve.yaml"
TRITON_CLIENTS = [f"triton-{form}" for form in ("binary", "json", "gzip", "deflate", "grpc")]
KSERVE_CLIENTS = [f"kserve-{form}" for form in ("json", "binary", "grpc-typed", "grpc-raw")]


@pytest.fixture(scope="module")
def results(inference_server):
    inputs = {"candidates": REQUEST["candidates"], "user_id": [REQUEST["user_id"]]}
    inputs |= {name: [json.dumps(REQUEST[name])] for name in ("context", "weights")}
    http_address = inference_server.url.removeprefix("http://")
    arguments = (
        http_address,
        inference_server.grpc_address,
        inference_server.rank_key,
        json.dumps(inputs),
    )
    results = {}
    for script in Path(__file__).with_name("scripts").glob("*.py"):
        output = run_program("inference-clients-python", "-I", script, *arguments)
        results |= json.loads(output.splitlines()[-1])
    return results


@pytest.mark.parametrize("client", TRITON_CLIENTS + KSERVE_CLIENTS)
def test_outputs_equal_v1_scores_in_request_order(results, inference_server, client):
    response = inference_server.rank("ccformer", **REQUEST)
    items_by_id = {item["item_id"]: item for item in response["items"]}
    expected = [items_by_id[item_id] for item_id in REQUEST["candidates"]]
    outputs = results[client]["outputs"]
    assert response["history_length"] == 1
    np.testing.assert_allclose(outputs["score"], [item["score"] for item in expected], atol=4e-5)
    expected_scores = [list(item["scores"].values()) for item in expected]
    np.testing.assert_allclose(outputs["scores"], expected_scores, atol=1e-5)
    assert outputs["known"] == [True, True, False, True, True]
    assert results[client]["readiness"] == [True, True, True, False]


@pytest.mark.parametrize("client", ["triton-binary", "triton-grpc"])
def test_tritonclient_reads_metadata_and_errors(results, exported, client):
    result = results[client]
    assert result["server"]["extensions"] == ["binary_tensor_data"]
    assert result["model"]["versions"] == [exported.first]
    shapes = {
        output["name"]: list(map(int, output["shape"])) for output in result["model"]["outputs"]
    }
    assert shapes == {"score": [-1], "scores": [-1, 3], "known": [-1]}
    config = result["config"].get("config", result["config"])
    assert [tensor["name"] for tensor in config["input"] if not tensor.get("optional")] == [
        "candidates"
    ]
    unknown_model, missing_key = result["errors"]
    assert ("NOT_FOUND" if "grpc" in client else "404") in unknown_model
    assert "ccformer" in unknown_model
    assert ("UNAUTHENTICATED" if "grpc" in client else "401") in missing_key


def test_manifest_uses_only_kserve_fields_and_serve_options(results, inference_server):
    predictor = yaml.safe_load(MANIFEST_PATH.read_text())["spec"]["predictor"]
    assert results["unknown_manifest_fields"] == []
    [container] = predictor["containers"]
    serve_command = typer.main.get_command(build_app()).commands["serve"]
    variable_names = {option.envvar for option in serve_command.params}
    assert {variable["name"] for variable in container["env"]} <= variable_names
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        path = container[probe]["httpGet"]["path"]
        assert inference_server.client.get(path, headers={"authorization": ""}).status_code == 200
