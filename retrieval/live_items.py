"""Trending and new items: the part of retrieval that changes between training runs."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from ccformer.features.arrays import Floats, Ints
from ccformer.retrieval.arrays import MISSING, find_indices
from ccformer.retrieval.index import RetrievalIndex

MAX_TRENDING_ITEMS = 1_000

_MIN_TRENDING_COUNT = 0.1


class LiveItems(NamedTuple):
    trending_hashes: Ints
    """Highest count first."""
    sorted_trending_hashes: Ints
    trending_scores: Floats
    """log1p of the count of each of `sorted_trending_hashes`, then 0 for any other item."""
    max_trending_score: float
    new_hashes: Ints
    """Trending or recently created items that have no event in the index. Sorted."""
    new_vectors: Floats

    @classmethod
    def build(
        cls,
        index: RetrievalIndex,
        trending_hashes: Ints,
        trending_counts: Floats,
        created_hashes: Ints,
        embed_items: Callable[[Ints], Floats],
    ) -> Self:
        is_trending = trending_counts >= _MIN_TRENDING_COUNT
        trending_hashes, counts = trending_hashes[is_trending], trending_counts[is_trending]
        order = trending_hashes.argsort()
        scores = np.log1p(np.append(counts[order], 0), dtype=np.float32)
        hashes = np.union1d(trending_hashes, created_hashes)
        indices = find_indices(index.item_hashes, hashes)
        new_hashes = hashes[(indices == MISSING) | (index.popularity[indices, 0] == 0)]
        return cls(
            trending_hashes,
            trending_hashes[order],
            scores,
            float(scores.max()),
            new_hashes,
            embed_items(new_hashes),
        )

    @classmethod
    def create_empty(cls, index: RetrievalIndex) -> Self:
        no_items = np.zeros(0, np.int64)
        return cls.build(index, no_items, np.zeros(0, "f"), no_items, index.vectors.get_vectors)

    def get_trending_scores(self, item_hashes: Ints) -> Floats:
        return self.trending_scores[find_indices(self.sorted_trending_hashes, item_hashes)]
