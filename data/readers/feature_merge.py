"""Merges feature rows by id into current records and, for dated rows, superseded versions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ccformer.data.readers.sql_table import TEXT, to_mask
from ccformer.features.arrays import Bools, Ints, mark_run_starts

STORED_TIME = np.iinfo(np.int64).min
STATIC_TIME = STORED_TIME + 1
"""Dated rows override undated rows, which override the store."""


class MergedFeatures(NamedTuple):
    """Arrow tables with `id` and the features."""

    current: Any
    superseded: Any
    end_times: Ints
    """For each superseded version, the time from which the next version is valid."""


def merge_feature_rows(rows: Any, feature_names: Sequence[str]) -> tuple[MergedFeatures, Bools]:
    """Also return the mask of the rows that contradict an earlier row of the same id and time.

    `rows` has `id`, `time` and the features. Null keeps the previous value, and "" clears it.
    """
    id_codes = pc.dictionary_encode(rows["id"].combine_chunks()).indices.to_numpy()
    order = np.lexsort((rows["time"].to_numpy(), id_codes))
    id_codes, times = id_codes[order], rows["time"].to_numpy()[order]
    id_starts, id_ends = _find_run_bounds(mark_run_starts(id_codes))
    time_starts, time_ends = _find_run_bounds(mark_run_starts(id_codes, times))
    indices = np.arange(len(rows))
    current = np.flatnonzero(indices == id_ends - 1)
    is_superseded = (indices == time_ends - 1) & (time_ends < id_ends) & (times > STATIC_TIME)
    versions = np.append(current, superseded := np.flatnonzero(is_superseded))

    columns = {"id": rows["id"].take(order[versions])}
    is_conflict = np.zeros(len(rows), np.bool_)
    for name in feature_names:
        cells = rows[name].combine_chunks()
        is_set = to_mask(cells.is_valid())[order]
        previous_set = np.maximum.accumulate(np.where(is_set, indices, -1))
        next_set = np.minimum.accumulate(np.where(is_set, indices, len(rows))[::-1])[::-1]
        repeats = np.flatnonzero(is_set & (next_set[time_starts] < indices))
        firsts = next_set[time_starts[repeats]]
        is_conflict[order[repeats]] |= _differ(
            cells.take(order[repeats]), cells.take(order[firsts])
        )
        # Before its first value, a feature has that value.
        sources = np.where(previous_set >= id_starts, previous_set, next_set)[versions]
        is_absent = sources >= id_ends[versions]
        cells = cells.take(pa.array(order.take(sources, mode="clip"), mask=is_absent))
        columns[name] = (
            pc.if_else(pc.equal(cells, ""), None, cells) if cells.type == TEXT else cells
        )
    table = pa.table(columns)
    merged = MergedFeatures(table[: len(current)], table[len(current) :], times[superseded + 1])
    return merged, is_conflict


def _find_run_bounds(is_start: Bools) -> tuple[Ints, Ints]:
    """Return, for each element, the start and end index of its run."""
    starts, run_indices = np.flatnonzero(is_start), np.cumsum(is_start) - 1
    return starts[run_indices], np.append(starts[1:], len(is_start))[run_indices]


def _differ(first: Any, second: Any) -> Bools:
    if first.type == TEXT:
        return to_mask(pc.not_equal(first, second))
    return np.array([a != b for a, b in zip(first, second, strict=True)], np.bool_)
