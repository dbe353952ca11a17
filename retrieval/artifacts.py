"""The retrieval files of a version."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ccformer.features.arrays import Ints
from ccformer.retrieval.arrays import load_array, save_array
from ccformer.retrieval.combiner import Combiner
from ccformer.retrieval.index import RetrievalIndex


class ItemIds(NamedTuple):
    """The catalog's ids as one UTF-8 buffer, which takes a fraction of the memory of a list."""

    text: NDArray[np.uint8]
    offsets: Ints

    @classmethod
    def from_strings(cls, item_ids: Sequence[str]) -> Self:
        encoded = [item_id.encode() for item_id in item_ids]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)]))

    def decode_ids(self, indices: Ints) -> list[str]:
        text, starts, ends = self.text.data, self.offsets[indices], self.offsets[indices + 1]
        spans = zip(starts.tolist(), ends.tolist(), strict=True)
        return [str(text[start:end], "utf-8") for start, end in spans]


class RetrievalArtifacts(NamedTuple):
    retrieval_index: RetrievalIndex
    item_ids: ItemIds
    combiner: Combiner

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Return None for a version without retrieval artifacts."""
        if (combiner := Combiner.load(directory)) is None:
            return None
        item_ids = ItemIds._make(load_array(directory, f"id_{name}") for name in ItemIds._fields)
        return cls(RetrievalIndex.load(directory), item_ids, combiner)

    def save(self, directory: Path) -> None:
        self.retrieval_index.save(directory)
        self.combiner.save(directory)
        for name, array in self.item_ids._asdict().items():
            save_array(directory, f"id_{name}", array)
