"""Jobs over many users' events, or over one long history, in short transactions."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from ccformer.features.arrays import Array, Ints
from ccformer.features.count_entries import load_entry_kernel
from ccformer.store.backends.base import MIN_INT64, Backend
from ccformer.store.documents import read_document
from ccformer.store.events import writer
from ccformer.store.events.codec import assign_user, decode_batch, encode_batch
from ccformer.store.events.deletion import delete_rows, expire_rows
from ccformer.store.events.pages import Head, unpack_rows
from ccformer.store.events.reader import Span, UserReader, read_with_retry
from ccformer.store.types import EventBatch, ImportCounts

BATCH_ROWS = 50_000
_SCAN_USERS = 1024
_DELETION_STEP_USERS = 32
_DELETION_STEP_EVENTS = 4096


def import_batch(backend: Backend, batch: EventBatch, action_names: Sequence[str]) -> ImportCounts:
    load_entry_kernel()
    counts = ImportCounts()
    for start in range(0, len(batch), BATCH_ROWS):
        rows = encode_batch(batch, action_names, slice(start, start + BATCH_ROWS))
        for step in writer.split_into_steps(rows):
            counts += backend.write_bulk(partial(writer.add_rows, step, compare=True))
    return counts


def copy_events(backend: Backend, source: int, target_user_id: str) -> None:
    load_entry_kernel()
    for _, span in _scan_user_spans(backend, source):
        for step in writer.split_into_steps(assign_user(target_user_id, span.rows, span.metadata)):
            backend.write_bulk(partial(writer.add_rows, step))


def scan_events(backend: Backend, users: Iterable[int] | None) -> Iterator[EventBatch]:
    for spans in _scan_span_batches(backend, users):
        yield decode_spans(backend, [span for _, span in spans])


def scan_rows(backend: Backend) -> Iterator[tuple[Array, Ints]]:
    """Yield all packed rows, in batches of complete events, with each row's user hash."""
    for spans in _scan_span_batches(backend, None):
        owners = np.repeat([user for user, _ in spans], [len(span.rows) for _, span in spans])
        yield unpack_rows(span.rows.tobytes() for _, span in spans), owners


def decode_spans(backend: Backend, spans: list[Span]) -> EventBatch:
    user_ids = [user_id for span in spans for user_id in [span.user_id] * len(span.rows)]
    rows = unpack_rows(span.rows.tobytes() for span in spans)
    metadata = [line for span in spans for line in span.metadata]
    # Read after the rows, the list has every action that they use.
    return decode_batch(user_ids, rows, metadata, tuple(read_document(backend, "actions") or ()))


def delete_expired(backend: Backend, before: int) -> int:
    total_count = 0
    for heads in backend.scan("heads", _SCAN_USERS):
        users = [user for user, head in heads if Head.unpack(head).first_time < before]
        while users:
            step = partial(expire_rows, users[:_DELETION_STEP_USERS], before)
            count, unfinished_users = backend.write_bulk(step)
            total_count += count
            users = users[_DELETION_STEP_USERS:] + unfinished_users
    return total_count


def delete_events(backend: Backend, users: Iterable[int], start_time: int, end_time: int) -> int:
    def split_into_steps() -> Iterator[list[tuple[int, list[int]]]]:
        step: list[tuple[int, list[int]]] = []
        for user in users:
            times = read_with_retry(backend, user, find_event_times, follow_alias=False)
            for start in range(0, len(times), _DELETION_STEP_EVENTS):
                step.append((user, times[start : start + _DELETION_STEP_EVENTS]))
                event_count = sum(len(step_times) for _, step_times in step)
                if len(step) >= _DELETION_STEP_USERS or event_count >= _DELETION_STEP_EVENTS:
                    yield step
                    step = []
        if step:
            yield step

    find_event_times = partial(
        UserReader.find_event_times, start_time=start_time, end_time=end_time
    )
    load_entry_kernel()
    return sum(
        backend.write_bulk(partial(delete_rows, step, start_time, end_time))
        for step in split_into_steps()
    )


def _scan_span_batches(
    backend: Backend, users: Iterable[int] | None
) -> Iterator[list[tuple[int, Span]]]:
    if users is None:
        stream = _scan_all_spans(backend)
    else:
        stream = (span for user in users for span in _scan_user_spans(backend, user))
    spans, row_count = [], 0
    for user, span in stream:
        spans.append((user, span))
        row_count += len(span.rows)
        if row_count >= BATCH_ROWS:
            yield spans
            spans, row_count = [], 0
    if row_count:
        yield spans


def _scan_all_spans(backend: Backend) -> Iterator[tuple[int, Span]]:
    for heads in backend.scan("heads", _SCAN_USERS):
        for user, packed in heads:
            head = Head.unpack(packed)
            if head.has_pages:
                yield from _scan_user_spans(backend, user)
            else:
                rows, metadata = unpack_rows([head.rows]), head.metadata.splitlines()
                yield user, Span(head.user_id.decode(), rows, metadata, has_more=False)


def _scan_user_spans(backend: Backend, user: int) -> Iterator[tuple[int, Span]]:
    position = MIN_INT64, MIN_INT64
    while True:
        read = partial(
            UserReader.read_span, position=position, event_count=BATCH_ROWS, backward=False
        )
        span = read_with_retry(backend, user, read, follow_alias=False)
        yield user, span
        if not span.has_more:
            return
        time, item = span.rows[-1].item()[:2]
        position = time, item + 1
