"""EASE (Steck, 2019): a ridge regression of each item on the others, over whole histories."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ccformer.common.jit import jit
from ccformer.features.arrays import Array, Bools, Floats, Ints
from ccformer.retrieval.arrays import MISSING, find_indices
from ccformer.retrieval.neighbors import MAX_NEIGHBORS, EventSequences, NeighborTable

_MAX_ITEMS = 4_000
"""The inverse is cubic in the item count, so only the most frequent items are covered."""
_MAX_EVENTS_PER_USER = 1_000
_REGULARIZATION = 300

MAX_SEEDS = 256
_HALF_LIVES = np.array([[4], [16]])
_RECENCY_WEIGHTS = 0.5 ** (np.arange(MAX_SEEDS)[::-1] / _HALF_LIVES)
SCORE_COUNT = 2 + len(_HALF_LIVES)


class EaseModel(NamedTuple):
    items: Ints
    """Sorted catalog indices."""
    weights: Floats
    """[source items, target items]"""
    gram: Floats

    @classmethod
    def fit(cls, events: EventSequences, item_count: int) -> Self:
        from scipy import sparse
        from scipy.linalg import cholesky, lapack

        event_counts = np.bincount(events.items, minlength=item_count)
        items = np.argsort(-event_counts, kind="stable")[:_MAX_ITEMS]
        items = np.sort(items[event_counts[items] > 0])
        gram = np.zeros((len(items), len(items)), np.float32)
        if len(items) < 2:
            return cls(items, gram, gram)

        events = events.select(np.isin(events.items, items))
        positions = np.arange(len(events.users))
        later_counts = events.users.searchsorted(events.users, "right") - positions
        events = events.select(later_counts <= _MAX_EVENTS_PER_USER)
        coordinates = events.users, items.searchsorted(events.items)
        by_user = sparse.csr_array((np.ones(len(events.users), np.bool_), coordinates))
        by_item = by_user.tocsc()
        _count_pairs(by_user.indptr, by_user.indices, by_item.indptr, by_item.indices, gram)

        regularized = gram.copy()
        np.fill_diagonal(regularized, gram.diagonal() + _REGULARIZATION)
        # A Cholesky factor takes half the operations of a general inverse.
        factor = cholesky(regularized.T, overwrite_a=True, check_finite=False)
        triangle = lapack.spotri(factor, overwrite_c=True)[0]
        weights = triangle.T + np.triu(triangle, 1)
        weights /= -weights.diagonal()
        np.fill_diagonal(weights, 0)
        return cls(items, weights, gram)

    def build_neighbor_table(self, item_count: int) -> NeighborTable:
        """The largest weights (channel 0), with their cosine similarities (channel 1)."""
        count, rows = min(MAX_NEIGHBORS, len(self.items)), np.arange(len(self.items))[:, None]
        columns = np.argpartition(-self.weights, count - 1, axis=1)[:, :count]
        norms = np.sqrt(self.gram.diagonal() + 1)
        pair_counts = self.gram[np.maximum(rows, columns), np.minimum(rows, columns)]
        cosines = pair_counts / (norms[rows] * norms[columns])
        weights = np.stack([self.weights[rows, columns], cosines], -1)
        is_retained, row_lengths = (weights > 0).all(-1), np.zeros(item_count + 1, np.int32)
        row_lengths[self.items + 1] = is_retained.sum(1)
        neighbors = self.items[columns[is_retained]].astype(np.int32)
        offsets = row_lengths.cumsum(dtype=np.int32)
        return NeighborTable(offsets, neighbors, weights[is_retained]).normalize_weights()


class EaseMatrix(NamedTuple):
    """All weights in INT8. The small and the negative ones add up over a long history."""

    items: Ints
    values: NDArray[np.int8]
    scales: Floats

    @classmethod
    def quantize(cls, model: EaseModel) -> Self:
        scales = np.abs(model.weights).max(1, initial=1e-9) / 127
        return cls(model.items, np.rint(model.weights / scales[:, None]).astype(np.int8), scales)

    def score_items(self, seed_items: Ints, is_engagement: Bools, items: Ints) -> Floats:
        """Return [items, SCORE_COUNT]: sums over all seeds, engagements and recent seeds.

        `seed_items` are the catalog indices of at most MAX_SEEDS events, oldest first.
        """
        recency = _RECENCY_WEIGHTS[:, MAX_SEEDS - len(seed_items) :]
        profiles = np.vstack([np.ones(len(seed_items)), is_engagement, recency], dtype=np.float32)
        rows, columns = find_indices(self.items, seed_items), find_indices(self.items, items)
        sums = _sum_weights(self.values, self.scales, rows, profiles, columns.clip(min=0))
        scores: Floats = sums.T * (columns != MISSING)[:, None]
        return scores


@jit
def _count_pairs(
    user_offsets: Array, items: Array, item_offsets: Array, users: Array, gram: Floats
) -> None:
    """Fill the lower triangle, one row at a time, so that the row stays in the L1 cache."""
    for item in range(len(item_offsets) - 1):
        row = gram[item]
        for user in users[item_offsets[item] : item_offsets[item + 1]]:
            for other in items[user_offsets[user] : user_offsets[user + 1]]:
                if other > item:
                    break
                row[np.uint32(other)] += 1


@jit
def _sum_weights(
    values: NDArray[np.int8], scales: Floats, rows: Ints, profiles: Floats, columns: Ints
) -> Floats:
    sums = np.zeros((len(profiles), len(columns)), np.float32)
    weights = np.empty(len(columns), np.float32)
    for seed in range(len(rows)):
        if rows[seed] == MISSING:
            continue
        row = values[rows[seed]]
        for index in range(len(columns)):
            weights[index] = row[np.uint64(columns[index])]
        for profile in range(len(profiles)):
            factor = profiles[profile, seed] * scales[rows[seed]]
            for index in range(len(columns)):
                sums[profile, index] += factor * weights[index]
    return sums
