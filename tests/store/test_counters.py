"""The counter log against counts that are derived from the stored events."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ccformer.common.time_utils import DAY, MINUTE
from ccformer.features.count_entries import ENTRY_DTYPE, PERIOD, build_entries, compact_entries
from ccformer.store import Event, counters, open_store
from ccformer.store.documents import update_document
from ccformer.store.events import bulk

START = 20_000 * DAY


def make_events(seed, count=200):
    """Few ids and times, so that rows merge: duplicates, late feedback and linked requests."""
    rng = np.random.default_rng(seed)
    return [
        Event(
            f"u{rng.integers(4)}",
            f"i{rng.integers(5)}",
            START + int(rng.integers(30)) * 3 * MINUTE,
            [name for name in ("click", "like") if rng.random() < 0.3],
            f"r{rng.integers(12)}" if rng.random() < 0.6 else None,
        )
        for _ in range(count)
    ]


def concatenate_entries(chunks):
    return compact_entries(np.concatenate([np.zeros(0, ENTRY_DTYPE), *chunks])).tolist()


def read_logged_entries(store):
    return concatenate_entries(
        store.counters.read_segments(1, store.counters.seal_deltas().sequence)
    )


def derive_entries(store):
    return concatenate_entries(build_entries(*batch) for batch in bulk.scan_rows(store.backend))


def test_log_matches_the_events_after_retries_merges_and_deletions(store):
    events = make_events(0)
    for start in range(0, len(events), 9):
        store.add_events(events[start : start + 14])
    assert read_logged_entries(store) == derive_entries(store) != []
    store.merge_users("u0", "u1")
    assert read_logged_entries(store) == derive_entries(store)
    assert store.delete_events(None, START + 20 * MINUTE, START + 50 * MINUTE)
    assert read_logged_entries(store) == derive_entries(store)


def test_repeated_write_adds_no_delta(store):
    store.add_events(make_events(0))
    state = store.counters.seal_deltas()
    store.add_events(make_events(0))
    assert store.counters.seal_deltas() == state


def test_concurrent_sealers_count_each_event_once(store, tmp_path, url, monkeypatch):
    monkeypatch.setattr(counters, "_MAX_SEGMENT_DELTAS", 2)

    def write_and_seal(seed):
        with open_store(tmp_path, url) as replica:
            for index, event in enumerate(make_events(seed, 20)):
                replica.add_events([event._replace(user_id=f"u{seed}")])
                if index % 4 == 0:
                    replica.counters.seal_deltas()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write_and_seal, range(3)))
    assert read_logged_entries(store) == derive_entries(store)


def test_retention_deletes_whole_days(store):
    store.add_events([Event("u", "i", START + day * DAY + MINUTE) for day in range(4)])
    store.delete_expired(START + 2 * DAY + 2 * MINUTE)
    periods = [entry[2] for entry in read_logged_entries(store)]
    assert periods == [(START + day * DAY) // PERIOD for day in (2, 3)]
    assert store.counters.read_state().entry_count == 2


def test_format_1_store_is_backfilled_once_even_after_a_crash(store, tmp_path, url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(counters, "record_count_changes", lambda *_: None)
        store.add_events(make_events(0))
    update_document(store.backend, "format", lambda _: 1)
    monkeypatch.setattr(bulk, "BATCH_ROWS", 50)

    def crash_after_one_batch():
        yield next(bulk.scan_rows(store.backend))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.counters.backfill(crash_after_one_batch())
    assert [] != read_logged_entries(store) != derive_entries(store)
    for _ in range(2):
        with open_store(tmp_path, url) as reopened:
            assert read_logged_entries(reopened) == derive_entries(reopened)
