"""Item-to-item neighbor tables, and windowed co-occurrence."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ccformer.common.jit import jit
from ccformer.common.time_utils import HOUR
from ccformer.features.arrays import Array, Floats, Ints

MAX_NEIGHBORS = 128
MAX_TABLE_ENTRIES = 8_000_000
"""Per table, at 12 bytes each."""
BACKWARD_WEIGHT = 0.5
"""Of the second channel relative to the first, when co-occurrence neighbors are selected."""

_WINDOW_EVENTS = 20
_DECAY_PER_EVENT = 0.9
_SOURCE_EXPONENT = -0.5
_TARGET_EXPONENT = -0.3


class EventSequences(NamedTuple):
    """Events sorted by user and time. `items` are catalog indices."""

    users: Array
    items: Array
    times: Ints

    def select(self, selection: Array) -> Self:
        return type(self)._make(column[selection] for column in self)


class NeighborTable(NamedTuple):
    """A CSR matrix with two weights per entry, scaled to a mean of 1."""

    offsets: NDArray[np.int32]
    neighbors: NDArray[np.int32]
    weights: Floats
    """[entries, 2]"""

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        row_lengths = np.concatenate([[0], *(np.diff(table.offsets) for table in tables)])
        return cls(
            np.cumsum(row_lengths, dtype=np.int32),
            np.concatenate([table.neighbors for table in tables]),
            np.concatenate([table.weights for table in tables]),
        )

    def normalize_weights(self) -> Self:
        """Make the combiner's inputs independent of the log's size, in place."""
        totals = self.weights.sum(axis=0, dtype=np.float64)
        self.weights[:] *= len(self.weights) / np.where(totals > 0, totals, 1)
        return self


def build_cooccurrence_table(events: EventSequences, item_count: int) -> NeighborTable:
    """Weigh how often each neighbor follows an item (channel 0) and precedes it (channel 1).

    A pair's weight decays with the number of events and the time between its members.
    """
    event_counts = np.bincount(events.items, minlength=item_count)
    row_limits = _allocate_row_limits(event_counts)
    table = NeighborTable(
        np.zeros(item_count + 1, np.int32),
        np.empty(row_limits.sum(), np.int32),
        np.empty((row_limits.sum(), 2), np.float32),
    )
    _fill_cooccurrence_table(
        *table,
        events.users.astype(np.int32, copy=False),
        events.items.astype(np.int32, copy=False),
        events.times,
        np.argsort(events.items, kind="stable"),
        event_counts,
        (event_counts + 1.0) ** _TARGET_EXPONENT,
        row_limits,
    )
    entries = slice(table.offsets[-1])
    table = NeighborTable(table.offsets, table.neighbors[entries], table.weights[entries])
    return table.normalize_weights()


@jit
def _fill_cooccurrence_table(
    offsets: Array,
    neighbors: Array,
    weights: Floats,
    users: Array,
    items: Array,
    times: Ints,
    events_by_item: Ints,
    event_counts: Ints,
    target_scales: Array,
    row_limits: Ints,
) -> None:
    """Accumulate one item's row at a time, so that memory does not grow with the pair count."""
    sums = np.zeros((len(event_counts), 2))
    touched = np.empty(len(event_counts), np.int32)
    first = 0
    for item in range(len(event_counts)):
        count = 0
        for event in events_by_item[first : first + event_counts[item]]:
            for channel in range(2):
                other, decay = event, 1.0
                for _ in range(_WINDOW_EVENTS):
                    other += 1 - 2 * channel
                    if not 0 <= other < len(users) or users[other] != users[event]:
                        break
                    neighbor = items[other]
                    if sums[neighbor, 0] + sums[neighbor, 1] == 0:
                        touched[count] = neighbor
                        count += 1
                    decay *= _DECAY_PER_EVENT
                    hours = np.float32(1 + abs(times[other] - times[event]) * (1 / HOUR))
                    sums[neighbor, channel] += np.float32(decay) / np.sqrt(np.sqrt(hours))
        first += event_counts[item]

        # A min-heap.
        strongest: list[tuple[float, Any]] = [(0.0, 0) for _ in range(min(count, row_limits[item]))]
        for neighbor in touched[: count if strongest else 0]:
            strength = sums[neighbor, 0] + BACKWARD_WEIGHT * sums[neighbor, 1]
            if (strength := strength * target_scales[neighbor]) > strongest[0][0]:
                heapq.heapreplace(strongest, (strength, np.int64(neighbor)))
        entry, source_scale = offsets[item], (event_counts[item] + 1.0) ** _SOURCE_EXPONENT
        for _, retained in strongest:
            neighbors[entry] = retained
            scale = source_scale * target_scales[retained]
            weights[entry, 0] = sums[retained, 0] * scale
            weights[entry, 1] = sums[retained, 1] * scale
            entry += 1
        offsets[item + 1] = entry
        for neighbor in touched[:count]:
            sums[neighbor, 0] = sums[neighbor, 1] = 0


def _allocate_row_limits(event_counts: Ints) -> Ints:
    """Split `MAX_TABLE_ENTRIES` between items in proportion to the root of their event counts."""
    shares = np.sqrt(event_counts)
    limits: Ints = (shares * MAX_TABLE_ENTRIES / max(1, shares.sum())).astype(np.int64)
    return limits.clip(max=MAX_NEIGHBORS)
