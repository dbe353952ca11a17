"""The device process, with the batched engine on the CPU: the code that a GPU server runs."""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

from ccformer.common.errors import OverloadedError, UserError
from ccformer.export.reference import make_synthetic_request
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.runtime.device.channel import Channel
from ccformer.runtime.device.process import run_device_process
from ccformer.runtime.device.server import DeviceServer
from ccformer.runtime.engines import EngineOptions
from ccformer.runtime.engines.batched.engine import BatchedEngine
from ccformer.runtime.executor import Executor
from ccformer.store import open_store
from support.server import Server, wait_until
from support.versions import ACTIONS, export_random_version

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the device process needs Linux")

OPTIONS = EngineOptions(engine="batched")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with open_store(home := tmp_path_factory.mktemp("home")) as store:
        store.add_actions(ACTIONS)
        store.promote_version("ccformer", export_random_version(home, has_counters=True).version)
    return home


@pytest.fixture(scope="module")
def version(home):
    repository = VersionRepository(home)
    return repository.open("ccformer", repository.resolve_version("ccformer"))


def score_request(executor, request):
    return executor.score_candidates(
        executor.encode_histories([request.history], [None]), [request]
    )[0]


def find_device_processes(parent):
    children = parent.children(recursive=True)
    return [
        x for x in children if x.status() != "zombie" and "device.server" in " ".join(x.cmdline())
    ]


def test_waiting_workers_form_one_batch_and_a_bad_request_fails_alone(
    version, tmp_path_factory, monkeypatch
):
    server, listener = DeviceServer(OPTIONS, 2**20), socket.socket(socket.AF_UNIX)
    listener.bind(address := str(tmp_path_factory.mktemp("s") / "s"))
    listener.listen()
    threading.Thread(target=server.accept_connections, args=[listener], daemon=True).start()
    workers = [Executor(version, EngineOptions(device_address=address)) for _ in range(3)]
    requests = [
        make_synthetic_request(version.encoder, *size, 1) for size in ((0, 5), (9, 70), (63, 2100))
    ]
    local = Executor(version, OPTIONS)
    expected = [score_request(local, request) for request in requests]
    encode, batch_sizes = BatchedEngine.encode_histories, []
    monkeypatch.setattr(
        BatchedEngine,
        "encode_histories",
        lambda self, *x: batch_sizes.append(len(x[0])) or encode(self, *x),
    )

    def run_batch():
        with ThreadPoolExecutor(3) as pool:
            futures = [
                pool.submit(score_request, *pair) for pair in zip(workers, requests, strict=True)
            ]
            wait_until(lambda: len(server._selector.select(0)) == 3)
            server.process_ready_jobs(0)
        return futures

    for future, scores in zip(run_batch(), expected, strict=True):
        assert future.result() == pytest.approx(scores, abs=1e-5)
    assert batch_sizes == [3]

    requests[1].candidates[0, 0] = -1
    first, failed, last = run_batch()
    assert "outside the embedding table" in str(failed.exception())
    assert first.result() == pytest.approx(expected[0], abs=1e-5)
    assert last.result() == pytest.approx(expected[2], abs=1e-5)


def test_channel_shares_arrays_without_os_memfd_create(tmp_path_factory, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := str(tmp_path_factory.mktemp("s") / "s"))
        listener.listen()
        client, server = Channel.connect(address), Channel.accept(listener.accept()[0])
    assert server.view_arrays(client.write_arrays([np.arange(3)]))[0].tolist() == [0, 1, 2]


def test_killed_device_process_is_replaced(version, tmp_path):
    request = make_synthetic_request(version.encoder, 20, 5, 1)
    with run_device_process(OPTIONS, 1) as options:
        executor = Executor(version, replace(options, threads=1))
        expected = score_request(executor, request)
        with pytest.raises(UserError, match="not a complete model version"):
            Executor(replace(version, directory=tmp_path), options)
        find_device_processes(psutil.Process())[0].kill()
        with pytest.raises(OverloadedError):
            score_request(executor, request)
        version.directory.rename(moved_directory := tmp_path / "moved")
        try:
            with pytest.raises(OverloadedError, match="failed to load"):
                score_request(executor, request)
        finally:
            moved_directory.rename(version.directory)
        assert (score_request(executor, request) == expected).all()
    assert not find_device_processes(psutil.Process())


def test_workers_share_one_device_process_that_exits_with_the_server(home):
    with Server(home, "--engine", "batched", "--workers", 2) as server:
        (device_process,) = find_device_processes(psutil.Process(server.process.pid))
        assert server.client.get("/v1/models").json()["models"][0]["engine"] == "batched"
        body = {"user_id": "u1", "candidates": ["i1", "i2"]}
        before = server.rank(**body)["items"]
        server.post_events(
            [{"user_id": "u1", "item_id": "i3", "request_id": "r", "actions": ["click"]}]
        )
        assert server.rank(**body)["items"] != before
        server.kill()
    wait_until(lambda: not device_process.is_running() or device_process.status() == "zombie")
