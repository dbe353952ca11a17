"""Builds retrieval indexes from a log, and replays recommendation requests against them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ccformer.features.arrays import Array, Bools, Floats, Ints, mark_run_starts
from ccformer.features.events import encode_actions
from ccformer.retrieval.arrays import MISSING, find_indices
from ccformer.retrieval.artifacts import ItemIds, RetrievalArtifacts
from ccformer.retrieval.combiner import Combiner, list_engagement_tasks, mark_engagement_actions
from ccformer.retrieval.index import RetrievalIndex
from ccformer.retrieval.live_items import MAX_TRENDING_ITEMS, LiveItems
from ccformer.retrieval.neighbors import EventSequences
from ccformer.retrieval.query import RetrievalQuery
from ccformer.retrieval.vectors import ItemVectors
from ccformer.runtime.artifacts.repository import Version
from ccformer.training.dataset.inputs import LogEncoder
from ccformer.training.dataset.timeline import Period
from ccformer.training.devices import WorkerPool
from ccformer.training.evaluation.scorers import Scorer, create_fast_scorer
from ccformer.training.trainable_model import TrainableModel

T = TypeVar("T")

HORIZON_ENGAGEMENTS = 5
"""A replayed request is evaluated against this many of the user's next engagements."""

_MAX_INDEX_EVENTS = 10_000_000
_MAX_EVENTS_PER_USER = 2_500
_MAX_SAMPLED_TARGETS = 200_000
_MAX_SCANNED_ROWS = 100_000
_REQUEST_BATCH_SIZE = 16


class ReplayedRequest(NamedTuple):
    target: Array
    """The timeline's target at whose cutoff the request is made."""
    live_items: LiveItems
    query: RetrievalQuery
    seen_hashes: Ints
    relevant_hashes: Ints
    """The next engagements with items that the user had not acted on."""

    def is_eligible(self, item_hashes: Ints) -> Bools:
        is_unseen: Bools = find_indices(self.seen_hashes, item_hashes) == MISSING
        return is_unseen


class RetrievalBuilder:
    def __init__(self, model: TrainableModel, log_encoder: LogEncoder) -> None:
        self._model, self._log_encoder = model, log_encoder
        self._timeline = timeline = log_encoder.timeline
        self._log = log = timeline.log
        self.task_count = len(timeline.tasks)
        self._rule = rule = model.encoder.spec.history
        self._engagement_actions = mark_engagement_actions(rule, timeline.tasks)
        engagement_tasks = list_engagement_tasks(rule, timeline.tasks)
        self._engagement_bits = encode_actions(engagement_tasks, log.info.actions)
        self._scorer: Scorer | None = None

    def write_artifacts(self, version: Version, combiner: Combiner) -> None:
        """Index the whole log, including its held-out events."""
        item_ids = ItemIds.from_strings(self._log.items.get_ids())
        RetrievalArtifacts(self.build_index(), item_ids, combiner).save(version.directory)

    def build_index(self, cutoff_time: int | None = None) -> RetrievalIndex:
        """Index the rows strictly before `cutoff_time`, or all rows and all described items."""
        log, encoder = self._log, self._model.encoder
        end_time = log.info.valid_time_range[1] + 1 if cutoff_time is None else cutoff_time
        events, is_engagement = self._read_events(end_time)
        # That an item exists is itself unknown before its first event.
        searchable = np.arange(len(log.items)) if cutoff_time is None else np.unique(events.items)
        vectors = ItemVectors.build(
            self._model.table.to_int8_table(),
            encoder.item.get_embedding_indices(self._log_encoder.item_feature_ids, end_time),
            searchable.astype(np.int64),
        )
        return RetrievalIndex.build(log.items.hashes, events, is_engagement, vectors)

    def replay_requests(
        self,
        process_batch: Callable[[list[ReplayedRequest]], list[T]],
        index: RetrievalIndex,
        period: Period,
        max_count: int,
        dropout: float = 0,
    ) -> list[T]:
        """Process requests made just before sampled engagements, on all cores, in time order.

        `dropout` is the fraction that see no trending items, as on an idle server. A quarter as
        many see no history, like anonymous users.
        """
        targets = self._sample_targets(period, max_count)
        self._scorer = self._scorer or create_fast_scorer(self._model, len(targets))
        item_counts, no_live_items = self._log_encoder.item_counts, LiveItems.create_empty(index)

        def embed_items(item_hashes: Ints) -> Floats:
            return index.vectors.get_vectors(self._log.items.find_indices(item_hashes))

        def replay_batch(start: int) -> list[T]:
            batch, rng = targets[start : start + _REQUEST_BATCH_SIZE], np.random.default_rng(start)
            trending = item_counts.find_trending_items(int(batch["cut"][0]), MAX_TRENDING_ITEMS)
            batch_items = LiveItems.build(index, *trending, np.zeros(0, np.int64), embed_items)
            requests = []
            for target in batch:
                user, cutoff_time = int(target["user"]), int(target["cut"])
                seen = self._list_seen_items(user, cutoff_time)
                relevant = self._list_next_items(user, Period(cutoff_time, period.end), seen)
                live_items = no_live_items if rng.random() < dropout else batch_items
                history_end = 0 if rng.random() < dropout / 4 else cutoff_time
                if len(relevant):
                    history = self._log_encoder.histories.get_history(user, history_end)
                    query = RetrievalQuery(index, live_items, history, self._engagement_actions)
                    requests.append(ReplayedRequest(target, live_items, query, seen, relevant))
            return process_batch(requests)

        with WorkerPool() as pool:
            starts = range(0, len(targets), _REQUEST_BATCH_SIZE)
            return [result for results in pool.map(replay_batch, starts) for result in results]

    def score_items(
        self, requests: Sequence[ReplayedRequest], item_hashes: Sequence[Ints]
    ) -> list[Floats]:
        """Return the model's task scores [items, tasks] for each replayed request's items."""
        assert self._scorer is not None
        width = max(map(len, item_hashes), default=0)
        if not width:
            return [np.zeros((0, self.task_count), np.float32) for _ in requests]
        targets_BC = np.array([request.target for request in requests])[:, None].repeat(width, 1)
        for row, hashes in zip(targets_BC["item"], item_hashes, strict=True):
            row[: len(hashes)] = self._log.items.find_indices(hashes)
        batch = self._log_encoder.encode_requests(targets_BC)
        scores_BCT = self._scorer(batch)
        return [scores[: len(h)] for scores, h in zip(scores_BCT, item_hashes, strict=True)]

    def _read_events(self, end_time: int) -> tuple[EventSequences, Bools]:
        """Return the newest events before `end_time`, and which of them are engagements."""
        log, stride = self._log, len(self._log.rows) // _MAX_INDEX_EVENTS * 100 + 1
        start_time = log.info.valid_time_range[0]
        sampled_times = log.rows["time"][::stride]
        sampled_times = sampled_times[sampled_times < end_time]
        if (excess := len(sampled_times) - _MAX_INDEX_EVENTS // stride) > 0:
            start_time = np.partition(sampled_times, excess)[excess]

        chunks = []
        for span, users in log.iter_chunks():
            rows = log.rows[span]
            is_visible = self._rule.mark_visible_rows(rows, log.info.actions, end_time)
            visible = np.flatnonzero(is_visible & (rows["event_time"] >= start_time))
            users, times, items = users[visible], rows["event_time"][visible], rows["item"][visible]
            starts = np.flatnonzero(mark_run_starts(users, times, items))
            actions = np.bitwise_or.reduceat(rows["actions"][visible], starts)
            users = users[starts]
            # A bot's events would outweigh everyone else's.
            remaining_counts = np.cumsum(np.bincount(users))[users] - np.arange(len(users))
            is_recent = remaining_counts <= _MAX_EVENTS_PER_USER
            hashes, inverse = np.unique(items[starts], return_inverse=True)
            columns = (
                users.astype(np.int32),
                log.items.find_indices(hashes).astype(np.int32)[inverse],
                times[starts],
                actions & self._engagement_bits != 0,
            )
            chunks.append([column[is_recent] for column in columns])
        *sequences, is_engagement = map(np.concatenate, zip(*chunks, strict=True))
        return EventSequences._make(sequences), is_engagement

    def _sample_targets(self, period: Period, max_count: int) -> Array:
        """In a sample, every user is equally likely, or a few heavy ones would dominate."""
        targets = self._timeline.select_targets(period, _MAX_SAMPLED_TARGETS)
        targets = targets[targets["actions"] & self._engagement_bits != 0]
        targets = targets[mark_run_starts(targets["user"], targets["cut"])]
        if len(targets) > max_count:
            rng = np.random.default_rng(0)
            weights = 1 / np.bincount(targets["user"])[targets["user"]]
            targets = targets[rng.choice(len(targets), max_count, False, weights / weights.sum())]
        in_time_order: Array = targets[targets["cut"].argsort(kind="stable")]
        return in_time_order

    def _list_seen_items(self, user: int, cutoff_time: int) -> Ints:
        rows = self._log.get_user_rows(user)
        rows = rows[: rows["event_time"].searchsorted(cutoff_time)][-_MAX_SCANNED_ROWS:]
        return np.sort(rows["item"][(rows["actions"] != 0) & (rows["time"] < cutoff_time)])

    def _list_next_items(self, user: int, period: Period, seen_hashes: Ints) -> Ints:
        targets = self._timeline.all_targets[slice(*self._timeline.offsets[user : user + 2])]
        targets = targets[slice(*targets["cut"].searchsorted(period))][:_MAX_SCANNED_ROWS]
        items = targets["item"][targets["actions"] & self._engagement_bits != 0]
        hashes = self._log.items.hashes[items]
        unseen = hashes[find_indices(seen_hashes, hashes) == MISSING]
        return np.unique(unseen[:HORIZON_ENGAGEMENTS])
