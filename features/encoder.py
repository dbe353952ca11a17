"""The one encoder: training and serving both turn events into model inputs here."""

from typing import NamedTuple, Self

import numpy as np

from ccformer.features.arrays import Bools, Floats, Ints, TableRows
from ccformer.features.counters import CounterEncoder
from ccformer.features.group_encoder import RESERVED_ROWS, GroupEncoder
from ccformer.features.history import History
from ccformer.features.history_kernels import encode_events
from ccformer.features.spec import FeatureSpec
from ccformer.features.vocabulary import Vocabulary


class EncodedHistory(NamedTuple):
    """Position 0 is the start token. The events follow, oldest first, and then zero padding."""

    rows: TableRows
    """[length, item columns] embedding indices"""
    actions: Floats
    """[length, actions], 0 or 1"""
    gaps: Floats
    """Hours since the previous event."""
    ages: Floats
    """Hours before the newest event."""
    mask: Floats
    """1 for the start token and the events."""

    def resize(self, length: int) -> Self:
        """Return a copy that is truncated or zero-padded to `length` positions."""
        padding = max(0, length - len(self.mask))
        return type(self)._make(
            np.concatenate(
                [array[:length], np.zeros_like(array, shape=(padding, *array.shape[1:]))]
            )
            for array in self
        )


class EncodedRequest(NamedTuple):
    """The model inputs of one request."""

    history: EncodedHistory
    user: TableRows
    """[user columns]"""
    context: TableRows
    """[context columns]"""
    candidates: TableRows
    """[candidates, item columns]"""
    counters: Floats = np.zeros((0, 0), np.float32)
    """[candidates, counter_count]. A model without counters does not read it."""

    def select_candidates(self, selection: slice | Ints) -> Self:
        counters = self.counters[selection] if self.counters.size else self.counters
        return self._replace(candidates=self.candidates[selection], counters=counters)


class Encoder:
    """Maps ids and features to rows of one embedding table, and events to counters."""

    def __init__(self, spec: FeatureSpec, vocabulary: Vocabulary | None = None) -> None:
        self.spec = spec
        self.vocabulary = vocabulary = vocabulary or Vocabulary()
        self.item = GroupEncoder("item", spec.item, vocabulary, RESERVED_ROWS)
        self.user = GroupEncoder("user", spec.user, vocabulary, self.item.end_row)
        self.context = GroupEncoder("context", spec.context, vocabulary, self.user.end_row)
        self.counters = (
            CounterEncoder(spec.counters, spec.history, self.item) if spec.counters else None
        )
        self.counter_count = self.counters.counter_count if self.counters else 0

    @property
    def table_row_count(self) -> int:
        return max(self.context.end_row, int(self.vocabulary.rows.max(initial=0)) + 1)

    def extend_vocabulary(self, keys: Ints, pooled: Bools | None = None) -> Self:
        """Return an encoder that also knows `keys`. Ids marked in `pooled` share hashed rows."""
        if pooled is None:
            pooled = np.zeros(len(keys), np.bool_)
        return type(self)(self.spec, self.vocabulary.add_keys(keys, pooled, self.table_row_count))

    def encode_history(
        self, history: History, item_feature_ids: TableRows, length: int
    ) -> EncodedHistory:
        """Encode `history`, whose items have `item_feature_ids`, padded to `length` positions."""
        event_count, column_count = len(history.times), self.item.column_count
        if length <= event_count or item_feature_ids.shape != (event_count, column_count):
            raise ValueError(
                f"{event_count} events do not match length={length} and"
                f" item_feature_ids.shape={item_feature_ids.shape}"
            )
        encoded = EncodedHistory(
            np.zeros((length, column_count), np.int32),
            np.zeros((length, history.actions.shape[1]), np.float32),
            np.zeros(length, np.float32),
            np.zeros(length, np.float32),
            np.zeros(length, np.float32),
        )
        times, actions = np.ascontiguousarray(history.times), np.ascontiguousarray(history.actions)
        feature_ids = np.ascontiguousarray(item_feature_ids)
        encode_events(times, actions, feature_ids, self.item.date_bins, *encoded)
        return encoded


def get_padded_length(event_count: int, alignment: int) -> int:
    """Return the smallest multiple of `alignment` that fits the events and the start token."""
    return (event_count // alignment + 1) * alignment
