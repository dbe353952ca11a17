"""The in-memory item counts of a replica, against counts built at once from the stored events."""

from types import SimpleNamespace

import numpy as np
import pytest

from ccformer.common.time_utils import DAY, HOUR, MINUTE, SECOND
from ccformer.features.count_entries import build_entries
from ccformer.features.ids import hash_ids
from ccformer.features.item_counts import ALL_TIME, EVENT_COLUMN, ItemCounts
from ccformer.service.ranking import counters
from ccformer.service.ranking.counters import ItemCounterCache
from ccformer.store import Event, StoreUnavailable, open_store
from ccformer.store import counters as counter_log
from ccformer.store.events import bulk

START = 20_000 * DAY
ITEMS = hash_ids(f"i{index}" for index in range(8))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(time=START)
    for module in (counters, counter_log):
        monkeypatch.setattr(module, "get_current_time", lambda: clock.time)
    monkeypatch.setattr(counters, "monotonic", lambda: clock.time / SECOND)
    return clock


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as store:
        store.add_actions(["click"])
        yield store


def add_random_events(store, rng, times):
    store.add_events(
        [
            Event(
                f"u{rng.integers(50)}",
                f"i{rng.integers(7)}",
                int(time),
                [name for name in store.list_actions() if rng.random() < 0.4],
            )
            for time in times
        ]
    )


def assert_counts_are_exact(counts, store, time):
    entries = np.concatenate([build_entries(*batch) for batch in bulk.scan_rows(store.backend)])
    expected = ItemCounts().add_entries(entries, store.list_actions()).get_sums(ITEMS, time)
    actual = counts.get_sums(ITEMS, time)
    missing_columns = [(0, 0), (0, 0), (0, expected.shape[2] - actual.shape[2])]
    np.testing.assert_allclose(np.pad(actual, missing_columns), expected, atol=1e-4)


def count_events(cache, time):
    return cache.get_item_counts(time).get_sums(ITEMS, time)[:, ALL_TIME, EVENT_COLUMN].sum()


def test_replicas_and_restarts_agree_with_the_events_at_all_times(store, clock):
    rng = np.random.default_rng(0)
    add_random_events(store, rng, START - rng.integers(HOUR, 50 * DAY, size=100))
    replicas = [ItemCounterCache(store), ItemCounterCache(store)]
    for step in range(120):
        if step == 50:
            store.add_actions(["like"])
        add_random_events(store, rng, clock.time - rng.integers(10 * SECOND, size=2))
        clock.time += 10 * SECOND
        for replica in replicas:
            replica.refresh()
            assert_counts_are_exact(replica.get_item_counts(clock.time), store, clock.time)
    assert_counts_are_exact(ItemCounterCache(store).get_item_counts(clock.time), store, clock.time)
    assert len(replicas[0].get_item_counts(clock.time).periods) <= 3 * 7


def test_event_is_counted_one_minute_after_its_period_without_a_background_task(store, clock):
    cache = ItemCounterCache(store)
    store.add_events([Event("u", "i0", START + MINUTE, ["click"])])
    clock.time = START + 6 * MINUTE - 1
    assert count_events(cache, clock.time) == 0
    assert count_events(cache, clock.time + 1) == 1


@pytest.mark.parametrize("max_entries", [10, 10_000])
def test_replay_sees_every_acknowledged_event(store, clock, monkeypatch, max_entries):
    monkeypatch.setattr(counters, "MAX_REPLAY_ENTRIES", max_entries)
    monkeypatch.setattr(counters, "_MAX_PENDING_ENTRIES", 7)
    cache, rng = ItemCounterCache(store), np.random.default_rng(0)
    for time in (START - rng.integers(3 * DAY, size=30)).tolist():
        add_random_events(store, rng, START - rng.integers(3 * DAY, size=5))
        assert_counts_are_exact(cache.get_item_counts(time, is_replay=True), store, time)


def test_retention_reaches_a_running_replica(store, clock):
    store.add_events([Event("u", "i0", START - days * DAY) for days in (1, 5)])
    cache = ItemCounterCache(store)
    assert count_events(cache, START) == 2
    store.delete_expired(START - 2 * DAY)
    cache.refresh()
    assert count_events(cache, START) == 1


def test_failed_read_counts_nothing_twice(store, clock, monkeypatch):
    cache, read_segments = ItemCounterCache(store), store.counters.read_segments
    store.add_events([Event("u", "i0", START - DAY)])

    def fail_after_reading(start, end):
        yield from read_segments(start, end)
        raise StoreUnavailable("connection lost")

    clock.time += MINUTE
    with monkeypatch.context() as patch:
        patch.setattr(store.counters, "read_segments", fail_after_reading)
        assert count_events(cache, clock.time) == 0
    cache.refresh()
    assert count_events(cache, clock.time) == 1


def test_trending_items_are_those_with_recent_actions(store, clock):
    events = [Event(f"u{index}", "i0", START - 5 * DAY, ["click"]) for index in range(10)]
    events += [Event(f"u{index}", "i1", START - HOUR) for index in range(10)]
    store.add_events([*events, Event("u", "i2", START - HOUR, ["click"])])
    items, _ = ItemCounterCache(store).get_item_counts(START).find_trending_items(START, 5)
    assert items.tolist() == ITEMS[[2, 0]].tolist()
