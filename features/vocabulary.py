"""The tokens that training saw, and the embedding table row of each."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from ccformer.common.shared_arrays import load_array
from ccformer.features.arrays import Bools, Ints, TableRows

UNSEEN = -1
POOLED = -2
"""Seen in training, but without a dedicated row: double hashing selects two shared rows."""


@dataclass(frozen=True)
class Vocabulary:
    keys: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """Sorted."""
    rows: TableRows = field(default_factory=lambda: np.zeros(0, np.int32))

    def lookup_rows(self, keys: Ints) -> TableRows:
        if len(self.keys) == 0:
            return np.full(keys.shape, UNSEEN, np.int32)
        indices = self.keys.searchsorted(keys)
        is_present = self.keys.take(indices, mode="clip") == keys
        return np.where(is_present, self.rows.take(indices, mode="clip"), np.int32(UNSEEN))

    def add_keys(self, keys: Ints, pooled: Bools, first_row: int) -> Self:
        """Return a copy in which new keys have rows from `first_row` on. Other rows are stable."""
        keys, first_indices = np.unique(keys, return_index=True)
        is_new = self.lookup_rows(keys) == UNSEEN
        is_dedicated = ~pooled[first_indices[is_new]]
        rows = np.where(is_dedicated, first_row - 1 + np.cumsum(is_dedicated), POOLED)
        indices = self.keys.searchsorted(keys[is_new])
        return type(self)(
            np.insert(self.keys, indices, keys[is_new]), np.insert(self.rows, indices, rows)
        )

    def save(self, directory: Path) -> None:
        np.save(directory / "vocabulary_keys.npy", self.keys)
        np.save(directory / "vocabulary_rows.npy", self.rows)

    @classmethod
    def load(cls, directory: Path) -> Self:
        keys, rows = (directory / f"vocabulary_{name}.npy" for name in ("keys", "rows"))
        return cls(load_array(keys), load_array(rows))
