"""Item embeddings and nearest-neighbor search: exact for small catalogs, Faiss for large ones."""

import math
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ccformer.features.arrays import Array, Floats, Ints, TableRows
from ccformer.retrieval.arrays import load_array, save_array, select_top
from ccformer.runtime.artifacts.embedding_table import Int8Table

MAX_EXACT_ITEMS = 20_000

_FAISS_FILE = "retrieval_vectors.faiss"
_INT8_SCALE = 127
_ITEM_BATCH_SIZE = 8_192
_TRAINING_VECTORS_PER_LIST = 40
_PROBED_LISTS = 4


class ItemVectors:
    """Centered unit vectors in INT8, so that a dot product is a cosine similarity."""

    def __init__(
        self, values: NDArray[np.int8], center: Floats, searchable: Ints, ann_index: Any = None
    ) -> None:
        self.values, self.center = values, center
        self._searchable, self._ann_index = searchable, ann_index
        self._exact_vectors = self.get_vectors(searchable)

    @classmethod
    def build(cls, table: Int8Table, embedding_indices: TableRows, searchable: Ints) -> Self:
        """Embed every item. Only the `searchable` catalog indices are returned by searches."""
        sample = embedding_indices[:: len(embedding_indices) // _ITEM_BATCH_SIZE + 1]
        center = table.dequantize_rows(sample).sum(axis=1).mean(axis=0)
        values = np.empty((len(embedding_indices), len(center)), np.int8)
        for start in range(0, len(values), _ITEM_BATCH_SIZE):
            batch = slice(start, start + _ITEM_BATCH_SIZE)
            values[batch] = np.rint(
                _INT8_SCALE * embed_items(table, embedding_indices[batch], center)
            )
        if len(searchable) <= MAX_EXACT_ITEMS:
            return cls(values, center, searchable)
        return cls(values, center, searchable[:0], _build_ann_index(values, searchable))

    @classmethod
    def load(cls, directory: Path) -> Self:
        arrays = (load_array(directory, f"vector_{n}") for n in ("values", "center", "searchable"))
        values, center, searchable = arrays
        if not (directory / _FAISS_FILE).exists():
            return cls(values, center, searchable)
        import faiss

        return cls(values, center, searchable, faiss.read_index(str(directory / _FAISS_FILE)))

    def save(self, directory: Path) -> None:
        save_array(directory, "vector_values", self.values)
        save_array(directory, "vector_center", self.center)
        save_array(directory, "vector_searchable", self._searchable)
        if self._ann_index is not None:
            import faiss

            # Written from Python, so that a full disk raises OSError.
            (directory / _FAISS_FILE).write_bytes(faiss.serialize_index(self._ann_index).data)

    def get_vectors(self, indices: Array) -> Floats:
        return np.multiply(self.values.take(indices, axis=0), 1 / _INT8_SCALE, dtype=np.float32)

    def search_neighbors(self, query: Floats, count: int) -> Ints:
        """Return up to `count` catalog indices, most similar first."""
        if self._ann_index is None:
            return self._searchable[select_top(self._exact_vectors @ query, count)]
        indices: Ints = self._ann_index.search(query[None], count)[1][0]
        return indices[indices >= 0]


def embed_items(table: Int8Table, embedding_indices: TableRows, center: Floats) -> Floats:
    """Sum each item's id and feature embeddings, as the model does, then center and normalize."""
    vectors = table.dequantize_rows(embedding_indices).sum(axis=1) - center
    normalized: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
    return normalized


def _build_ann_index(values: NDArray[np.int8], searchable: Ints) -> Any:
    """An inverted file over 8-bit codes: it builds in seconds where a graph takes minutes."""
    import faiss

    list_count = math.isqrt(len(searchable))
    description = f"IVF{list_count},SQ8"
    index: Any = faiss.index_factory(values.shape[1], description, faiss.METRIC_INNER_PRODUCT)
    index.nprobe = _PROBED_LISTS
    # Catalog indices follow the id hashes, so a prefix is a random sample.
    index.train(values[searchable[: list_count * _TRAINING_VECTORS_PER_LIST]].astype(np.float32))
    for start in range(0, len(searchable), _ITEM_BATCH_SIZE):
        indices = searchable[start : start + _ITEM_BATCH_SIZE]
        index.add_with_ids(values[indices].astype(np.float32), indices)
    return index
