"""Measures a store on simulated events: python -m ccformer.loadtest.suites.store [REDIS_URL]"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ccformer.features.history import HistoryRule
from ccformer.features.ids import hash_ids
from ccformer.store import Event, EventBatch, Ranking, Store, open_store

ACTIONS = ("click", "like", "share")
RULE = HistoryRule(1024, ACTIONS, sees_ignored=True)
START_TIME = 1_700_000_000_000_000
USER_COUNT = 100
ITEM_COUNT = 100_000
LONG_HISTORY_EVENTS = 1_000_000

_rng = np.random.default_rng(0)
_clock = count(START_TIME + 10**13)


def simulate_log(user_id: str, event_count: int) -> EventBatch:
    """Ten items per request, with request ids of 32 characters."""
    item_ids = [f"item{n}" for n in _rng.integers(ITEM_COUNT, size=event_count).tolist()]
    actions = (_rng.random((event_count, 3)) < [0.3, 0.05, 0.01]) @ [1, 2, 4]
    request_ids = [f"{n // 10:032x}" for n in range(event_count)]
    times = START_TIME + np.arange(event_count) // 10 * 10**7
    return EventBatch(ACTIONS, [user_id] * event_count, item_ids, times, actions, request_ids)


def simulate_impression(user_id: str) -> Event:
    timestamp = next(_clock)
    return Event(user_id, f"item{timestamp % ITEM_COUNT}", timestamp, (), f"{timestamp:032x}")


def simulate_feedback(log: EventBatch, index: int) -> Event:
    request_id = log.request_ids[index] if log.request_ids else None
    return Event(log.user_ids[0], log.item_ids[index], next(_clock), ["like"], request_id)


def measure_calls(
    label: str, call: Callable[[Any], object], arguments: Iterable[Any], row_count: int = 0
) -> None:
    """Print rows per second if `row_count` is given, and otherwise the median latency."""
    durations = []
    for argument in list(arguments):
        start_time = time.perf_counter()
        call(argument)
        durations.append(time.perf_counter() - start_time)
    if row_count:
        print(f"{label}: {row_count / sum(durations):,.0f} per second")
    else:
        print(f"{label}: median {np.median(durations) * 1e6:,.0f} us")


def measure_requests(store: Store, label: str, logs: Sequence[EventBatch]) -> None:
    user_ids = [log.user_ids[0] for log in logs]
    old_rows = [(log, int(_rng.integers(len(log)))) for log in logs[:100]]
    past_reads = [(log.user_ids[0], RULE, int(log.times[index])) for log, index in old_rows]
    impressions = ([simulate_impression(user_id)] for user_id in user_ids)
    feedback = ([simulate_feedback(*row)] for row in old_rows)
    measure_calls(f"{label}: read", lambda user_id: store.read_user(user_id, RULE), user_ids * 5)
    measure_calls(f"{label}: read with `at`", lambda read: store.read_user(*read), past_reads)
    measure_calls(f"{label}: write one event", store.add_events, impressions)
    measure_calls(f"{label}: feedback on an old event", store.add_events, feedback)


def import_long_history(store: Store) -> EventBatch:
    long_log = simulate_log("long", LONG_HISTORY_EVENTS)
    store.import_events([long_log])
    return long_log


def measure_store(store: Store, long_log: EventBatch) -> None:
    lengths = _rng.integers(1024, 4097, USER_COUNT).tolist()
    logs = [simulate_log(f"u{n}", length) for n, length in enumerate(lengths)]
    measure_calls("import, rows", store.import_events, [logs], sum(lengths))
    scan = store.scan_events(log.user_ids[0] for log in logs)
    measure_calls("scan, rows", lambda batches: sum(map(len, batches)), [scan], sum(lengths))
    measure_requests(store, "typical user", logs)
    measure_requests(store, "a million events", [long_log] * USER_COUNT)

    user_groups = _rng.integers(USER_COUNT, size=(33, 100)).tolist()
    batches = ([simulate_impression(f"u{n}") for n in group] for group in user_groups)
    measure_calls("events in batches of 100", store.add_events, batches, 3300)

    items = [(f"item{n}", {"category": f"c{n % 50}", "price": n % 999}) for n in range(ITEM_COUNT)]
    measure_calls("import, items", store.import_items, [items], ITEM_COUNT)
    item_groups = hash_ids(item_id for item_id, _ in items[:20_000]).reshape(-1, 200)
    measure_calls("read 200 items", store.get_items, item_groups)
    top_items = [item_id for item_id, _ in items[-10:]], [0.123456] * 10
    rankings = [
        Ranking(f"{n:032x}", f"u{n}", START_TIME, "m", "v1", *top_items) for n in range(100)
    ]
    measure_calls("rankings in batches of 100", store.log_rankings, [rankings] * 100, 10_000)


def main() -> None:
    url = sys.argv[1] if len(sys.argv) > 1 else None
    with tempfile.TemporaryDirectory() as home, open_store(Path(home), url) as store:
        if not store.is_new:
            sys.exit(f"error: {store.location} has a store: use an empty Redis database")
        measure_store(store, import_long_history(store))


if __name__ == "__main__":
    main()
