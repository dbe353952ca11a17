"""A home directory written by commit 2600106 (format version 1) still serves and trains.

The archive contains a simulated log, the home, and `expected.json` with that commit's outputs. The
home has a SQLite store, a CCFormer and a DLRM version with their checkpoints, an interrupted run
and a running experiment. The `*.debug_pkl` members (source locations) were removed from its
TorchScript files. These tests use only commands and routes, so that refactoring never changes them.
"""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx
import pytest

ARCHIVE = Path(__file__).parent / "fixtures" / "format_1_home.tar.xz"
EXECUTABLE = str(Path(sys.executable).with_name("ccformer"))
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith("CCFORMER_")
}


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Extract the archive into the working directory, and return the recorded outputs."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def client(expected):
    command = [EXECUTABLE, "serve", "--home", "home", "--port", "0", "--precision", "fp32"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT) as server:
        try:
            url = server.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.terminate()


def run_command(*arguments):
    command = [EXECUTABLE, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_server_returns_the_recorded_scores_variants_and_users(expected, client):
    assert {ranking["model"] for ranking in expected["rankings"]} == {"ccformer", "dlrm"}
    for ranking in expected["rankings"]:
        response = client.post("/v1/rank", json=ranking["request"]).raise_for_status().json()
        for field in ("model", "version", "history_length"):
            assert response[field] == ranking[field]
        assert {item["item_id"]: item["scores"] for item in response["items"]} == {
            item_id: pytest.approx(scores, abs=1e-4)
            for item_id, scores in ranking["scores"].items()
        }

    user = client.get(f"/v1/users/{expected['user']['user_id']}").json()
    assert {field: user[field] for field in expected["user"]} == expected["user"]
    assert client.get(f"/v1/users/{expected['erased_user_id']}").json()["erased"]


def test_experiment_report_has_the_recorded_users_and_rates(expected):
    def select_fields(report):
        metrics = {metric["name"]: metric for metric in report["metrics"]}
        return [
            (report[variant]["versions"], report[variant]["users"], metrics["click rate"][variant])
            for variant in ("control", "treatment")
        ]

    report = json.loads(run_command("experiment", "report", "--json", "--home", "home"))
    assert select_fields(report) == select_fields(expected["experiment_report"])


def test_interrupted_run_resumes_from_its_checkpoint(expected):
    run_command(*expected["unfinished_command"], "--report", "report.json")
    training = json.loads(Path("report.json").read_text())["training"]
    assert training["steps"] > training["resumed_at_step"] == expected["unfinished_step"]
    assert not list(Path("home/runs").glob("*/*.pt"))


def test_continual_training_starts_from_the_stored_version(expected):
    parent_version = next(r["version"] for r in expected["rankings"] if r["model"] == "ccformer")
    options = ["--feedback-minutes", "0", "--valid-from", "2025-12-30T00:00:00Z"]
    run_command(
        "train", "--from", "ccformer", "--home", "home", "--report", "report.json", *options
    )
    report = json.loads(Path("report.json").read_text())
    assert report["comparison"]["against"] == parent_version
    assert report["training"]["steps"] > 0
    assert len(list(Path("home/models/ccformer").glob("*/manifest.json"))) == 2
