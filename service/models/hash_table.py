"""A hash table from id hashes to dense row numbers, read and written an array at a time."""

import secrets

import numpy as np
from numpy.typing import NDArray

from ccformer.features.arrays import Array, Ints
from ccformer.features.jit import INT, compile_kernel, declare_input, declare_output, inline_kernel

RowNumbers = NDArray[np.int32]

MISSING = -1
_MIN_BUCKET_COUNT = 1024
# Random, so that a caller cannot choose ids that fall into one probe sequence.
_MULTIPLIER = secrets.randbits(63) | 1

_TABLE_TYPES = declare_output(np.int32), declare_output(np.int64), INT
_BATCH_TYPES = declare_input(np.int64), declare_output(np.int32)


class HashIndex:
    """Numbers distinct keys 0, 1, 2, ... in insertion order. Not thread-safe.

    It uses linear probing at a load factor of at most 0.5, and 16 to 32 bytes per key.
    """

    def __init__(self) -> None:
        self._buckets = np.full(_MIN_BUCKET_COUNT, MISSING, np.int32)
        self._keys = np.zeros(1, np.int64)  # Never empty, because `_find_rows` reads row 0.
        self._key_count = 0

    def __len__(self) -> int:
        return self._key_count

    @property
    def keys(self) -> Ints:
        """The key of each row."""
        return self._keys[: self._key_count]

    def find_rows(self, keys: Ints) -> RowNumbers:
        """Return each key's row, or MISSING."""
        rows = np.empty(len(keys), np.int32)
        _find_rows(self._buckets, self._keys, _MULTIPLIER, np.ascontiguousarray(keys), rows)
        return rows

    def add_keys(self, keys: Ints) -> RowNumbers:
        """Return each key's row, after appending the keys that are new."""
        max_key_count = self._key_count + len(keys)
        self._keys = reserve_rows(self._keys, max_key_count)
        if 2 * max_key_count > len(self._buckets):
            self._buckets = np.full(2 ** (2 * max_key_count).bit_length(), MISSING, np.int32)
            existing_keys, self._key_count = self.keys, 0
            self._insert_keys(existing_keys)
        return self._insert_keys(keys)

    def _insert_keys(self, keys: Ints) -> RowNumbers:
        rows = np.empty(len(keys), np.int32)
        self._key_count = _insert_keys(
            self._buckets,
            self._keys,
            _MULTIPLIER,
            np.ascontiguousarray(keys),
            rows,
            self._key_count,
        )
        return rows


def reserve_rows(array: Array, row_count: int) -> Array:
    """Return `array`, or a zero-padded copy if it has fewer than `row_count` rows."""
    if row_count <= len(array):
        return array
    resized = np.zeros((max(row_count, len(array) * 5 // 4), *array.shape[1:]), array.dtype)
    resized[: len(array)] = array
    return resized


@inline_kernel
def _get_first_bucket(buckets: RowNumbers, multiplier: int, key: int) -> int:
    return ((key ^ key >> 32) * multiplier) >> 32 & (len(buckets) - 1)


@inline_kernel
def _find_bucket(buckets: RowNumbers, row_keys: Ints, multiplier: int, key: int) -> int:
    """Return the bucket that holds `key`, or the empty one where it belongs."""
    bucket = _get_first_bucket(buckets, multiplier, key)
    while buckets[bucket] != MISSING and row_keys[buckets[bucket]] != key:
        bucket = (bucket + 1) & (len(buckets) - 1)
    return bucket


@compile_kernel(*_TABLE_TYPES, *_BATCH_TYPES)
def _find_rows(
    buckets: RowNumbers, row_keys: Ints, multiplier: int, keys: Ints, rows: RowNumbers
) -> None:
    # The first two loops have no unpredictable branch, so the CPU overlaps their cache misses.
    for index in range(len(keys)):
        rows[index] = buckets[_get_first_bucket(buckets, multiplier, keys[index])]
    for index in range(len(keys)):
        is_match = row_keys[max(rows[index], 0)] == keys[index]
        rows[index] = (rows[index] + 1) * is_match - 1
    for index in range(len(keys)):
        if rows[index] == MISSING:
            rows[index] = buckets[_find_bucket(buckets, row_keys, multiplier, keys[index])]


@compile_kernel(*_TABLE_TYPES, *_BATCH_TYPES, INT)
def _insert_keys(
    buckets: RowNumbers, row_keys: Ints, multiplier: int, keys: Ints, rows: RowNumbers, count: int
) -> int:
    for index in range(len(keys)):
        bucket = _find_bucket(buckets, row_keys, multiplier, keys[index])
        if buckets[bucket] == MISSING:
            buckets[bucket], row_keys[count] = count, keys[index]
            count += 1
        rows[index] = buckets[bucket]
    return count
