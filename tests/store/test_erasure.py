import random
import re

import numpy as np

from ccformer.features.history import HistoryRule
from ccformer.features.ids import hash_id
from ccformer.store import Event, ImportCounts, Ranking, open_store
from support.stores import RedisServer, wait_for_redis


def write_user_data(store, user, number):
    """Write events, features and a ranking, each of which contains the user's id."""
    events = [
        Event(user, f"{user}{number}-{n}", number, [], f"{user}{number}", {"page": user})
        for n in range(number % 9 + 1)
    ]
    store.add_events(events)
    store.put_users([(user, {"name": user * (number % 30 + 1)})])
    store.log_rankings([Ranking(f"{user}{number}", user, number, None, None, [], [])])


def test_an_erased_user_is_removed_and_cannot_be_written_again(store, tiny_pages):
    for number in range(12):
        write_user_data(store, "erased", number)
        write_user_data(store, "retained", number)
    old_export, retained_events = list(store.scan_events()), store.list_user_events("retained")
    old_status = store.check_health()
    store.erase_user("erased")
    assert (
        store.check_health().erasure_count == store.get_erasure_count() != old_status.erasure_count
    )

    write_user_data(store, "erased", 99)
    row_count = len(retained_events[0])
    assert store.import_events(old_export) == ImportCounts(unchanged=row_count, skipped=row_count)
    assert store.import_users([("erased", {"name": "again"})]) == ImportCounts(skipped=1)

    state = store.read_user("erased", HistoryRule(64, ("click",), sees_ignored=True))
    assert (len(state.history.times), state.features, state.erased) == (0, {}, True)
    assert store.list_user_events("erased") == store.list_user_rankings("erased") == ([], None)
    assert store.list_erased_users().tolist() == [hash_id("erased")]
    assert {user for batch in store.scan_events() for user in batch.user_ids} == {"retained"}
    assert [user.id for page in store.scan_users() for user in page] == ["retained"]
    assert store.list_user_events("retained") == retained_events
    assert len(store.list_user_rankings("retained")[0]) == 12
    assert not store.read_user("retained").erased


def test_no_bytes_of_an_erased_user_stay_in_the_sqlite_files(tmp_path):
    """Records that grow at random make SQLite rebalance its b-trees, which leaves copies."""
    rng, users = random.Random(0), [f"<user{n}>" for n in range(300)]
    with open_store(tmp_path) as store:
        for number in range(40):
            sample = rng.sample(users, 50)
            store.add_events([Event(user, user, number, [], user) for user in sample])
            store.put_users([(user, {"name": user * rng.randrange(40)}) for user in sample])
            store.log_rankings([Ranking("r", user, 0, None, None, [], []) for user in sample])
        for number in range(20):
            write_user_data(store, users[0], number)
        for source, target in zip(users[:20], users[20:40], strict=True):
            store.merge_users(source, target)
        for user in users[20:100]:
            store.erase_user(user)
        contents = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert set(re.findall(rb"<user\d+>", contents)) == {user.encode() for user in users[100:]}
    assert np.int64(hash_id("<user0>19")).tobytes() not in contents  # A packed row's request.


def test_erasure_and_expiry_leave_no_user_keys_in_redis(
    shared_redis, redis_url, tmp_path, tiny_pages
):
    with open_store(tmp_path, redis_url) as store:
        for number in range(12):
            write_user_data(store, "erased", number)
            store.add_events([Event("idle", f"i{n}", number, [], f"r{number}") for n in range(4)])
        store.erase_user("erased")
        store.delete_expired(100)
    tables = {key.split(b":")[1] for key in shared_redis.client.scan_iter()}
    assert tables.isdisjoint(b"heads directories pages links users rankings ranked".split())
    assert b"erased" in tables


def test_erasure_rewrites_the_redis_files_now_or_in_maintenance(tmp_path):
    server = RedisServer(tmp_path / "redis", rdbcompression="no", save="3600 1")
    with server, open_store(tmp_path, server.url) as store:
        for user in ("<first>", "<second>", "<retained>"):
            write_user_data(store, user, 1)
        server.client.save()
        store.erase_user("<first>")
        wait_for_redis(lambda: b"<first>" not in server.read_files())

        # A snapshot that began before the erasure, and outlasts it, defers the rewrite.
        server.client.config_set("rdb-key-save-delay", 1_000_000)
        server.client.bgsave()
        server.client.config_set("rdb-key-save-delay", 0)
        store.erase_user("<second>")
        assert b"<second>" in server.read_files()
        server.kill_children()
        wait_for_redis(lambda: store.run_maintenance() or b"<second>" not in server.read_files())
        assert b"<retained>" in server.read_files()
