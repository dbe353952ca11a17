"""One request's candidates, and the features from which the combiner orders them."""

import threading
from collections.abc import Callable
from enum import IntFlag
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccformer.features.arrays import Array, Bools, Floats, Ints, mark_run_starts
from ccformer.features.history import History
from ccformer.retrieval import ease
from ccformer.retrieval.arrays import MISSING, find_indices, select_top
from ccformer.retrieval.index import RetrievalIndex
from ccformer.retrieval.kernels import (
    PROFILE_COUNT,
    TABLE_COUNT,
    score_neighbors,
    select_seeds,
    sum_neighbor_weights,
)
from ccformer.retrieval.live_items import LiveItems

CANDIDATE_COUNT = 200


class Source(IntFlag):
    CO_OCCURRENCE = 1
    EMBEDDING = 2
    TRENDING = 4
    NEW = 8
    POPULAR = 16


_QUOTAS = np.array([140, 15, 30, 15, 8])
"""Each source's fraction of the candidates is proportional to this, while it has items left."""
_SOURCE_BITS = np.array(list(Source), np.uint8)
_OVERSAMPLING_FACTORS = (2, 8, 64)
"""The next is tried only if too few of the pooled items are eligible."""

_NEIGHBOR_SCORE_OFFSET = 0.02

# [tables, profiles]: how much each profile of each neighbor table counts in a ranking.
COOCCURRENCE_WEIGHTS, EASE_WEIGHTS = np.zeros((2, TABLE_COUNT, PROFILE_COUNT), np.float32)
COOCCURRENCE_WEIGHTS[[0, 2], 1] = EASE_WEIGHTS[1, 2] = 1
_SELECTION_WEIGHTS: Array = COOCCURRENCE_WEIGHTS + EASE_WEIGHTS / 3

# The columns of `Candidates.features`. A stored combiner depends on this layout.
_NEIGHBOR_COLUMNS = slice(0, 2 * TABLE_COUNT * PROFILE_COUNT)
_EASE_COLUMNS = slice(_NEIGHBOR_COLUMNS.stop, _NEIGHBOR_COLUMNS.stop + ease.SCORE_COUNT)
_SIMILARITY_COLUMNS = slice(_EASE_COLUMNS.stop, _EASE_COLUMNS.stop + 2)
_POPULARITY_COLUMNS = slice(_SIMILARITY_COLUMNS.stop, _SIMILARITY_COLUMNS.stop + 3)
TRENDING_COLUMN, _IGNORED_COLUMN, _MAX_TRENDING_COLUMN, _HISTORY_LENGTH_COLUMN, FEATURE_COUNT = (
    range(_POPULARITY_COLUMNS.stop, _POPULARITY_COLUMNS.stop + 5)
)

_scratch = threading.local()


class Candidates(NamedTuple):
    item_hashes: Ints
    sources: NDArray[np.uint8]
    """`Source` bits. 0 for an item that the caller supplied."""
    features: Floats
    """[items, FEATURE_COUNT]. A row does not depend on the other candidates."""


def build_prior_weights() -> Floats:
    """Linear weights of the features, for a log that is too small to fit better ones."""
    weights = np.zeros(FEATURE_COUNT, np.float32)
    neighbor_weights = weights[_NEIGHBOR_COLUMNS].reshape(TABLE_COUNT, PROFILE_COUNT, 2)
    neighbor_weights[[0, 2], :, 0] = 0.2, 0.2, 0, 0.1, -0.05
    neighbor_weights[1, 2, 0] = 0.2
    weights[_EASE_COLUMNS] = 0, 1.5, 1.5, 1.5
    weights[_SIMILARITY_COLUMNS] = 1
    weights[_POPULARITY_COLUMNS] = -0.2, 0, 0.4
    weights[TRENDING_COLUMN] = 0.3
    return weights


class RetrievalQuery:
    """`engagement_actions` marks the history's action columns that make an event an engagement.

    `is_related` leaves out the unpersonalized sources.
    """

    def __init__(
        self,
        index: RetrievalIndex,
        live_items: LiveItems,
        history: History,
        engagement_actions: Bools,
        is_related: bool = False,
    ) -> None:
        self._index, self._live_items, self._is_related = index, live_items, is_related
        self._history_length = len(history.items)
        self._ignored_hashes = np.sort(history.items[~history.actions.any(axis=1)])
        is_engagement, newest = history.actions @ engagement_actions, slice(-ease.MAX_SEEDS, None)
        newest_indices = find_indices(index.item_hashes, history.items[newest])
        self._ease_seeds = newest_indices, is_engagement[newest]
        # The copy has the array type that the kernel was warmed up with, so nothing is recompiled.
        events, tables, profiles = select_seeds(history.times.copy(), is_engagement)
        hashes = history.items[events]
        indices = find_indices(index.item_hashes, hashes)
        self._seeds = indices, tables, profiles
        # Popularity would outweigh the similarity to a new item, which is all that it has.
        self._is_content_only = (
            is_related and not index.popularity[indices[indices != MISSING]].any()
        )
        first_table = slice(tables.searchsorted(1))
        vectors = self._get_vectors(hashes[first_table], indices[first_table])
        self._query_vectors = profiles[first_table, 1:3].T @ vectors

    def retrieve_candidates(
        self, is_eligible: Callable[[Ints], Bools], count: int = CANDIDATE_COUNT
    ) -> Candidates:
        """Interleave the sources' eligible items.

        The result has fewer than `count` items only if the sources run out.
        """
        quotas = _QUOTAS * count // _QUOTAS.sum() + 1
        neighbor_items, neighbor_scores = self._score_neighbors(_SELECTION_WEIGHTS)
        for factor in _OVERSAMPLING_FACTORS:
            neighbors = neighbor_items[select_top(neighbor_scores, factor * quotas[0])]
            pools = self._collect_pools(neighbors, factor * quotas)
            hashes = np.concatenate(pools)
            source_numbers = np.arange(len(pools)).repeat([len(pool) for pool in pools])
            eligible = is_eligible(hashes)
            hashes, source_numbers = hashes[eligible], source_numbers[eligible]
            order = hashes.argsort()
            starts = mark_run_starts(hashes[order]).nonzero()[0]
            has_enough_neighbors = (
                len(neighbors) == len(neighbor_items) or source_numbers.searchsorted(1) >= quotas[0]
            )
            if has_enough_neighbors and len(starts) >= count:
                break
        ranks = np.arange(len(hashes)) - source_numbers.searchsorted(source_numbers)
        priorities = ranks / _QUOTAS[source_numbers]
        selected = select_top(-np.minimum.reduceat(priorities[order], starts), count)
        sources = np.bitwise_or.reduceat(_SOURCE_BITS[source_numbers[order]], starts)
        hashes = hashes[order[starts[selected]]]
        return Candidates(hashes, sources[selected], self.compute_features(hashes))

    def rank_neighbors(self, profile_weights: Floats, count: int) -> Ints:
        """Return the hashes of the `count` items with the highest summed neighbor weights."""
        items, scores = self._score_neighbors(profile_weights)
        return self._index.item_hashes[items[select_top(scores, count)]]

    def compute_features(self, item_hashes: Ints) -> Floats:
        """`item_hashes` are unique, and need not be in the index."""
        index, live_items = self._index, self._live_items
        indices = find_indices(index.item_hashes, item_hashes)
        features = np.empty((len(item_hashes), FEATURE_COUNT), np.float32)
        scratch = _get_scratch(len(index.item_hashes))
        sums = sum_neighbor_weights(*index.neighbors, *self._seeds, indices, scratch)
        features[:, _NEIGHBOR_COLUMNS] = np.log(sums + _NEIGHBOR_SCORE_OFFSET)
        features[:, _EASE_COLUMNS] = index.ease.score_items(*self._ease_seeds, indices)
        vectors = self._get_vectors(item_hashes, indices)
        features[:, _SIMILARITY_COLUMNS] = vectors @ self._query_vectors.T
        popularity = index.popularity.take(indices, axis=0)
        features[:, _POPULARITY_COLUMNS] = popularity * (indices != MISSING)[:, None]
        features[:, TRENDING_COLUMN] = live_items.get_trending_scores(item_hashes)
        if self._is_content_only:
            features[:, _POPULARITY_COLUMNS] = features[:, TRENDING_COLUMN] = 0
        ignored = self._ignored_hashes
        features[:, _IGNORED_COLUMN] = np.log1p(
            ignored.searchsorted(item_hashes, "right") - ignored.searchsorted(item_hashes)
        )
        features[:, _MAX_TRENDING_COLUMN] = live_items.max_trending_score
        features[:, _HISTORY_LENGTH_COLUMN] = np.log1p(self._history_length)
        return features

    def _score_neighbors(self, profile_weights: Floats) -> tuple[Array, Floats]:
        scratch = _get_scratch(len(self._index.item_hashes))
        return score_neighbors(*self._index.neighbors, *self._seeds, profile_weights, scratch)

    def _collect_pools(self, neighbor_items: Array, sizes: Array) -> list[Ints]:
        """Return each source's best items, in the order of `Source`."""
        index, live_items, query_vector = self._index, self._live_items, self._query_vectors[0]
        neighbor_count, similar_count, trending_count, new_count, popular_count = sizes.tolist()
        neighbors = index.item_hashes[neighbor_items]
        similar = neighbors[:0]
        if query_vector.any():
            missing_count = max(0, neighbor_count - len(neighbors)) if self._is_related else 0
            indices = index.vectors.search_neighbors(query_vector, similar_count + missing_count)
            similar = index.item_hashes[indices]
        new = live_items.new_hashes[select_top(live_items.new_vectors @ query_vector, new_count)]
        if self._is_related:
            return [neighbors, similar, new[:0], new]
        # Popular items replace the neighbors that a short history lacks.
        popular_count += neighbor_count - len(neighbors)
        trending = live_items.trending_hashes[: trending_count + neighbor_count - len(neighbors)]
        return [neighbors, similar, trending, new, index.popular_item_hashes[:popular_count]]

    def _get_vectors(self, item_hashes: Ints, indices: Ints) -> Floats:
        """An item that is neither indexed nor new has a zero vector."""
        vectors = self._index.vectors.get_vectors(indices)
        if len(unindexed := (indices == MISSING).nonzero()[0]):
            new_indices = find_indices(self._live_items.new_hashes, item_hashes[unindexed])
            is_new = new_indices != MISSING
            vectors[unindexed] = 0
            vectors[unindexed[is_new]] = self._live_items.new_vectors[new_indices[is_new]]
        return vectors


def _get_scratch(item_count: int) -> NDArray[np.int32]:
    """Return this thread's buffer of at least `item_count` elements."""
    if len(getattr(_scratch, "buffer", ())) < item_count:
        _scratch.buffer = np.zeros(item_count, np.int32)
    buffer: NDArray[np.int32] = _scratch.buffer
    return buffer
