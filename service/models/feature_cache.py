"""One version's feature ids for items, users and contexts, cached in the process."""

import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from cachetools import LRUCache
from xxhash import xxh3_128_intdigest

from ccformer.features.arrays import Ints, TableRows
from ccformer.features.group_encoder import GroupEncoder
from ccformer.features.ids import hash_ids
from ccformer.features.spec import Record
from ccformer.service.models.hash_table import HashIndex, reserve_rows
from ccformer.store import Store

MAX_ITEM_CACHE_BYTES = 200 * 2**20
_INDEX_BYTES_PER_ITEM = 32
_MAX_PRELOADED_ITEMS = 200_000
_READ_BATCH_SIZE = 128
_MAX_CACHED_ENTITIES = 20_000


def read_item_batches(
    store: Store, item_hashes: Ints
) -> Iterator[tuple[Ints, list[dict[str, Any]]]]:
    """Yield hashes and features in batches, so that large records are not all in memory at once."""
    for start in range(0, len(item_hashes), _READ_BATCH_SIZE):
        batch = item_hashes[start : start + _READ_BATCH_SIZE]
        yield batch, [record.features if record else {} for record in store.get_items(batch)]


class ItemFeatureCache:
    """Filled from the store on demand. A changed item is invalidated before the next lookup.

    When it reaches `max_bytes`, it evicts the older half of its items.
    """

    def __init__(
        self, store: Store, encoder: GroupEncoder, max_bytes: int = MAX_ITEM_CACHE_BYTES
    ) -> None:
        self._store, self._encoder = store, encoder
        self._has_features = bool(encoder.group.features)
        # The arrays grow by a quarter at a time.
        self._capacity = max_bytes * 4 // 5 // (4 * encoder.column_count + _INDEX_BYTES_PER_ITEM)
        self._revision = store.get_revision()
        self._generation = 0
        self._lock = threading.RLock()
        self.clear()

    def __len__(self) -> int:
        return len(self._index)

    def clear(self) -> None:
        with self._lock:
            self._generation += 1
            self._index = HashIndex()
            # Both arrays have a spare last row, which MISSING indexes.
            self._feature_ids = np.zeros((1, self._encoder.column_count), np.int32)
            self._is_valid = np.zeros(1, np.bool_)

    def preload_items(self, throttle: bool) -> None:
        """Call before the first lookup. `throttle` leaves 80% of the core to requests."""
        if not self._has_features:
            return
        for page in self._store.scan_items():
            for start in range(0, len(page), _READ_BATCH_SIZE):
                if len(self) + _READ_BATCH_SIZE > min(_MAX_PRELOADED_ITEMS, self._capacity):
                    return
                start_time = time.thread_time()
                item_ids, records = zip(*page[start : start + _READ_BATCH_SIZE], strict=True)
                item_hashes = hash_ids(item_ids)
                self._insert_items(item_hashes, self._encoder.encode(item_hashes, records))
                if throttle:
                    time.sleep(4 * (time.thread_time() - start_time))

    def get_feature_ids(self, item_hashes: Ints, revision: int) -> TableRows:
        """Return [items, columns], at least as new as the store's `revision`."""
        with self._lock:
            if revision != self._revision and self._has_features:
                self._invalidate_changed_items()
            rows = self._index.find_rows(item_hashes)
            feature_ids, is_valid = self._feature_ids.take(rows, axis=0), self._is_valid.take(rows)
            generation = self._generation
        if not is_valid.all():
            missing_items, inverse = np.unique(item_hashes[~is_valid], return_inverse=True)
            feature_ids[~is_valid] = self._fetch_items(missing_items, generation)[inverse]
        return feature_ids

    def _invalidate_changed_items(self) -> None:
        self._revision, changed_items = self._store.list_changed_items(self._revision)
        if changed_items is None:
            self.clear()
        elif len(changed_items):
            self._generation += 1
            self._is_valid[self._index.find_rows(changed_items)] = False

    def _fetch_items(self, item_hashes: Ints, generation: int) -> TableRows:
        if self._has_features:
            batches = read_item_batches(self._store, item_hashes)
            feature_ids = np.concatenate([self._encoder.encode(*batch) for batch in batches])
        else:
            feature_ids = self._encoder.encode(item_hashes, [{}] * len(item_hashes))
        with self._lock:
            # After an invalidation by another thread, these records may already be stale.
            if generation == self._generation:
                max_count = self._capacity // 2
                self._insert_items(item_hashes[:max_count], feature_ids[:max_count])
        return feature_ids

    def _insert_items(self, item_hashes: Ints, feature_ids: TableRows) -> None:
        if len(self) + len(item_hashes) > self._capacity:
            retained = np.flatnonzero(self._is_valid)[-(self._capacity // 2) :]
            entries = self._index.keys[retained], self._feature_ids[retained]
            self.clear()
            self._insert_items(*entries)
        rows = self._index.add_keys(item_hashes)
        self._feature_ids = reserve_rows(self._feature_ids, len(self) + 1)
        self._is_valid = reserve_rows(self._is_valid, len(self) + 1)
        self._feature_ids[rows], self._is_valid[rows] = feature_ids, True


class EntityFeatureCache:
    """Feature ids of single users or contexts. The key includes the content, so none is stale."""

    def __init__(self, encoder: GroupEncoder) -> None:
        self._encoder = encoder
        self._feature_names = encoder.field_names[1:]
        self._entries = LRUCache[tuple[int, int], TableRows](_MAX_CACHED_ENTITIES)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get_feature_ids(self, id_hash: int, features: Record) -> TableRows:
        """Return [1, columns]."""
        content = repr([*map(features.get, self._feature_names)]).encode()
        key = id_hash, xxh3_128_intdigest(content)
        with self._lock:
            feature_ids = self._entries.get(key)
        if feature_ids is None:
            feature_ids = self._encoder.encode(np.array([id_hash]), [features])
            with self._lock:
                self._entries[key] = feature_ids
        return feature_ids

    def evict_entities(self, id_hashes: Ints) -> None:
        with self._lock:
            keys = list(self._entries)
            is_evicted = np.isin(np.array([id_hash for id_hash, _ in keys], np.int64), id_hashes)
            for index in np.flatnonzero(is_evicted).tolist():
                del self._entries[keys[index]]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
