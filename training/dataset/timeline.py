"""A log's events as prediction targets, ordered by user and cutoff time."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ccformer.common.errors import UserError
from ccformer.common.time_utils import HOUR
from ccformer.data.preparation.prepared_log import CHUNK_ROWS, PreparedLog
from ccformer.features.arrays import Array, Bools, Ints, mark_run_starts
from ccformer.features.events import encode_actions
from ccformer.features.ids import NO_ID
from ccformer.training.dataset.leaks import FeatureLeak, find_leaked_task

TARGET_DTYPE = np.dtype(
    [(name, "<i8") for name in ("cut", "time", "actions")]
    + [(name, "<i4") for name in ("user", "item", "context")]
)
"""An event, whose history ends before `cut`. The int32 fields index the log's tables."""

FOLLOW_UP_WINDOW = HOUR
"""In an action log, how soon a buy must follow a view of the item to be a label of that view."""
_HEAVY_USER_FACTOR = 4
_SCALAR_KINDS = ("number", "category")


class Period(NamedTuple):
    """The events whose cutoff is at or after `start`, and before `end`."""

    start: int
    end: int


class UserSpans(NamedTuple):
    """For each user, the range of a period's events in `Timeline.all_targets`."""

    first: Ints
    counts: Ints

    def get_capped_counts(self) -> Ints:
        """Return `counts`, with those of bots capped at a few times the 99th percentile."""
        if not self.counts.any():
            return self.counts
        percentile = np.quantile(self.counts[self.counts > 0], 0.99, method="lower")
        limit = _HEAVY_USER_FACTOR * int(percentile)
        return self.counts.clip(max=max(limit, self.counts.clip(max=limit).sum() // 100))

    def sample_indices(self, sample_counts: Ints) -> Ints:
        """Return the indices of `sample_counts` evenly spaced events of each user."""
        users, ordinals = expand_counts(sample_counts)
        return self.first[users] + ordinals * self.counts[users] // sample_counts[users]


class Timeline:
    def __init__(self, log: PreparedLog, tasks: Sequence[str] = ()) -> None:
        self.log = log
        self.tasks = tuple(tasks or log.info.tasks)
        for task in self.tasks:
            if task not in log.info.actions:
                raise UserError(f"the log has no {task!r}, only {', '.join(log.info.actions)}")
        self.included_users = np.ones(len(log.users), np.bool_)
        """The users whose events are predicted."""
        self.needs_negatives = log.info.shape == "actions"
        self._task_bits = np.array(
            [encode_actions([task], log.info.actions) for task in self.tasks]
        )
        chunks = (_build_targets(log, rows, users) for rows, users in log.iter_chunks())
        self.all_targets = spill_to_disk(chunks, TARGET_DTYPE, log.directory)
        self.offsets = self.all_targets["user"].searchsorted(
            np.arange(len(log.users) + 1, dtype=np.int32)
        )

    @cached_property
    def feature_leaks(self) -> list[FeatureLeak]:
        """The item and user features that mirror the labels. New models do not read them."""
        leaks = []
        for group, table in (("item", self.log.items), ("user", self.log.users)):
            kinds = {
                name: kind
                for name, kind in table.kinds.items()
                if kind in _SCALAR_KINDS
                and name not in self.log.info.explicit_kinds
                and not (group == "item" and _varies_over_time(self.log, name))
            }
            if not kinds:
                continue
            counts = np.zeros((1 + len(self.tasks), len(table)), np.int64)
            for start in range(0, len(self.all_targets), CHUNK_ROWS):
                targets = self.all_targets[start : start + CHUNK_ROWS]
                for row, mask in zip(
                    counts, [slice(None), *self.get_labels(targets).T], strict=True
                ):
                    row += np.bincount(targets[group][mask], minlength=len(table))
            for name, kind in kinds.items():
                task = find_leaked_task(
                    table, name, counts[0], counts[1:], not self.needs_negatives
                )
                if task is not None:
                    leaks.append(FeatureLeak(group, name, kind, self.tasks[task]))
        return leaks

    def get_labels(self, targets: Array) -> Bools:
        """[..., tasks]"""
        labels: Bools = targets["actions"][..., None] & self._task_bits != 0
        return labels

    def find_spans(self, period: Period) -> UserSpans:
        first, end = map(self._find_first_targets, period)
        return UserSpans(first, np.maximum(end - first, 0) * self.included_users)

    def scan_targets(self, spans: UserSpans, sample_counts: Ints) -> Iterator[Array]:
        """Yield `sample_counts` events of each user, in chunks of bounded size."""
        ends = np.cumsum(sample_counts)
        for users in np.split(
            np.arange(len(sample_counts)), np.flatnonzero(np.diff(ends // CHUNK_ROWS))
        ):
            yield self.all_targets[
                UserSpans(spans.first[users], spans.counts[users]).sample_indices(
                    sample_counts[users]
                )
            ]

    def select_targets(self, period: Period, limit: int | None = None) -> Array:
        """Return a period's events, with bots capped. Above `limit`, users are sampled."""
        spans = self.find_spans(period)
        sample_counts = spans.get_capped_counts()
        if limit is not None and sample_counts.sum() > limit:
            order = np.random.default_rng(0).permutation(len(sample_counts))
            remaining = limit - (np.cumsum(sample_counts[order]) - sample_counts[order])
            sample_counts[order] = np.minimum(sample_counts[order], remaining.clip(min=0))
        return self.all_targets[spans.sample_indices(sample_counts)]

    def _find_first_targets(self, time: int) -> Ints:
        """Binary-search the cutoffs of all users at once."""
        low, high = self.offsets[:-1].copy(), self.offsets[1:].copy()
        while len(active := np.flatnonzero(low < high)):
            middle = (low[active] + high[active]) // 2
            earlier = self.all_targets["cut"][middle] < time
            low[active[earlier]] = middle[earlier] + 1
            high[active[~earlier]] = middle[~earlier]
        return low


def expand_counts(counts: Ints) -> tuple[Ints, Ints]:
    """For groups of sizes `counts`, return each member's group and its index in that group."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]


def spill_to_disk(chunks: Iterable[Array], dtype: np.dtype[np.generic], directory: Path) -> Array:
    """Concatenate `chunks` in an unlinked memory-mapped file, which a crash cannot leak."""
    with tempfile.TemporaryFile(dir=directory) as file:
        for chunk in chunks:
            file.write(chunk.data)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r")) if file.tell() else np.zeros(0, dtype)


def _varies_over_time(log: PreparedLog, name: str) -> bool:
    """Such an item feature is read as of each event, so only its last value mirrors the log."""
    superseded = slice(len(log.items), len(log.item_versions))
    items = log.items.find_indices(log.item_versions.hashes[superseded])
    return log.item_versions.get_values(name, superseded) != log.items.get_values(name, items)


def _build_targets(log: PreparedLog, span: slice, users: Ints) -> Array:
    rows = log.rows[span]
    starts = np.flatnonzero(mark_run_starts(users, rows["event_time"], rows["item"]))
    targets = np.empty(len(starts), TARGET_DTYPE)
    targets["cut"] = np.minimum.reduceat(_compute_request_times(rows, users), starts)
    targets["time"] = rows["event_time"][starts]
    targets["actions"] = np.bitwise_or.reduceat(rows["actions"], starts)
    targets["user"] = users[starts]
    items, inverse = np.unique(rows["item"][starts], return_inverse=True)
    targets["item"] = log.items.find_indices(items)[inverse]  # Sorted lookups are faster.
    targets["context"] = log.row_contexts[span][starts]
    if has_follow_ups(log):
        targets = _join_follow_ups(targets)
    if np.array_equal(targets["cut"], targets["time"]):
        return targets
    return targets[np.lexsort((targets["cut"], targets["user"]))]


def has_follow_ups(log: PreparedLog) -> bool:
    return log.info.shape == "actions" and len(log.info.actions) > 1


def _join_follow_ups(targets: Array) -> Array:
    """Make a new action on the same item a label of the event before it.

    As a target of its own, a buy would be predicted from a history that ends with its view, which
    has not happened yet when a list is ranked. Histories keep both events, as the store does.
    """
    order = np.lexsort((targets["time"], targets["item"], targets["user"]))
    users, items, times, actions = (targets[n][order] for n in ("user", "item", "time", "actions"))
    is_first = mark_run_starts(users, items)
    is_first[1:] |= (np.diff(times) > FOLLOW_UP_WINDOW) | (actions[1:] & actions[:-1] != 0)
    firsts = np.flatnonzero(is_first)
    targets["actions"][order[firsts]] = np.bitwise_or.reduceat(actions, firsts)
    return targets[np.sort(order[firsts])]


def _compute_request_times(rows: Array, users: Ints) -> Ints:
    """For each row, the time of the earliest event of its request."""
    times: Ints = rows["event_time"].copy()
    tagged = np.flatnonzero(rows["request"] != NO_ID)
    tagged = tagged[np.argsort(rows["request"][tagged], kind="stable")]
    is_first = mark_run_starts(users[tagged], rows["request"][tagged])
    times[tagged] = times[tagged[is_first]][np.cumsum(is_first) - 1]
    return times
