"""Removing rows from users' histories: by retention, by time range, or all of them."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from ccformer.features.arrays import Array, Bools, mark_run_starts
from ccformer.store.backends.base import MIN_INT64, Transaction
from ccformer.store.events import writer
from ccformer.store.events.codec import assign_user
from ccformer.store.events.index import remove_links
from ccformer.store.events.page_editor import PageEditor, select_by_time
from ccformer.store.events.pages import Head, Page, count_masks, sum_mask_counts, unpack_rows

STEP_PAGES = 32
"""The most pages of one user that a retention transaction opens."""


def expire_rows(users: list[int], before: int, transaction: Transaction) -> tuple[int, list[int]]:
    """Remove events that began before `before`. Return their count and the users with more."""

    def select_oldest(pages: list[Page]) -> list[bool]:
        return [index < STEP_PAGES and page.first_time < before for index, page in enumerate(pages)]

    transaction.allow_when_full = True
    removed_count, unfinished_users = 0, []
    for user, packed_head in zip(users, transaction.get("heads", users), strict=True):
        if removed_count >= writer.STEP_ROWS:
            unfinished_users.append(user)
        elif packed_head:
            head, editor = Head.unpack(packed_head), PageEditor(transaction, user, select_oldest)
            rows = unpack_rows([editor.rows, head.rows])
            is_expired = rows["event_time"] < before
            mask_counts = count_masks(rows[is_expired])
            editor.directory.expired = sum_mask_counts([editor.directory.expired, mask_counts])
            removed_count += sum(count for _, count in mask_counts)
            if not (new_head := _remove_events(transaction, user, head, editor, rows, is_expired)):
                clear_events(transaction, user)
            elif new_head.first_time < before:
                unfinished_users.append(user)
    return removed_count, unfinished_users


def delete_rows(
    event_times: Sequence[tuple[int, list[int]]],
    start_time: int,
    end_time: int,
    transaction: Transaction,
) -> int:
    """Remove the rows in the inclusive range from the events at each user's sorted times."""
    transaction.allow_when_full = True
    users = [user for user, _ in event_times]
    writer.prefetch_users(transaction, users)
    removed_count = 0
    for user, times in event_times:
        if not (packed_head := transaction.get("heads", [user])[0]):
            continue
        head, editor = (
            Head.unpack(packed_head),
            PageEditor(transaction, user, select_by_time(times)),
        )
        rows = unpack_rows([editor.rows, head.rows])
        metadata = editor.metadata + head.metadata.splitlines()
        is_in_range = (rows["time"] >= start_time) & (rows["time"] <= end_time)
        removed_count += int(is_in_range.sum())

        # An event that loses rows may split or move. So all of its rows are removed, and those
        # outside the range are added again.
        event_indices = np.cumsum(mark_run_starts(rows["event_time"], rows["item"]))
        is_removed = np.isin(event_indices, event_indices[is_in_range])
        _remove_events(transaction, user, head, editor, rows, is_removed)
        owners = np.full(int(is_removed.sum()), user)
        writer.update_counters(transaction, rows[is_removed], owners, rows[:0], owners[:0])
        if (is_retained := is_removed & ~is_in_range).any():
            retained = rows[is_retained], list(compress(metadata, is_retained))
            writer.add_rows(assign_user(head.user_id.decode(), *retained), transaction)
    return removed_count


def clear_events(transaction: Transaction, user: int) -> None:
    transaction.puts["heads"][user] = transaction.puts["directories"][user] = None
    transaction.cleared_users.append(user)


def _remove_events(
    transaction: Transaction,
    user: int,
    head: Head,
    editor: PageEditor,
    rows: Array,
    is_removed: Bools,
) -> Head | None:
    """`rows` are those of the open pages and the head. Return the new head, if any row is left."""
    paged_count, is_retained = len(editor.metadata), ~is_removed
    paged_rows, head_rows = rows[:paged_count], rows[paged_count:][is_retained[paged_count:]]
    remove_links(transaction, user, paged_rows[is_removed[:paged_count]])
    editor.save(paged_rows[is_retained[:paged_count]], list(compress(editor.metadata, is_retained)))

    pages, new_head = editor.directory.pages, None
    if pages or len(head_rows):
        new_head = Head(
            head.user_id,
            pages[0].first_time if pages else int(head_rows["event_time"][0]),
            head.paged_until if pages else MIN_INT64,
            head_rows.tobytes(),
            b"\n".join(compress(head.metadata.splitlines(), is_retained[paged_count:])),
        )
    transaction.puts["heads"][user] = new_head.pack() if new_head else None
    return new_head
