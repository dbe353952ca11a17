"""A model's input schema: its features and counters, and how each value becomes tokens."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from ccformer.common.time_utils import MINUTE
from ccformer.features.arrays import Ints
from ccformer.features.format_1_values import FORMAT_1_PARSERS
from ccformer.features.history import HistoryRule
from ccformer.features.ids import hash_id
from ccformer.features.values import (
    format_value,
    parse_category,
    parse_date,
    parse_list,
    parse_number,
    parse_vector,
)
from ccformer.features.vectors import TopicModel, VectorQuantizer, WordVectors
from ccformer.features.words import MAX_WORDS, split_words

FeatureKind = Literal["category", "list", "number", "date", "words", "vector"]
Record = Mapping[str, Any]
"""One item's, user's or request's features: text, numbers, booleans or lists of these."""

VALUE_FORMAT = 2
NO_TOKEN = np.iinfo(np.int64).min
MAX_COUNTED_ACTIONS = 3

_PARSERS: dict[str, Callable[[object], Any]] = {
    "category": parse_category,
    "list": parse_list,
    "number": parse_number,
    "date": parse_date,
    "words": lambda value: split_words(format_value(value)),
    "vector": parse_vector,
}


class Feature(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    kind: FeatureKind
    slots: int = 1
    """Embedding rows per value: list members, or topics followed by words or quantizer codes."""
    edges: tuple[float, ...] = ()
    """Bin boundaries: of the value for a number, of the age in minutes for a date."""
    quantizer: VectorQuantizer | None = None
    word_vectors: WordVectors | None = None
    topics: TopicModel | None = None
    cross_columns: tuple[int, int] | None = None
    """The range of `slots` that the live counters read. By default, the first few."""
    value_format: int = 1
    """Which value rules apply. New models use VALUE_FORMAT, which selects features/values.py."""

    @property
    def token_count(self) -> int:
        """Words are cut to `slots` only after those outside the vocabulary are removed."""
        return self.topic_column_count + MAX_WORDS if self.kind == "words" else self.slots

    @property
    def topic_column_count(self) -> int:
        return len(self.topics.sizes) if self.topics else 0

    @property
    def topic_count(self) -> int:
        return sum(self.topics.sizes) if self.topics else 0

    @property
    def bin_count(self) -> int:
        """Tokens from 0 to this count are age bins, or topics followed by quantizer codes."""
        if self.kind == "date":
            return len(self.edges) + 1
        code_count = math.prod(self.quantizer.centroids.shape[:2]) if self.quantizer else 0
        return self.topic_count + code_count

    def tokenize_column(self, values: Sequence[object]) -> Ints:
        """Return [values, token_count], with NO_TOKEN for padding and for invalid values.

        A date's token is its time in minutes, because its bin depends on the request time.
        """
        if self.quantizer:
            return self._tokenize_vectors(self.quantizer, values)
        padding = [NO_TOKEN] * self.token_count
        rows = [(self.tokenize(value) + padding)[: len(padding)] for value in values]
        tokens = np.array(rows, np.int64).reshape(len(values), len(padding))
        if self.word_vectors and self.topics:
            vectors = self.word_vectors.embed_texts(tokens)
            has_topic = vectors.any(1)
            topics = self.topics.assign_topics(vectors[has_topic])
            tokens[has_topic] = np.hstack([topics, tokens[has_topic, :MAX_WORDS]])
        return tokens

    def _tokenize_vectors(self, quantizer: VectorQuantizer, values: Sequence[object]) -> Ints:
        vectors = np.zeros((len(values), quantizer.length), np.float32)
        is_valid = np.zeros(len(values), np.bool_)
        for index, value in enumerate(values):
            if len(vector := parse_feature("vector", value) or ()) == quantizer.length:
                vectors[index], is_valid[index] = vector, True
        projected = quantizer.project_vectors(vectors[is_valid])
        topics = [self.topics.assign_topics(projected)] if self.topics else []
        tokens = np.full((len(values), self.slots), NO_TOKEN)
        tokens[is_valid] = np.hstack(
            [*topics, self.topic_count + quantizer.assign_codes(projected)]
        )
        return tokens

    def tokenize(self, value: object) -> list[int]:
        """Return the tokens of one value of any type but `vector`, without its topics."""
        parsed = parse_feature(self.kind, value, self.value_format)
        if parsed is None or parsed == "":
            return []
        if self.kind == "category":
            return [hash_id(parsed)]
        if self.kind == "list":
            return sorted(map(hash_id, parsed[: self.slots]))
        if self.kind == "words":
            return list(map(hash_id, parsed))
        return [bisect_right(self.edges, parsed) if self.kind == "number" else parsed // MINUTE]


class FeatureGroup(BaseModel):
    """An id and its features."""

    model_config = ConfigDict(frozen=True)

    features: tuple[Feature, ...] = ()
    pool_rows: int = 0
    """Table rows that ids without a dedicated row share through double hashing."""


class CounterSpec(BaseModel):
    """The parameters of features/counters.py that depend on the log."""

    model_config = ConfigDict(frozen=True)

    actions: tuple[str, ...]
    """1 to MAX_COUNTED_ACTIONS of the history rule's actions."""
    rates: tuple[float, ...]
    """The fraction of training events that have each action."""
    cross_features: tuple[str, ...] = ()
    """The item features by which a user's events are also counted."""


class FeatureSpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    history: HistoryRule
    item: FeatureGroup = FeatureGroup()
    user: FeatureGroup = FeatureGroup()
    context: FeatureGroup = FeatureGroup()
    """Has no id: its id column is always unknown, which gives every model at least one column."""
    counters: CounterSpec | None = None


def parse_feature(kind: FeatureKind, value: object, value_format: int = VALUE_FORMAT) -> Any:
    """Return the parsed value, or None. A stored value that is invalid counts as missing."""
    parsers = FORMAT_1_PARSERS if value_format == 1 and kind in FORMAT_1_PARSERS else _PARSERS
    try:
        return None if value is None else parsers[kind](value)
    except (ValueError, OverflowError):
        return None
