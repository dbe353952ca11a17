"""Event counts of a period, per item, user, context and action."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ccformer.common.errors import UserError
from ccformer.features.arrays import Floats, Ints
from ccformer.features.events import count_actions
from ccformer.training.dataset.split import find_tail_start
from ccformer.training.dataset.timeline import Period, Timeline

_PRIOR_EVENTS = 20


@dataclass(frozen=True)
class EventStatistics:
    item_counts: Ints
    """Events of each item of the log."""
    user_counts: Ints
    context_counts: Ints
    positive_counts: Ints
    """[items, tasks]"""
    action_counts: dict[str, int]
    """Events with each action that occurs."""
    ignored_count: int
    """Events with no action."""
    item_version_counts: Ints
    """Events per row of the log's `item_versions`."""

    @classmethod
    def from_period(cls, timeline: Timeline, period: Period) -> Self:
        log, spans = timeline.log, timeline.find_spans(period)
        items, contexts = np.zeros(len(log.items), np.int64), np.zeros(len(log.contexts), np.int64)
        positives, ignored = np.zeros((len(items), len(timeline.tasks)), np.int64), 0
        versions = np.zeros(len(log.item_versions), np.int64)
        action_totals = np.zeros(len(log.info.actions), np.int64)
        for targets in timeline.scan_targets(spans, spans.counts):
            np.add.at(items, targets["item"], 1)
            np.add.at(versions, log.find_item_versions(targets["item"], targets["cut"]), 1)
            np.add.at(contexts, targets["context"], 1)
            event_indices, task_indices = timeline.get_labels(targets).nonzero()
            np.add.at(positives, (targets["item"][event_indices], task_indices), 1)
            action_totals += count_actions(targets["actions"], log.info.actions)
            ignored += int(np.count_nonzero(targets["actions"] == 0))
        action_counts = {
            name: n for name, n in zip(log.info.actions, action_totals.tolist(), strict=True) if n
        }
        return cls(items, spans.counts, contexts, positives, action_counts, ignored, versions)

    def require_both_classes(self, timeline: Timeline) -> None:
        events = self.item_counts.sum()
        for task, positives in zip(timeline.tasks, self.positive_counts.sum(0), strict=True):
            if positives == 0 or (positives == events and not timeline.needs_negatives):
                raise UserError(
                    f"task {task!r} is {int(positives > 0)} in all {events:,} training events, so"
                    " there is nothing to learn: leave it out of --tasks, or move --valid-from"
                )

    def score_popularity(self, items: Ints, by_count: bool) -> Floats:
        """The popularity baseline: each item's smoothed rate per task, or its count."""
        positives = self.positive_counts[items].astype(np.float32)
        if by_count:
            return positives
        prior = _PRIOR_EVENTS * self.positive_counts.sum(0) / max(1, self.item_counts.sum())
        rates: Floats = (positives + prior) / (self.item_counts[items, None] + _PRIOR_EVENTS)
        return rates


def estimate_new_item_fraction(timeline: Timeline, period: Period) -> float:
    """Return the fraction of the newest tenth of a period's events whose item is not in the rest.

    About this fraction of served candidates will have an id that training never saw.
    """
    boundary = find_tail_start(timeline, period, 0.1)
    earlier, newest = (
        EventStatistics.from_period(timeline, subperiod).item_counts
        for subperiod in (Period(period.start, boundary), Period(boundary, period.end))
    )
    return float(newest[earlier == 0].sum() / max(1, newest.sum()))
