import itertools
import multiprocessing
import random
import resource
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from ccformer.service.server.main import serve as serve_in_process
from ccformer.service.settings import ServerSettings
from ccformer.store import open_store
from support.deployment import create_client
from support.rankings import ITEM_IDS, make_events
from support.server import Server, wait_until
from support.stores import RedisServer


def test_kill_9_during_writes_loses_nothing_acknowledged(tmp_path):
    rng, numbers, acknowledged = random.Random(0), itertools.count(), []

    def write_until_disconnected(url):
        with suppress(httpx.TransportError), create_client(url) as client:
            while True:
                batch = f"batch{next(numbers)}"
                events = make_events(f"{batch}a", 5) + make_events(f"{batch}b", 5)
                client.post("/v1/events", json={"events": events}).raise_for_status()
                acknowledged.append(batch)

    # Forking saves importing the service twenty times.
    fork_context = multiprocessing.get_context("forkserver")
    fork_context.set_forkserver_preload(["ccformer.service.server.main"])
    settings = ServerSettings(
        home=tmp_path, port=0, workers=1, actions=["click", "like"], log_requests=False
    )
    for _ in range(20):
        urls = fork_context.Queue()
        server = fork_context.Process(target=serve_in_process, args=(settings, urls.put))
        server.start()
        with ThreadPoolExecutor() as pool:
            try:
                url, target_count = urls.get(timeout=180), len(acknowledged) + rng.randint(1, 10)
                writers = [pool.submit(write_until_disconnected, url) for _ in range(3)]
                wait_until(lambda target_count=target_count: len(acknowledged) >= target_count)
            finally:
                server.kill()
                server.join()
            for writer in writers:
                writer.result()

    with open_store(tmp_path) as store:
        for batch in (f"batch{n}" for n in range(next(numbers))):
            stored_count = sum(len(store.list_user_events(batch + suffix)[0]) for suffix in "ab")
            assert stored_count in ((10,) if batch in acknowledged else (0, 10))


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_stops_writes_but_not_ranking(serve, new_home):
    with serve(new_home(), "--no-log-requests") as server:
        server.post_events(make_events("u1", 5))
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
        response = server.client.post("/v1/events", json={"events": make_events("u1", 50)})
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert server.rank(user_id="u1", candidates=ITEM_IDS)["history_length"] == 5
        assert server.client.get("/readyz").status_code == 200

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        server.post_events(make_events("u1", 50))
        assert server.rank(user_id="u1", candidates=ITEM_IDS)["history_length"] == 50


def test_redis_down_gives_503_and_the_server_recovers(serve, new_home, tmp_path):
    with RedisServer(tmp_path) as redis, serve(new_home(redis.url), store=redis.url) as server:
        request = {"user_id": "u1", "candidates": ITEM_IDS}
        server.post_events(make_events("u1", 12))
        before = server.rank(**request)

        redis.stop()
        assert server.client.post("/v1/rank", json=request).status_code == 503
        events = {"events": make_events("u1", 20)}
        assert server.client.post("/v1/events", json=events).status_code == 503
        wait_until(lambda: server.client.get("/readyz").status_code == 503)
        assert server.get_metric("ccformer_store_up") == 0
        assert server.client.get("/healthz").status_code == 200

        redis.start()
        wait_until(lambda: server.client.get("/readyz").status_code == 200)
        after = server.rank(**request)
        assert (after["history_length"], after["items"]) == (12, before["items"])


def test_overload_is_rejected_and_the_server_recovers(serve, new_home):
    large = {"candidates": [f"x{n}" for n in range(2000)], "top_k": 1}
    with serve(new_home(), "--threads", 1, "--deadline-ms", 20) as server:
        with ThreadPoolExecutor(40) as pool:
            responses = list(
                pool.map(lambda _: server.client.post("/v1/rank", json=large), range(80))
            )
        rejected = [response for response in responses if response.status_code != 200]
        assert {(r.status_code, r.headers["retry-after"]) for r in rejected} == {(503, "1")}
        assert server.get_metric("ccformer_shed_total") == len(rejected) < len(responses)
        assert server.get_metric("ccformer_candidates_total") == 2000 * (
            len(responses) - len(rejected)
        )
        wait_until(lambda: server.client.post("/v1/rank", json=large).status_code == 200)


def test_sigterm_fails_readiness_finishes_what_was_accepted_and_exits_0(serve, new_home):
    with serve(new_home(), "--drain-seconds", 1) as server:

        def generate_slow_body():
            yield b'{"candidates": '
            server.client.get("/healthz")
            server.process.terminate()
            with suppress(httpx.TransportError):
                while True:
                    readiness.append(server.client.get("/readyz").status_code)
                    time.sleep(0.02)
            yield b'["i1"]}'  # By now the server accepts no new connections.

        readiness = []
        headers = {"content-type": "application/json"}
        response = server.client.post("/v1/rank", content=generate_slow_body(), headers=headers)
        assert response.json()["items"][0]["item_id"] == "i1"
        assert readiness[-1] == 503
        assert server.process.wait(60) == 0


def test_an_emptied_redis_fails_readiness_instead_of_returning_zero_scores(
    serve, new_home, tmp_path
):
    with RedisServer(tmp_path) as redis, serve(new_home(redis.url), store=redis.url) as server:
        assert server.rank(candidates=["i1"])["model"] == "ccformer"
        redis.client.flushall()
        wait_until(lambda: server.client.get("/readyz").status_code == 503)
        assert server.client.post("/v1/rank", json={"candidates": ["i1"]}).status_code == 503
        wait_until(lambda: '"level":"error"' in server.read_log())


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_idle_connections_at_the_descriptor_limit_do_not_block_a_new_one(tmp_path):
    with (
        Server(tmp_path, "--workers", 1, wrapper=["prlimit", "--nofile=256"]) as server,
        ExitStack() as stack,
    ):
        for _ in range(300):
            stack.enter_context(
                socket.create_connection(("127.0.0.1", server.client.base_url.port))
            )
        assert server.client.get("/v1/users/u1").status_code == 200
