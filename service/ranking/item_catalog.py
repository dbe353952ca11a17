"""A columnar in-memory view of the store's items, for `filter`, `max_per` and deletions."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from time import perf_counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ccformer.common.errors import UserError
from ccformer.features.arrays import Bools, Ints
from ccformer.features.ids import hash_ids
from ccformer.service.models.candidate_source import CandidateSource
from ccformer.service.models.feature_cache import read_item_batches
from ccformer.service.models.hash_table import MISSING, HashIndex, RowNumbers, reserve_rows
from ccformer.service.ranking.feature_column import FeatureColumn
from ccformer.store import FeatureRecord, Store

MAX_CATALOG_BYTES = 256 * 2**20
TIME_SLICE_SECONDS = 0.02
"""How long a request works on a long task before other requests get the thread."""

_MAX_FEATURE_NAMES = 100_000
_MAX_LISTED_NAMES = 30


class PopularityOrder(NamedTuple):
    rows: RowNumbers
    """The catalog's rows, most popular first."""
    unlisted_items: Ints
    """The hashes of a version's items that the catalog lacks, most popular first."""


class ItemTable:
    """One row for each of the store's items, deleted ones included. Hold `lock` to use it."""

    def __init__(self, lock: threading.RLock) -> None:
        self.lock = lock
        self.index = HashIndex()
        self._is_deleted = np.zeros(1, np.bool_)  # Has a spare last element, for MISSING.
        self._orders = WeakKeyDictionary[CandidateSource, PopularityOrder]()

    def add_items(self, item_hashes: Ints, is_deleted: Bools | bool) -> RowNumbers:
        rows = self.index.add_keys(item_hashes)
        self._is_deleted = reserve_rows(self._is_deleted, len(self.index) + 1)
        self._is_deleted[rows] = is_deleted
        return rows

    def mark_deleted(self, rows: RowNumbers) -> Bools:
        return self._is_deleted.take(rows)

    def get_popularity_order(self, source: CandidateSource | None) -> PopularityOrder:
        """Items that `source` does not know come last."""
        if source is None:
            order = PopularityOrder(np.empty(0, np.int32), np.empty(0, np.int64))
        elif (cached_order := self._orders.get(source)) is not None:
            order = cached_order
        else:
            rows = self.index.find_rows(source.popular_item_hashes)
            is_listed = rows != MISSING
            order = PopularityOrder(rows[is_listed], source.popular_item_hashes[~is_listed])
        if len(order.rows) < len(self.index):
            is_unordered = np.ones(len(self.index), np.bool_)
            is_unordered[order.rows] = False
            rows = np.concatenate((order.rows, np.flatnonzero(is_unordered)), dtype=np.int32)
            unlisted = order.unlisted_items
            order = PopularityOrder(rows, unlisted[self.index.find_rows(unlisted) == MISSING])
        if source is not None:
            self._orders[source] = order
        return order


class CatalogView(NamedTuple):
    """What one request reads. It stays usable if the catalog is reset or evicts a column."""

    table: ItemTable
    columns: dict[str, FeatureColumn]
    is_complete: bool
    """Whether `table` has every item. It always has the deleted ones."""


class _Scan(NamedTuple):
    pages: Iterator[list[FeatureRecord]]
    columns: dict[str, FeatureColumn]
    required_names: frozenset[str]
    """All features of the request that started the scan."""


class ItemCatalog:
    """Loads a feature's column when a request first names it, then follows the store's changes.

    Columns take at most `max_bytes`; the least recently used are evicted.
    """

    def __init__(self, store: Store, max_bytes: int = MAX_CATALOG_BYTES) -> None:
        self._store, self._max_bytes = store, max_bytes
        self._lock = threading.RLock()
        self.clear()

    @property
    def nbytes(self) -> int:
        scanned_columns = self._scan.columns.values() if self._scan else ()
        return sum(column.nbytes for column in (*self._columns.values(), *scanned_columns))

    def clear(self) -> None:
        with self._lock:
            self._table = ItemTable(self._lock)
            self._revision: int | None = None
            self._changed_items = np.empty(0, np.int64)
            self._columns: dict[str, FeatureColumn] = {}
            self._feature_names: set[str] = set()
            self._oversized_requests: deque[frozenset[str]] = deque(maxlen=64)
            self._is_complete = False
            self._scan: _Scan | None = None

    def load_view(
        self, names: dict[str, str], revision: int, require_all_items: bool = False
    ) -> CatalogView | None:
        """Return a view at least as new as `revision`, or None if another call is needed.

        `names` maps each required feature to the request field that names it, for errors.
        """
        with self._lock:
            deadline = perf_counter() + TIME_SLICE_SECONDS
            if not self._apply_changes(revision, deadline):
                return None
            while True:
                self._check_names(names)
                missing_names = names.keys() - self._columns.keys()
                if not missing_names and (self._is_complete or not require_all_items):
                    break
                if perf_counter() > deadline:
                    return None
                self._scan_page(missing_names, frozenset(names))
            for name in names:
                self._columns[name] = self._columns.pop(name)  # Now the most recently used.
            columns = {name: self._columns[name] for name in names}
            return CatalogView(self._table, columns, self._is_complete)

    def follow_changes(self) -> None:
        """Keep a loaded catalog current while no request reads it, so that it needs no rescan."""
        if self._revision is not None:
            self.load_view({}, self._store.get_revision())

    def _check_names(self, names: dict[str, str]) -> None:
        if any(oversized <= names.keys() for oversized in self._oversized_requests):
            message = f"Indexing {', '.join(names)} would exceed {self._max_bytes / 2**20:.0f} MB"
            raise UserError(message, next(iter(names.values())))
        are_names_known = self._is_complete and len(self._feature_names) < _MAX_FEATURE_NAMES
        for name, field in names.items():
            if column := self._columns.get(name):
                is_unknown = column.member_count == 0
            else:
                is_unknown = are_names_known and name not in self._feature_names
            if is_unknown:
                others = sorted(islice(self._feature_names - {name}, _MAX_LISTED_NAMES))
                message = f"No item has this feature. Items have: {', '.join(others) or 'none'}"
                raise UserError(message, f"{field}.{name}")

    def _apply_changes(self, revision: int, deadline: float) -> bool:
        """Return whether every change up to `revision` has been applied."""
        if self._revision is not None and revision != self._revision:
            latest_revision, changed_items = self._store.list_changed_items(self._revision)
            if changed_items is None:
                self.clear()
            else:
                self._changed_items = np.union1d(self._changed_items, changed_items)
                self._revision = latest_revision
        if self._revision is None:
            latest_revision = self._store.get_revision()
            self._table.add_items(self._store.list_deleted_items(), is_deleted=True)
            self._revision = latest_revision
        if len(self._changed_items) and not (self._is_complete or self._scan):
            is_deleted = self._store.find_deleted_items(self._changed_items)
            is_relevant = is_deleted | (self._table.index.find_rows(self._changed_items) != MISSING)
            self._table.add_items(self._changed_items[is_relevant], is_deleted[is_relevant])
            self._changed_items = self._changed_items[:0]
        for item_hashes, records in read_item_batches(self._store, self._changed_items):
            is_deleted = self._store.find_deleted_items(item_hashes)
            rows = self._table.add_items(item_hashes, is_deleted)
            self._set_features(rows, records, self._columns)
            if self._scan:
                self._set_features(rows, records, self._scan.columns)
            self._changed_items = self._changed_items[len(item_hashes) :]
            self._evict_columns()
            if perf_counter() > deadline:
                break
        return len(self._changed_items) == 0

    def _scan_page(self, missing_names: set[str], required_names: frozenset[str]) -> None:
        """Advance the scan in progress, or start one that loads `missing_names`."""
        columns = {name: FeatureColumn() for name in missing_names}
        # A generator that raises is finished, so the scan is restored only after a success.
        scan = self._scan or _Scan(self._store.scan_items(), columns, required_names)
        self._scan = None
        if (page := next(scan.pages, None)) is None:
            self._columns |= scan.columns
            self._is_complete = True
            return
        self._scan = scan
        rows = self._table.add_items(hash_ids(record.id for record in page), is_deleted=False)
        self._set_features(rows, [record.features for record in page], scan.columns)
        self._evict_columns()

    def _set_features(
        self,
        rows: RowNumbers,
        records: Sequence[dict[str, object]],
        columns: dict[str, FeatureColumn],
    ) -> None:
        if len(self._feature_names) < _MAX_FEATURE_NAMES:
            self._feature_names.update(*records)
        for name, column in columns.items():
            column.set_values(rows, [record.get(name) for record in records])

    def _evict_columns(self) -> None:
        retained_names = self._scan.required_names if self._scan else frozenset()
        while self.nbytes > self._max_bytes:
            if evictable_names := [name for name in self._columns if name not in retained_names]:
                del self._columns[evictable_names[0]]
            else:
                self._oversized_requests.append(retained_names)
                self._scan, retained_names = None, frozenset()
