"""The passes that a run makes over its events, and the learning rate schedule."""

import math

import numpy as np

from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.split import find_tail_start
from ccformer.training.dataset.statistics import estimate_new_item_fraction
from ccformer.training.dataset.timeline import Period, Timeline

_MAX_EPOCHS = 3
_TARGET_EVENT_COUNT = 250_000
_LARGE_EVENT_COUNT, _LARGE_REQUEST_SCALE = 500_000, 4
_ITEM_DROPOUT_RANGE = (0.05, 0.9)
_WARM_UP_FRACTION = 0.03


class TrainingPlan:
    """The epochs, then a pass over the newest events, which are the most like future ones."""

    def __init__(self, timeline: Timeline, period: Period, config: TrainingConfig) -> None:
        spans = timeline.find_spans(period)
        event_count = int(spans.get_capped_counts().sum())
        self.epochs = config.epochs or count_epochs(event_count)
        self.passes = [spans] * self.epochs
        if config.recent_fraction:
            recent_start = find_tail_start(timeline, period, config.recent_fraction)
            self.passes.append(timeline.find_spans(Period(recent_start, period.end)))
        self._event_counts = [int(spans.get_capped_counts().sum()) for spans in self.passes]
        self.event_count = sum(self._event_counts)

        self.is_large = event_count >= _LARGE_EVENT_COUNT
        default_scale = _LARGE_REQUEST_SCALE if self.is_large else 1
        scale, item_dropout = config.request_scale or default_scale, config.item_dropout
        if item_dropout is None:
            known_period = Period(timeline.log.info.valid_time_range[0], period.end)
            new_fraction = estimate_new_item_fraction(timeline, known_period)
            item_dropout = float(np.clip(new_fraction, *_ITEM_DROPOUT_RANGE))
        self.config = config.model_copy(
            update={"request_scale": scale, "item_dropout": item_dropout}
        )
        """With the defaults that depend on the log filled in."""

    def get_progress(self, index: int, fraction: float) -> float:
        """Return the fraction of all events that is done, `fraction` into pass `index`."""
        counts = self._event_counts
        return (sum(counts[:index]) + fraction * counts[index]) / self.event_count


def count_epochs(event_count: int, target_event_count: int = _TARGET_EVENT_COUNT) -> int:
    return min(_MAX_EPOCHS, math.ceil(target_event_count / event_count))


def get_rate_scale(progress: float) -> float:
    """A linear warm-up to 1, then a linear decay to 0."""
    return min(progress / _WARM_UP_FRACTION, (1 - progress) / (1 - _WARM_UP_FRACTION))
