"""One Redis server: URLs, durability settings, outages and data loss."""

import shutil
import signal
import traceback

import pytest

from ccformer.common.errors import UserError
from ccformer.features.ids import hash_id
from ccformer.store import Event, Ranking, StoreUnavailable, allow_volatile_store, open_store
from ccformer.store.backends import redis_router
from ccformer.store.backends.redis_url import parse_redis_url
from support.stores import RedisServer, retry_until_available


def count_events(store, user="u"):
    return len(store.list_user_events(user)[0])


@pytest.mark.parametrize(
    "url",
    [
        "redis://127.0.0.1/staging",
        "redis://127.0.0.1/1/2",
        "redis://127.0.0.1/-1",
        "redis:///0",
        "redis://127.0.0.1:1,127.0.0.1:2/0",
        "redis://127.0.0.1/0?allow_volatile=maybe",
        "redis+cluster://127.0.0.1/1",
        "redis+cluster://127.0.0.1?db=1",
        "redis+sentinel://127.0.0.1",
        "redis+sentinel://127.0.0.1/main/staging",
        "redis+other://127.0.0.1",
        "127.0.0.1:6379",
    ],
)
def test_an_invalid_url_is_rejected(url):
    with pytest.raises(UserError, match="URL"):
        parse_redis_url(url)


def test_a_url_gives_addresses_service_database_and_credentials():
    url = parse_redis_url(
        "rediss+sentinel://me:p%40ss@127.0.0.1,[::1]:7/main/3?sentinel_password=s"
    )
    assert url.addresses == [("127.0.0.1", 26379), ("::1", 7)]
    assert (url.mode, url.service_name, url.sentinel_password) == ("sentinel", "main", "s")
    assert {
        "username": "me",
        "password": "p@ss",
        "db": 3,
        "ssl": True,
    }.items() <= url.options.items()
    assert url.location == "rediss+sentinel://127.0.0.1,[::1]:7/main/3"


@pytest.mark.parametrize(
    "pattern",
    [
        "redis://:{secret}@127.0.0.1:{port}/0",
        "redis://127.0.0.1:{port}/0?password={secret}",
        "redis://:{secret}/x@127.0.0.1:{port}/0",
        "redis://:{secret}#x@127.0.0.1:{port}/0",
        "redis://127.0.0.1:{port}/0?{secret}=1",
        "redis://127.0.0.1:{secret}",
        "redis+cluster://:{secret}@127.0.0.1:{port}",
        "redis+sentinel://:{secret}@127.0.0.1:{port}/main?sentinel_password={secret}",
        "postgres://me:{secret}@127.0.0.1:{port}",
    ],
)
def test_no_message_contains_the_password(shared_redis, tmp_path, pattern):
    secret = "hunter2"
    with pytest.raises(UserError) as error:
        open_store(tmp_path, pattern.format(secret=secret, port=shared_redis.port))
    assert secret not in "".join(traceback.format_exception(error.value))


def test_a_plain_url_to_a_cluster_node_names_the_right_scheme(shared_cluster, tmp_path):
    with pytest.raises(UserError, match=r"redis\+cluster://"):
        open_store(tmp_path, shared_cluster.nodes[0].url)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"appendonly": "no"}, "appendonly yes"),
        ({"appendfsync": "everysec"}, "appendfsync always"),
        ({"maxmemory_policy": "allkeys-lru"}, "noeviction"),
        ({"appendonly": "no", "rename_command": 'CONFIG ""'}, "appendonly yes"),
    ],
)
def test_a_volatile_redis_is_rejected_unless_allowed(tmp_path, settings, expected):
    with RedisServer(tmp_path, **settings) as server:
        with pytest.raises(UserError, match=f"{expected}.*--allow-volatile-store"):
            open_store(tmp_path, server.url)
        assert server.client.dbsize() == 0
        with open_store(tmp_path, allow_volatile_store(server.url)) as store:
            store.check_health()


def test_a_durable_redis_is_accepted_without_config_and_rechecked(tmp_path):
    server = RedisServer(tmp_path, maxmemory_policy="volatile-lru", rename_command="CONFIG HIDDEN")
    with server, open_store(tmp_path, server.url) as store:
        server.client.execute_command("HIDDEN", "SET", "maxmemory-policy", "allkeys-lru")
        with pytest.raises(StoreUnavailable, match="noeviction"):
            store.check_health()


def test_the_store_recovers_from_a_crash_and_a_hang(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(redis_router, "COOLDOWN_SECONDS", 0.2)
    with RedisServer(tmp_path, "hunter2") as server, open_store(tmp_path, server.url) as store:
        store.add_events([Event("u", "i", 1)])
        server.stop()
        for call in (store.check_health, store.get_routing, lambda: store.put_items([("a", {})])):
            with pytest.raises(StoreUnavailable, match=f"127.0.0.1:{server.port}") as error:
                call()
            assert "hunter2" not in str(error.value)
        server.start()
        assert (store.check_health().generation, count_events(store)) == (1, 1)
        assert (store.check_health().generation, caplog.records) == (1, [])

        server.process.send_signal(signal.SIGSTOP)
        for cause in ("Timeout", "it timed out less than"):
            with pytest.raises(StoreUnavailable, match=cause):
                store.check_health()
        server.process.send_signal(signal.SIGCONT)
        assert retry_until_available(lambda: count_events(store)) == 1


def test_full_memory_stops_writes_and_not_reads_erasure_or_retention(tmp_path):
    with RedisServer(tmp_path) as server, open_store(tmp_path, server.url) as store:
        store.add_events([Event(user, "i", n) for user in ("u", "erased") for n in range(50)])
        store.log_rankings([Ranking("r", user, 99, "m", "v", [], []) for user in ("u", "erased")])
        server.client.config_set("maxmemory", 1)
        with pytest.raises(StoreUnavailable, match="maxmemory") as error:
            store.add_events([Event("u", "private", 2)])
        assert "private" not in str(error.value)
        store.check_health()
        store.erase_user("erased")
        assert store.delete_expired(10) == 10
        assert (count_events(store), count_events(store, "erased")) == (40, 0)
        assert [ranking.user_id for ranking in next(store.scan_rankings())] == ["u"]


def test_an_older_snapshot_is_logged_and_invalidates_revisions(tmp_path, caplog):
    with RedisServer(tmp_path / "redis") as server, open_store(tmp_path, server.url) as store:
        store.put_items([("a", {"price": 1})])
        shutil.copytree(server.directory, tmp_path / "snapshot")
        store.put_items([("a", {"price": 2})])
        old_revision = store.get_revision()
        server.stop()
        server.directory = tmp_path / "snapshot"
        server.start()

        assert store.check_health().generation == 1
        assert [(r.levelname, "lost at least 1 commits" in r.message) for r in caplog.records] == [
            ("ERROR", True)
        ]
        store.put_items([("b", {})])  # The stored revision is now the old one again.
        assert store.read_user("u").revision == store.get_revision() != old_revision
        assert store.read_item_changes(old_revision).is_snapshot


@pytest.mark.parametrize("url", ["redis", "cluster"], indirect=True)
def test_an_emptied_store_is_unavailable_until_it_is_refilled(
    store, tmp_path, url, shared_redis, shared_cluster, caplog
):
    store.promote_version("ccformer", "v1")
    store.check_health()
    shared_redis.client.flushall()
    shared_cluster.flush()
    for call in (store.check_health, store.get_routing, lambda: store.read_user("u")):
        with pytest.raises(StoreUnavailable, match="emptied"):
            call()
    assert "restarted empty" in caplog.text
    with open_store(tmp_path, url) as new_store:
        with pytest.raises(StoreUnavailable, match="emptied"):
            store.check_health()
        new_store.promote_version("ccformer", "v2")
    assert store.check_health().generation > 0


def test_the_key_layout_of_format_1_is_read_and_written(shared_redis, redis_url, tmp_path):
    client, item, user = shared_redis.client, hash_id("a"), hash_id("u")
    client.set(f"ccformer:documents:{hash_id('format')}", "1")
    client.set(f"ccformer:items:{item}", '["a",{"price":1},{}]')
    client.zadd("ccformer:items:keys", {(item + 2**63).to_bytes(8): 0})
    with open_store(tmp_path, redis_url, create=False) as store:
        assert store.list_items() == ([("a", {"price": 1})], None)
        store.add_events([Event("u", "a", n, [], f"r{n}") for n in range(40)])
    assert client.get(f"ccformer:documents:{hash_id('format')}") == b"1"
    tables = "heads", "directories", "pages", "links"
    assert client.exists(*(f"ccformer:{table}:{user}" for table in tables)) == len(tables)
