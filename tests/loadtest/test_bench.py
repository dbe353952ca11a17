"""Tiny runs of every suite. They check scores and structure, and never a speed."""

import json
import sys
from dataclasses import replace

import psutil
import pytest

from ccformer.common.errors import UserError
from ccformer.loadtest.baselines import environments
from ccformer.loadtest.harness.preparation import prepare_workspace
from ccformer.loadtest.harness.report import Report
from ccformer.loadtest.harness.workspace import Workload, Workspace
from ccformer.loadtest.suites import comparison, machine, microbenchmarks, stress, sweep, targets
from ccformer.store import open_store
from support.server import run_ccformer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")

TINY = Workload(preset="small", items=100, users=4, events=(40, 300), candidates=5)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two baselines need nothing that ccformer lacks, so this environment stands in for theirs."""
    root = tmp_path_factory.mktemp("bench")
    (root / "peers").mkdir()
    for name in ("fastapi", "tuned"):
        (root / "peers" / name).symlink_to(sys.prefix)
        (root / "peers" / f"{name}.txt").write_text(" ".join(environments.list_requirements(name)))
    return root


@pytest.fixture
def workspace(root):
    with Workspace.open(root, TINY) as workspace:
        yield workspace


@pytest.fixture
def run_suite(workspace, tmp_path):
    def run(suite, *arguments):
        suite.run_suite(workspace, Report(tmp_path / "report.json", {}), *arguments)
        return json.loads((tmp_path / "report.json").read_text())

    return run


def test_comparison_with_baselines(run_suite, tmp_path, capsys):
    names = ["cold", "browsing-onnxruntime", "plain", "fastapi", "tuned"]
    tables = run_suite(comparison, names, 0.05, 2, 2)

    assert [row["target"] for row in tables["throughput"]] == names
    for row in tables["throughput"]:
        assert 0 < row["min"] <= row["requests/s"] <= row["max"]
        assert row["largest error"] <= (1e-4 if row["engine"].endswith("fp32") else 1e-2)
    assert {(row["target"], row["against"]) for row in tables["ratios"]} == {
        ("cold", "fastapi"),
        ("cold", "tuned"),
        ("cold", "plain"),
        ("browsing-onnxruntime", "fastapi"),
        ("browsing-onnxruntime", "tuned"),
    }
    assert len(tables["open loop"]) == 2 * len(names)
    assert all(row["engine ms"] > 0 for row in tables["one caller"])
    assert tables["fraction of the core's peak"][0]["Mop a request"] > 1
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")
    assert "| target " in capsys.readouterr().out


def test_wrong_scores_stop_the_benchmark_and_its_servers(root):
    before = set(psutil.Process().children())
    with Workspace.open(root, TINY) as workspace:
        prepare_workspace(workspace, ["ccformer", "dlrm"])
        (baseline,) = targets.start_targets(workspace, ["fastapi"])
        with (
            baseline.server.resumed(),
            pytest.raises(UserError, match="from the unoptimized graph"),
        ):
            targets.check_scores(workspace, replace(baseline, model="dlrm"))
    assert set(psutil.Process().children()) <= before


def test_microbenchmarks(run_suite):
    tables = run_suite(microbenchmarks, 0.01)
    assert all(row["ms"] > 0 for row in tables["one request"])
    assert [row["bytes a row"] for row in tables["embedding lookup"]] == [256, 68]
    assert [row["threads"] for row in tables["inference threads"]] == [1, 2]


def test_whole_machine(run_suite):
    rows = run_suite(machine, 0.05, 1, "cpu")["whole machine"]
    assert [row["failed"] for row in rows] == [0, 0]
    assert rows[1]["against the first"] == pytest.approx(
        rows[1]["requests/s"] / rows[0]["requests/s"]
    )


def test_sweep_leaves_the_prepared_store_as_it_was(run_suite, workspace):
    tables = run_suite(sweep, 0.02)
    assert [row["candidates"] for row in tables["by candidates"]] == [1, 10, 50]
    assert len(tables["by history"]) == 2 * len(sweep.HISTORIES)
    assert not any(row["failed"] for row in tables["by candidates"] + tables["by history"])
    with open_store(workspace.data / "home") as store:
        assert store.list_user_events("with-10-events")[0] == []


def test_stress(run_suite, monkeypatch):
    monkeypatch.setenv("CCFORMER_STORE", "not a store")  # The servers must not inherit it.
    tables = run_suite(stress, [], stress.Sizes(0.1, swaps=2, soak_seconds=0.5, large_items=300))
    assert tables["writes"][-1]["events/s"] > 0
    assert [row["traffic"] for row in tables["swaps"]] == ["no swaps", "1 swaps", "1 swaps"]
    assert tables["large"][0]["completed/s"] > 0
    assert [row["failed"] for name in ("writes", "swaps", "soak") for row in tables[name]] == [
        0
    ] * 14
    for row in tables["overload"]:  # Only the excess rankings may be rejected.
        assert row["failed"] == 0 or (
            row["traffic"].startswith("5x") and row["failed"].endswith("x 503")
        )


def test_an_unknown_target_is_named_before_any_setup(tmp_path):
    result = run_ccformer("bench", "--home", tmp_path, "--only", "cold,nginx")
    assert result.returncode == 1
    assert "there is no target 'nginx'" in result.stderr
    assert not list(tmp_path.glob("bench/data*"))


@pytest.mark.parametrize("has_bf16", [True, False])
def test_default_targets_are_those_that_this_cpu_can_run(monkeypatch, has_bf16):
    monkeypatch.setattr(targets, "has_bf16", lambda: has_bf16)
    excluded = set(targets.NAMES) - set(targets.list_available_targets())
    assert excluded == (set() if has_bf16 else {"cold-bf16"})
