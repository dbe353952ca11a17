"""Ids are strings in files and the API. Internally they are stable 64-bit hashes."""

from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_64_intdigest

from ccformer.features.arrays import Ints

NO_ID = 0
"""Replaces the hash of an absent id: no request, or an anonymous or erased user."""


def hash_id(text: str) -> int:
    """Signed, because SQLite and torch have no unsigned 64-bit integer."""
    return (xxh3_64_intdigest(text.encode()) ^ 2**63) - 2**63


def hash_ids(texts: Iterable[str]) -> Ints:
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, texts)), np.uint64).view(np.int64)
