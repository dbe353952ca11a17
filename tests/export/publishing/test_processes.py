"""Runs that need their own processes: signals, a full disk, torchrun and the demo."""

import resource
import shlex
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
import torch

from ccformer.cli.commands.demo import demo
from ccformer.common.errors import UserError
from ccformer.data.source import LogSource
from ccformer.export.publishing.pipeline import TrainingJob, train_and_publish
from ccformer.export.publishing.versions import PublishedVersion
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.store import open_store
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.split import split_by_time
from ccformer.training.trainer import train_model
from support.logs_for_training import (
    TINY_CHANGES,
    build_timeline,
    flatten_weights,
    make_click_rows,
    write_csv,
)
from support.server import CCFORMER, build_environment, wait_until


def build_train_command(directory, overrides):
    options = [f"--set={name}={value}" for name, value in overrides.items()]
    return [CCFORMER, "train", directory / "events.csv", "--home", directory, *options]


def train_uninterrupted(timeline, overrides):
    split, config = split_by_time(timeline), TrainingConfig().apply_overrides(overrides)
    fit = train_model(timeline, split.train, config, valid=split.valid)
    return flatten_weights(fit.ranker)


def load_published_weights(home):
    with open_store(home, None) as store:
        return flatten_weights(
            PublishedVersion.find(VersionRepository(home), store, None, None).ranker
        )


def test_after_kill_9_the_same_command_ends_with_the_same_weights(tmp_path):
    timeline = build_timeline(tmp_path, make_click_rows())
    overrides = {name: str(value) for name, value in TINY_CHANGES.items()}
    overrides |= {"checkpoint_seconds": "0", "epochs": "2"}
    threads = build_environment({"OMP_NUM_THREADS": str(torch.get_num_threads())})
    with subprocess.Popen(build_train_command(tmp_path, overrides), env=threads) as process:
        try:
            wait_until(lambda: list(tmp_path.glob("runs/*/fit.pt")), 120)
            assert psutil.Process(process.pid).children() == []  # So none can outlive it.
        finally:
            process.kill()

    job = TrainingJob(source=LogSource(events=(tmp_path / "events.csv",)), changes=overrides)
    with open_store(tmp_path, None) as store:
        training = train_and_publish(job, tmp_path, store).report["training"]
    assert 0 < training["resumed_at_step"] < training["steps"]
    assert torch.equal(load_published_weights(tmp_path), train_uninterrupted(timeline, overrides))
    assert not list(tmp_path.glob("runs/*"))


def test_sigterm_removes_the_prepared_log(tmp_path):
    write_csv(tmp_path / "events.csv", make_click_rows())
    command = build_train_command(
        tmp_path, {**TINY_CHANGES, "checkpoint_seconds": 0, "epochs": 1000}
    )
    with subprocess.Popen(command, env=build_environment()) as process:
        try:
            wait_until(lambda: list(tmp_path.glob("runs/*/fit.pt")), 120)
            assert list(tmp_path.glob("prepared/*"))
        finally:
            process.terminate()
    assert process.returncode == 143
    assert not list(tmp_path.glob("prepared/*"))
    assert [path.name for path in tmp_path.glob("runs/*/*")] == ["fit.pt"]


def test_write_error_in_export_is_one_line_and_leaves_no_files(tmp_path):
    """The size limit admits the version's checkpoint, but not its larger TorchScript file."""
    job = TrainingJob(
        source=LogSource(events=(write_csv(tmp_path / "events.csv", make_click_rows(200)),)),
        changes={**TINY_CHANGES, "max_steps": 1},
        imports=False,
    )
    with open_store(tmp_path, None) as store:
        train_and_publish(job, tmp_path, store)
    files = set(tmp_path.glob("models/**/*"))
    limit = next(path for path in files if path.name == "ranker.pt").stat().st_size + 1000
    result = subprocess.run(
        [CCFORMER, "export", "--home", tmp_path],
        capture_output=True,
        text=True,
        env=build_environment(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert result.returncode == 1
    assert result.stderr.strip().splitlines() == ["error: [Errno 27] File too large"]
    assert set(tmp_path.glob("models/**/*")) == files


def test_two_processes_train_the_model_that_one_does(tmp_path):
    timeline = build_timeline(tmp_path, make_click_rows())
    no_dropout = dict.fromkeys(("dropout", "item_dropout", "user_dropout", "feature_dropout"), 0)
    overrides = {**TINY_CHANGES, **no_dropout, "epochs": 1}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*torchrun, *loopback, *build_train_command(tmp_path, overrides)]
    interface = socket.if_indextoname(1)
    subprocess.run(
        command, check=True, timeout=240, env=build_environment({"GLOO_SOCKET_IFNAME": interface})
    )
    assert len(VersionRepository(tmp_path).list_versions("ccformer")) == 1
    expected = train_uninterrupted(timeline, overrides)
    torch.testing.assert_close(load_published_weights(tmp_path), expected, atol=1e-3, rtol=0)


def test_the_demo_trains_once_in_its_own_home_and_serves_both_models(tmp_path):
    real = {"CCFORMER_HOME": str(tmp_path / "real"), "PYTHONPROFILEIMPORTTIME": "1"}
    command = [CCFORMER, "demo", "--port", "0", "--users", "20"]
    for is_first_run in (True, False):
        with (
            (tmp_path / "errors").open("w") as errors,
            subprocess.Popen(
                command,
                cwd=tmp_path,
                env=build_environment(real),
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            ) as process,
        ):
            try:
                output = ""
                while "Console:" not in output and (line := process.stdout.readline()):
                    output += line
                curl_line = next(line for line in output.splitlines() if "curl" in line)
                _, url, _, _, _, body = shlex.split(curl_line)
                with httpx.Client(
                    trust_env=False, headers={"content-type": "application/json"}
                ) as client:
                    for model, path in (("ccformer", "/v1"), ("dlrm", "/v1/models/dlrm")):
                        response = client.post(url.replace("/v1", path), content=body).json()
                        assert response["model"] == model
                        assert response["history_length"] > 0
            finally:
                process.terminate()
        assert ("come from simulated data" in output) == is_first_run
        assert (" torch.nn\n" in (tmp_path / "errors").read_text()) == is_first_run
    assert not (tmp_path / "real").exists()


def test_demo_rejects_a_home_with_real_data(tmp_path):
    with open_store(tmp_path, None) as store:
        store.add_actions(["buy"])
    with pytest.raises(UserError, match="contains real data"):
        demo(home=tmp_path, port=0)
