"""Live counters: the dense inputs of each candidate, defined once for training and serving.

With K counted actions, a candidate's row has these columns, in this order. All are 0 without data.

  idle   time since the user's last event     one exponential decay per IDLE_SCALES entry
  user   per half-life, in events and in time   count, K action rates, K residuals
  item   per half-life of item_counts.py        count, K action rates
  cross  the user with this item, then with     count and K residuals, once decayed per event and
         each cross feature's values            once in time

A rate is centered on the training rate, scaled by its standard deviation and shrunk toward 0 for
small counts. A residual also subtracts the all-time rate of the event's item. User and cross
columns read only the request's history, so they need no state of their own.
"""

import math
from functools import lru_cache

import numpy as np

from ccformer.common.time_utils import DAY, HOUR, MINUTE, SECOND
from ccformer.features.arrays import Array, Bools, Floats, Ints, TableRows
from ccformer.features.group_encoder import GroupEncoder
from ccformer.features.history import History, HistoryRule
from ccformer.features.item_counts import (
    ALL_TIME,
    COUNT_ARRAYS,
    ENGAGED_COLUMN,
    EVENT_COLUMN,
    FIRST_ACTION_COLUMN,
    HALF_LIVES,
    CountArrays,
    ItemCounts,
    compute_decay,
    find_snapshots,
    get_period_limit,
)
from ccformer.features.jit import (
    INT,
    compile_kernel,
    declare_input,
    declare_output,
    declare_tuple,
    inline_kernel,
)
from ccformer.features.spec import MAX_COUNTED_ACTIONS, CounterSpec

IDLE_SCALES = (18 * SECOND, 2 * MINUTE, 12 * MINUTE, HOUR, 6 * HOUR, DAY, 7 * DAY, 42 * DAY)
EVENT_HALF_LIVES = (3, 15, 100)
TIME_HALF_LIVES = (10 * MINUTE, DAY)
"""Cross columns use the last half-life of each tuple."""
ITEM_SHRINKAGE, USER_SHRINKAGE = 10, 3
"""Pseudo-events at the training rate."""
MAX_RATE = 5.0
MIN_RATE_STD = 0.1
MAX_CROSS_COLUMNS = {"list": 8, "category": 1, "vector": 3, "words": 8, "number": 1}
"""How many of a feature's columns its cross counters read, per type, in order of preference."""

_K = MAX_COUNTED_ACTIONS
_EVENT_DECAYS = tuple(0.5 ** (1 / half_life) for half_life in EVENT_HALF_LIVES)
_USER_SUM_COUNT = len(EVENT_HALF_LIVES) + len(TIME_HALF_LIVES)
_ITEM_SUM_COUNT = len(HALF_LIVES)
_CROSS_WIDTH = 2 * (1 + _K)
_MAX_CROSS_WEIGHT = 1e100
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Layout = tuple[Ints, Array, Ints, int]
"""([K, 2] each action's column in the history and in the item counts, or -1;
[K, 2] its training rate and 1 / std; [cross features, 3] first column, end column and unknown row;
the item count column that rates are relative to)."""
LAYOUT = declare_tuple(
    declare_input(np.int64, 2), declare_input(np.float64, 2), declare_input(np.int64, 2), INT
)

UserState = tuple[Array, Array, Array, Ints, Array, Ints, Array]
"""(user sums, the two cross weights of the newest event, buckets, cross keys, cross sums, scratch
space for snapshot indices, scratch space for two rows of values).

The buckets are an open-addressing index of the cross keys and sums. Row 0 stands for an absent key:
its sums are 0, and its key is the number of other rows. Cross weights grow instead of decaying, so
that adding an event touches only its own keys.
"""
USER_STATE = declare_tuple(
    declare_output(np.float64, 2),
    declare_output(np.float64),
    declare_output(np.int32),
    *[declare_output(np.int64), declare_output(np.float64, 2)] * 2,
)


class CounterEncoder:
    def __init__(self, spec: CounterSpec, rule: HistoryRule, item_encoder: GroupEncoder) -> None:
        self._spec, self._rule, self._column_count = spec, rule, item_encoder.column_count
        crosses = []
        for feature, first in item_encoder.list_feature_columns():
            if feature.name in spec.cross_features:
                column_count = min(feature.slots, MAX_CROSS_COLUMNS[feature.kind])
                start, end = feature.cross_columns or (0, column_count)
                crosses.append((first + start, first + end, item_encoder.unknown_rows[first]))
        self._crosses = np.array(crosses, np.int64).reshape(-1, 3)
        self._keys_per_event = 1 + sum(int(end - first) for first, end, _ in crosses)
        action_count = len(spec.actions)
        user_sums = np.arange(_USER_SUM_COUNT) >= len(EVENT_HALF_LIVES)
        item_sums = np.arange(_ITEM_SUM_COUNT) != ALL_TIME
        self.decays_with_time: Bools = np.concatenate(
            [
                np.ones(len(IDLE_SCALES), np.bool_),
                user_sums.repeat(1 + 2 * action_count),
                np.append(item_sums, [False, True] * (1 + len(crosses))).repeat(1 + action_count),
            ]
        )
        """Marks the columns that are 0 long after the last event."""
        self.counter_count = len(self.decays_with_time)
        self.get_layout = lru_cache(maxsize=4)(self._build_layout)

    def compute_counters(
        self,
        item_counts: ItemCounts,
        history: History,
        history_feature_ids: TableRows,
        item_hashes: Ints,
        item_feature_ids: TableRows,
        time: int,
    ) -> Floats:
        """Return [candidates, counter_count] for a request at `time`."""
        actual_shapes = history_feature_ids.shape, item_feature_ids.shape
        expected_shapes = tuple((len(x), self._column_count) for x in (history.times, item_hashes))
        if actual_shapes != expected_shapes:  # Kernels do not check bounds.
            raise ValueError(f"feature ids have shapes {actual_shapes}, expected {expected_shapes}")
        layout, counts = self.get_layout(item_counts.action_names), item_counts.arrays
        state = self.create_state(len(history.times), len(item_hashes))
        period_limit = get_period_limit(time)
        items, times = np.ascontiguousarray(history.items), np.ascontiguousarray(history.times)
        actions = np.ascontiguousarray(history.actions)
        feature_ids = np.ascontiguousarray(history_feature_ids)
        add_events(state, layout, counts, period_limit, 0, items, times, actions, feature_ids)
        counters = np.empty((len(item_hashes), self.counter_count), np.float32)
        candidates = np.ascontiguousarray(item_hashes), np.ascontiguousarray(item_feature_ids)
        write_counters(state, layout, counts, period_limit, time, times, *candidates, counters)
        return counters

    def create_state(self, max_event_count: int, max_candidate_count: int) -> UserState:
        capacity = 1 + max_event_count * self._keys_per_event
        return (
            np.empty((_USER_SUM_COUNT, 1 + 2 * _K)),
            np.empty(2),
            np.empty(2 ** (capacity * 5 // 4).bit_length(), np.int32),
            np.empty(capacity, np.int64),
            np.empty((capacity, _CROSS_WIDTH)),
            np.empty(max(max_event_count, max_candidate_count), np.int64),
            np.zeros((2, _CROSS_WIDTH)),
        )

    def _build_layout(self, action_names: tuple[str, ...]) -> Layout:
        """`action_names` are the columns of the item counts."""
        columns = [
            (
                self._rule.actions.index(name),
                FIRST_ACTION_COLUMN + action_names.index(name) if name in action_names else -1,
            )
            for name in self._spec.actions
        ]
        rates = np.array(self._spec.rates)
        statistics = np.column_stack([rates, 1 / np.sqrt(rates * (1 - rates)).clip(MIN_RATE_STD)])
        # A model of an action log ignores impressions, which the store may have all the same.
        total_column = EVENT_COLUMN if self._rule.sees_ignored else ENGAGED_COLUMN
        return np.array(columns, np.int64), statistics, self._crosses, total_column


@inline_kernel
def _find_bucket(buckets: Array, keys: Ints, key: int) -> int:
    """Return the bucket that has the row of `key`, or the empty one where it belongs."""
    mask = len(buckets) - 1
    bucket = int(np.int64(np.uint64(key) * _HASH_MULTIPLIER >> np.uint64(32))) & mask
    while buckets[bucket] and keys[buckets[bucket]] != key:
        bucket = (bucket + 1) & mask
    return bucket


@inline_kernel
def _compute_time_decay(elapsed: int, time_constant: float) -> float:
    exponent = elapsed / time_constant
    return 1.0 if exponent <= 0 else math.exp(-exponent) if exponent < 40 else 0.0


@inline_kernel
def _clip_rate(rate: float) -> float:
    return min(max(2 * rate, -MAX_RATE), MAX_RATE)


@compile_kernel(
    USER_STATE,
    LAYOUT,
    COUNT_ARRAYS,
    INT,
    INT,
    declare_input(np.int64),
    declare_input(np.int64),
    declare_input(np.bool_, 2),
    declare_input(np.int32, 2),
)
def add_events(
    state: UserState,
    layout: Layout,
    counts: CountArrays,
    period_limit: int,
    start: int,
    items: Ints,
    times: Ints,
    actions: Bools,
    feature_ids: TableRows,
) -> None:
    """Add a history's events from `start` on to `state`. A `start` of 0 resets the state."""
    user_sums, weights, buckets, keys, cross_sums, snapshots, scratch = state
    action_columns, statistics, crosses, total_column = layout
    item_sums = counts[3]
    if start == 0:
        user_sums.fill(0)
        weights.fill(1)
        for bucket in range(len(buckets)):
            buckets[bucket] = 0
        keys[0] = 0
        cross_sums[0].fill(0)
    find_snapshots(counts, items[start:], period_limit, snapshots[start:])
    values, increments = scratch[0], scratch[1]
    values[0] = 1
    for event in range(start, len(items)):
        snapshot = snapshots[event]
        total = item_sums[snapshot, ALL_TIME, total_column] if snapshot >= 0 else 0.0
        for action in range(len(action_columns)):
            rate, scale = statistics[action, 0], statistics[action, 1]
            column = action_columns[action, 1]
            positives = item_sums[snapshot, ALL_TIME, column] if min(snapshot, column) >= 0 else 0.0
            item_rate = (positives + ITEM_SHRINKAGE * rate) / (total + ITEM_SHRINKAGE)
            label = actions[event, action_columns[action, 0]]
            values[1 + action] = (label - rate) * scale
            values[1 + _K + action] = (label - item_rate) * scale

        gap, decay = times[event] - times[max(event - 1, 0)], 1.0
        for index in range(_USER_SUM_COUNT):
            if index < len(_EVENT_DECAYS):
                decay = _EVENT_DECAYS[index]
            else:
                half_life = TIME_HALF_LIVES[index - len(_EVENT_DECAYS)]
                decay = _compute_time_decay(gap, half_life / math.log(2))
            for column in range(1 + 2 * _K):
                user_sums[index, column] = user_sums[index, column] * decay + values[column]

        weights[0] /= _EVENT_DECAYS[-1]
        weights[1] /= max(decay, 1e-20)
        for index in range(2):
            offset = index * (1 + _K)
            if weights[index] > _MAX_CROSS_WEIGHT:
                for key_row in range(1 + keys[0]):
                    for column in range(1 + _K):
                        cross_sums[key_row, offset + column] /= weights[index]
                weights[index] = 1
            increments[offset] = weights[index]
            for action in range(_K):
                increments[offset + 1 + action] = weights[index] * values[1 + _K + action]
        for cross in range(-1, len(crosses)):
            first, end = (0, 1) if cross < 0 else (crosses[cross, 0], crosses[cross, 1])
            for member in range(first, end):
                key = items[event] if cross < 0 else feature_ids[event, member]
                if cross >= 0 and (key <= 0 or key == crosses[cross, 2]):
                    break
                bucket = _find_bucket(buckets, keys, key)
                row = previous_row = np.uint64(buckets[bucket])
                if row == 0:
                    keys[0] += 1
                    row = np.uint64(keys[0])
                    buckets[bucket], keys[row] = row, key
                for column in range(_CROSS_WIDTH):
                    cross_sums[row, column] = cross_sums[previous_row, column] + increments[column]


@compile_kernel(
    USER_STATE,
    LAYOUT,
    COUNT_ARRAYS,
    INT,
    INT,
    declare_input(np.int64),
    declare_input(np.int64),
    declare_input(np.int32, 2),
    declare_output(np.float32, 2),
)
def write_counters(
    state: UserState,
    layout: Layout,
    counts: CountArrays,
    period_limit: int,
    time: int,
    history_times: Ints,
    items: Ints,
    feature_ids: TableRows,
    counters: Floats,
) -> None:
    """Write each candidate's counters at `time`, for the history that `state` summarizes."""
    user_sums, weights, buckets, keys, cross_sums, snapshots, scratch = state
    action_columns, statistics, crosses, total_column = layout
    periods, item_sums = counts[2], counts[3]
    action_count = len(action_columns)
    if len(items) == 0:
        return
    for row in range(len(items)):
        for column in range(counters.shape[1]):
            counters[row, column] = 0

    # Whole seconds, so that a repeated request usually has identical inputs.
    idle_time = (time - history_times[-1]) // SECOND * SECOND if len(history_times) else 2**62
    for index in range(len(IDLE_SCALES)):
        counters[0, index] = _compute_time_decay(idle_time, IDLE_SCALES[index])
    user_width, decay = len(IDLE_SCALES), 1.0
    for index in range(_USER_SUM_COUNT):
        if index >= len(_EVENT_DECAYS):
            half_life = TIME_HALF_LIVES[index - len(_EVENT_DECAYS)]
            decay = _compute_time_decay(idle_time, half_life / math.log(2))
        count = user_sums[index, 0] * decay
        counters[0, user_width] = math.log1p(count) / 4
        for action in range(action_count):
            for group in range(2):
                rate = user_sums[index, 1 + group * _K + action] * decay / (count + USER_SHRINKAGE)
                counters[0, user_width + 1 + group * action_count + action] = _clip_rate(rate)
        user_width += 1 + 2 * action_count
    cross_decays = 1 / weights[0], decay / weights[1]

    find_snapshots(counts, items, period_limit, snapshots)
    totals = scratch[1]
    for row in range(len(items)):
        for column in range(user_width):
            counters[row, column] = counters[0, column]
        snapshot = snapshots[row]
        for index in range(_ITEM_SUM_COUNT if snapshot >= 0 else 0):
            output = user_width + index * (1 + action_count)
            decay = compute_decay(index, period_limit - 1 - periods[snapshot])
            count = max(0.0, item_sums[snapshot, index, total_column] * decay)
            counters[row, output] = math.log(np.float32(1 + count)) / 4
            shrinkage = 1 / (count + ITEM_SHRINKAGE)
            for action in range(action_count):
                column = action_columns[action, 1]
                positives = item_sums[snapshot, index, column] * decay if column >= 0 else 0.0
                excess = (positives - statistics[action, 0] * count) * statistics[action, 1]
                counters[row, output + 1 + action] = _clip_rate(excess * shrinkage)

        for cross in range(-1, len(crosses)):
            first, end = (0, 1) if cross < 0 else (crosses[cross, 0], crosses[cross, 1])
            member_count = 0
            for column in range(_CROSS_WIDTH):
                totals[column] = 0
            for member in range(first, end):
                key = items[row] if cross < 0 else feature_ids[row, member]
                if cross >= 0 and (key <= 0 or key == crosses[cross, 2]):
                    break
                member_count += 1
                key_row = np.uint64(buckets[_find_bucket(buckets, keys, key)])
                for column in range(_CROSS_WIDTH):
                    totals[column] += cross_sums[key_row, column]
            for index in range(2):
                count = totals[index * (1 + _K)] * cross_decays[index] / max(1, member_count)
                if count > 1e-12:
                    block = _ITEM_SUM_COUNT + 2 * (cross + 1) + index
                    output = user_width + block * (1 + action_count)
                    counters[row, output] = min(math.sqrt(count) / 3, MAX_RATE)
                    scale = cross_decays[index] / (member_count * (count + USER_SHRINKAGE))
                    for action in range(action_count):
                        rate = totals[index * (1 + _K) + 1 + action] * scale
                        counters[row, output + 1 + action] = _clip_rate(rate)
