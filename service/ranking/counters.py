"""The process's in-memory item counts, which follow the store's counter log."""

import threading
from contextlib import suppress
from time import monotonic

import numpy as np

from ccformer.common.time_utils import DAY, get_current_time
from ccformer.features.arrays import Array, Floats, Ints, TableRows
from ccformer.features.count_entries import PERIOD
from ccformer.features.encoder import Encoder
from ccformer.features.history import History
from ccformer.features.item_counts import (
    MAX_PERIOD,
    MIN_PERIOD,
    PUBLICATION_DELAY,
    ItemCounts,
    get_period_limit,
)
from ccformer.store import Store, StoreUnavailable
from ccformer.store.counters import SEAL_INTERVAL, LogState

MAX_REPLAY_ENTRIES = 2_000_000
"""Up to this size, replay keeps the counts of all times in memory. Above it, those of one day."""
_MAX_PENDING_ENTRIES = 1_000_000
_MAX_STALE_SECONDS = 15
_REPLAY_IDLE_SECONDS = 600


class _LogReader:
    """Item counts that are exact for period limits from `min_limit` to `max_limit`."""

    def __init__(self, store: Store, min_limit: int, max_limit: int = MAX_PERIOD) -> None:
        self._store, self.min_limit, self.max_limit = store, min_limit, max_limit
        self._counts, self._state = ItemCounts(), LogState()
        self._pending: list[Array] = []

    def read_counts(self, state: LogState, period_limit: int) -> ItemCounts:
        """Return counts that include the log's entries up to `state`, before `period_limit`."""
        # Attributes are assigned last, so that a failed read changes nothing.
        counts, pending, sequence = self._counts, [*self._pending], self._state.sequence
        if state.generation != self._state.generation or state.sequence < sequence:
            counts, pending, sequence = ItemCounts(), [], 0
        if state.sequence > sequence:
            pending_count = sum(map(len, pending))
            for entries in self._store.counters.read_segments(sequence + 1, state.sequence):
                pending.append(entries.compress(entries["period"] < self.max_limit))
                pending_count += len(pending[-1])
                if pending_count > _MAX_PENDING_ENTRIES:
                    counts, pending, pending_count = self._add_entries(counts, pending), [], 0
        # Adding copies all counts, so it waits until an entry is about to become visible.
        if any((entries["period"] < period_limit).any() for entries in pending):
            counts, pending = self._add_entries(counts, pending), []
        _ = counts.arrays  # Builds the index before a request needs it.
        self._counts, self._pending, self._state = counts, pending, state
        return counts

    def _add_entries(self, counts: ItemCounts, chunks: list[Array]) -> ItemCounts:
        action_names = self._store.list_actions()
        return counts.add_entries(np.concatenate(chunks), action_names, self.min_limit)


class ItemCounterCache:
    """Thread-safe. A live request reads one immutable ItemCounts, with no lock or store call."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._live_lock, self._replay_lock = threading.Lock(), threading.Lock()
        self._counts, self._replay_time = ItemCounts(), 0.0
        self.clear()
        self.refresh()

    def clear(self) -> None:
        """Read the log again from its start, after the store's data was replaced."""
        with self._live_lock, self._replay_lock:
            self._live = _LogReader(self._store, MIN_PERIOD)
            self._replay: _LogReader | None = None
            self._refresh_time = -np.inf

    def refresh(self) -> None:
        """Seal and read new entries. A server calls this about once a second."""
        with self._live_lock:
            self._refresh_live()
        if monotonic() - self._replay_time > _REPLAY_IDLE_SECONDS:
            self._replay = None

    def get_item_counts(self, time: int, is_replay: bool = False) -> ItemCounts:
        """Return counts that are valid at `time`, which is the current time unless `is_replay`."""
        if is_replay:
            return self._read_replay_counts(get_period_limit(time))
        # Without a background task, as in the Python API, requests refresh the counts.
        if monotonic() - self._refresh_time > _MAX_STALE_SECONDS:
            with self._live_lock, suppress(StoreUnavailable):
                if monotonic() - self._refresh_time > _MAX_STALE_SECONDS:
                    self._refresh_live()
        return self._counts

    def compute_counters(
        self,
        encoder: Encoder,
        history: History,
        history_feature_ids: TableRows,
        item_hashes: Ints,
        item_feature_ids: TableRows,
        time: int,
        is_replay: bool,
    ) -> Floats:
        """Return [candidates, encoder.counter_count]."""
        if encoder.counters is None:
            return np.zeros((len(item_hashes), 0), np.float32)
        counts = self.get_item_counts(time, is_replay)
        return encoder.counters.compute_counters(
            counts, history, history_feature_ids, item_hashes, item_feature_ids, time
        )

    def _refresh_live(self) -> None:
        self._refresh_time, time = monotonic(), get_current_time()
        # One period of margin, for requests that took their time before this refresh.
        self._live.min_limit = get_period_limit(time) - 1
        next_limit = get_period_limit(time + PUBLICATION_DELAY)
        self._counts = self._live.read_counts(self._seal_deltas(SEAL_INTERVAL), next_limit)

    def _read_replay_counts(self, period_limit: int) -> ItemCounts:
        with self._replay_lock:
            state, reader = self._seal_deltas(0), self._replay
            is_small = state.entry_count <= MAX_REPLAY_ENTRIES
            if (
                reader is None
                or not reader.min_limit <= period_limit <= reader.max_limit
                or (reader.max_limit == MAX_PERIOD and not is_small)
            ):
                limits = (period_limit, period_limit + DAY // PERIOD)
                reader = _LogReader(
                    self._store, *((MIN_PERIOD, MAX_PERIOD) if is_small else limits)
                )
            self._replay, self._replay_time = reader, monotonic()
            return reader.read_counts(state, period_limit)

    def _seal_deltas(self, min_interval: int) -> LogState:
        try:
            return self._store.counters.seal_deltas(min_interval)
        except StoreUnavailable:  # A full store can still be read.
            return self._store.counters.read_state()
