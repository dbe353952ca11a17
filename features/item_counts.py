"""Time-decayed event counts per item, across users, as of any time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, TypeVar

import numpy as np

from ccformer.common.time_utils import DAY, HOUR, MINUTE
from ccformer.features.arrays import Array, Floats, Ints
from ccformer.features.count_entries import ENTRY_DTYPE, PERIOD
from ccformer.features.jit import (
    INT,
    compile_kernel,
    declare_input,
    declare_output,
    declare_tuple,
    inline_kernel,
    prefetch_row,
)

PUBLICATION_DELAY = MINUTE
"""A period becomes visible this long after it ends, so that every replica has read it."""
HALF_LIVES = (HOUR, DAY, 30 * DAY, math.inf)
ALL_TIME = HALF_LIVES.index(math.inf)
_TRENDING = HALF_LIVES.index(DAY)
_DECAY_RATES = tuple(math.log(2) * PERIOD / half_life for half_life in HALF_LIVES)

EVENT_COLUMN, ENGAGED_COLUMN, FIRST_ACTION_COLUMN = range(3)
"""Columns count events, events with any action, and then events with each action."""

MIN_PERIOD, MAX_PERIOD = np.iinfo(np.int32).min, np.iinfo(np.int32).max

Time = TypeVar("Time", int, Ints)
CountArrays = tuple[Ints, Ints, Array, Floats, Ints, int]
COUNT_ARRAYS = declare_tuple(
    declare_input(np.int64),
    declare_input(np.int64),
    declare_input(np.int32),
    declare_input(np.float32, 3),
    declare_input(np.int64),
    INT,
)


def get_period_limit(time: Time) -> Time:
    """Return the first period that a request at `time` does not see."""
    return (time - PUBLICATION_DELAY) // PERIOD


@dataclass(frozen=True)
class ItemCounts:
    """Immutable. Item `items[i]` has the snapshots `offsets[i]:offsets[i + 1]`, oldest first."""

    action_names: tuple[str, ...] = ()
    items: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """Sorted hashes."""
    offsets: Ints = field(default_factory=lambda: np.zeros(1, np.int64))
    periods: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    sums: Floats = field(default_factory=lambda: np.zeros((0, len(HALF_LIVES), 2), np.float32))
    """[snapshots, half-lives, columns]: decayed totals up to and including each period."""

    @cached_property
    def arrays(self) -> CountArrays:
        """The kernel argument. It indexes `items` by their top bits, for constant-time lookups."""
        bit_count = max(1, len(self.items).bit_length())
        shift = 64 - bit_count
        sizes = np.bincount((self.items >> shift) + 2 ** (bit_count - 1), minlength=2**bit_count)
        bucket_offsets = np.concatenate([[0], np.cumsum(sizes)])
        return self.items, self.offsets, self.periods, self.sums, bucket_offsets, shift

    def add_entries(
        self, entries: Array, action_names: Sequence[str], min_period_limit: int = MIN_PERIOD
    ) -> Self:
        """Return a copy that includes `entries`. `action_names` may extend `self.action_names`.

        Snapshots that no period limit from `min_period_limit` on would read are dropped.
        """
        entries = entries.take(np.lexsort((entries["period"], entries["item"])))
        items = np.empty(len(self.items) + len(entries), np.int64)
        offsets = np.zeros(len(items) + 1, np.int64)
        periods = np.empty(len(self.periods) + len(entries), np.int32)
        column_count = FIRST_ACTION_COLUMN + len(action_names)
        sums = np.empty((len(periods), len(HALF_LIVES), column_count), np.float32)
        outputs = items, offsets, periods, sums, np.empty(sums.shape[1:])
        count = _merge_entries(self.arrays, entries, min_period_limit, *outputs)
        end = offsets[count]
        arrays = items[:count], offsets[: count + 1], periods[:end], sums[:end]
        return type(self)(tuple(action_names), *arrays)

    def get_sums(self, items: Ints, time: int) -> Floats:
        """Return [items, half-lives, columns], as a request at `time` sees them."""
        sums = np.zeros((len(items), *self.sums.shape[1:]), np.float32)
        _read_sums(self.arrays, np.ascontiguousarray(items), get_period_limit(time), sums)
        return sums

    def find_trending_items(self, time: int, limit: int) -> tuple[Ints, Floats]:
        """Return the hashes and counts of the items with the most engaged events, highest first."""
        counts = self.get_sums(self.items, time)[:, _TRENDING, ENGAGED_COLUMN]
        active = np.flatnonzero(counts > 0)
        top = active[np.argsort(-counts[active], kind="stable")[:limit]]
        return self.items[top], counts[top]


@inline_kernel
def find_snapshot(arrays: CountArrays, item: int, period_limit: int) -> int:
    """Return the index of the item's newest snapshot before `period_limit`, or -1."""
    items, offsets, periods, _, bucket_offsets, shift = arrays
    bucket = (item >> shift) + (len(bucket_offsets) >> 1)
    index, end = bucket_offsets[bucket], bucket_offsets[bucket + 1]
    while index < end and items[index] != item:
        index += 1
    snapshot = -1
    if index < end and periods[offsets[index]] < period_limit:
        snapshot, size = offsets[index], offsets[index + 1] - offsets[index]
        while size > 1:
            half = size >> 1
            snapshot += half * (periods[snapshot + half] < period_limit)
            size -= half
    return snapshot


@inline_kernel
def find_snapshots(arrays: CountArrays, items: Ints, period_limit: int, snapshots: Ints) -> None:
    """Apply `find_snapshot` to each item, and prefetch the snapshots' sums.

    A lookup is a chain of dependent cache misses. One loop per link overlaps those of all items.
    """
    known_items, offsets, periods, sums, bucket_offsets, shift = arrays
    for row in range(len(items)):
        index = bucket_offsets[(items[row] >> shift) + (len(bucket_offsets) >> 1)]
        prefetch_row(known_items, index)
        prefetch_row(offsets, index)
        snapshots[row] = index
    for row in range(len(items)):
        prefetch_row(periods, offsets[snapshots[row]])
    for row in range(len(items)):
        snapshots[row] = find_snapshot(arrays, items[row], period_limit)
        prefetch_row(sums, snapshots[row])
        prefetch_row(sums, snapshots[row] + 1)  # A snapshot may end in that cache line.


@inline_kernel
def compute_decay(half_life_index: int, period_count: int) -> float:
    exponent = _DECAY_RATES[half_life_index] * period_count
    # Flushing to zero avoids denormal numbers, which are slow in matrix products.
    return 1.0 if exponent == 0 else math.exp(-exponent) if exponent < 40 else 0.0


@compile_kernel(
    COUNT_ARRAYS,
    declare_input(ENTRY_DTYPE),
    INT,
    declare_output(np.int64),
    declare_output(np.int64),
    declare_output(np.int32),
    declare_output(np.float32, 3),
    declare_output(np.float64, 2),
)
def _merge_entries(
    old: CountArrays,
    entries: Array,
    min_period_limit: int,
    items: Ints,
    offsets: Ints,
    periods: Array,
    sums: Floats,
    added: Array,
) -> int:
    """Merge-join `old` and `entries` on (item, period). Return the item count.

    `added` is scratch space for one item's decayed sum of `entries`.
    """
    old_items, old_offsets, old_periods, old_sums, _, _ = old
    _, half_life_count, column_count = sums.shape
    item_count = snapshot = old_index = position = 0
    while old_index < len(old_items) or position < len(entries):
        old_next = old_end = 0
        if position == len(entries) or (
            old_index < len(old_items) and old_items[old_index] <= entries[position]["item"]
        ):
            item = old_items[old_index]
            old_next, old_end = old_offsets[old_index], old_offsets[old_index + 1]
            old_index += 1
        else:
            item = entries[position]["item"]
        added.fill(0)
        old_snapshot, previous_period = -1, MIN_PERIOD
        while True:
            period = old_periods[old_next] if old_next < old_end else MAX_PERIOD
            if position < len(entries) and entries[position]["item"] == item:
                period = min(period, entries[position]["period"])
            elif old_next == old_end:
                break
            if old_next < old_end and old_periods[old_next] == period:
                old_snapshot, old_next = old_next, old_next + 1
            for half_life in range(half_life_count):
                decay = compute_decay(half_life, period - previous_period)
                for column in range(column_count):
                    added[half_life, column] *= decay
            while position < len(entries):
                entry = entries[position]
                if entry["item"] != item or entry["period"] != period:
                    break
                for column in range(column_count):
                    action = column - FIRST_ACTION_COLUMN
                    if action < 0:
                        bits = np.int64(entry["flags"]) >> column
                    else:
                        bits = entry["actions"] >> action
                    if bits & 1:
                        for half_life in range(half_life_count):
                            added[half_life, column] += entry["count"]
                position += 1
            if snapshot > offsets[item_count] and period < min_period_limit:
                snapshot -= 1
            periods[snapshot] = previous_period = period
            for half_life in range(half_life_count):
                for column in range(column_count):
                    sums[snapshot, half_life, column] = added[half_life, column]
                if old_snapshot >= 0:
                    decay = compute_decay(half_life, period - old_periods[old_snapshot])
                    for column in range(old_sums.shape[2]):
                        total = sums[snapshot, half_life, column]
                        total += decay * old_sums[old_snapshot, half_life, column]
                        sums[snapshot, half_life, column] = total
            snapshot += 1
        items[item_count], offsets[item_count + 1] = item, snapshot
        item_count += 1
    return item_count


@compile_kernel(COUNT_ARRAYS, declare_input(np.int64), INT, declare_output(np.float32, 3))
def _read_sums(arrays: CountArrays, items: Ints, period_limit: int, sums: Floats) -> None:
    _, _, periods, snapshot_sums, _, _ = arrays
    for index in range(len(items)):
        snapshot = find_snapshot(arrays, items[index], period_limit)
        for half_life in range(sums.shape[1] if snapshot >= 0 else 0):
            decay = compute_decay(half_life, period_limit - 1 - periods[snapshot])
            for column in range(sums.shape[2]):
                sums[index, half_life, column] = decay * snapshot_sums[snapshot, half_life, column]
