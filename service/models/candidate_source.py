"""One version's retrieval in a server: its artifacts, plus the store's trending and new items."""

from collections.abc import Callable
from time import monotonic, thread_time
from typing import Protocol

import numpy as np

from ccformer.common.errors import UserError
from ccformer.common.time_utils import get_current_time
from ccformer.features.arrays import Bools, Floats, Ints
from ccformer.features.history import History
from ccformer.features.ids import hash_ids
from ccformer.retrieval.arrays import MISSING, find_indices
from ccformer.retrieval.artifacts import RetrievalArtifacts
from ccformer.retrieval.combiner import list_engagement_tasks, mark_engagement_actions
from ccformer.retrieval.live_items import MAX_TRENDING_ITEMS, LiveItems
from ccformer.retrieval.query import (
    CANDIDATE_COUNT,
    TRENDING_COLUMN,
    Candidates,
    RetrievalQuery,
    Source,
)
from ccformer.retrieval.vectors import embed_items
from ccformer.runtime.artifacts.repository import Version
from ccformer.store import Store

__all__ = ["SOURCE_NAMES", "CandidateSource", "Candidates"]

SOURCE_NAMES = {int(source): str(source.name).lower() for source in Source}
"""By the value of each bit of `Candidates.sources`."""

_MAX_CREATED_ITEMS = 1_000
_MIN_REFRESH_SECONDS = 1
_REFRESH_COOLDOWN_RATIO = 100
_EXPLORATION_POSITION = 10
_MAX_EXPLORATION_COUNT = 5
"""A new item with this many recent actions competes on its trending count instead."""
_MIN_REFERENCE_SCORE = 1e-6


class ItemCounts(Protocol):
    def find_trending_items(self, time: int, limit: int) -> tuple[Ints, Floats]: ...


class CandidateSource:
    """Thread-safe. Only `refresh` reads the store."""

    def __init__(self, version: Version, store: Store) -> None:
        self._version, self._store = version, store
        self._loaded_artifacts = RetrievalArtifacts.load(version.directory)
        self.is_available = self._loaded_artifacts is not None
        rule, tasks = version.manifest.spec.history, version.manifest.tasks
        self._engagement_actions = mark_engagement_actions(rule, tasks)
        self._engagement_task_count = len(list_engagement_tasks(rule, tasks))
        self._next_refresh_time = 0.0
        if self.is_available:
            self._live_items = LiveItems.create_empty(self._artifacts.retrieval_index)
            self._warm_up()

    @property
    def popular_item_hashes(self) -> Ints:
        """All of the version's items, most popular first."""
        return self._artifacts.retrieval_index.popular_item_hashes

    def refresh(self, item_counts: ItemCounts | None) -> None:
        """Reread trending and new items, at most once a second and in 1% of a core's time."""
        if not self.is_available or monotonic() < self._next_refresh_time:
            return
        start_time, index = thread_time(), self._artifacts.retrieval_index
        hashes, counts = np.zeros(0, np.int64), np.zeros(0, np.float32)
        if item_counts is not None:
            hashes, counts = item_counts.find_trending_items(get_current_time(), MAX_TRENDING_ITEMS)
        # Counters hold only hashes, so an item outside the index needs a record to supply its id.
        has_id = find_indices(index.item_hashes, hashes) != MISSING
        has_id[~has_id] = [record is not None for record in self._store.get_items(hashes[~has_id])]
        created = hash_ids(
            item_id for item_id, _ in self._store.list_newest_items(_MAX_CREATED_ITEMS)
        )
        self._live_items = LiveItems.build(
            index, hashes[has_id], counts[has_id], created, self._embed_items
        )
        cooldown_seconds = _REFRESH_COOLDOWN_RATIO * (thread_time() - start_time)
        self._next_refresh_time = monotonic() + max(_MIN_REFRESH_SECONDS, cooldown_seconds)

    def retrieve_candidates(
        self,
        history: History,
        related_to: Ints,
        is_eligible: Callable[[Ints], Bools],
        min_count: int,
    ) -> Candidates:
        """Return at least 200 and `min_count` eligible items, or fewer if the sources run out."""
        return self._build_query(history, related_to).retrieve_candidates(
            is_eligible, max(min_count, CANDIDATE_COUNT)
        )

    def describe_items(self, history: History, related_to: Ints, item_hashes: Ints) -> Candidates:
        """Compute the retrieval features of any distinct items."""
        features = self._build_query(history, related_to).compute_features(item_hashes)
        return Candidates(item_hashes, np.zeros(len(item_hashes), np.uint8), features)

    def compute_final_scores(
        self, candidates: Candidates, scores: Floats, weighted_score: Floats, has_weights: bool
    ) -> Floats:
        """Score the next engagement. With weights, their sum replaces its task probability."""
        final_scores = self._artifacts.combiner.compute_scores(candidates.features, scores)
        if has_weights:
            reference = scores[:, : self._engagement_task_count].max(axis=1)
            final_scores *= weighted_score / np.maximum(reference, _MIN_REFERENCE_SCORE)
        return final_scores

    def promote_new_item(self, candidates: Candidates, scores: Floats) -> Floats:
        """Lift the best new item to position 10, since an item must be shown before it trends."""
        is_unexplored = (candidates.sources & Source.NEW.value != 0) & (
            candidates.features[:, TRENDING_COLUMN] < np.log1p(_MAX_EXPLORATION_COUNT)
        )
        if len(scores) <= _EXPLORATION_POSITION or not is_unexplored.any():
            return scores
        best, promoted = np.where(is_unexplored, scores, -np.inf).argmax(), scores.copy()
        displaced = np.partition(scores, -_EXPLORATION_POSITION)[-_EXPLORATION_POSITION]
        if scores[best] < displaced:
            promoted[best] = np.nextafter(displaced, np.inf)
        return promoted

    def get_item_ids(self, item_hashes: Ints) -> list[str | None]:
        """An item that the version does not contain has None."""
        indices = find_indices(self._artifacts.retrieval_index.item_hashes, item_hashes)
        item_ids: list[str | None] = [*self._artifacts.item_ids.decode_ids(indices)]
        for position in (indices == MISSING).nonzero()[0].tolist():
            item_ids[position] = None
        return item_ids

    @property
    def _artifacts(self) -> RetrievalArtifacts:
        if self._loaded_artifacts is None:
            manifest = self._version.manifest
            raise UserError(
                f"Version {manifest.version} of {manifest.name} has no retrieval index, so it can"
                " only rank given candidates: run `ccformer export` and promote the result"
            )
        return self._loaded_artifacts

    def _build_query(self, history: History, related_to: Ints) -> RetrievalQuery:
        """The `related_to` items replace the history as seeds, like simultaneous engagements."""
        index = self._artifacts.retrieval_index
        if count := len(related_to):
            actions = np.tile(self._engagement_actions, (count, 1))
            history = History(related_to, np.zeros(count, np.int64), actions)
        return RetrievalQuery(
            index, self._live_items, history, self._engagement_actions, is_related=count > 0
        )

    def _embed_items(self, item_hashes: Ints) -> Floats:
        encoder = self._version.encoder.item
        records = [
            record.features if record else {} for record in self._store.get_items(item_hashes)
        ]
        feature_ids = encoder.encode(item_hashes, records)
        indices = encoder.get_embedding_indices(feature_ids, get_current_time())
        return embed_items(
            self._version.table, indices, self._artifacts.retrieval_index.vectors.center
        )

    def _warm_up(self) -> None:
        """Load the compiled kernels before the first request."""
        seed = self.popular_item_hashes[:1].copy()
        actions = self._engagement_actions[None]
        history = History(seed, np.zeros(1, np.int64), actions)
        self.retrieve_candidates(
            history, seed[:0], lambda hashes: np.ones(len(hashes), np.bool_), 1
        )
