"""`max_per`: limits on how many returned items share a feature value."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ccformer.features.arrays import Bools, Ints
from ccformer.service.models.hash_table import RowNumbers
from ccformer.service.ranking.feature_column import FeatureColumn, ValueSet
from ccformer.service.ranking.item_catalog import CatalogView


class _Limit(NamedTuple):
    column: FeatureColumn
    max_count: int
    counts: Counter[int]
    """The number of accepted items for each value's hash."""


class GroupLimiter:
    """Accepts items greedily. An item counts toward each member of a list feature."""

    def __init__(self, max_per: Mapping[str, int], catalog: CatalogView) -> None:
        self._table = catalog.table
        self._limits = [
            _Limit(catalog.columns[name], max_count, Counter())
            for name, max_count in max_per.items()
        ]

    def accept_items(self, item_hashes: Ints, max_count: int) -> Ints:
        """Count the first `max_count` items that fit the limits, and return their positions."""
        with self._table.lock:
            rows = self._table.index.find_rows(item_hashes)
            columns = [limit.column.list_hashes(rows) for limit in self._limits]
        accepted: list[int] = []
        for position in range(len(item_hashes)):
            if len(accepted) == max_count:
                break
            groups = [
                (limit, value)
                for limit, column in zip(self._limits, columns, strict=True)
                for value in column[position]
            ]
            if all(limit.counts[value] < limit.max_count for limit, value in groups):
                accepted.append(position)
                for limit, value in groups:
                    limit.counts[value] += 1
        return np.array(accepted, np.int64)

    def has_capacity(self, item_hashes: Ints) -> Bools:
        """Mark the items that belong to no full group."""
        has_capacity = np.ones(len(item_hashes), np.bool_)
        with self._table.lock:
            self.filter_rows(self._table.index.find_rows(item_hashes), has_capacity)
        return has_capacity

    def filter_rows(self, rows: RowNumbers, has_capacity: Bools) -> None:
        """Clear `has_capacity` for catalog rows in a full group. Hold the table's lock."""
        for column, max_count, counts in self._limits:
            full_hashes = sorted(value for value, count in counts.items() if count >= max_count)
            column.filter_rows(rows, ValueSet(np.array(full_hashes, np.int64)), True, has_capacity)
