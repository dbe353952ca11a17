"""A server with two worker processes behaves as one."""

import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import psutil
import pytest

from ccformer.common.errors import OverloadedError
from ccformer.runtime.engines import EngineOptions
from ccformer.service.json_logging import JsonLogHandler
from ccformer.service.metrics import ProcessMetrics
from ccformer.service.server import main, supervisor
from ccformer.service.settings import ServerSettings
from support.deployment import create_client
from support.server import invoke_cli, wait_until

CANDIDATES = [f"i{n}" for n in range(20)]


@pytest.fixture(scope="module")
def pool(serve, new_home):
    with serve(new_home(), "--workers", 2, "--deadline-ms", 60_000) as server:
        yield server


def list_workers(server):
    return psutil.Process(server.process.pid).children()


def build_click(user_id, index):
    timestamp = 1_700_000_000 + index
    return {
        "user_id": user_id,
        "item_id": f"i{index}",
        "timestamp": timestamp,
        "actions": ["click"],
    }


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_each_user_misses_the_cache_once_and_metrics_cover_all_workers(pool):
    def get_lookup_counts():
        return [pool.get_metric("ccformer_cache_lookups_total", result=r) for r in ("miss", "hit")]

    user_ids = [f"regular {index}" for index in range(7)]  # Odd, so that round robin would miss.
    pool.post_events([build_click(user_id, 1) for user_id in user_ids])
    miss_count, hit_count = get_lookup_counts()
    for user_id in user_ids * 3:
        assert pool.rank(user_id=user_id, candidates=CANDIDATES)["history_length"] == 1
    assert get_lookup_counts() == [miss_count + 7, hit_count + 14]
    assert pool.get_metric("ccformer_stage_seconds_count", stage="score") == pool.get_metric(
        "ccformer_requests_total", route="rank", status="200"
    )
    assert pool.get_metric("ccformer_store_up") == pool.get_metric("ccformer_model_info") == 1
    assert pool.get_metric("ccformer_workers") == 2


def test_one_connection_uses_every_worker(pool):
    def get_read_bytes():
        return [worker.io_counters().read_chars for worker in list_workers(pool)]

    before = get_read_bytes()
    body = json.dumps({"candidates": CANDIDATES}).ljust(2**20)
    for _ in range(10):
        headers = {"content-type": "application/json"}
        pool.client.post("/v1/rank", content=body, headers=headers).raise_for_status()
    assert [round((b - a) / 2**20) for a, b in zip(before, get_read_bytes(), strict=True)] == [5, 5]


def test_erasure_evicts_the_user_from_every_worker_before_it_is_acknowledged(pool):
    user_ids = [f"erased {index}" for index in range(3)]
    pool.post_events([build_click(user_id, 1) for user_id in user_ids])
    cache_bytes = pool.get_metric("ccformer_cache_bytes")
    for user_id in user_ids:
        pool.rank(user_id=user_id, candidates=CANDIDATES)
        assert pool.get_metric("ccformer_cache_bytes") > cache_bytes
        assert pool.client.delete(f"/v1/users/{user_id}").status_code == 204
        assert pool.get_metric("ccformer_cache_bytes") == cache_bytes


def test_models_route_reports_a_promotion_once_every_worker_serves_it(pool, exported):
    for version in (exported.second, exported.first):
        invoke_cli("promote", "ccformer", version, "--home", pool.home)
        wait_until(lambda expected=version: pool.get_live_versions()["ccformer"] == expected)
        assert {pool.rank(candidates=CANDIDATES)["version"] for _ in range(4)} == {version}


def test_killed_worker_is_replaced_and_no_acknowledged_event_is_lost(pool):
    indices, acknowledged, statuses = count(), [], set()

    def write_until_replaced():
        with create_client(pool.url) as client:
            while not replaced:
                user_id = f"writer {next(indices)}"
                response = client.post("/v1/events", json={"events": [build_click(user_id, 1)]})
                statuses.add(response.status_code)
                if response.status_code == 200:
                    acknowledged.append(user_id)
                time.sleep(0.02)

    candidate_count, replaced = pool.get_metric("ccformer_candidates_total"), False
    with ThreadPoolExecutor() as executor:
        writers = [executor.submit(write_until_replaced) for _ in range(2)]
        try:
            wait_until(lambda: len(acknowledged) > 5)
            list_workers(pool)[0].kill()
            wait_until(lambda: pool.get_metric("ccformer_workers") == 1)
            assert pool.get_metric("ccformer_candidates_total") == candidate_count
            assert pool.client.get("/readyz").status_code == 200
            wait_until(lambda: pool.get_metric("ccformer_worker_restarts_total") == 1)
        finally:
            replaced = True
        for writer in writers:
            writer.result()
    assert statuses <= {200, 503}
    assert pool.get_metric("ccformer_workers") == len(list_workers(pool)) == 2
    for user_id in acknowledged:
        assert len(pool.client.get(f"/v1/users/{user_id}").json()["events"]) == 1
    assert "exited with status -9" in pool.read_log()
    assert all("message" in json.loads(line) for line in pool.read_log().splitlines()[:-1])


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_supervisor(serve, tmp_path, signal_number):
    with serve(tmp_path, "--workers", 2, "--drain-seconds", 1) as server:
        workers = list_workers(server)
        server.process.send_signal(signal_number)
        if signal_number == signal.SIGTERM:
            for worker in workers:  # As systemd does.
                worker.terminate()
            wait_until(lambda: server.client.get("/readyz").status_code == 503)
            assert server.rank(candidates=["a"])["items"][0]["item_id"] == "a"
            assert server.process.wait(60) == 0
        wait_until(lambda: not any(map(is_running, workers)))
        assert len(workers) == 2


@pytest.mark.parametrize(
    ("thread_count", "memory_gib", "expected"),
    [(1, 64, 1), (12, 64, 12), (64, 2, 2), (96, 512, 32)],
)
def test_default_worker_count(monkeypatch, thread_count, memory_gib, expected):
    monkeypatch.setattr(main.process, "get_memory_limit", lambda: memory_gib * 2**30)
    assert main.get_default_worker_count(thread_count, cache_mb=512) == expected


def test_unresponsive_worker_is_replaced(new_home, monkeypatch):
    monkeypatch.setattr(supervisor, "_PING_INTERVAL_SECONDS", 0.2)

    async def freeze_worker():
        settings, metrics = ServerSettings(home=new_home()), ProcessMetrics()
        workers = supervisor.Supervisor(settings, EngineOptions(), JsonLogHandler(), metrics)
        await workers.start_workers(1)
        try:
            (frozen,) = workers.ready_workers
            frozen._process.send_signal(signal.SIGSTOP)
            with pytest.raises(OverloadedError):
                await frozen.call_method("collect_metrics")
            while not workers.ready_workers:
                await asyncio.sleep(0.1)
            assert await workers.ready_workers[0].call_method("collect_metrics")
        finally:
            await workers.stop_workers()

    asyncio.run(asyncio.wait_for(freeze_worker(), 120))
