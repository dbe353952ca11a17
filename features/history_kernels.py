"""Kernels that select a history's events and encode them. Serving and training both call them."""

import numpy as np

from ccformer.common.time_utils import HOUR, MINUTE
from ccformer.features.arrays import Array, Bools, Floats, Ints, TableRows
from ccformer.features.events import ROW_DTYPE
from ccformer.features.jit import (
    BOOL,
    INT,
    compile_kernel,
    declare_input,
    declare_output,
    declare_tuple,
    inline_kernel,
)

START_ROW = 1
NO_DATE = np.iinfo(np.int32).min
_MAX_HOURS = 60_000  # Finite in fp16.

Window = tuple[int, bool, int, int]
"""A HistoryRule as (action mask, sees_ignored, maximum event count, window step)."""
WINDOW = declare_tuple(INT, BOOL, INT, INT)

DateBins = tuple[Ints, Array, TableRows]
"""Per date feature: its column, its bin edges (padded with inf), and the row of each bin
followed by the row of a missing date."""
DATE_BINS = declare_tuple(
    declare_input(np.int64), declare_input(np.float64, 2), declare_input(np.int32, 2)
)


@inline_kernel
def _is_visible(row: Array, window: Window, cutoff: int) -> bool:
    is_known = row["actions"] & window[0] != 0 or (window[1] and row["actions"] == 0)
    return bool(is_known and row["time"] < cutoff)


@compile_kernel(
    declare_input(ROW_DTYPE), WINDOW, INT, INT, declare_output(np.int64), declare_output(np.int64)
)
def select_events(
    rows: Array, window: Window, cutoff: int, older_count: int, row_indices: Ints, action_bits: Ints
) -> int:
    """Write each event's first visible row and its actions before `cutoff`. Return their count.

    Both outputs need room for `len(rows)` events.
    """
    count, previous = 0, -1
    for index in range(len(rows)):
        row = rows[index]
        if not _is_visible(row, window, cutoff):
            continue
        if (
            count
            and row["event_time"] == rows[previous]["event_time"]
            and row["item"] == rows[previous]["item"]
        ):
            action_bits[count - 1] |= row["actions"]
        else:
            row_indices[count], action_bits[count] = index, row["actions"]
            count, previous = count + 1, index
    _, _, max_count, step = window
    excess = max(0, older_count + count - max_count)
    dropped = min(count, max(0, (excess + step - 1) // step * step - older_count))
    if dropped:
        for index in range(count - dropped):
            row_indices[index] = row_indices[index + dropped]
            action_bits[index] = action_bits[index + dropped]
    return count - dropped


@compile_kernel(
    declare_input(ROW_DTYPE),
    *[declare_input(np.int64)] * 3,
    declare_output(np.int64),
    declare_output(np.int64),
    declare_output(np.bool_, 2),
)
def gather_events(
    rows: Array,
    row_indices: Ints,
    action_bits: Ints,
    rule_bits: Ints,
    items: Ints,
    times: Ints,
    actions: Bools,
) -> None:
    """Write the fields of a History for the output of `select_events`."""
    for index in range(len(row_indices)):
        row = rows[row_indices[index]]
        items[index], times[index] = row["item"], row["event_time"]
        for action in range(len(rule_bits)):
            actions[index, action] = action_bits[index] & rule_bits[action] != 0


@compile_kernel(
    declare_input(np.int32, 2), declare_input(np.int64), DATE_BINS, declare_output(np.int32, 2)
)
def resolve_feature_ids(
    feature_ids: TableRows, times: Ints, date_bins: DateBins, indices: TableRows
) -> None:
    """Write embedding indices. `times` has one entry per row of `feature_ids`, or one for all."""
    columns, edges, bin_rows = date_bins
    for row in range(len(feature_ids)):
        for column in range(feature_ids.shape[1]):
            indices[row, column] = abs(feature_ids[row, column])
        for date in range(len(columns)):
            minutes = feature_ids[row, columns[date]]
            age = times[min(row, len(times) - 1)] // MINUTE - minutes
            bin_index = 0
            for edge in range(edges.shape[1]):
                bin_index += edges[date, edge] <= age
            indices[row, columns[date]] = bin_rows[date, -1 if minutes == NO_DATE else bin_index]


@compile_kernel(
    declare_input(np.int64),
    declare_input(np.bool_, 2),
    declare_input(np.int32, 2),
    DATE_BINS,
    declare_output(np.int32, 2),
    declare_output(np.float32, 2),
    *[declare_output(np.float32)] * 3,
)
def encode_events(
    times: Ints,
    actions: Bools,
    feature_ids: TableRows,
    date_bins: DateBins,
    indices: TableRows,
    action_flags: Floats,
    gaps: Floats,
    ages: Floats,
    mask: Floats,
) -> None:
    """Write the fields of an EncodedHistory, which the caller has zeroed."""
    count = len(times)
    indices[0, 0], mask[0] = START_ROW, 1
    resolve_feature_ids(feature_ids, times, date_bins, indices[1:])
    for event in range(count):
        for action in range(actions.shape[1]):
            action_flags[event + 1, action] = actions[event, action]
        # Times are subtracted here, as integers: a low-precision graph would round them away.
        gaps[event + 1] = min((times[event] - times[max(event - 1, 0)]) / HOUR, _MAX_HOURS)
        ages[event + 1] = min((times[count - 1] - times[event]) / HOUR, _MAX_HOURS)
        mask[event + 1] = 1
    if count:
        ages[0] = ages[1]
