"""Running counts and rates: the features that a team would give to gradient-boosted trees."""

from collections.abc import Iterator

import numpy as np

from ccformer.data.preparation.prepared_log import PreparedLog
from ccformer.features.arrays import Array, Bools, Ints, mark_run_starts

_PRIOR_EVENT_COUNT = 5


class RunningAggregates:
    """Aggregates of the rows strictly before each target's cutoff, by each row's own time."""

    def __init__(self, log: PreparedLog, targets: Array) -> None:
        users = np.repeat(np.arange(len(log.users)), np.diff(log.offsets))
        order = np.argsort(log.rows["time"], kind="stable")
        self.users, self.items = users[order], log.items.find_indices(log.rows["item"][order])
        self._is_event = mark_run_starts(users, log.rows["event_time"], log.rows["item"])[order]
        self._actions, self._action_count = log.rows["actions"][order], len(log.info.actions)
        self._earlier_row_counts = log.rows["time"][order].searchsorted(targets["cut"])

    def compute_columns(self, keys: Ints, target_keys: Ints, *windows: int) -> Iterator[Array]:
        """Over the rows with a target's key, yield the event count and each action's rates.

        There is one rate over all such rows, and one over the newest `window` for each window.
        `keys` is aligned with `users` and `items`.
        """
        groups = np.unique(np.concatenate([keys, target_keys]), return_inverse=True)[1]
        row_count = len(keys)
        packed = np.sort(groups[:row_count] * (row_count + 1) + np.arange(row_count))
        order, origins = packed % (row_count + 1), groups[row_count:] * (row_count + 1)
        first = packed.searchsorted(origins)
        end = packed.searchsorted(origins + self._earlier_row_counts)
        starts = [first, *(np.maximum(first, end - window) for window in windows)]

        def count_in_windows(mask: Bools) -> list[Ints]:
            totals = _compute_prefix_sums(mask[order])
            return [totals[end] - totals[start] for start in starts]

        event_counts = count_in_windows(self._is_event)
        yield event_counts[0]
        global_counts = _compute_prefix_sums(self._is_event)[self._earlier_row_counts].clip(min=1)
        for bit in range(self._action_count):
            has_action = self._actions >> bit & 1 > 0
            prior = _compute_prefix_sums(has_action)[self._earlier_row_counts] / global_counts
            for positives, count in zip(count_in_windows(has_action), event_counts, strict=True):
                yield (positives + _PRIOR_EVENT_COUNT * prior) / (count + _PRIOR_EVENT_COUNT)


def _compute_prefix_sums(mask: Bools) -> Ints:
    return np.concatenate([[0], np.cumsum(mask)])
