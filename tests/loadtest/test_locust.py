import subprocess
import sys

import pytest

from ccformer.loadtest.locust_runner import LOCUSTFILE
from ccformer.store import open_store
from support.server import Server, build_environment, run_ccformer
from support.versions import export_random_version

KEY = "a-key-for-this-test-only"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with open_store(home) as store:
        for model in ("ccformer", "dlrm"):
            store.promote_version(model, export_random_version(home, model, model).version)
    with Server(home, "--engine", "onnxruntime", "--workers", 1, "--api-key", KEY) as server:
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        event = {"user_id": "ann", "timestamp": "2020-01-01T00:00:00Z", "actions": []}
        server.post_events([event | {"item_id": item} for item in "abc"])
        yield server


def count_requests(server, model, route="rank"):
    return server.get_metric("ccformer_requests_total", route=route, model=model, status="200")


def run_loadtest(server, *options):
    return run_ccformer(
        "loadtest", "--url", server.url, "--home", server.home, "--seconds", 1, *options
    )


def test_loadtest_compares_both_routes_with_the_stores_own_ids(server):
    process = run_loadtest(server, "--users", 2, "--api-key", KEY)
    header, _, *lines = (
        [c.strip() for c in x.split("|")[1:-1]] for x in process.stdout.splitlines()
    )
    rows = [dict(zip(header, line, strict=True)) for line in lines]

    assert [row["route"] for row in rows] == ["/v1/rank", "/v1/models/dlrm/rank"]
    for row, model in zip(rows, ("ccformer", "dlrm"), strict=True):
        assert 0 < int(row["requests"].replace(",", "")) <= count_requests(server, model)
        assert float(row["p50 ms"].replace(",", "")) <= float(row["p99 ms"].replace(",", ""))
        assert row["failed"] == "0"
    assert server.get_metric("ccformer_history_length_sum") > 0


def test_loadtest_reports_why_every_request_failed(server):
    process = run_loadtest(server, "--users", 1)
    assert process.returncode == 1
    assert "every request to /v1/rank failed" in process.stderr
    assert "401" in process.stderr


def test_plain_locust_ranks_and_recommends(server, tmp_path):
    before = count_requests(server, "dlrm")
    options = "--headless", "--host", server.url, "--users", "2", "--run-time", "1"
    options += "--paths", "/v1/recommend,/v1/models/dlrm/rank"
    command = [sys.executable, "-m", "locust", "-f", LOCUSTFILE, *options]
    env = build_environment({"CCFORMER_API_KEY": KEY})
    subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True, timeout=300)
    assert count_requests(server, "ccformer", "recommend") > 0
    assert count_requests(server, "dlrm") > before
