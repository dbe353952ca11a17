"""Kernels that encode a batch of training requests.

They only locate each request's rows. The kernels that serving uses compute the inputs.
"""

import numpy as np

from ccformer.features.arrays import Array, Bools, Floats, Ints, TableRows
from ccformer.features.counters import (
    LAYOUT,
    USER_STATE,
    Layout,
    UserState,
    add_events,
    write_counters,
)
from ccformer.features.events import ROW_DTYPE
from ccformer.features.history_kernels import (
    DATE_BINS,
    WINDOW,
    DateBins,
    Window,
    encode_events,
    gather_events,
    select_events,
)
from ccformer.features.item_counts import COUNT_ARRAYS, CountArrays
from ccformer.features.jit import (
    INT,
    compile_kernel,
    declare_input,
    declare_output,
    declare_tuple,
    inline_kernel,
)

IndexArrays = tuple[Array, Ints, Ints, Ints, Window, Ints]
"""(log rows, user offsets, the first visible row of each event, those of them that were logged
after their event began, window, rule_bits)"""
_INDEX = declare_tuple(
    declare_input(ROW_DTYPE), *[declare_input(np.int64)] * 3, WINDOW, declare_input(np.int64)
)

USER_START, START, END, EVENT_COUNT = range(4)
"""The columns of a request's range: its user's first row, the rows that its windows may include,
and the length of its history."""

Features = tuple[Ints, TableRows]
"""(for each row of the concatenated ranges, an index into the feature ids; the item feature ids)"""
_FEATURES = declare_tuple(declare_input(np.int64), declare_input(np.int32, 2))

HistoryBuffers = tuple[Ints, Ints, Bools, TableRows]
"""Scratch space for the fields of one History and its items' feature ids."""
_HISTORY_BUFFERS = declare_tuple(
    *[declare_output(np.int64)] * 2, declare_output(np.bool_, 2), declare_output(np.int32, 2)
)


@inline_kernel
def _bisect(values: Ints, value: int) -> int:
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < value else (low, middle)
    return low


@compile_kernel(_INDEX, INT, INT, INT)
def count_events(index: IndexArrays, start: int, end: int, cutoff: int) -> int:
    """Return how many events in rows `start:end`, which began before `cutoff`, are visible."""
    rows, _, event_rows, late_rows, _, _ = index
    count = _bisect(event_rows, end) - _bisect(event_rows, start)
    for late in range(_bisect(late_rows, start), _bisect(late_rows, end)):
        count -= rows[late_rows[late]]["time"] >= cutoff
    return count


@inline_kernel
def _select_window(
    index: IndexArrays, bounds: Ints, cutoff: int, row_indices: Ints, action_bits: Ints
) -> int:
    older_count = count_events(index, bounds[USER_START], bounds[START], cutoff)
    rows = index[0][bounds[START] : bounds[END]]
    return select_events(rows, index[4], cutoff, older_count, row_indices, action_bits)


@compile_kernel(_INDEX, *[declare_input(np.int64)] * 3, declare_output(np.int64, 2))
def find_ranges(
    index: IndexArrays, users: Ints, min_cutoffs: Ints, max_cutoffs: Ints, ranges: Ints
) -> None:
    rows, offsets, event_rows, _, (_, _, max_count, step), _ = index
    for request in range(len(users)):
        user_start, user_end = offsets[users[request]], offsets[users[request] + 1]
        cutoff, event_times = min_cutoffs[request], rows[user_start:user_end]["event_time"]
        end = user_start + _bisect(event_times, cutoff)
        count = count_events(index, user_start, end, cutoff)
        start = user_start
        if count > max_count:
            start = event_rows[_bisect(event_rows, user_start) + count - max_count]
            count -= (count - max_count + step - 1) // step * step
        ranges[request, USER_START], ranges[request, START] = user_start, start
        ranges[request, END] = user_start + _bisect(event_times, max_cutoffs[request])
        ranges[request, EVENT_COUNT] = count


@inline_kernel
def _gather_window(
    index: IndexArrays,
    bounds: Ints,
    features: Features,
    first_version: int,
    row_indices: Ints,
    action_bits: Ints,
    start: int,
    end: int,
    history: HistoryBuffers,
) -> None:
    """Write the events `start:end` of a window to the same positions of `history`."""
    items, times, actions, history_ids = history
    versions, feature_ids = features
    gather_events(
        index[0][bounds[START] :],
        row_indices[start:end],
        action_bits[start:],
        index[5],
        items[start:],
        times[start:],
        actions[start:],
    )
    for event in range(start, end):
        version = versions[first_version + row_indices[event]]
        for column in range(feature_ids.shape[1]):
            history_ids[event, column] = feature_ids[version, column]


@compile_kernel(
    _INDEX,
    declare_input(np.int64, 2),
    _FEATURES,
    _HISTORY_BUFFERS,
    declare_output(np.int64, 2),
    declare_input(np.int64),
    DATE_BINS,
    declare_output(np.int32, 3),
    declare_output(np.float32, 3),
    *[declare_output(np.float32, 2)] * 3,
)
def encode_histories(
    index: IndexArrays,
    ranges: Ints,
    features: Features,
    history: HistoryBuffers,
    scratch: Ints,
    cutoffs: Ints,
    date_bins: DateBins,
    indices: TableRows,
    action_flags: Floats,
    gaps: Floats,
    ages: Floats,
    mask: Floats,
) -> None:
    """Write the fields of a stacked EncodedHistory, which the caller has zeroed."""
    _, times, actions, history_ids = history
    row_indices, bits, first_version = scratch[0], scratch[1], 0
    for request in range(len(ranges)):
        bounds = ranges[request]
        count = _select_window(index, bounds, cutoffs[request], row_indices, bits)
        _gather_window(index, bounds, features, first_version, row_indices, bits, 0, count, history)
        encode_events(
            times[:count],
            actions,
            history_ids[:count],
            date_bins,
            indices[request],
            action_flags[request],
            gaps[request],
            ages[request],
            mask[request],
        )
        first_version += bounds[END] - bounds[START]


@compile_kernel(
    _INDEX,
    declare_input(np.int64, 2),
    _FEATURES,
    _HISTORY_BUFFERS,
    declare_output(np.int64, 2),
    USER_STATE,
    LAYOUT,
    COUNT_ARRAYS,
    *[declare_input(np.int64, 2)] * 3,
    declare_input(np.int32, 3),
    declare_output(np.float32, 3),
)
def compute_counters(
    index: IndexArrays,
    ranges: Ints,
    features: Features,
    history: HistoryBuffers,
    scratch: Ints,
    state: UserState,
    layout: Layout,
    counts: CountArrays,
    cutoffs: Ints,
    period_limits: Ints,
    candidates: Ints,
    candidate_ids: TableRows,
    counters: Floats,
) -> None:
    """Write each candidate's counters at its own cutoff. Cutoffs ascend within a request."""
    items, times, actions, history_ids = history
    row_indices, bits, added_rows, added_bits = scratch[0], scratch[1], scratch[2], scratch[3]
    first_version = 0
    for request in range(len(ranges)):
        bounds, added_count, added_limit, first = ranges[request], 0, 0, 0
        while first < cutoffs.shape[1]:
            cutoff, limit, end = cutoffs[request, first], period_limits[request, first], first
            while end < cutoffs.shape[1] and cutoffs[request, end] == cutoff:
                end += 1
            count = _select_window(index, bounds, cutoff, row_indices, bits)

            # The state is reused if this window extends the last one under the same item counts.
            is_extension = limit == added_limit and count >= added_count
            for event in range(added_count if is_extension else 0):
                is_extension &= row_indices[event] == added_rows[event]
                is_extension &= bits[event] == added_bits[event]
            start = added_count if is_extension else 0
            for event in range(start, count):
                added_rows[event], added_bits[event] = row_indices[event], bits[event]
            added_count, added_limit = count, limit

            _gather_window(
                index, bounds, features, first_version, row_indices, bits, start, count, history
            )
            add_events(
                state, layout, counts, limit, start, items[:count], times, actions, history_ids
            )
            write_counters(
                state,
                layout,
                counts,
                limit,
                cutoff,
                times[:count],
                candidates[request][first:end],
                candidate_ids[request][first:end],
                counters[request][first:end],
            )
            first = end
        first_version += bounds[END] - bounds[START]
