"""Crashes, concurrent writers and bounded work, on every backend."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from ccformer.features.history import HistoryRule
from ccformer.store import Event, Ranking, open_store, ranking_log
from ccformer.store.events import bulk, deletion, writer

RULE = HistoryRule(4096, ("click",), sees_ignored=True)

# Forks a writer for each input line, which saves starting Python for every kill.
WRITER_SCRIPT = """
import itertools, os, pathlib, sys
from ccformer.store import Event, open_store
from ccformer.features.count_entries import load_entry_kernel
load_entry_kernel()
open_store(pathlib.Path(sys.argv[1]), sys.argv[2]).close()
for line in sys.stdin:
    if os.fork() == 0:
        store = open_store(pathlib.Path(sys.argv[1]), sys.argv[2])
        for n in itertools.count(int(line)):
            store.add_events([Event(f"u{i % 4}", f"i{i}", n, [], f"r{n}") for i in range(40)])
            os.write(1, f"{os.getpid()} {n}\\n".encode())
    os.wait()
    os.write(1, b"killed\\n")
"""

on_redis = pytest.mark.parametrize("url", ["redis", "cluster"], indirect=True)


def read_times(store, user="u"):
    return store.read_user(user, RULE).history.times.tolist()


def run_before_commit(monkeypatch, store, call):
    """Run `call` once, between the reads and the commit of the store's next transaction."""
    commit, calls = store.backend._commit, [call]

    def call_and_commit(*arguments):
        if calls:
            calls.pop()()
        return commit(*arguments)

    monkeypatch.setattr(store.backend, "_commit", call_and_commit)


@pytest.mark.parametrize("url", ["sqlite", "redis"], indirect=True)
def test_sigkill_loses_no_acknowledged_write_and_leaves_no_partial_write(tmp_path, url):
    rng, acknowledged = random.Random(0), set()
    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path, url or ""]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as parent:
        for attempt in range(20):
            print(attempt * 1_000_000, file=parent.stdin)
            lines = [parent.stdout.readline()]
            time.sleep(rng.uniform(0, 0.01))
            os.kill(int(lines[0].split()[0]), signal.SIGKILL)
            lines += iter(parent.stdout.readline, "killed\n")
            acknowledged |= {int(line.split()[1]) for line in lines}
    with open_store(tmp_path, url) as store:
        row_counts = Counter(t for batch in store.scan_events() for t in batch.times.tolist())
    assert acknowledged <= set(row_counts)
    assert set(row_counts.values()) == {40}


def test_readers_see_complete_writes_while_clients_conflict(store, tmp_path, url, tiny_pages):
    def write_events(first_time):
        with open_store(tmp_path, url) as client_store:
            for t in range(first_time, 90, 3):
                client_store.add_events([Event("u", item, t, [], f"r{t}") for item in "ab"])
                assert t in read_times(client_store)

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(write_events, first_time) for first_time in range(3)]
        while not all(future.done() for future in futures):
            assert set(Counter(read_times(store)).values()) <= {2}
        for future in futures:
            future.result()
    assert read_times(store) == sorted([*range(90)] * 2)


def test_a_long_history_is_read_and_joined_from_a_few_pages(store, tiny_pages, monkeypatch):
    store.add_events([Event("u", f"i{n}", n, [], f"r{n}") for n in range(4000)])
    fetched_keys, get_nested = [], store.backend.get_nested

    def record_and_get_nested(table, keys):
        fetched_keys.extend(key for user_keys in keys.values() for key in user_keys)
        return get_nested(table, keys)

    monkeypatch.setattr(store.backend, "get_nested", record_and_get_nested)
    rule = HistoryRule(9, ("click",), sees_ignored=True)
    assert store.read_user("u", rule).history.times.tolist() == list(range(3992, 4000))
    assert len(fetched_keys) == (0 if store.location.startswith("redis") else 2)
    store.add_events([Event("u", "i100", 5000, ["click"], "r100")])
    assert store.read_user("u", rule, 2000).history.times.tolist() == list(range(1992, 2000))
    assert len(fetched_keys) < 20


def test_retention_removes_a_bounded_number_of_events_per_transaction(store, monkeypatch):
    def expire_and_record(*arguments):
        removed_count, unfinished_users = deletion.expire_rows(*arguments)
        removed_counts.append(removed_count)
        return removed_count, unfinished_users

    removed_counts = []
    store.add_events([Event(f"u{n % 20}", "i", n) for n in range(2000)])
    monkeypatch.setattr(writer, "STEP_ROWS", 200)
    monkeypatch.setattr(bulk, "expire_rows", expire_and_record)
    assert store.delete_expired(2000) == 2000
    assert max(removed_counts) == 200


def test_the_largest_write_fits_in_one_redis_script(tmp_path, redis_url):
    with open_store(tmp_path, f"{redis_url}?socket_timeout=30") as store:
        assert store.add_events([Event(f"u{n}", "i", 1) for n in range(10_000)]) == 10_000
        assert sum(map(len, store.scan_user_ids())) == 10_000


@on_redis
def test_a_user_erased_during_a_write_stays_erased(store, tmp_path, url, monkeypatch):
    with open_store(tmp_path, url) as other_store:
        run_before_commit(monkeypatch, store, lambda: other_store.erase_user("u0"))
        assert store.add_events([Event(f"u{n}", "i", 1) for n in range(20)]) == 19
        assert [read_times(store, user) for user in ("u0", "u1")] == [[], [1]]

        run_before_commit(monkeypatch, store, lambda: other_store.erase_user("u1"))
        store.log_rankings([Ranking("r", user, 1, "m", "v", [], []) for user in ("u1", "u2")])
        assert [r.user_id for r in next(ranking_log.scan_rankings(store.backend))] == ["u2"]


@on_redis
def test_a_write_conflicts_with_a_page_change_that_leaves_the_head_equal(
    store, tmp_path, url, tiny_pages, monkeypatch
):
    store.add_events([Event("u", f"i{n}", n) for n in range(20)])
    with open_store(tmp_path, url) as other_store:
        impression = Event("u", "x", 5, [], "r")
        run_before_commit(monkeypatch, store, lambda: other_store.add_events([impression]))
        store.add_events([Event("u", "x", 100, ["click"], "r")])
    assert read_times(store) == sorted([*range(20), 5])


@on_redis
def test_counters_see_each_row_once_when_a_write_is_retried(store, tmp_path, url, monkeypatch):
    def count_rows(transaction, old_rows, old_owners, new_rows, new_owners):
        (packed,) = transaction.get("count_segments", [-1])
        row_count = int(packed or 0) + len(new_rows) - len(old_rows)
        transaction.puts["count_segments"][-1] = b"%d" % row_count

    monkeypatch.setattr(writer.counters, "record_count_changes", count_rows)
    with open_store(tmp_path, url) as other_store:
        run_before_commit(monkeypatch, store, lambda: other_store.add_events([Event("u0", "x", 1)]))
        store.add_events([Event(f"u{n}", "i", 1) for n in range(20)])
    store.merge_users("u1", "u2")
    store.delete_events(["u3"], 0, 1)
    assert store.backend.get("count_segments", [-1]) == [b"19"]
