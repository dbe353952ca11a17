"""The candidates of a request: the caller's own, or retrieved ones."""

from collections.abc import Iterable
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np

from ccformer.features.arrays import Ints
from ccformer.features.ids import hash_ids
from ccformer.service.models.candidate_source import SOURCE_NAMES, Candidates, CandidateSource
from ccformer.service.ranking.filters import ItemFilter
from ccformer.service.ranking.query import Query
from ccformer.store import Store

_BACKFILL_SOURCE = "popular"


class CandidateSet(NamedTuple):
    item_hashes: Ints
    item_ids: list[str] | None = None
    """None for retrieved items, whose ids are resolved only if they are returned."""
    retrieved: Candidates | None = None

    @classmethod
    def from_item_ids(cls, item_ids: list[str], item_filter: ItemFilter | None) -> Self:
        # A set is three times as fast as a dict, and duplicates are rare.
        has_duplicates = len(set(item_ids)) < len(item_ids)
        distinct_ids = list(dict.fromkeys(item_ids)) if has_duplicates else item_ids
        item_hashes = hash_ids(distinct_ids)
        if item_filter is None:
            return cls(item_hashes, distinct_ids)
        is_eligible = item_filter.is_eligible(item_hashes)
        return cls(item_hashes[is_eligible], list(compress(distinct_ids, is_eligible.tolist())))

    def append_items(self, item_hashes: Ints, query: Query, source: CandidateSource | None) -> Self:
        """Return a set of retrieved candidates with backfilled items at its end."""
        all_hashes = np.concatenate((self.item_hashes, item_hashes))
        if source is None or self.retrieved is None or query.related_items is None:
            return type(self)(all_hashes)
        added = source.describe_items(query.history, query.related_items, item_hashes)
        pairs: Iterable[Any] = zip(self.retrieved, added, strict=True)
        return type(self)(all_hashes, None, Candidates._make(map(np.concatenate, pairs)))

    def resolve_item_ids(
        self, indices: Ints, source: CandidateSource | None, store: Store
    ) -> tuple[list[str], Ints]:
        """Return the ids at `indices`, and `indices`, without items deleted during the request."""
        if (given_ids := self.item_ids) is not None:
            return [given_ids[index] for index in indices.tolist()], indices
        item_hashes = self.item_hashes[indices]
        item_ids: list[str | None] = [None] * len(indices)
        if source:
            item_ids = source.get_item_ids(item_hashes)
        for position, item_id in enumerate(item_ids):
            if item_id is None and (record := store.get_items(item_hashes[[position]])[0]):
                item_ids[position] = record.id
        is_resolved = np.array([item_id is not None for item_id in item_ids], np.bool_)
        return [item_id for item_id in item_ids if item_id is not None], indices[is_resolved]

    def list_sources(self, index: int) -> list[str]:
        if self.retrieved is None:
            return []
        mask = int(self.retrieved.sources[index])
        names = [name for bit, name in SOURCE_NAMES.items() if mask & bit]
        return names or [_BACKFILL_SOURCE]
