"""Two replicas on one Redis, behind nginx."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import redis

from ccformer.store import open_store
from support.deployment import create_client, run_nginx, run_valkey
from support.server import Server, invoke_cli, wait_until
from support.versions import export_random_version

CANDIDATES = [f"i{n}" for n in range(20)]
OPTIONS = ("--threads", 1, "--deadline-ms", 30_000)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    versions = [export_random_version(home, seed=seed, blocks=1).version for seed in (0, 1)]
    with ExitStack() as stack:
        url = stack.enter_context(run_valkey(tmp_path_factory.mktemp("store")))
        with open_store(home, url) as store:
            store.add_actions(["click", "like", "share"])
            store.promote_version("ccformer", versions[0])
        files = list_modification_times(home)
        replicas = [stack.enter_context(Server(home, *OPTIONS, store=url)) for _ in range(2)]
        proxy = stack.enter_context(run_proxy(replicas, tmp_path_factory.mktemp("nginx")))
        yield SimpleNamespace(
            home=home, url=url, versions=versions, replicas=replicas, proxy=proxy, files=files
        )


@contextmanager
def run_proxy(replicas, directory):
    with (
        run_nginx(directory, [replica.url for replica in replicas]) as url,
        create_client(url) as client,
    ):
        yield client


def list_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def run_command(deployment, *arguments):
    invoke_cli(*arguments, "--home", deployment.home, "--store", deployment.url)


def build_click(user, number):
    item, time = f"i{number}", 1_700_000_000 + number
    return {"user_id": user, "item_id": item, "timestamp": time, "actions": ["click"]}


def post_json(proxy, path, user, **body):
    response = proxy.post(path, json=body, headers={"X-User-Id": quote(user)})
    assert response.status_code == 200, response.text
    return response.json()


def get_scores(response):
    return {item["item_id"]: item["score"] for item in response["items"]}


def track_increase(replicas, metric, **labels):
    """Return a function that gives each replica's increase of `metric` since this call."""
    start = [replica.get_metric(metric, **labels) for replica in replicas]
    return lambda: [
        r.get_metric(metric, **labels) - s for r, s in zip(replicas, start, strict=True)
    ]


def test_the_shipped_store_settings_are_durable(deployment):
    with redis.Redis.from_url(deployment.url, decode_responses=True) as client:
        settings = client.config_get()
    assert (settings["appendonly"], settings["appendfsync"]) == ("yes", "always")
    assert settings["maxmemory-policy"] == "noeviction"
    assert int(settings["maxmemory"]) == 2 * 2**30


def test_an_event_through_one_replica_is_in_the_next_ranking_of_the_other(deployment):
    for number in range(10):
        writer, reader = deployment.replicas[:: 1 if number % 2 else -1]
        writer.post_events([build_click("u1", number)])
        remote, local = (r.rank(user_id="u1", candidates=CANDIDATES) for r in (reader, writer))
        assert remote["history_length"] == number + 1
        assert get_scores(remote) == pytest.approx(get_scores(local), abs=1e-5)


def test_an_item_changed_through_one_replica_is_rescored_by_the_other(deployment):
    writer, reader = deployment.replicas
    before = get_scores(reader.rank(candidates=["i150", "i151"]))
    writer.put_items({"i150": {"category": "c3", "price": 35}})
    after = get_scores(reader.rank(candidates=["i150", "i151"]))
    assert after["i150"] != pytest.approx(before["i150"], abs=1e-5)
    assert after == pytest.approx(get_scores(writer.rank(candidates=["i150", "i151"])), abs=1e-5)


def test_the_header_keeps_each_user_on_one_replica(deployment):
    """It runs before any erasure: a replica that applies one caches no request in flight."""
    misses = track_increase(deployment.replicas, "ccformer_cache_lookups_total", result="miss")
    # An odd number, or round robin would also bring each user back to the same replica.
    users = [f"regular {number}" for number in range(41)]
    for user in users * 3:
        post_json(deployment.proxy, "/v1/rank", user, user_id=user, candidates=CANDIDATES)
    assert sum(misses()) == len(users)
    assert all(misses())


def test_a_user_erased_through_one_replica_is_unknown_to_the_other(deployment):
    writer, reader = deployment.replicas
    writer.post_events([build_click("u2", 1)])
    assert reader.rank(user_id="u2", candidates=CANDIDATES)["history_length"] == 1
    assert writer.client.delete("/v1/users/u2").status_code == 204
    erased = reader.rank(user_id="u2", candidates=CANDIDATES)
    assert get_scores(erased) == pytest.approx(
        get_scores(reader.rank(candidates=CANDIDATES)), abs=1e-5
    )


def test_requests_without_the_header_go_round_robin(deployment):
    rankings = track_increase(deployment.replicas, "ccformer_requests_total", route="rank")
    for _ in range(10):
        deployment.proxy.post("/v1/rank", json={"candidates": CANDIDATES}).raise_for_status()
    assert rankings() == [5, 5]


@pytest.mark.parametrize("user", ["a/b", "a//b", "50%2F", "a?b#c", "名前 1"])
def test_an_id_in_a_path_passes_through_unchanged(deployment, user):
    post_json(deployment.proxy, "/v1/events", user, events=[build_click(user, 1)])
    response = deployment.proxy.get(f"/v1/users/{quote(user, safe='')}").json()
    assert (response["user_id"], len(response["events"])) == (user, 1)


def test_the_proxy_accepts_the_largest_body_that_a_replica_accepts(deployment):
    headers = {"content-type": "application/json"}
    largest = b'{"candidates": ["i1"]}'.ljust(8 * 2**20)
    assert deployment.proxy.post("/v1/rank", content=largest, headers=headers).status_code == 200
    rejected = deployment.proxy.post("/v1/rank", content=largest + b" ", headers=headers)
    assert rejected.status_code == 413
    assert "8 MB" in rejected.json()["error"]["message"]


def test_the_proxy_preserves_access_checks(deployment):
    assert deployment.proxy.get("/metrics").status_code == 404
    assert deployment.proxy.get("/v1/models", headers={"host": "other.example"}).status_code == 403
    same_origin = {"origin": str(deployment.proxy.base_url).rstrip("/")}
    assert deployment.proxy.get("/v1/models", headers=same_origin).status_code == 200


def test_promote_and_rollback_reach_both_replicas(deployment):
    for version in reversed(deployment.versions):
        run_command(deployment, "promote", "ccformer", version)
        for replica in deployment.replicas:
            wait_until(lambda r=replica, v=version: r.rank(candidates=["i1"])["version"] == v)


def test_an_experiment_splits_users_identically_on_both_replicas(deployment):
    def get_variants(replica):
        return [replica.rank(user_id=f"u{n}", candidates=["i1"])["version"] for n in range(40)]

    first, second = deployment.replicas
    run_command(
        deployment, "experiment", "start", f"ccformer@{deployment.versions[1]}", "--share", "50%"
    )
    for replica in deployment.replicas:
        wait_until(lambda r=replica: set(get_variants(r)) == set(deployment.versions))
    assert get_variants(first) == get_variants(second)

    run_command(deployment, "experiment", "stop")
    for replica in deployment.replicas:
        wait_until(lambda r=replica: set(get_variants(r)) == {deployment.versions[0]})


def test_killing_a_replica_under_load_fails_no_request_and_loses_no_event(deployment, tmp_path):
    users, rounds = [f"busy {number}" for number in range(24)], 12

    def post_and_rank(user):
        for number in range(rounds):
            post_json(proxy, "/v1/events", user, events=[build_click(user, number)])
            response = post_json(proxy, "/v1/rank", user, user_id=user, candidates=CANDIDATES)
            assert response["history_length"] == number + 1
            if (user, number) == (users[0], rounds // 2):
                counts_before_kill.append(
                    killed_replica.get_metric("ccformer_events_written_total")
                )
                killed_replica.kill()

    remaining_replica, counts_before_kill = deployment.replicas[0], []
    with (
        Server(deployment.home, *OPTIONS, store=deployment.url) as killed_replica,
        run_proxy([remaining_replica, killed_replica], tmp_path) as proxy,
        ThreadPoolExecutor(len(users)) as pool,
    ):
        list(pool.map(post_and_rank, users))

    assert 0 < counts_before_kill[0] < len(users) * rounds
    for user in users:
        events = remaining_replica.client.get(f"/v1/users/{user}").json()["events"]
        assert [event["item_id"] for event in reversed(events)] == CANDIDATES[:rounds]

    with run_proxy([killed_replica, killed_replica], tmp_path) as proxy:
        for path in ("/v1/users/private-id", "/v1/console/history?user_id=private-id"):
            assert proxy.get(path).status_code == 503
        rejected = proxy.post("/v1/rank", json={"candidates": CANDIDATES})
    assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
    assert rejected.json()["error"]["message"] == "No replica responded"
    log = (tmp_path / "nginx.log").read_text()
    assert ("/v1/rank" in log, "private-id" in log) == (True, False)


def test_replicas_write_nothing_to_the_home_directory(deployment):
    """Compose and the chart mount it read-only."""
    post_json(deployment.proxy, "/v1/events", "u3", events=[build_click("u3", 1)])
    post_json(deployment.proxy, "/v1/rank", "u3", user_id="u3", candidates=CANDIDATES)
    assert list_modification_times(deployment.home) == deployment.files
