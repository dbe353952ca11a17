"""Conversion between events and the stored form: packed rows, each with a line of metadata.

A metadata line is the JSON list [item id, request id, context, value].
"""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import orjson

from ccformer.common.errors import UserError
from ccformer.features.arrays import Array, Ints
from ccformer.features.events import ROW_DTYPE, MergedRows, make_rows
from ccformer.features.ids import NO_ID, hash_id, hash_ids
from ccformer.features.spec import Record
from ccformer.features.values import format_value
from ccformer.store.types import Event, EventBatch

MAX_CONTEXT_BYTES = 8192
"""For a live event. Up to 32 contexts are in the head, which every ranking of the user reads."""

_NO_CONTEXT_OR_VALUE = b",null,null]"


class EncodedRows(NamedTuple):
    """Rows to write, sorted by user hash and time."""

    users: Ints
    user_ids: list[str]
    rows: Array
    metadata: list[bytes]

    def take_slice(self, rows: slice) -> "EncodedRows":
        return EncodedRows(
            self.users[rows], self.user_ids[rows], self.rows[rows], self.metadata[rows]
        )


def sort_rows(
    users: Ints, user_ids: Sequence[str], rows: Array, metadata: list[bytes]
) -> EncodedRows:
    if len(rows) == 1:
        return EncodedRows(users, list(user_ids), rows, metadata)
    order = np.lexsort((rows["time"], users))
    indices = order.tolist()
    return EncodedRows(
        users[order],
        [user_ids[i] for i in indices],
        rows.take(order),
        [metadata[i] for i in indices],
    )


def assign_user(user_id: str, rows: Array, metadata: list[bytes]) -> EncodedRows:
    """Prepare stored rows to be written again, as the rows of `user_id`."""
    rows = make_rows(rows["item"], rows["time"], rows["request"], rows["actions"])
    return sort_rows(np.full(len(rows), hash_id(user_id)), [user_id] * len(rows), rows, metadata)


def encode_events(events: Sequence[Event], action_names: Sequence[str]) -> EncodedRows:
    """Validate and encode live events. For a few rows, a loop is faster than array operations."""
    rows, metadata = [], []
    for index, (_, item_id, time, actions, request_id, context, value) in enumerate(events):
        action_mask = 0
        for name in actions:
            if name not in action_names:
                registered = ", ".join(action_names) or "none yet; add them with `serve --actions`"
                message = f"{name!r} is not one of the store's actions ({registered})"
                raise UserError(message, f"events.{index}.actions")
            action_mask |= 1 << action_names.index(name)
        if context and (size := len(orjson.dumps(context, default=str))) > MAX_CONTEXT_BYTES:
            message = f"context takes {size} bytes, above the limit of 8 KB for an event"
            raise UserError(message, f"events.{index}.context")
        request = hash_id(request_id) if request_id else NO_ID
        rows.append((time, hash_id(item_id), time, request, action_mask))
        metadata.append(_pack_metadata(item_id, request_id, context, value))
    user_ids = [event[0] for event in events]
    return sort_rows(hash_ids(user_ids), user_ids, np.array(rows, ROW_DTYPE), metadata)


def encode_batch(batch: EventBatch, action_names: Sequence[str], row_slice: slice) -> EncodedRows:
    user_ids, item_ids = batch.user_ids[row_slice], batch.item_ids[row_slice]
    actions = np.zeros(len(user_ids), np.int64)
    for bit, name in enumerate(batch.action_names):
        actions |= (batch.actions[row_slice] >> bit & 1) << action_names.index(name)

    requests: list[int] | int = NO_ID
    request_ids: Iterable[str | None] = repeat(None)
    if batch.request_ids is not None:
        request_ids = batch.request_ids[row_slice]
        hashes = {text: hash_id(text) if text else NO_ID for text in set(request_ids)}
        requests = [hashes[text] for text in request_ids]
    contexts = repeat(None) if batch.contexts is None else batch.contexts[row_slice]
    values = repeat(None) if batch.values is None else batch.values[row_slice]
    metadata = list(map(_pack_metadata, item_ids, request_ids, contexts, values))
    rows = make_rows(hash_ids(item_ids), batch.times[row_slice], requests, actions)
    return sort_rows(hash_ids(user_ids), user_ids, rows, metadata)


def decode_batch(
    user_ids: list[str], rows: Array, metadata: list[bytes], action_names: Sequence[str]
) -> EventBatch:
    lines = orjson.loads(b"[%b]" % b",".join(metadata))
    item_ids, request_ids, contexts, values = ([line[i] for line in lines] for i in range(4))
    times, actions, event_times = (rows[name].copy() for name in ("time", "actions", "event_time"))
    return EventBatch(
        action_names, user_ids, item_ids, times, actions, request_ids, contexts, values, event_times
    )


def merge_metadata(
    metadata: list[bytes], rows: Array, users: Ints, merged: MergedRows
) -> list[bytes]:
    """Return the metadata of merged rows. Each duplicate of a row may add context or a value."""
    result = [metadata[source] for source in merged.sources.tolist()]
    if len(result) == len(metadata):
        return result
    duplicates = np.delete(np.arange(len(metadata)), merged.sources).tolist()
    if duplicates := [i for i in duplicates if not metadata[i].endswith(_NO_CONTEXT_OR_VALUE)]:
        columns = users, rows["item"], rows["time"], rows["request"]
        row_keys = list(zip(*(column.tolist() for column in columns), strict=True))
        indices = {row_keys[source]: i for i, source in enumerate(merged.sources.tolist())}
        for duplicate in duplicates:
            index = indices[row_keys[duplicate]]
            if result[index] != metadata[duplicate]:
                result[index] = join_metadata(result[index], metadata[duplicate])
    return result


def join_metadata(first: bytes, second: bytes) -> bytes:
    """Where two lines disagree the greater value wins, so the result is independent of order."""
    item_id, request_id, context, value = orjson.loads(first)
    *_, other_context, other_value = orjson.loads(second)
    joined_context = dict(sorted([*(context or {}).items(), *(other_context or {}).items()]))
    value = max((v for v in (value, other_value) if v is not None), default=None)
    return orjson.dumps((item_id, request_id, joined_context or None, value))


def has_metadata_conflict(stored: bytes, imported: bytes) -> bool:
    """Whether `imported` lacks the stored value, or differs in the value or a context field."""
    *_, context, value = orjson.loads(stored)
    *_, new_context, new_value = orjson.loads(imported)
    return value not in (None, new_value) or any(
        (new_context or {}).get(name, text) != text for name, text in (context or {}).items()
    )


def _pack_metadata(
    item_id: str, request_id: str | None, context: Record | None, value: float | None
) -> bytes:
    # Context values are stored as text, so an event is the same from JSON and from a file.
    texts = context and {n: text for n in sorted(context) if (text := format_value(context[n]))}
    line = item_id, request_id or None, texts or None, None if value is None else float(value)
    return b"%b" % orjson.dumps(line)  # The copy drops orjson's unused capacity.
