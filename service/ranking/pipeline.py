"""The request path: named stages over a batch of requests."""

from collections.abc import Callable
from time import perf_counter

import numpy as np

from ccformer.features.ids import NO_ID
from ccformer.service.models.loaded_model import LoadedModel
from ccformer.service.models.model_metrics import RequestTrace
from ccformer.service.models.registry import ModelRegistry, ModelSelector
from ccformer.service.ranking.counters import ItemCounterCache
from ccformer.service.ranking.explanations import Explainer
from ccformer.service.ranking.history_cache import HistoryCache
from ccformer.service.ranking.item_catalog import TIME_SLICE_SECONDS, ItemCatalog
from ccformer.service.ranking.model_inputs import ModelInputs
from ccformer.service.ranking.ordering import build_result
from ccformer.service.ranking.query import resolve_query
from ccformer.service.ranking.request_state import RequestState, Stage
from ccformer.service.ranking.selection import select_candidates
from ccformer.service.schemas import RecommendRequest
from ccformer.store import Store

MAX_UNCHUNKED_CANDIDATES = 2048
CHUNK_SIZE = 1024

Batch = list[RequestState]


class RankingPipeline:
    """Each stage returns the request's next stage. If that is its own, it needs another call."""

    def __init__(
        self,
        store: Store,
        models: ModelRegistry,
        selector: ModelSelector,
        history_cache: HistoryCache,
        catalog: ItemCatalog,
        counters: ItemCounterCache,
    ) -> None:
        self._store, self._models, self._selector = store, models, selector
        self._history_cache, self._catalog, self._counters = history_cache, catalog, counters

    def process_batch(self, batch: Batch) -> None:
        """Advance every request. A long one is left unfinished, so that others can run.

        The engine evicts the interpreter from the CPU's caches, so a stage runs about twice as
        fast for the second request of a batch as for the first. Hence the stage-major order.
        """
        run_stage(batch, Stage.PARSE, self.parse_request)
        run_stage(batch, Stage.FETCH, self.fetch_user_state)
        run_stage(batch, Stage.SELECT, self.select_candidates)
        run_stage(batch, Stage.ENCODE, self.encode_features)
        run_model_stage(batch, Stage.HISTORY, self.encode_histories)
        run_model_stage(batch, Stage.SCORE, self.score_candidates)
        run_stage(batch, Stage.BUILD_RESULT, self.build_result)
        run_stage(batch, Stage.EXPLAIN, self.explain_result)
        run_stage(batch, Stage.SERIALIZE, self.serialize_response)
        run_stage(batch, Stage.NOTIFY, self.notify_listeners)

    def parse_request(self, state: RequestState) -> int:
        state.request = request = state.parse()
        state.is_model_named = state.model is not None
        if state.model is None:
            state.model = model = self._selector.select_model(self._models, request.user_id)
            is_recommend = isinstance(request, RecommendRequest)
            if is_recommend and model and not model.candidate_source.is_available:
                state.model = self._models.default
        return Stage.FETCH

    def fetch_user_state(self, state: RequestState) -> int:
        state.cache_generation = self._history_cache.generation
        state.query = resolve_query(state.request, state.model, self._store)
        return Stage.SELECT

    def select_candidates(self, state: RequestState) -> int:
        if (candidates := select_candidates(state, self._catalog)) is None:
            return Stage.SELECT
        state.candidates = candidates
        return Stage.ENCODE if state.model else Stage.BUILD_RESULT

    def encode_features(self, state: RequestState) -> int:
        model, query = state.model, state.query
        assert model is not None
        state.inputs = ModelInputs(model, self._counters, query, state.candidates.item_hashes)
        if state.cache_generation != self._history_cache.generation:  # An erasure intervened.
            model.user_features.evict_entities(np.array([query.user_hash]))
        return Stage.HISTORY

    def encode_histories(self, model: LoadedModel, batch: Batch) -> None:
        cache, previous_states = self._history_cache, []
        for state in batch:
            previous_state = None
            if cache.max_bytes and state.query.user_hash != NO_ID:
                previous_state = cache.pop_state(model.key, state.query.user_hash)
                state.is_cache_hit = previous_state is not None
            previous_states.append(previous_state)
        histories = [state.inputs.request.history for state in batch]
        history_states = model.executor.encode_histories(histories, previous_states)
        for state, history_state in zip(batch, history_states, strict=True):
            state.history_state = history_state
            state.task_scores = np.empty((len(state.inputs.item_hashes), len(model.tasks)), "f4")
            state.stage = Stage.SCORE if len(state.task_scores) else Stage.BUILD_RESULT

    def score_candidates(self, model: LoadedModel, batch: Batch) -> None:
        states, history_states, requests = [], [], []
        for state in batch:
            if len(state.task_scores) > MAX_UNCHUNKED_CANDIDATES and not state.is_chunked:
                state.is_chunked = True  # It starts at the next call, and delays no other request.
            elif state.history_state is not None:
                chunk_size = CHUNK_SIZE if state.is_chunked else MAX_UNCHUNKED_CANDIDATES
                states.append(state)
                history_states.append(state.history_state)
                start = state.scored_candidate_count
                requests.append(
                    state.inputs.request.select_candidates(slice(start, start + chunk_size))
                )
        chunks = model.executor.score_candidates(history_states, requests) if states else []
        for state, chunk in zip(states, chunks, strict=True):
            start = state.scored_candidate_count
            state.scored_candidate_count = stop = start + len(chunk)
            state.task_scores[start:stop] = chunk
            if stop == len(state.task_scores):
                state.stage = Stage.BUILD_RESULT

    def build_result(self, state: RequestState) -> int:
        model, state.result = state.model, build_result(state, self._store)
        history_state, state.history_state = state.history_state, None
        if model and history_state is not None and state.is_cache_hit is not None:
            self._history_cache.put_state(
                model.key, state.query.user_hash, history_state, state.cache_generation
            )
        is_explained = state.request.explain and model and state.result.item_ids
        return Stage.EXPLAIN if is_explained else Stage.SERIALIZE

    def explain_result(self, state: RequestState) -> int:
        if state.explanation_steps is None:  # It starts at the next call, like a chunked request.
            explainer = Explainer(state.request, state.inputs, state.candidates, self._store)
            state.explanation_steps = explainer.explain_result(state.result)
            return Stage.EXPLAIN
        deadline = perf_counter() + TIME_SLICE_SECONDS
        for _ in state.explanation_steps:
            if perf_counter() > deadline:
                return Stage.EXPLAIN
        return Stage.SERIALIZE

    def serialize_response(self, state: RequestState) -> int:
        state.response = state.serialize(state.result)
        return Stage.NOTIFY

    def notify_listeners(self, state: RequestState) -> int:
        for listener in state.listeners:
            listener(state)
        if state.model and not state.is_shadow:
            state.model.metrics.record_request(_build_trace(state))
        return Stage.DONE


def run_stage(batch: Batch, stage: int, process_request: Callable[[RequestState], int]) -> None:
    """Run and time one stage. An exception fails only the request that raised it."""
    for state in batch:
        if state.stage == stage:
            start_time = perf_counter()
            try:
                state.stage = process_request(state)
            except Exception as error:
                state.set_error(error)
            state.stage_seconds[stage] += perf_counter() - start_time


def run_model_stage(
    batch: Batch, stage: int, process_group: Callable[[LoadedModel, Batch], None]
) -> None:
    """Run a stage once per model. If a group fails, its requests are retried one by one."""
    groups: dict[LoadedModel, Batch] = {}
    for state in batch:
        if state.stage == stage and state.model:
            groups.setdefault(state.model, []).append(state)
    for model, group in groups.items():
        start_time = perf_counter()
        try:
            process_group(model, group)
        except Exception as error:
            if len(group) == 1:
                group[0].set_error(error)
            else:
                for state in group:
                    run_model_stage([state], stage, process_group)
            continue
        seconds = (perf_counter() - start_time) / len(group)
        for state in group:
            state.stage_seconds[stage] += seconds


def _build_trace(state: RequestState) -> RequestTrace:
    seconds, ids = state.stage_seconds, state.inputs.feature_ids
    stage_seconds = {
        "queue": state.queue_seconds,
        "parse": seconds[Stage.PARSE],
        "fetch": seconds[Stage.FETCH],
        "encode": seconds[Stage.ENCODE],
        "history": seconds[Stage.HISTORY],
        "score": seconds[Stage.SCORE],
        "reply": seconds[Stage.BUILD_RESULT] + seconds[Stage.SERIALIZE],
    }
    if state.catalog:
        stage_seconds["retrieve"] = seconds[Stage.SELECT]
    else:  # The stage only hashed the ids.
        stage_seconds["encode"] += seconds[Stage.SELECT]
    if state.request.explain:
        stage_seconds["explain"] = seconds[Stage.EXPLAIN]
    return RequestTrace(
        stage_seconds, len(ids.history), state.is_cache_hit, ids.item, ids.user, ids.context
    )
