"""Splits a log by time into training, validation and test periods."""

from typing import NamedTuple

import numpy as np

from ccformer.common.errors import NoNewDataError, UserError
from ccformer.common.time_utils import format_time
from ccformer.data.preparation.prepared_log import PreparedLog
from ccformer.training.dataset.timeline import FOLLOW_UP_WINDOW, Period, Timeline, has_follow_ups

HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT_EVENTS = 200_000
_DELAY_SAMPLE = 1_000_000


class Split(NamedTuple):
    train: Period
    valid: Period
    test: Period
    rest: Period
    """The period of a refit: the held-out events whose feedback has arrived."""


def split_by_time(
    timeline: Timeline,
    valid_from: int | None = None,
    test_from: int | None = None,
    *,
    since: int | None = None,
    feedback_delay: int | None = None,
) -> Split:
    """Split the log's valid time range or, for a continual run, its part from `since` on."""
    first, last = timeline.log.info.valid_time_range
    delay = estimate_feedback_delay(timeline.log) if feedback_delay is None else feedback_delay
    mature_until = last + 1 - delay
    start, end = (first, last + 1) if since is None else (since, mature_until)
    if since is not None:
        require_events(
            timeline, "new", Period(start, end), "wait for more of the log", NoNewDataError
        )

    if valid_from is None and test_from is None:
        valid_from = find_tail_start(
            timeline, Period(start, end), HELD_OUT_FRACTION, MAX_HELD_OUT_EVENTS
        )
    if valid_from is None:
        assert test_from is not None
        earlier = Period(start, test_from)
        valid_from = find_tail_start(
            timeline, earlier, HELD_OUT_FRACTION / 2, MAX_HELD_OUT_EVENTS // 2
        )
    if test_from is None:
        test_from = find_tail_start(timeline, Period(valid_from, end), 0.5)

    train = Period(start, min(valid_from, mature_until))
    valid, test = Period(valid_from, test_from), Period(test_from, end)
    hint = (
        f"the log runs from {format_time(first)} to {format_time(last)}, and needs events at"
        " three or more times. Set --valid-from and a later --test-from inside it"
    )
    for name, period in (("training", train), ("validation", valid), ("test", test)):
        require_events(timeline, name, period, hint)
    return Split(train, valid, test, Period(train.end, mature_until))


def estimate_feedback_delay(log: PreparedLog) -> int:
    """Return the 95th percentile of late feedback delays, capped at a tenth of the time range."""
    rows = log.rows[:: len(log.rows) // _DELAY_SAMPLE + 1]
    delays = (rows["time"] - rows["event_time"])[rows["actions"] != 0]
    late = int(np.quantile(delays[delays > 0], 0.95)) if delays.any() else 0
    first, last = log.info.valid_time_range
    return min(max(late, FOLLOW_UP_WINDOW * has_follow_ups(log)), (last - first) // 10)


def find_tail_start(
    timeline: Timeline, period: Period, fraction: float, max_count: int | None = None
) -> int:
    """Return the time at which the newest `fraction` of `period` starts, as far as ties allow."""
    spans = timeline.find_spans(period)
    counts = np.where(
        spans.get_capped_counts() < spans.counts, 0, spans.counts
    )  # Bots are ignored.
    if not counts.any():
        return period.start
    count = max(1, int(counts.sum() * fraction))
    count = min(count, max_count or count)
    newest = np.zeros(0, np.int64)
    for targets in timeline.scan_targets(spans, counts):
        newest = np.sort(np.concatenate([newest, targets["cut"]]))[-count - 1 :]
    # Ties with the event before stay on its side, unless that would leave nothing.
    later = newest[newest > newest[0]]
    return int(later[0] if len(later) else newest[0])


def require_events(
    timeline: Timeline, name: str, period: Period, hint: str, error: type[UserError] = UserError
) -> None:
    if not timeline.find_spans(period).counts.any():
        start, end = map(format_time, period)
        raise error(f"there are no {name} events from {start} to {end}: {hint}")
