"""Encoded histories, cached so that a user's next request encodes only the new events."""

import threading
from collections.abc import Callable, Collection

import numpy as np
from cachetools import LRUCache

from ccformer.features.arrays import Ints
from ccformer.runtime.executor import HistoryState
from ccformer.service.models.loaded_model import ModelKey

_ENTRY_OVERHEAD_BYTES = 4096  # The Python objects around a state's arrays.

_CacheKey = tuple[ModelKey, int]


class HistoryCache:
    """An LRU cache of at most `max_bytes`, keyed by model version and user hash.

    A stale entry is harmless: the executor reuses only the prefix that equals the new history.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.generation = 0
        """Incremented by every eviction other than for space."""
        self._entries = LRUCache[_CacheKey, HistoryState](max_bytes, _get_entry_bytes)
        self._model_keys: frozenset[ModelKey] = frozenset()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def nbytes(self) -> int:
        return int(self._entries.currsize)

    def pop_state(self, model_key: ModelKey, user_hash: int) -> HistoryState | None:
        """Remove and return the entry, so that the caller may extend it in place."""
        with self._lock:
            return self._entries.pop((model_key, user_hash), None)

    def put_state(
        self, model_key: ModelKey, user_hash: int, state: HistoryState, generation: int
    ) -> None:
        """Cache `state`. `generation` must have been read before the user was read from the store.

        A state from an earlier generation is discarded, since its user may have been erased.
        """
        with self._lock:
            if (
                generation == self.generation
                and model_key in self._model_keys
                and _get_entry_bytes(state) <= self.max_bytes
            ):
                self._entries[model_key, user_hash] = state

    def evict_users(self, user_hashes: Ints) -> None:
        with self._lock:
            self.generation += 1
            cached = np.array([user_hash for _, user_hash in self._entries], np.int64)
            evicted = set(cached[np.isin(cached, user_hashes)].tolist())
            self._evict_matching(lambda key: key[1] in evicted)

    def retain_models(self, model_keys: Collection[ModelKey]) -> None:
        """Accept entries for `model_keys` only, and evict all others."""
        with self._lock:
            previous_keys, self._model_keys = self._model_keys, frozenset(model_keys)
            if previous_keys - self._model_keys:
                self._evict_matching(lambda key: key[0] not in self._model_keys)

    def clear(self) -> None:
        with self._lock:
            self.generation += 1
            self._entries.clear()

    def _evict_matching(self, predicate: Callable[[_CacheKey], bool]) -> None:
        for key in list(filter(predicate, self._entries)):
            del self._entries[key]


def _get_entry_bytes(state: HistoryState) -> int:
    return state.nbytes + _ENTRY_OVERHEAD_BYTES
