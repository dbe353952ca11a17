"""Which of a user's events a model sees: the cutoff time, the known actions and the window."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ccformer.features.arrays import Array, Bools, Ints

WINDOW_STEPS = 16
_NO_CUTOFF = 2**63 - 1


class History(NamedTuple):
    """The events that a model sees, oldest first."""

    items: Ints
    times: Ints
    actions: Bools
    """[events, the rule's actions]"""


@dataclass(frozen=True)
class HistoryRule:
    length: int
    """The model's sequence length, including the start token."""
    actions: tuple[str, ...]
    """The actions that the model was trained on. Rows with only other actions are skipped."""
    sees_ignored: bool
    """Whether the model was trained on impressions without an action."""

    @property
    def window_step(self) -> int:
        """The window advances by this many events at once.

        Between steps a history only grows at its end, so a cached encoding can be extended.
        """
        return max(1, self.length // WINDOW_STEPS)

    def count_dropped_events(self, event_count: int) -> int:
        """Return how many of the oldest of `event_count` events are outside the window."""
        return -(-max(0, event_count - (self.length - 1)) // self.window_step) * self.window_step

    def get_action_mask(self, action_names: Sequence[str]) -> int:
        """Return this rule's actions as a mask, for rows whose bits follow `action_names`."""
        return self.get_kernel_arguments(action_names)[0][0]

    def get_kernel_arguments(
        self, action_names: Sequence[str]
    ) -> tuple[tuple[int, bool, int, int], Ints]:
        """Return the `window` and `rule_bits` arguments of the history kernels."""
        return _build_kernel_arguments(self, tuple(action_names))

    def mark_visible_rows(
        self, rows: Array, action_names: Sequence[str], cut: int | None = None
    ) -> Bools:
        """Mark the rows that have a known action type and a time strictly before `cut`."""
        actions = rows["actions"]
        visible: Bools = actions & self.get_action_mask(action_names) != 0
        if self.sees_ignored:
            visible |= actions == 0
        if cut is not None:
            visible &= rows["time"] < cut
        return visible

    def build_history(
        self, rows: Array, action_names: Sequence[str], cut: int | None = None, older: int = 0
    ) -> History:
        """Build the history from one user's merged rows.

        The caller may omit the oldest events and pass the number of visible ones as `older`,
        provided that at least `length - 1` visible events remain.
        """
        # Deferred: importing Numba takes 0.3 s, and most commands never build a history.
        import ccformer.features.history_kernels as kernels

        window, rule_bits = self.get_kernel_arguments(action_names)
        rows, cutoff = np.ascontiguousarray(rows), _NO_CUTOFF if cut is None else cut
        indices, bits = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
        count = kernels.select_events(rows, window, cutoff, older, indices, bits)
        items, times = np.empty(count, np.int64), np.empty(count, np.int64)
        actions = np.empty((count, len(rule_bits)), np.bool_)
        kernels.gather_events(rows, indices[:count], bits, rule_bits, items, times, actions)
        return History(items, times, actions)


@lru_cache(maxsize=64)
def _build_kernel_arguments(
    rule: HistoryRule, action_names: tuple[str, ...]
) -> tuple[tuple[int, bool, int, int], Ints]:
    bits = [1 << action_names.index(name) if name in action_names else 0 for name in rule.actions]
    window = sum(bits), rule.sees_ignored, rule.length - 1, rule.window_step
    return window, np.array(bits, np.int64)
