"""Derives a new model's FeatureSpec from the training events."""

from collections import Counter
from functools import partial

import numpy as np

from ccformer.common.time_utils import MINUTE
from ccformer.data.preparation.prepared_log import FeatureTable
from ccformer.features.arrays import Array, Ints
from ccformer.features.counters import MAX_CROSS_COLUMNS
from ccformer.features.history import HistoryRule
from ccformer.features.ids import hash_ids
from ccformer.features.spec import (
    MAX_COUNTED_ACTIONS,
    VALUE_FORMAT,
    CounterSpec,
    Feature,
    FeatureGroup,
    FeatureKind,
    FeatureSpec,
    parse_feature,
)
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.content import (
    MAX_SAMPLE_VECTORS,
    fit_quantizer,
    fit_topics,
    fit_word_vectors,
)
from ccformer.training.dataset.statistics import EventStatistics
from ccformer.training.dataset.timeline import Period, Timeline

MAX_BINS = 32
MAX_LIST_COLUMNS = 8
MAX_WORD_COLUMNS = 10
MAX_CROSS_FEATURES = 4
HASHING_DIVISOR = 8
"""In a large id set, one id in this many has a dedicated row, and the rest share as many rows."""
_SAMPLE_EVENTS = 30_000


def build_feature_spec(
    timeline: Timeline, period: Period, statistics: EventStatistics, config: TrainingConfig
) -> FeatureSpec:
    log, spans = timeline.log, timeline.find_spans(period)
    capped_counts = spans.get_capped_counts()
    # Rounding the cumulative sum also samples users who have only a few events.
    fraction = min(1, _SAMPLE_EVENTS / capped_counts.sum())
    totals = (np.cumsum(capped_counts) * fraction).astype(np.int64)
    sample = timeline.all_targets[spans.sample_indices(np.diff(totals, prepend=0))]

    sample["item"] = log.find_item_versions(sample["item"], sample["cut"])
    leaks = {(leak.group, leak.name) for leak in timeline.feature_leaks}

    def build_group(group: str, table: FeatureTable, id_count: int) -> FeatureGroup:
        features = (
            _build_feature(table, name, kind, sample[group], sample["cut"])
            for name, kind in table.kinds.items()
            if (group, name) not in leaks
        )
        pool_rows = count_dedicated_ids(id_count) if id_count > config.hash_above else 0
        return FeatureGroup(features=tuple(filter(None, features)), pool_rows=pool_rows)

    model_config = config.build_model_config()
    item = build_group("item", log.item_versions, int(np.count_nonzero(statistics.item_counts)))
    return FeatureSpec(
        history=HistoryRule(
            model_config.history, tuple(statistics.action_counts), not timeline.needs_negatives
        ),
        item=item,
        user=build_group("user", log.users, int(np.count_nonzero(statistics.user_counts))),
        context=build_group("context", log.contexts, 0),
        counters=(
            _build_counter_spec(timeline, statistics, item, sample["item"])
            if model_config.live_counters
            else None
        ),
    )


def count_dedicated_ids(id_count: int) -> int:
    return -(-id_count // HASHING_DIVISOR)


def _build_counter_spec(
    timeline: Timeline, statistics: EventStatistics, item: FeatureGroup, sampled_versions: Ints
) -> CounterSpec:
    counts = statistics.action_counts
    by_priority = dict.fromkeys([*timeline.tasks, *sorted(counts, key=lambda name: -counts[name])])
    actions = tuple(name for name in by_priority if name in counts)[:MAX_COUNTED_ACTIONS]
    event_count = int(statistics.item_counts.sum())
    _, firsts = np.unique(timeline.log.item_versions.hashes[sampled_versions], return_index=True)
    versions = sampled_versions[firsts]

    def rank_feature(feature: Feature) -> tuple[bool, int]:
        """Order by type. A nearly constant or nearly unique value duplicates other counters."""
        is_redundant = False
        if feature.kind in ("category", "number"):
            values = Counter(timeline.log.item_versions.get_values(feature.name, versions))
            largest_count = max(values.values(), default=0)
            is_unique = feature.kind == "category" and len(values) > 0.8 * values.total()
            is_redundant = is_unique or largest_count > 0.6 * values.total()
        return is_redundant, list(MAX_CROSS_COLUMNS).index(feature.kind)

    eligible = [feature for feature in item.features if feature.kind in MAX_CROSS_COLUMNS]
    crosses = sorted(eligible, key=rank_feature)[:MAX_CROSS_FEATURES]
    return CounterSpec(
        actions=actions,
        rates=tuple(counts[name] / event_count for name in actions),
        cross_features=tuple(feature.name for feature in crosses),
    )


def _build_feature(
    table: FeatureTable, name: str, kind: FeatureKind, indices: Ints, times: Ints
) -> Feature | None:
    """Return the feature for the sampled events, which read `table` at `indices` and `times`."""
    build = partial(Feature, name=name, kind=kind, value_format=VALUE_FORMAT)
    if kind == "category":
        return build()
    distinct, inverse = np.unique(indices, return_inverse=True)
    if kind == "vector":
        # Records are in hash order, so the first ones are a random sample.
        vectors = table.get_vectors(name, distinct[:MAX_SAMPLE_VECTORS])
        if not (quantizer := fit_quantizer(vectors := vectors[vectors.any(1)])):
            return None
        feature = build(quantizer=quantizer, topics=fit_topics(quantizer.project_vectors(vectors)))
        return _add_topic_columns(feature, len(quantizer.centroids))
    values = [parse_feature(kind, value) for value in table.get_values(name, distinct)]
    if kind == "list":
        return build(slots=min(max(map(len, filter(None, values)), default=1), MAX_LIST_COLUMNS))
    if kind == "words":
        texts, feature = [*filter(None, values)], build()
        if word_vectors := fit_word_vectors(texts):
            hashes = np.zeros((len(texts), feature.token_count), np.int64)
            for row, words in zip(hashes, texts, strict=True):
                row[: len(words)] = hash_ids(words)
            if topics := fit_topics(word_vectors.embed_texts(hashes)):
                feature = build(word_vectors=word_vectors, topics=topics)
        word_count = int(np.quantile([*map(len, texts)] or [1], 0.8, method="higher"))
        return _add_topic_columns(feature, min(word_count, MAX_WORD_COLUMNS))
    numbers = np.array(values, np.float64)[inverse]
    if kind == "date":
        numbers = times // MINUTE - numbers // MINUTE
    return build(edges=_compute_bin_edges(numbers[~np.isnan(numbers)]))


def _add_topic_columns(feature: Feature, column_count: int) -> Feature:
    topic_columns = feature.topic_column_count
    # The coarsest clustering merges topics that users tell apart, and words are too sparse.
    cross_columns = (max(0, topic_columns - 2), topic_columns) if topic_columns else None
    return feature.model_copy(
        update={"slots": topic_columns + column_count, "cross_columns": cross_columns}
    )


def _compute_bin_edges(numbers: Array) -> tuple[float, ...]:
    edges = np.unique(numbers)
    if len(edges) > MAX_BINS:
        edges = np.unique(np.quantile(numbers, np.arange(MAX_BINS) / MAX_BINS, method="lower"))
    # No edge at the minimum: the bin below it would never be trained.
    return tuple(edges[1:].tolist())
