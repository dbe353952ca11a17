"""The vocabulary and the initial embeddings of its rows, from training events alone."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ccformer.data.preparation.prepared_log import EntityTable, FeatureTable, PreparedLog
from ccformer.features.arrays import Array, Bools, Ints
from ccformer.features.encoder import Encoder
from ccformer.features.group_encoder import GroupEncoder
from ccformer.features.ids import NO_ID
from ccformer.training.dataset.content import MAX_WORD_FRACTION, MIN_WORD_RECORDS
from ccformer.training.dataset.feature_spec import count_dedicated_ids
from ccformer.training.dataset.statistics import EventStatistics
from ccformer.training.dataset.timeline import Timeline

_CONTENT_STD = 0.16
"""Items with the same content start with similar embeddings, whatever their ids."""
_MIN_SHARED_ITEMS = 10
_CHUNK_RECORDS = 100_000
_CHUNK_VALUES = 2_000_000


def extend_vocabulary(encoder: Encoder, timeline: Timeline, statistics: EventStatistics) -> Encoder:
    """Return `encoder` extended by the ids and feature values of the events in `statistics`."""
    log = timeline.log
    keys: list[Ints] = []
    pooled: list[Bools] = []
    for group, entities, counts in (
        (encoder.item, log.items, statistics.item_counts),
        (encoder.user, log.users, statistics.user_counts),
    ):
        ids = entities.hashes[_sort_by_frequency(counts)]
        ids = ids[ids != NO_ID]
        dedicated_count = count_dedicated_ids(len(ids)) if group.group.pool_rows else len(ids)
        keys.append(group.get_id_keys(ids))
        pooled.append(np.arange(len(ids)) >= dedicated_count)

    main_versions = _select_main_versions(log, statistics)
    other_versions = np.setdiff1d(np.flatnonzero(statistics.item_version_counts), main_versions)
    for group, table, indices, has_words in (
        (encoder.item, log.item_versions, np.sort(main_versions), True),
        (encoder.item, log.item_versions, other_versions, False),  # A word counts once per item.
        (encoder.user, log.users, np.flatnonzero(statistics.user_counts), True),
        (encoder.context, log.contexts, np.flatnonzero(statistics.context_counts), True),
    ):
        for feature_keys in _collect_feature_keys(group, table, indices, has_words):
            keys.append(feature_keys)
            pooled.append(np.zeros(len(feature_keys), np.bool_))
    return encoder.extend_vocabulary(np.concatenate(keys), np.concatenate(pooled))


def build_initial_rows(
    encoder: Encoder, timeline: Timeline, statistics: EventStatistics, width: int
) -> tuple[Tensor, Tensor]:
    """Return the rows that describe content, and initial vectors that are larger than an id's.

    Categories and words get random vectors. The rows of a vector feature sum to a rotation of its
    principal components, and the topics of a text to that of its position in the latent space. So
    similar content has similar embeddings before any training.
    """
    group, versions = encoder.item, _select_main_versions(timeline.log, statistics)
    tokens = next(tokenize_in_chunks(group, timeline.log.item_versions, versions))
    feature_ids = group.lookup_feature_ids(tokens)
    all_rows: list[Array] = [np.zeros(0, np.int64)]
    vectors = [torch.zeros(0, width)]
    for feature, first in group.list_feature_columns():
        if feature.kind in ("category", "list", "words"):
            rows, counts = np.unique(feature_ids[:, first:][:, : feature.slots], return_counts=True)
            excluded_rows = [group.unknown_rows[first], *group.lookup_bin_rows(feature)]
            is_valid, std = (rows > 0) & ~np.isin(rows, excluded_rows), _CONTENT_STD
            if feature.kind == "words":
                std /= math.sqrt(max(1, counts[is_valid].sum() / len(feature_ids)))
            else:
                is_valid &= counts >= _MIN_SHARED_ITEMS
            all_rows.append(rows[is_valid])
            vectors.append(std * torch.randn(int(is_valid.sum()), width))
    for group in (encoder.item, encoder.user, encoder.context):
        for feature in group.group.features:
            if feature.quantizer:
                centroids = torch.tensor(feature.quantizer.centroids).flatten(0, 1)
                all_rows.append(group.lookup_bin_rows(feature)[feature.topic_count :])
            elif feature.topics:
                centroids = torch.tensor(feature.topics.centroids)
                centroids -= centroids.mean(0)
                centroids /= centroids.norm(dim=1).mean().clamp(min=1e-6) * len(
                    feature.topics.sizes
                )
                all_rows.append(group.lookup_bin_rows(feature))
            else:
                continue
            rotation = torch.nn.init.orthogonal_(torch.empty(centroids.shape[1], width))
            vectors.append(_CONTENT_STD * math.sqrt(max(rotation.shape)) * centroids @ rotation)
    return torch.from_numpy(np.concatenate(all_rows)), torch.cat(vectors)


def tokenize_in_chunks(group: GroupEncoder, table: FeatureTable, indices: Ints) -> Iterator[Ints]:
    """Yield the tokens of the items, users or contexts at `indices`, with bounded memory."""
    features = group.group.features
    value_count = sum(f.quantizer.length if f.quantizer else f.token_count for f in features)
    size = min(_CHUNK_RECORDS, max(1, _CHUNK_VALUES // max(1, value_count)))
    for start in range(0, len(indices), size):
        chunk = indices[start : start + size]
        ids = table.hashes[chunk] if isinstance(table, EntityTable) else np.full(len(chunk), NO_ID)
        yield group.tokenize(ids, table.get_records(chunk) if features else [])


def _sort_by_frequency(counts: Ints) -> Ints:
    """Return the indices of the nonzero `counts`, highest count first."""
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]


def _select_main_versions(log: PreparedLog, statistics: EventStatistics) -> Ints:
    """Return each seen item's version with the most events, highest count first."""
    versions = _sort_by_frequency(statistics.item_version_counts)
    _, firsts = np.unique(log.item_versions.hashes[versions], return_index=True)
    return versions[np.sort(firsts)]


def _collect_feature_keys(
    group: GroupEncoder, table: FeatureTable, indices: Ints, has_words: bool
) -> list[Ints]:
    """Return the distinct keys of each feature, without the words that are too rare or common."""
    chunks = [
        [np.unique(keys, return_counts=True) for keys in group.list_feature_keys(tokens)]
        for tokens in tokenize_in_chunks(group, table, indices)
    ]
    feature_keys = []
    for feature, feature_chunks in zip(
        group.group.features, zip(*chunks, strict=True), strict=False
    ):
        chunk_keys, chunk_counts = map(np.concatenate, zip(*feature_chunks, strict=True))
        keys, inverse = np.unique(chunk_keys, return_inverse=True)
        if feature.kind == "words":
            counts = np.bincount(inverse, chunk_counts)
            keys = keys[
                has_words
                & (counts >= MIN_WORD_RECORDS)
                & (counts <= MAX_WORD_FRACTION * len(indices))
            ]
        feature_keys += [keys, group.list_bin_keys(feature)]
    return feature_keys
