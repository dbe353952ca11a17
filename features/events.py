"""How the rows of a log become events.

Rows are not collapsed: each is tagged with the time of its event. So every action keeps the time
of its first row, and the result of a merge does not depend on arrival order.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ccformer.features.arrays import Array, Ints, mark_run_starts
from ccformer.features.ids import NO_ID

MAX_ACTIONS = 63

ROW_DTYPE = np.dtype(
    [(name, "<i8") for name in ("event_time", "item", "time", "request", "actions")]
)
"""`item` and `request` are id hashes. `actions` has one bit per action; 0 is a bare impression."""


class MergedRows(NamedTuple):
    rows: Array
    """Sorted by user, event time, item, time and request. An event is a run of adjacent rows."""
    sources: Ints
    """For each row, the index of the first input row that it came from."""


def encode_actions(names: Iterable[str], action_names: Sequence[str]) -> int:
    return sum(1 << action_names.index(name) for name in set(names))


def decode_actions(bits: int, action_names: Sequence[str]) -> list[str]:
    return [name for bit, name in enumerate(action_names) if bits >> bit & 1]


def count_actions(bits: Ints, action_names: Sequence[str]) -> list[int]:
    """For each of `action_names`, return how many of `bits` have it."""
    return [int(np.count_nonzero(bits >> bit & 1)) for bit in range(len(action_names))]


def make_rows(
    item: Ints | Sequence[int],
    time: Ints | Sequence[int],
    request: Ints | Sequence[int] | int,
    actions: Ints | Sequence[int] | int,
) -> Array:
    """Return unmerged rows."""
    rows = np.empty(len(item), ROW_DTYPE)
    rows["item"], rows["request"], rows["actions"] = item, request, actions
    rows["event_time"] = rows["time"] = time
    return rows


def find_event_starts(rows: Array) -> Ints:
    """Return the index of each event's first row, in one user's merged rows."""
    return np.flatnonzero(mark_run_starts(rows["event_time"], rows["item"]))


def merge_rows(rows: Array, users: Ints | None = None) -> MergedRows:
    """Merge into one event the rows that share a user and item, and a request or a time."""
    if users is None:
        users = np.zeros(len(rows), np.int64)
    item, time, request = (np.ascontiguousarray(rows[name]) for name in ("item", "time", "request"))
    event_time = _compute_event_times(users, item, time, request)
    order = np.lexsort((request, time, item, event_time, users))
    distinct = np.flatnonzero(
        mark_run_starts(users[order], item[order], time[order], request[order])
    )
    sources = order[distinct]
    merged = rows[sources]
    merged["event_time"] = event_time[sources]
    merged["actions"] = np.bitwise_or.reduceat(rows["actions"][order], distinct)
    return MergedRows(merged, sources)


def _compute_event_times(users: Ints, item: Ints, time: Ints, request: Ints) -> Ints:
    """Return the earliest time in each row's connected component."""
    tagged = np.flatnonzero(request != NO_ID)
    tagged = tagged[np.lexsort((request[tagged], item[tagged], users[tagged]))]
    linked = np.flatnonzero(~mark_run_starts(users[tagged], item[tagged], request[tagged]))
    if len(linked) == 0:
        return time

    # Rows of one (user, item, time) are one node. Nodes are numbered in time order within a
    # (user, item), so a component's lowest node is its earliest.
    by_time = np.lexsort((time, item, users))
    starts_node = mark_run_starts(users[by_time], item[by_time], time[by_time])
    node = np.empty(len(time), np.int64)
    node[by_time] = np.cumsum(starts_node) - 1
    node_times = time[by_time[starts_node]]
    roots = _find_component_roots(len(node_times), node[tagged[linked]], node[tagged[linked - 1]])
    return node_times[roots[node]]


def _find_component_roots(count: int, left: Ints, right: Ints) -> Ints:
    """Union-find by hooking and pointer jumping, so that a long chain takes few rounds."""
    root = np.arange(count)
    while not np.array_equal(first := root[left], second := root[right]):
        np.minimum.at(root, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(jumped := root[root], root):
            root = jumped
    return root
