"""The encoded inputs for one query and its candidates, and the scores that they give."""

from typing import NamedTuple, Self

import numpy as np

from ccformer.features.arrays import Floats, Ints, TableRows
from ccformer.features.encoder import EncodedRequest
from ccformer.features.history import History
from ccformer.features.ids import NO_ID
from ccformer.runtime.executor import HistoryState
from ccformer.service.models.candidate_source import Candidates
from ccformer.service.models.loaded_model import LoadedModel
from ccformer.service.ranking.counters import ItemCounterCache
from ccformer.service.ranking.query import Query


class FeatureIds(NamedTuple):
    history: TableRows
    item: TableRows
    user: TableRows
    context: TableRows


class ModelInputs:
    __slots__ = ("_counters", "feature_ids", "item_hashes", "model", "query", "request")

    def __init__(
        self,
        model: LoadedModel,
        counters: ItemCounterCache,
        query: Query,
        item_hashes: Ints,
        feature_ids: FeatureIds | None = None,
    ) -> None:
        """`feature_ids` defaults to those of the store's current features."""
        self.model, self.query, self.item_hashes = model, query, item_hashes
        self._counters = counters
        self.feature_ids = ids = feature_ids or self._lookup_feature_ids()
        encoder, history, time = model.encoder, query.history, query.time
        padded_length = model.executor.get_padded_length(len(history.times))
        self.request = EncodedRequest(
            encoder.encode_history(history, ids.history, padded_length),
            encoder.user.get_embedding_indices(ids.user, time)[0],
            encoder.context.get_embedding_indices(ids.context, time)[0],
            encoder.item.get_embedding_indices(ids.item, time),
            counters.compute_counters(
                encoder, history, ids.history, item_hashes, ids.item, time, query.is_replay
            ),
        )

    def select_candidates(self, indices: Ints) -> Self:
        feature_ids = self.feature_ids._replace(item=self.feature_ids.item[indices])
        return type(self)(
            self.model, self._counters, self.query, self.item_hashes[indices], feature_ids
        )

    def replace_candidates(self, item_hashes: Ints) -> Self:
        """The user is not looked up again, which would cache one who was erased meanwhile."""
        item_ids = self.model.item_features.get_feature_ids(item_hashes, self.query.revision)
        feature_ids = self.feature_ids._replace(item=item_ids)
        return type(self)(self.model, self._counters, self.query, item_hashes, feature_ids)

    def replace_features(self, feature_ids: FeatureIds) -> Self:
        return type(self)(self.model, self._counters, self.query, self.item_hashes, feature_ids)

    def remove_events(self, start: int, stop: int) -> Self:
        span = slice(start, stop)
        history = History._make(np.delete(column, span, axis=0) for column in self.query.history)
        history_ids = np.delete(self.feature_ids.history, span, axis=0)
        query, feature_ids = (
            self.query._replace(history=history),
            self.feature_ids._replace(history=history_ids),
        )
        return type(self)(self.model, self._counters, query, self.item_hashes, feature_ids)

    def encode_history(self) -> HistoryState:
        """Run the history pass outside a batch, without the cache."""
        return self.model.executor.encode_histories([self.request.history], [None])[0]

    def compute_task_scores(self, history_state: HistoryState) -> Floats:
        """Run the score pass outside a batch."""
        return self.model.executor.score_candidates([history_state], [self.request])[0]

    def compute_scores(self, history_state: HistoryState) -> Floats:
        """Return the response's `score`, with the retrieval features recomputed."""
        query, retrieved = self.query, None
        if query.related_items is not None:
            retrieved = self.model.candidate_source.describe_items(
                query.history, query.related_items, self.item_hashes
            )
        return self.combine_task_scores(self.compute_task_scores(history_state), retrieved)

    def combine_task_scores(self, task_scores: Floats, retrieved: Candidates | None) -> Floats:
        weights = self.query.task_weights
        if weights is None:
            score = task_scores[:, 0]
        else:
            score = (task_scores * weights).sum(1).astype(np.float32)
        if retrieved is None:
            return score
        source = self.model.candidate_source
        return source.compute_final_scores(retrieved, task_scores, score, weights is not None)

    def tie_identical_items(self, task_scores: Floats, indices: Ints) -> None:
        """Give `indices` with equal inputs equal scores, which an engine may round apart."""
        request, first_indices = self.request, dict[bytes, int]()
        rows = np.hstack((request.candidates[indices], request.counters[indices].view(np.int32)))
        keys = rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel().tolist()
        task_scores[indices] = task_scores[[*map(first_indices.setdefault, keys, indices.tolist())]]

    def _lookup_feature_ids(self) -> FeatureIds:
        model, query = self.model, self.query
        event_count = len(query.history.items)
        item_hashes = np.concatenate((query.history.items, self.item_hashes))
        item_ids = model.item_features.get_feature_ids(item_hashes, query.revision)
        return FeatureIds(
            item_ids[:event_count],
            item_ids[event_count:],
            model.user_features.get_feature_ids(query.user_hash, query.user_features),
            model.context_features.get_feature_ids(NO_ID, query.context),
        )
