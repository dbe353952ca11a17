import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.server import run_ccformer

JSON = {"content-type": "application/json"}
EVENT = '"user_id": "bad", "item_id": "a", "actions": []'
PAST_EVENT = {"item_id": "a", "timestamp": 1, "actions": []}


def parse_error(response):
    error = response.json()["error"]
    assert set(error) == {"message", "field", "request_id"}
    assert error["request_id"] == response.headers["x-request-id"]
    return response.status_code, error["field"]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"candidates": None}, "candidates"),
        ({"candidates": ["a", ""]}, "candidates.1"),
        ({"candidates": [1.5]}, "candidates.0"),
        ({"candidates": [True]}, "candidates.0"),
        ({"candidates": ["é" * 257]}, "candidates.0"),
        ({"candidates": ["a"] * 10_001}, "candidates"),
        ({"candidates": ["\ud800"]}, None),
        ({"topk": 3}, "topk"),
        ({"top_k": 0}, "top_k"),
        ({"top_k": True}, "top_k"),
        ({"weights": {"buy": 1}}, "weights.buy"),
        ({"weights": {"click": float("nan")}}, "weights.click"),
        ({"weights": {"click": 1e300}}, "weights.click"),
        ({"context": {"tab": {"a": 1}}}, "context.tab"),
        ({"context": {"tab": float("inf")}}, "context.tab"),
        ({"context": {"tab": 10**400}}, "context.tab"),
        ({"at": "yesterday"}, "at"),
        ({"at": True}, "at"),
        ({"at": float("nan")}, "at"),
        ({"at": 10**30}, "at"),
        ({"history": [PAST_EVENT, PAST_EVENT | {"actions": ["buy"]}]}, "history.1.actions"),
        ({"history": [PAST_EVENT | {"rating": 5}]}, "history.0.rating"),
        ({"history": [PAST_EVENT] * 20_001}, "history"),
    ],
)
def test_a_bad_field_is_named(server, fields, field):
    body = json.dumps({"candidates": ["a"]} | fields)
    assert parse_error(server.client.post("/v1/rank", content=body, headers=JSON)) == (422, field)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 100_000])
@pytest.mark.parametrize("route", ["POST rank", "POST events", "PUT items", "PUT users/bad"])
def test_a_body_that_is_not_a_json_object_is_rejected(server, route, body):
    method, path = route.split()
    response = server.client.request(method, f"/v1/{path}", content=body, headers=JSON)
    assert parse_error(response) == (422, None)


@pytest.mark.parametrize(
    ("route", "body", "field", "expected_names"),
    [
        ("POST rank", {"candidate": ["a"]}, "candidate", {"candidates", "top_k", "user_id"}),
        (
            "POST rank",
            {"candidates": [], "history": [PAST_EVENT | {"rating": 5}]},
            "history.0.rating",
            {"item_id", "timestamp", "actions", "request_id"},
        ),
        ("POST recommend", {"exclude": {"ids": []}}, "exclude.ids", {"seen", "item_ids"}),
        ("POST events", {"events": [{"user": "u"}]}, "events.0.user", {"user_id", "value"}),
        ("PUT items", {"items": [{"id": "a"}]}, "items.0.id", {"item_id", "features"}),
        ("PUT users/bad", {"country": "NZ"}, "country", {"features"}),
        ("POST users/merge", {"source": "a"}, "source", {"source_user_id", "target_user_id"}),
    ],
)
def test_an_unknown_field_lists_the_valid_fields(server, route, body, field, expected_names):
    method, path = route.split()
    response = server.client.request(method, f"/v1/{path}", json=body)
    assert parse_error(response) == (422, field)
    prefix, names = response.json()["error"]["message"].split(": ")
    assert prefix == "Unknown field. The valid fields are"
    assert expected_names <= set(names.split(", "))


def test_extreme_values_that_are_allowed_work(server):
    times = ("0001-01-02T00:00:00+23:00", "9999-12-30T23:59:59-23:00")
    history = [PAST_EVENT | {"timestamp": time} for time in times]
    for at, length in ((None, 2), (times[0], 0)):
        response = server.rank(candidates=["a"], history=history, at=at, top_k=10**30)
        assert (response["history_length"], len(response["items"])) == (length, 1)
    server.put_items({"extreme": {"price": 1e308, "category": 2**64, "tags": [1.5, False, ""]}})
    assert 0 < server.rank(candidates=["extreme"])["items"][0]["score"] < 1


def test_other_errors_have_the_same_shape(server):
    client, large = server.client, b" " * (8 * 2**20 + 1)
    assert parse_error(client.post("/v1/rank", content=large, headers=JSON)) == (413, None)
    assert parse_error(client.put("/v1/items", content=iter([large]), headers=JSON)) == (413, None)
    assert parse_error(client.post("/v1/events", content='{"events": []}')) == (415, None)
    assert parse_error(client.get("/v1/rank")) == (405, None)
    assert parse_error(client.get("/docs")) == (404, None)
    assert parse_error(client.get("/v1/users/u?limit=0")) == (422, "limit")
    assert parse_error(client.get("/v1/users/u?cursor=what")) == (422, "cursor")
    assert parse_error(client.delete("/v1/users/")) == (404, None)
    assert parse_error(client.delete("/v1/users/Jos%E9")) == (422, "user_id")
    features = dict.fromkeys(range(200), "x" * 10_000)
    assert parse_error(client.put("/v1/users/bad", json={"features": features})) == (
        422,
        "features",
    )
    assert parse_error(client.post("/nowhere", content=large, headers=JSON)) == (404, None)


def test_a_truncated_body_writes_nothing(server):
    body = f'{{"events": [{{{EVENT}, "timestamp": 1}}]}}'
    head = "POST /v1/events HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.client.base_url.port)) as connection:
        connection.sendall(f"{head}content-length: 999\r\n\r\n{body}".encode())
    server.client.get("/healthz")
    assert server.client.get("/v1/users/bad").json()["events"] == []


def test_oversized_headers_close_the_connection(server):
    with socket.create_connection(("127.0.0.1", server.client.base_url.port)) as connection:
        with pytest.raises(ConnectionError):
            connection.sendall(b"GET /healthz HTTP/1.1\r\nlong: " + b"x" * 2**25)
        assert server.client.get("/healthz").status_code == 200


def test_a_failed_start_is_one_line(server, tmp_path):
    failures = {
        "--api-key": ("--host", "0.0.0.0", "--port", 0),
        "cuda": ("--device", "cuda", "--port", 0),
        "in use": ("--port", server.client.base_url.port),
    }
    env = {"CCFORMER_API_KEY": "", "CUDA_VISIBLE_DEVICES": ""}
    for reason, options in failures.items():
        result = run_ccformer("serve", "--home", tmp_path, *options, env=env)
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
        assert reason in result.stderr


def test_schemathesis_finds_no_fault(serve, new_home, tmp_path):
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    options = f"--checks {checks} --seed 1 --max-examples 20 --phases examples,fuzzing"
    with serve(new_home(), "--deadline-ms", 60_000) as server:
        program = Path(sys.executable).with_name("schemathesis")
        result = subprocess.run(
            [program, "run", f"{server.url}/openapi.json", *options.split()],
            cwd=tmp_path,
            env=os.environ | {"NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout
        assert server.get_metric("ccformer_requests_total", route="rank", status="200") > 0
