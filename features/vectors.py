"""Maps dense vectors, given or derived from text, to discrete codes that index embedding rows."""

import base64
import io
from itertools import accumulate, pairwise
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from ccformer.features.arrays import Array, Ints


def _decode_array(value: object) -> Array:
    if isinstance(value, str):
        value = np.load(io.BytesIO(base64.b64decode(value)), allow_pickle=False)
    return np.asarray(value)


def _encode_array(array: Array) -> str:
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


_StoredArray = Annotated[Any, PlainValidator(_decode_array), PlainSerializer(_encode_array)]


class _ArrayModel(BaseModel):
    """Its arrays are stored in JSON as base64 .npy files."""

    model_config = ConfigDict(frozen=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


class VectorQuantizer(_ArrayModel):
    """Residual quantization: each stage encodes what the earlier ones have left."""

    mean: _StoredArray
    """[length]"""
    projection: _StoredArray
    """[length, components]: principal components, scaled to a mean squared norm of 1."""
    centroids: _StoredArray
    """[stages, centroids, components]"""

    @property
    def length(self) -> int:
        return len(self.mean)

    def project_vectors(self, vectors: Array) -> Array:
        projected: Array = (vectors.astype(np.float64) - self.mean) @ self.projection
        return projected

    def assign_codes(self, projected: Array) -> Ints:
        """Return [vectors, stages] indices into the centroids of all stages, concatenated."""
        codes = np.empty((len(projected), len(self.centroids)), np.int64)
        for stage, centroids in enumerate(self.centroids):
            nearest = find_nearest_centroids(projected, centroids)
            projected = projected - centroids[nearest]
            codes[:, stage] = stage * len(centroids) + nearest
        return codes


class WordVectors(_ArrayModel):
    """Latent semantic analysis of the training texts."""

    hashes: _StoredArray
    """[words], sorted"""
    vectors: _StoredArray
    """[words, components]"""

    def embed_texts(self, word_hashes: Ints) -> Array:
        """Sum the vectors of each row of [texts, words]. Other hashes contribute 0."""
        indices = self.hashes.searchsorted(word_hashes).clip(max=len(self.hashes) - 1)
        is_known = self.hashes[indices] == word_hashes
        sums = np.zeros((len(word_hashes), self.vectors.shape[1]))
        for column in np.flatnonzero(is_known.any(0)):
            sums += self.vectors[indices[:, column]] * is_known[:, column, None]
        return sums


class TopicModel(_ArrayModel):
    """Independent clusterings of content by direction, from coarse to fine.

    A user's history has enough events per topic to estimate a taste, unlike per word or per code.
    """

    sizes: tuple[int, ...]
    centroids: _StoredArray
    """[sum of sizes, components]"""

    def assign_topics(self, vectors: Array) -> Ints:
        """Return [vectors, clusterings] indices into `centroids`."""
        directions = normalize_vectors(vectors)
        topics = [
            start + find_nearest_centroids(directions, self.centroids[start:end])
            for start, end in pairwise(accumulate(self.sizes, initial=0))
        ]
        return np.column_stack(topics)


def normalize_vectors(vectors: Array) -> Array:
    directions: Array = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
    return directions


def find_nearest_centroids(vectors: Array, centroids: Array) -> Ints:
    centroids = centroids.astype(np.float64)
    distances = (centroids**2).sum(1) - 2 * vectors @ centroids.T
    # The first of near ties wins, so that rounding in a batched product cannot change a code.
    nearest: Ints = (distances <= distances.min(1, keepdims=True) + 1e-9).argmax(1)
    return nearest
