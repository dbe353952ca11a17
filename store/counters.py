"""The durable log of item count entries (features/item_counts.py).

Each event transaction writes its entries as one delta under a random key, so writers never conflict
on a popular item. Any process seals the deltas into numbered segments, which every replica reads
in order. Entries contain no user id.
"""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ccformer.common.time_utils import DAY, SECOND, get_current_time
from ccformer.features.arrays import Array, Ints
from ccformer.features.count_entries import (
    ENTRY_DTYPE,
    PERIOD,
    compact_entries,
    diff_entries,
    load_entry_kernel,
)
from ccformer.store.backends.base import Backend, Reader, Transaction
from ccformer.store.documents import put_document, read_document

SEAL_INTERVAL = 20 * SECOND
_DOCUMENT = "counts"
_MAX_SEGMENT_BYTES = 2**20
_MAX_SEGMENT_DELTAS = 4096
_SCAN_RECORDS = 32


class LogState(NamedTuple):
    sequence: int = 0
    """The number of the newest segment."""
    entry_count: int = 0
    sealed_time: int = 0
    generation: int = 0
    """Incremented when retention rewrites segments. Readers then start again."""
    expired_before: int | None = None
    backfilled_batches: int = 0
    is_backfilled: bool = False


def record_count_changes(
    transaction: Transaction, old_rows: Array, old_owners: Ints, new_rows: Array, new_owners: Ints
) -> None:
    """Record the difference between complete events before and after a write."""
    if len(entries := diff_entries(old_rows, old_owners, new_rows, new_owners)):
        key = int.from_bytes(os.urandom(8), signed=True)
        transaction.puts["count_deltas"][key] = entries.tobytes()


class CounterLog:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def read_state(self) -> LogState:
        return _read_state(self._backend)

    def read_segments(self, start: int, end: int) -> Iterator[Array]:
        """Yield the entries of the segments numbered `start` to `end`, inclusive."""
        for records in self._backend.scan("count_segments", _SCAN_RECORDS, start):
            yield _unpack_entries(packed for number, packed in records if number <= end)
            if records[-1][0] >= end:
                return

    def seal_deltas(self, min_interval: int = 0) -> LogState:
        """Move the deltas into segments, unless that was done in the last `min_interval`."""
        state = self.read_state()
        if 0 <= get_current_time() - state.sealed_time < min_interval:
            return state
        is_complete = False
        while not is_complete:
            deltas, is_complete = self._read_deltas()
            if deltas:
                segment = compact_entries(_unpack_entries(deltas.values()))
                work = partial(_append_segment, state.sequence, list(deltas), segment)
                state, is_appended = self._backend.write(work)
                is_complete &= is_appended
            else:
                state = self.read_state()  # Another process may have just sealed them.
        return state

    def delete_expired(self, before: int) -> None:
        """Delete the entries of the days before `before`, so that readers reload at most daily."""
        before = before // DAY * DAY
        expired_before = self.read_state().expired_before
        if expired_before is not None and before <= expired_before:
            return
        self.seal_deltas()
        for records in self._backend.scan("count_segments", _SCAN_RECORDS):
            if numbers := [
                number
                for number, packed in records
                if _unpack_entries([packed])["period"].min() < before // PERIOD
            ]:
                self._backend.write_bulk(partial(_trim_segments, numbers, before // PERIOD))

        def finish_expiry(transaction: Transaction) -> None:
            transaction.allow_when_full = True
            state = _read_state(transaction)
            _put_state(
                transaction, state._replace(expired_before=before, generation=state.generation + 1)
            )

        self._backend.write_bulk(finish_expiry)

    def backfill(self, batches: Iterable[tuple[Array, Ints]]) -> None:
        """Count the (rows, owners) of a format 1 store once. Resumable, and safe to run twice."""
        state = self.read_state()
        if state.is_backfilled:
            return
        load_entry_kernel()
        for index, (rows, owners) in enumerate(batches):
            if index == state.backfilled_batches:
                state = self._backend.write_bulk(partial(_backfill_batch, index, rows, owners))
            if state.is_backfilled:
                return

        def finish_backfill(transaction: Transaction) -> None:
            _put_state(transaction, _read_state(transaction)._replace(is_backfilled=True))

        self._backend.write_bulk(finish_backfill)

    def _read_deltas(self) -> tuple[dict[int, bytes], bool]:
        """Return about one segment of deltas, and whether those are all."""
        deltas: dict[int, bytes] = {}
        byte_count = 0
        for records in self._backend.scan("count_deltas", _SCAN_RECORDS):
            for key, packed in records:
                if byte_count >= _MAX_SEGMENT_BYTES or len(deltas) >= _MAX_SEGMENT_DELTAS:
                    return deltas, False
                deltas[key] = packed
                byte_count += len(packed)
        return deltas, True


def _read_state(reader: Reader) -> LogState:
    return LogState(**read_document(reader, _DOCUMENT) or {})


def _put_state(transaction: Transaction, state: LogState) -> LogState:
    put_document(transaction, _DOCUMENT, state._asdict())
    return state


def _unpack_entries(blobs: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(blobs), ENTRY_DTYPE)


def _append_segment(
    expected_sequence: int, delta_keys: list[int], entries: Array, transaction: Transaction
) -> tuple[LogState, bool]:
    """Append nothing if another process has sealed deltas since these were read."""
    transaction.allow_when_full = True
    state = _read_state(transaction)
    if state.sequence != expected_sequence:
        return state, False
    transaction.puts["count_deltas"].update(dict.fromkeys(delta_keys))
    transaction.puts["count_segments"][state.sequence + 1] = entries.tobytes() or None
    state = state._replace(
        sequence=state.sequence + 1,
        entry_count=state.entry_count + len(entries),
        sealed_time=get_current_time(),
    )
    return _put_state(transaction, state), True


def _trim_segments(numbers: list[int], first_period: int, transaction: Transaction) -> None:
    transaction.allow_when_full = True
    deleted_count = 0
    for number, packed in zip(numbers, transaction.get("count_segments", numbers), strict=True):
        entries = _unpack_entries([packed or b""])
        retained = entries.compress(entries["period"] >= first_period)
        transaction.puts["count_segments"][number] = retained.tobytes() or None
        deleted_count += len(entries) - len(retained)
    state = _read_state(transaction)
    _put_state(transaction, state._replace(entry_count=state.entry_count - deleted_count))


def _backfill_batch(index: int, rows: Array, owners: Ints, transaction: Transaction) -> LogState:
    state = _read_state(transaction)
    if state.is_backfilled or state.backfilled_batches != index:
        return state
    record_count_changes(transaction, rows[:0], owners[:0], rows, owners)
    return _put_state(transaction, state._replace(backfilled_batches=index + 1))
