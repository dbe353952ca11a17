"""Numba kernels that read the neighbor tables for one request.

A seed is a recent event whose item's neighbors are read from one table. A profile is one
weighting of a table's seeds, by their position or by their age.

`scratch` maps a catalog index to a position in a short list. An entry counts only if the list
points back at it, so the buffer is never cleared and the cost does not grow with the catalog.

The inner loops have no data-dependent branch, which would be mispredicted about half the time.
Their indices are unsigned, so that Numba emits no check for negative indices.
"""

import numpy as np
from numpy.typing import NDArray

from ccformer.common.jit import jit
from ccformer.common.time_utils import HOUR, SECOND
from ccformer.features.arrays import Bools, Floats, Ints
from ccformer.retrieval.arrays import MISSING
from ccformer.retrieval.neighbors import BACKWARD_WEIGHT, MAX_NEIGHBORS

_SEED_COUNTS = (32, 64, 32)
"""For each table of `RetrievalIndex.neighbors`. Only the last reads all events."""
_MAX_SEEDS = sum(_SEED_COUNTS)
_DECAYS_PER_EVENT = tuple(0.5 ** (1 / half_life) for half_life in (1, 4, 16))
_HALF_WEIGHT_AGES = (30 * SECOND, HOUR)

TABLE_COUNT = len(_SEED_COUNTS)
PROFILE_COUNT = len(_DECAYS_PER_EVENT) + len(_HALF_WEIGHT_AGES)

Int32s = NDArray[np.int32]


@jit
def select_seeds(times: Ints, is_engagement: Bools) -> tuple[Ints, Ints, Floats]:
    """Return each seed's event index, table and profile weights [seeds, PROFILE_COUNT].

    Ages count from the table's newest seed, so a stale history still gives neighbors.
    """
    events, tables = np.empty(_MAX_SEEDS, np.int64), np.empty(_MAX_SEEDS, np.int64)
    profiles = np.empty((_MAX_SEEDS, PROFILE_COUNT), np.float32)
    end = 0
    for table in range(TABLE_COUNT):
        start, event = end, len(times) - 1
        while event >= 0 and end - start < _SEED_COUNTS[table]:
            if is_engagement[event] or table == TABLE_COUNT - 1:
                events[end], tables[end] = event, table
                end += 1
            event -= 1
        for profile in range(PROFILE_COUNT):
            total = 0.0
            for seed in range(start, end):
                if profile < len(_DECAYS_PER_EVENT):
                    weight = _DECAYS_PER_EVENT[profile] ** (seed - start)
                else:
                    age = times[events[start]] - times[events[seed]]
                    weight = 1 / (1 + age / _HALF_WEIGHT_AGES[profile - len(_DECAYS_PER_EVENT)])
                profiles[seed, profile] = weight
                total += weight
            for seed in range(start, end):
                profiles[seed, profile] /= total
    return events[:end], tables[:end], profiles[:end]


@jit
def score_neighbors(
    offsets: Int32s,
    neighbors: Int32s,
    weights: Floats,
    seed_items: Ints,
    seed_tables: Ints,
    seed_profiles: Floats,
    profile_weights: Floats,
    scratch: Int32s,
) -> tuple[Int32s, Floats]:
    """Return the distinct neighbors of the seeds, and each one's summed weight."""
    item_count = (len(offsets) - 1) // TABLE_COUNT
    items = np.empty(len(seed_items) * MAX_NEIGHBORS, np.int32)
    scores = np.zeros(len(items), np.float32)
    count = np.uint32(0)
    for seed in range(len(seed_items)):
        table, seed_weight = seed_tables[seed], 0.0
        for profile in range(PROFILE_COUNT):
            seed_weight += profile_weights[table, profile] * seed_profiles[seed, profile]
        if seed_items[seed] == MISSING or seed_weight == 0:
            continue
        row = table * item_count + seed_items[seed]
        for entry in range(np.uint32(offsets[row]), np.uint32(offsets[row + 1])):
            item = neighbors[entry]
            position = min(np.uint32(scratch[np.uint32(item)]), count)
            is_new = (position == count) | (items[position] != item)
            position = count if is_new else position
            count = np.uint32(count + is_new)
            scratch[np.uint32(item)], items[position] = position, item
            scores[position] += seed_weight * (
                weights[entry, 0] + BACKWARD_WEIGHT * weights[entry, 1]
            )
    return items[:count], scores[:count]


@jit
def sum_neighbor_weights(
    offsets: Int32s,
    neighbors: Int32s,
    weights: Floats,
    seed_items: Ints,
    seed_tables: Ints,
    seed_profiles: Floats,
    items: Ints,
    scratch: Int32s,
) -> Floats:
    """Return the weights of the distinct `items`, as [items, tables * profiles * 2 channels]."""
    item_count = (len(offsets) - 1) // TABLE_COUNT
    sums = np.zeros((len(items), TABLE_COUNT * PROFILE_COUNT * 2), np.float32)
    for index in range(len(items)):
        if items[index] != MISSING:
            scratch[items[index]] = index
    matches, last = np.empty((MAX_NEIGHBORS + 1, 2), np.uint32), np.uint32(len(items) - 1)
    for seed in range(len(seed_items) if len(items) else 0):
        if seed_items[seed] == MISSING:
            continue
        row, match_count = seed_tables[seed] * item_count + seed_items[seed], np.uint32(0)
        for entry in range(np.uint32(offsets[row]), np.uint32(offsets[row + 1])):
            position = min(np.uint32(scratch[np.uint32(neighbors[entry])]), last)
            matches[match_count, 0], matches[match_count, 1] = entry, position
            match_count = np.uint32(match_count + (items[position] == neighbors[entry]))
        first_column = np.uint32(seed_tables[seed] * PROFILE_COUNT * 2)
        for match in range(match_count):
            entry, position = matches[match, 0], matches[match, 1]
            forward, backward = weights[entry, 0], weights[entry, 1]
            for profile in range(PROFILE_COUNT):
                column, weight = first_column + 2 * profile, seed_profiles[seed, profile]
                sums[position, column] += weight * forward
                sums[position, column + 1] += weight * backward
    return sums
