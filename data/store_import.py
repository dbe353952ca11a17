"""Imports a prepared log into the store."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ccformer.common.errors import UserError
from ccformer.common.time_utils import HOUR, MINUTE, format_time, get_current_time
from ccformer.data.preparation.pipeline import prepare_log
from ccformer.data.preparation.prepared_log import EntityTable, PreparedLog
from ccformer.data.readers.conditions import Condition, check_compatible
from ccformer.data.source import LogSource
from ccformer.data.store_export import CONDITIONS_DOCUMENT, SHAPE_DOCUMENT
from ccformer.features.arrays import Ints
from ccformer.features.spec import Record
from ccformer.store import EventBatch, ImportCounts, Store

_BATCH_ROWS = 50_000
_BATCH_FEATURE_BYTES = 2**22
_LIST_FEATURES_DOCUMENT = "list_features"
"""The features that --kinds declared as lists, so that later files are split alike."""
_SHIFT_SAMPLE_USERS = 20
_SHIFT_SAMPLE_ROWS = 10
_ZONE_OFFSETS = range(-14 * HOUR, 14 * HOUR + 1, 15 * MINUTE)


class Replacement(NamedTuple):
    """The inclusive time range of the stored rows to delete. A bound defaults to the log's."""

    start_time: int | None = None
    end_time: int | None = None


class ImportResult(NamedTuple):
    counts: dict[str, ImportCounts]
    """By "rows", "items" and "users"."""
    deleted_row_count: int
    future_row_count: int
    """Not imported, because they would stay the newest events of their users' histories."""
    time_shift_hint: str

    def __str__(self) -> str:
        totals = [f"{c.added + c.unchanged + c.conflicting:,} {n}" for n, c in self.counts.items()]
        lines = [f"Imported {totals[0]}, {totals[1]} and {totals[2]}."]
        lines += [
            f"  {name}: {c.added:,} added, {c.unchanged:,} unchanged, {c.conflicting:,} conflicting"
            for name, c in self.counts.items()
            if c.added or c.unchanged or c.conflicting
        ]
        if self.deleted_row_count:
            lines.append(
                f"Deleted {self.deleted_row_count:,} stored rows, which the files replace."
            )
        if any(counts.conflicting for counts in self.counts.values()):
            lines.append("Conflicts keep the stored value. To overwrite it, run import --replace.")
        if self.future_row_count:
            lines.append(f"Left out {self.future_row_count:,} rows whose times are in the future.")
        return "\n".join(filter(None, [*lines, self.time_shift_hint]))


def prepare_for_store(
    source: LogSource, home: Path, store: Store, with_history: bool = False
) -> PreparedLog:
    """Read a log so that each action and list has the meaning that it has in the store."""
    stored = Condition.parse_all((store.get_document(CONDITIONS_DOCUMENT) or {}).values())
    requested = Condition.parse_all(source.tasks)
    check_compatible(requested, stored)
    requested_names = {condition.name for condition in requested}
    list_kinds = [f"{name}=list" for name in store.get_document(_LIST_FEATURES_DOCUMENT) or ()]
    source = replace(
        source,
        stored_actions=store.list_actions(),
        stored_conditions=tuple(str(c) for c in stored if c.name not in requested_names),
        kinds=(*list_kinds, *source.kinds),
        inherited_options=(*list_kinds, *source.inherited_options),
    )
    history = store if with_history else None
    log = prepare_log(source, home, erased=store.list_erased_users(), history=history)
    check_compatible(Condition.parse_all(log.info.conditions.values()), stored)  # An export's.
    return log


def import_log(
    log: PreparedLog, store: Store, as_of: int = 0, replacement: Replacement | None = None
) -> ImportResult:
    """Features that were written through the API after `as_of` are not overwritten.

    With `replacement`, the log's users first lose their stored rows in its time range, and `as_of`
    defaults to the current time.
    """
    time_shift_hint = (
        _describe_time_shift(log, store) if replacement in (None, Replacement()) else ""
    )
    if replacement:
        if time_shift_hint:
            raise UserError(time_shift_hint)
        as_of = as_of or get_current_time()
    _save_metadata(log, store)
    item_counts, user_counts = ImportCounts(), ImportCounts()
    for records in _iter_record_batches(log.items):
        item_counts += store.import_items(records, as_of)
    for records in _iter_record_batches(log.users):
        user_counts += store.import_users(records, as_of)
    row_counts, deleted_row_count, future_row_count = ImportCounts(), 0, 0
    first_time, last_time = log.info.valid_time_range
    for span, users in log.iter_chunks(_BATCH_ROWS):
        if replacement:
            start_time, end_time = replacement
            deleted_row_count += store.delete_events(
                log.users.get_ids(np.unique(users)),
                first_time if start_time is None else start_time,
                last_time if end_time is None else end_time,
            )
        indices = np.flatnonzero(log.rows["time"][span] <= last_time)
        future_row_count += len(users) - len(indices)
        row_counts += store.import_events(_iter_event_batches(log, span, users, indices))
    counts = {"rows": row_counts, "items": item_counts, "users": user_counts}
    return ImportResult(counts, deleted_row_count, future_row_count, time_shift_hint)


def _save_metadata(log: PreparedLog, store: Store) -> None:
    info = log.info
    store.add_actions(info.actions)
    if info.conditions:
        store.update_document(CONDITIONS_DOCUMENT, lambda stored: info.conditions | (stored or {}))
    if len(log.rows):
        store.update_document(
            SHAPE_DOCUMENT, lambda stored: stored if stored == "impressions" else info.shape
        )
    if explicit := set(info.explicit_kinds):
        lists = {name for kinds in info.kinds.values() for name in kinds if kinds[name] == "list"}
        store.update_document(
            _LIST_FEATURES_DOCUMENT,
            lambda stored: sorted(set(stored or ()) - explicit | lists & explicit),
        )


def _describe_time_shift(log: PreparedLog, store: Store) -> str:
    """Return a hint if most of a sample of rows are already stored at a time zone's offset."""
    users = np.flatnonzero(np.diff(log.offsets))[:_SHIFT_SAMPLE_USERS]
    user_ids = log.users.get_ids(users)
    sample = [
        (user_id, item_id, time)
        for user_id, user in zip(user_ids, users.tolist(), strict=True)
        for rows in [log.get_user_rows(user)[:_SHIFT_SAMPLE_ROWS]]
        for item_id, time in zip(
            log.items.get_ids(log.items.find_indices(rows["item"])),
            rows["time"].tolist(),
            strict=True,
        )
    ]
    pairs = {(user_id, item_id) for user_id, item_id, _ in sample}
    stored = {
        row
        for batch in store.scan_events(user_ids)
        for row in zip(batch.user_ids, batch.item_ids, batch.times.tolist(), strict=True)
        if row[:2] in pairs
    }.difference(sample)
    for offset in filter(None, _ZONE_OFFSETS) if stored else ():
        if 2 * sum((*pair, time + offset) in stored for *pair, time in sample) > len(sample):
            first_time, last_time = log.info.valid_time_range
            start_time, end_time = first_time + min(offset, 0), last_time + max(offset, 0)
            return (
                f"The store has these rows with times shifted by {offset / HOUR:+g} h. If the time"
                f" zone was corrected, run import --replace-from {format_time(start_time)}"
                f" --replace-until {format_time(end_time)}"
            )
    return ""


def _iter_record_batches(entities: EntityTable) -> Iterator[list[tuple[str, Record]]]:
    """Batches are limited in bytes, because a vector takes 8 times as many as a Python list."""
    batch_size = 1 + _BATCH_FEATURE_BYTES * len(entities) // (1 + entities.table.nbytes)
    for start in range(0, len(entities) if entities.columns else 0, batch_size):
        span = slice(start, start + batch_size)
        records = zip(entities.get_ids(span), entities.get_records(span), strict=True)
        yield [(entity_id, record) for entity_id, record in records if record]


def _iter_event_batches(
    log: PreparedLog, span: slice, users: Ints, indices: Ints
) -> Iterator[EventBatch]:
    """Yield the rows at `indices` within `span`. One user's rows may need several batches."""
    for start in range(0, len(indices), 2 * _BATCH_ROWS):
        selected = indices[start : start + 2 * _BATCH_ROWS]
        rows, details = log.rows[span][selected], log.row_details[span].take(selected)
        context_indices, codes = np.unique(log.row_contexts[span][selected], return_inverse=True)
        contexts = log.contexts.get_records(context_indices)
        yield EventBatch(
            action_names=log.info.actions,
            user_ids=log.users.get_ids(users[selected]),
            item_ids=log.items.get_ids(log.items.find_indices(rows["item"])),
            times=rows["time"],
            actions=rows["actions"],
            request_ids=details["request_id"].to_pylist(),
            contexts=[contexts[code] or None for code in codes.tolist()],
            values=details["value"].to_pylist(),
        )
