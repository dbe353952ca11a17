"""Count entries: the additive form in which events reach the item counts.

The store persists them and training derives them from the log, so served counts equal evaluated
ones. It defers importing Numba, because every process that opens a store imports it.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from ccformer.common.time_utils import MINUTE
from ccformer.features.arrays import Array, Ints, mark_run_starts

PERIOD = 5 * MINUTE
"""The time resolution of the counts. Part of the store's format."""

ENTRY_DTYPE = np.dtype(
    [("item", "<i8"), ("actions", "<i8"), ("period", "<i4"), ("count", "<i4"), ("flags", "u1")]
)
"""Adds `count` to the column of each bit of `actions`, and of `flags`: bit 0 is an event's first
row, and bit 1 its first row with an action."""


@cache
def load_entry_kernel() -> Callable[[Array, Ints, Array, Ints, Array], int]:
    """The first call takes up to seconds, so a writer makes it before it takes the write lock."""
    from ccformer.features.entry_kernels import write_entries

    return write_entries


def diff_entries(old_rows: Array, old_users: Ints, new_rows: Array, new_users: Ints) -> Array:
    """Return the entries of `new_rows` minus those of `old_rows`. Both are merged, whole events."""
    entries = np.empty(len(old_rows) + len(new_rows), ENTRY_DTYPE)
    old_rows, new_rows = np.ascontiguousarray(old_rows), np.ascontiguousarray(new_rows)
    old_users, new_users = (np.ascontiguousarray(x, np.int64) for x in (old_users, new_users))
    return entries[: load_entry_kernel()(old_rows, old_users, new_rows, new_users, entries)]


def build_entries(rows: Array, users: Ints) -> Array:
    return diff_entries(rows[:0], users[:0], rows, users)


def compact_entries(entries: Array) -> Array:
    """Sum the entries that differ only in `count`, and drop those that cancel."""
    keys = [np.ascontiguousarray(entries[name]) for name in ("flags", "actions", "period", "item")]
    order = np.lexsort(keys)
    starts = np.flatnonzero(mark_run_starts(*(key[order] for key in keys)))
    compacted: Array = entries.take(order[starts])
    compacted["count"] = np.add.reduceat(entries["count"][order], starts)
    return compacted.compress(compacted["count"] != 0)
