"""Adding rows to users' histories."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ccformer.features.arrays import Array, Bools, Ints, mark_run_starts
from ccformer.features.events import ROW_DTYPE, MergedRows, merge_rows
from ccformer.store import counters
from ccformer.store.aliases import resolve_aliases
from ccformer.store.backends.base import CommitFilter, Transaction
from ccformer.store.events import pages as layout
from ccformer.store.events.codec import (
    EncodedRows,
    has_metadata_conflict,
    join_metadata,
    merge_metadata,
    sort_rows,
)
from ccformer.store.events.index import add_links, find_linked_times
from ccformer.store.events.page_editor import PageEditor, select_by_time
from ccformer.store.events.pages import Head, unpack_rows
from ccformer.store.types import ImportCounts

STEP_ROWS = 8192
STEP_USERS = 256
"""The size of one transaction of a bulk job, which bounds the wait of a live write."""

_ROW_BYTES = ROW_DTYPE.itemsize

RowRanges = dict[int, tuple[int, int]]
"""For each user hash, the start and end index of their rows."""


def split_into_steps(new: EncodedRows) -> Iterator[EncodedRows]:
    user_starts = np.flatnonzero(mark_run_starts(new.users))[::STEP_USERS].tolist()
    for low, high in pairwise([*user_starts, len(new.users)]):
        for start in range(low, high, STEP_ROWS):
            yield new.take_slice(slice(start, min(start + STEP_ROWS, high)))


def add_rows(new: EncodedRows, transaction: Transaction, compare: bool = False) -> ImportCounts:
    """Merge new rows with the stored rows that they could join, for all users at once.

    Without `compare`, every accepted row counts as added.
    """
    new, row_ranges = _resolve_users(transaction, new)
    accepted_count = sum([high - low for low, high in row_ranges.values()])
    skipped_count = len(new.rows) - accepted_count
    users = list(row_ranges)
    stored_heads = transaction.get("heads", users)
    heads = {
        user: Head.unpack(packed) if packed else Head(new.user_ids[row_ranges[user][0]].encode())
        for user, packed in zip(users, stored_heads, strict=True)
    }
    editors = _open_pages(transaction, new, row_ranges, heads)

    # For each user: the rows of their open pages, of their head, and the new rows.
    metadata: list[bytes] = []
    blobs: list[bytes] = []
    stored_blobs, sizes, new_bytes = [], [], new.rows.tobytes()
    for user, (low, high) in row_ranges.items():
        head, editor = heads[user], editors.get(user)
        stored_blobs.append(editor.rows + head.rows if editor else head.rows)
        blobs += stored_blobs[-1], new_bytes[low * _ROW_BYTES : high * _ROW_BYTES]
        metadata += editor.metadata if editor else ()
        metadata += head.metadata.splitlines() + new.metadata[low:high]
        sizes.append((len(stored_blobs[-1]) // _ROW_BYTES, high - low))
    user_array = np.array(users, np.int64)
    rows, owners = unpack_rows(blobs), user_array.repeat([old + added for old, added in sizes])
    counts = ImportCounts(added=accepted_count, skipped=skipped_count)
    if compare and users:
        is_new = np.tile([False, True], len(users)).repeat(np.ravel(sizes))
        counts = ImportCounts(*_compare_rows(rows, owners, metadata, is_new), skipped_count)
    merged = _merge_with_stored(rows, owners, new.rows)
    metadata = merge_metadata(metadata, rows, owners, merged)
    merged_owners, merged_bytes = owners[merged.sources], merged.rows.tobytes()

    bounds = pairwise([0, *merged_owners.searchsorted(user_array, "right").tolist()])
    first_source, is_changed = 0, False
    for user, (low, high), stored_head, size in zip(
        users, bounds, stored_heads, sizes, strict=True
    ):
        user_id, first_time, paged_until, *_ = heads[user]
        user_bytes = merged_bytes[low * _ROW_BYTES : high * _ROW_BYTES]
        first_time = min(first_time, int.from_bytes(user_bytes[:8], "little", signed=True))
        if editor := editors.get(user):
            user_rows, sources = merged.rows[low:high], merged.sources[low:high]
            editor.save(user_rows, metadata[low:high])
            has_moved = user_rows["event_time"] != rows["event_time"][sources]
            was_paged = sources < first_source + len(editor.metadata)
            add_links(transaction, user, user_rows[has_moved | ~was_paged])
            head = Head(user_id, first_time, max(paged_until, int(user_rows["time"].max())))
        else:
            head = Head(
                user_id, first_time, paged_until, user_bytes, b"\n".join(metadata[low:high])
            )
        if (packed := head.pack()) != stored_head or editor:
            transaction.puts["heads"][user] = packed
            is_changed = True
        first_source += sum(size)
    if is_changed:
        stored_owners = user_array.repeat([old for old, _ in sizes])
        update_counters(
            transaction, unpack_rows(stored_blobs), stored_owners, merged.rows, merged_owners
        )
    return counts


def update_counters(
    transaction: Transaction, old_rows: Array, old_owners: Ints, new_rows: Array, new_owners: Ints
) -> None:
    """Report complete events, before and after a write, to the item counters."""

    def record_changes(
        global_transaction: Transaction, mark_committed: CommitFilter | None
    ) -> None:
        columns = [old_rows, old_owners, new_rows, new_owners]
        if mark_committed:
            is_old, is_new = mark_committed(old_owners), mark_committed(new_owners)
            columns = [old_rows[is_old], old_owners[is_old], new_rows[is_new], new_owners[is_new]]
        counters.record_count_changes(global_transaction, *columns)

    transaction.write_global(record_changes)


def _resolve_users(transaction: Transaction, new: EncodedRows) -> tuple[EncodedRows, RowRanges]:
    """Move the rows of merged users to their targets. The ranges leave out erased users."""
    row_users, row_ranges, low = new.users.tolist(), {}, 0
    while low < len(row_users):
        high = bisect_right(row_users, row_users[low], low)
        row_ranges[row_users[low]], low = (low, high), high
    users = list(row_ranges)
    prefetch_users(transaction, users)
    erased = transaction.find_erased(users)
    if aliases := resolve_aliases(transaction, [user for user in users if user not in erased]):
        targets = [
            aliases.get(user) or (user, id)
            for user, id in zip(row_users, new.user_ids, strict=True)
        ]
        target_users, target_ids = zip(*targets, strict=True)
        return _resolve_users(
            transaction, sort_rows(np.array(target_users), target_ids, new.rows, new.metadata)
        )
    for user in erased:
        del row_ranges[user]
    return new, row_ranges


def prefetch_users(transaction: Transaction, users: list[int]) -> None:
    """Read in one round trip what `add_rows` needs about each user."""
    if missing := [user for user in users if user not in transaction.reads["heads"]]:
        transaction.prefetch({"heads": missing, "erased": missing, "aliases": missing})


def _open_pages(
    transaction: Transaction, new: EncodedRows, row_ranges: RowRanges, heads: dict[int, Head]
) -> dict[int, PageEditor]:
    """Return editors for the users whose head overflows, or whose new rows belong in pages."""
    linked_times = find_linked_times(transaction, new.rows, row_ranges, heads)
    times, editors = new.rows["time"].tolist(), {}
    for user, (low, high) in row_ranges.items():
        head, linked = heads[user], linked_times.get(user, [])
        overflows = len(head.rows) // _ROW_BYTES + high - low > layout.HEAD_ROWS
        if overflows or linked or times[low] <= head.paged_until:
            all_times = times[low:high] + linked + unpack_rows([head.rows])["time"].tolist()
            editors[user] = PageEditor(transaction, user, select_by_time(sorted(all_times)))
    return editors


def _merge_with_stored(rows: Array, owners: Ints, new_rows: Array) -> MergedRows:
    """`rows` are merged stored rows plus `new_rows`. Only a repeated item can join events."""
    if len(rows) <= 2 * layout.HEAD_ROWS:
        items = rows["item"].tolist()
        if all(items.count(item) == 1 for item in new_rows["item"].tolist()):
            order = np.lexsort((rows["item"], rows["event_time"], owners))
            return MergedRows(rows.take(order), order)
    return merge_rows(rows, owners)


def _compare_rows(
    rows: Array, owners: Ints, metadata: list[bytes], is_new: Bools
) -> tuple[int, int, int]:
    """Return the numbers of added, unchanged and conflicting rows among the new ones."""
    new_count = int(is_new.sum())
    if new_count == len(rows):
        return new_count, 0, 0
    # The sort is stable, so a stored row comes before the new rows with the same key.
    keys = rows["request"], rows["time"], rows["item"], owners
    order = np.lexsort(keys)
    is_first = mark_run_starts(*(key[order] for key in keys))
    first_rows = order[is_first][np.cumsum(is_first) - 1]
    is_match = is_new[order] & ~is_new[first_rows]
    stored, imported = first_rows[is_match], order[is_match]
    stored_actions, imported_actions = rows["actions"][stored], rows["actions"][imported]
    is_conflicting = stored_actions & ~imported_actions != 0
    is_different = stored_actions != imported_actions
    for index, (old, added) in enumerate(zip(stored.tolist(), imported.tolist(), strict=True)):
        if metadata[old] != metadata[added]:
            is_conflicting[index] |= has_metadata_conflict(metadata[old], metadata[added])
            is_different[index] |= join_metadata(metadata[old], metadata[added]) != metadata[old]
    conflicting_count = int(is_conflicting.sum())
    unchanged_count = int((~is_conflicting & ~is_different).sum())
    return new_count - unchanged_count - conflicting_count, unchanged_count, conflicting_count
