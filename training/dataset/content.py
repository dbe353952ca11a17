"""Fits the models of features/vectors.py to a sample of the training items."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ccformer.features.arrays import Array, Floats
from ccformer.features.ids import hash_ids
from ccformer.features.vectors import (
    TopicModel,
    VectorQuantizer,
    WordVectors,
    find_nearest_centroids,
    normalize_vectors,
)

MAX_SAMPLE_VECTORS = 5000
MAX_COMPONENTS = 32
STAGE_COUNT = 8
MAX_CENTROIDS = 64
TOPIC_COUNTS = (6, 12, 24)
MIN_WORD_RECORDS = 2
"""A word of a single item would only duplicate its id."""
MAX_WORD_FRACTION = 0.6
"""Words in more records than this are stop words."""
_MAX_TOPIC_WORDS = 8192
_VECTORS_PER_CENTROID = 8
_ITERATIONS = 10
_TOPIC_RESTARTS = 4


def fit_quantizer(vectors: Floats) -> VectorQuantizer | None:
    """Return None if `vectors` are all equal, since the feature then carries no information."""
    if len(vectors) < 2 or (vectors == vectors[0]).all():
        return None
    mean = vectors.mean(0, dtype=np.float64)
    centered = vectors - mean
    components = _compute_components(torch.from_numpy(centered))
    components /= np.sqrt(((centered @ components) ** 2).sum(1).mean())
    residuals, rng, stages = centered @ components, np.random.default_rng(0), []
    centroid_count = int(np.clip(len(vectors) // _VECTORS_PER_CENTROID, 2, MAX_CENTROIDS))
    for _ in range(min(STAGE_COUNT, components.shape[1])):
        stages.append(centroids := _run_k_means(residuals, centroid_count, rng)[1])
        residuals -= centroids[find_nearest_centroids(residuals, centroids)]
    return VectorQuantizer(
        mean=mean, projection=components.astype(np.float32), centroids=np.array(stages, np.float32)
    )


def fit_word_vectors(texts: Sequence[Sequence[str]]) -> WordVectors | None:
    """Factorize the TF-IDF matrix of `texts`. Return None if they share too few words."""
    counts = Counter(word for words in texts for word in words)
    max_count = MAX_WORD_FRACTION * len(texts)
    shared = [
        word for word, count in counts.most_common() if MIN_WORD_RECORDS <= count <= max_count
    ]
    columns = {word: column for column, word in enumerate(shared[:_MAX_TOPIC_WORDS])}
    if len(columns) <= MAX_COMPONENTS:
        return None
    pairs = [(row, columns[w]) for row, words in enumerate(texts) for w in words if w in columns]
    rows, word_indices = indices = np.array(pairs).T
    idf = np.log(len(texts) / np.array([counts[word] for word in columns]))
    weights = idf[word_indices] / np.sqrt(np.bincount(rows, idf[word_indices] ** 2))[rows]
    shape = len(texts), len(columns)
    matrix = torch.sparse_coo_tensor(torch.tensor(indices), weights, shape, check_invariants=True)
    vectors = idf[:, None] * _compute_components(matrix)
    order = (hashes := hash_ids(columns)).argsort()
    return WordVectors(hashes=hashes[order], vectors=vectors[order].astype(np.float16))


def fit_topics(vectors: Array) -> TopicModel | None:
    """Return None if there are too few nonzero `vectors`."""
    directions = normalize_vectors(vectors[vectors.any(1)])
    sizes = tuple(size for size in TOPIC_COUNTS if size * _VECTORS_PER_CENTROID <= len(directions))
    if not sizes:
        return None
    rng, clusterings = np.random.default_rng(0), []
    for size in sizes:
        runs = (_run_k_means(directions, size, rng) for _ in range(_TOPIC_RESTARTS))
        clusterings.append(min(runs, key=lambda run: run[0])[1])
    return TopicModel(sizes=sizes, centroids=np.concatenate(clusterings, dtype=np.float32))


def _compute_components(matrix: Tensor) -> Array:
    """Return the leading right singular vectors, as columns."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, _, components = torch.svd_lowrank(matrix, min(MAX_COMPONENTS, *matrix.shape), niter=8)
    return np.array(components.numpy())


def _run_k_means(
    vectors: Array, centroid_count: int, rng: np.random.Generator
) -> tuple[float, Array]:
    """Return the squared error and the centroids."""
    centroids: Array = rng.choice(vectors, centroid_count, replace=False)
    for _ in range(_ITERATIONS):
        membership = np.eye(centroid_count)[find_nearest_centroids(vectors, centroids)]
        sizes = membership.sum(0)[:, None]
        centroids = np.where(sizes > 0, membership.T @ vectors / sizes.clip(1), centroids)
    return float(((vectors - membership @ centroids) ** 2).sum()), centroids
