"""Finds events in a continual run's files that precede the parent's cutoff but are new to it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ccformer.data.preparation.prepared_log import PreparedLog
from ccformer.data.source import LogSource
from ccformer.data.store_import import prepare_for_store
from ccformer.features.arrays import Ints
from ccformer.runtime.artifacts.manifest import Manifest
from ccformer.store import Store


def count_rows_before(log: PreparedLog, cutoff_time: int) -> int:
    return sum(len(times) for times in _iterate_times_before(log, cutoff_time))


def find_backfill_start(
    parent: Manifest, log: PreparedLog, source: LogSource, home: Path, store: Store
) -> int | None:
    """Return a time from which training covers every such event, or None if there are none.

    `log` is the union of the store and of `source`.
    """
    cutoff_time, known_count = parent.trained_through, parent.report.get("trained_row_count")
    row_count = count_rows_before(log, cutoff_time)
    if not source.events or row_count in (0, known_count):
        return None
    files = prepare_for_store(source.allow_missing_tasks(), home, store)
    if (first_time := files.info.valid_time_range[0]) >= cutoff_time:
        return None
    no_events = replace(source.allow_missing_tasks(), events=(), context=(), tasks=())
    stored = prepare_for_store(no_events, home, store, with_history=True)
    all_times, stored_times = (_sort_times(x, first_time, cutoff_time) for x in (log, stored))
    if len(all_times) > len(stored_times):
        differs = np.append(all_times[: len(stored_times)] != stored_times, True)
        return int(all_times[differs.argmax()])
    # The files were imported earlier, so only the count shows that some rows are new.
    return first_time if known_count is not None and row_count > known_count else None


def _iterate_times_before(log: PreparedLog, cutoff_time: int) -> Iterator[Ints]:
    for rows, _ in log.iter_chunks():
        times = log.rows["time"][rows]
        yield log.rows["event_time"][rows][times < cutoff_time]


def _sort_times(log: PreparedLog, start: int, end: int) -> Ints:
    chunks = (times[times >= start] for times in _iterate_times_before(log, end))
    return np.sort(np.concatenate([np.zeros(0, np.int64), *chunks]))
