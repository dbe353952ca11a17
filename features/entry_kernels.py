"""The kernel behind `count_entries.diff_entries`."""

import numpy as np

from ccformer.features.arrays import Array, Ints
from ccformer.features.count_entries import ENTRY_DTYPE, PERIOD
from ccformer.features.events import ROW_DTYPE
from ccformer.features.jit import compile_kernel, declare_input, declare_output, inline_kernel


@inline_kernel
def _get_event_key(rows: Array, users: Ints, index: int) -> tuple[int, int, int]:
    return users[index], rows[index]["event_time"], rows[index]["item"]


@inline_kernel
def _write_event(
    rows: Array, users: Ints, start: int, sign: int, entries: Array, count: int
) -> tuple[int, int]:
    """Count the event at row `start`, and each of its actions at the first row that has it.

    Return the next event's first row, and the new entry count.
    """
    index, seen_actions, key = start, 0, _get_event_key(rows, users, start)
    while index < len(rows) and _get_event_key(rows, users, index) == key:
        new_actions = rows[index]["actions"] & ~seen_actions
        if index == start or new_actions:
            entry = entries[count]
            entry["item"], entry["actions"] = rows[index]["item"], new_actions
            entry["period"], entry["count"] = rows[index]["time"] // PERIOD, sign
            entry["flags"] = (index == start) + 2 * (new_actions != 0 and seen_actions == 0)
            count += 1
        index, seen_actions = index + 1, seen_actions | new_actions
    return index, count


@compile_kernel(
    *[declare_input(ROW_DTYPE), declare_input(np.int64)] * 2, declare_output(ENTRY_DTYPE)
)
def write_entries(
    old_rows: Array, old_users: Ints, new_rows: Array, new_users: Ints, entries: Array
) -> int:
    """Merge-join the events of both sides, and return the number of entries written."""
    old = new = count = 0
    while old < len(old_rows) or new < len(new_rows):
        takes_old, takes_new = old < len(old_rows), new < len(new_rows)
        if takes_old and takes_new:
            old_key = _get_event_key(old_rows, old_users, old)
            new_key = _get_event_key(new_rows, new_users, new)
            takes_old, takes_new = old_key <= new_key, new_key <= old_key
        first = middle = count
        if takes_old:
            old, middle = _write_event(old_rows, old_users, old, -1, entries, first)
        count = middle
        if takes_new:
            new, count = _write_event(new_rows, new_users, new, 1, entries, middle)
        is_unchanged = middle - first == count - middle
        for offset in range(middle - first if is_unchanged else 0):
            removed, added = entries[first + offset], entries[middle + offset]
            is_unchanged &= removed["period"] == added["period"]
            is_unchanged &= removed["actions"] == added["actions"]
        if is_unchanged:
            count = first
    return count
