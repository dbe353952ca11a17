"""Finds eligible items in the whole catalog when retrieval returned too few."""

import numpy as np

from ccformer.features.arrays import Bools, Ints
from ccformer.service.models.candidate_source import CandidateSource
from ccformer.service.models.hash_table import RowNumbers
from ccformer.service.ranking.diversity import GroupLimiter
from ccformer.service.ranking.filters import ItemFilter
from ccformer.service.ranking.item_catalog import CatalogView

_BLOCK_SIZE = 1024
_HEAD_ROW_COUNT = 32_768


class Backfill:
    """Collects up to `max_count` eligible items that are not candidates yet, by popularity."""

    def __init__(
        self,
        item_filter: ItemFilter,
        limiter: GroupLimiter | None,
        candidate_hashes: Ints,
        max_count: int,
    ) -> None:
        self.item_hashes = np.empty(0, np.int64)
        self._filter, self._limiter = item_filter, limiter
        self._candidate_hashes, self._max_count = candidate_hashes, max_count

    @property
    def is_full(self) -> bool:
        return len(self.item_hashes) >= self._max_count

    def search_popular_items(self, source: CandidateSource) -> None:
        """Try the most popular items, which usually suffice and need no pass over the catalog."""
        self._collect_items(source.popular_item_hashes[: 2 * max(_BLOCK_SIZE, self._max_count)])

    def search_catalog(self, catalog: CatalogView, source: CandidateSource | None) -> None:
        """Try every item of a complete `catalog` and of `source`."""
        table = catalog.table
        with table.lock:
            order = table.get_popularity_order(source)
            head, tail = order.rows[:_HEAD_ROW_COUNT], order.rows[_HEAD_ROW_COUNT:]
            self._collect_items(table.index.keys[head[self._match_rows(head)]])
            if len(tail) and not self.is_full:
                # Storage order is several times as fast per row as popularity order.
                matches = self._match_rows(np.arange(len(table.index), dtype=np.int32))
                if matches.any():
                    self._collect_items(table.index.keys[tail[matches.take(tail)]])
        if not self._filter.requires_features:
            self._collect_items(order.unlisted_items)

    def _match_rows(self, rows: RowNumbers) -> Bools:
        matches = np.ones(len(rows), np.bool_)
        self._filter.filter_rows(rows, matches)
        if self._limiter:
            self._limiter.filter_rows(rows, matches)
        return matches

    def _collect_items(self, item_hashes: Ints) -> None:
        start, block_size = 0, max(_BLOCK_SIZE, self._max_count)
        while start < len(item_hashes) and not self.is_full:
            block = item_hashes[start : start + block_size]
            start, block_size = start + block_size, min(2 * block_size, 16 * _BLOCK_SIZE)
            block = block[self._filter.is_eligible(block)]
            taken = np.concatenate((self._candidate_hashes, self.item_hashes))
            block = block[~np.isin(block, taken)]
            remaining_count = self._max_count - len(self.item_hashes)
            if self._limiter:
                block = block[self._limiter.has_capacity(block)]
                block = block[self._limiter.accept_items(block, remaining_count)]
            self.item_hashes = np.concatenate((self.item_hashes, block[:remaining_count]))
