"""The build_result stage: task weights, sorting, `max_per` and `top_k`."""

from collections.abc import Mapping

import numpy as np

from ccformer.features.arrays import Bools, Floats, Ints
from ccformer.service.ranking.backfill import Backfill
from ccformer.service.ranking.diversity import GroupLimiter
from ccformer.service.ranking.request_state import RequestState
from ccformer.service.ranking.result import RankResult
from ccformer.service.schemas import RankRequest
from ccformer.store import Store


def build_result(state: RequestState, store: Store) -> RankResult:
    model, request = state.model, state.request
    score, is_known = _compute_scores(state)
    order = (-score).argsort(kind="stable")
    if request.max_per:
        order = _limit_groups(state, request.max_per, order)
        if len(state.candidates.item_hashes) > len(score):  # Items were backfilled.
            score, is_known = _compute_scores(state)
            order = order[(-score[order]).argsort(kind="stable")]
    item_ids, order = state.candidates.resolve_item_ids(
        order[: request.top_k], state.candidate_source, store
    )
    return RankResult(
        state.request_id,
        model.name if model else None,
        model.version if model else None,
        len(state.query.history.times),
        model.tasks if model else (),
        item_ids,
        score.take(order),
        state.task_scores.take(order, axis=0),
        is_known.take(order),
        order,
    )


def _compute_scores(state: RequestState) -> tuple[Floats, Bools]:
    """Return each candidate's `score` and `known`."""
    model, candidates = state.model, state.candidates
    if model is None:
        count = len(candidates.item_hashes)
        state.task_scores = np.empty((count, 0), np.float32)
        return np.zeros(count, np.float32), np.zeros(count, np.bool_)
    inputs = state.inputs
    is_known = model.encoder.item.is_known(inputs.feature_ids.item)
    if not (model.executor.is_batch_invariant or is_known.all()):
        inputs.tie_identical_items(state.task_scores, np.flatnonzero(~is_known))
    score = inputs.combine_task_scores(state.task_scores, candidates.retrieved)
    related_items = state.query.related_items
    if candidates.retrieved and related_items is not None and not len(related_items):
        score = model.candidate_source.promote_new_item(candidates.retrieved, score)
    return score, is_known


def _limit_groups(state: RequestState, max_per: Mapping[str, int], order: Ints) -> Ints:
    """Return the indices in `order` that fit `max_per`, and then those of any backfilled items."""
    assert state.catalog is not None
    candidates, top_k = state.candidates, state.request.top_k or len(order)
    limiter = GroupLimiter(max_per, state.catalog)
    order = order[limiter.accept_items(candidates.item_hashes[order], top_k)]
    if isinstance(state.request, RankRequest) or len(order) == top_k:
        return order
    assert state.item_filter is not None
    backfill = Backfill(state.item_filter, limiter, candidates.item_hashes, top_k - len(order))
    backfill.search_catalog(state.catalog, state.candidate_source)
    return np.concatenate((order, _add_candidates(state, backfill.item_hashes)))


def _add_candidates(state: RequestState, item_hashes: Ints) -> Ints:
    """Append and score more candidates. Return their indices."""
    indices = len(state.candidates.item_hashes) + np.arange(len(item_hashes))
    if len(indices):
        source = state.candidate_source
        state.candidates = state.candidates.append_items(item_hashes, state.query, source)
        if state.history_state is not None:
            state.inputs = state.inputs.replace_candidates(state.candidates.item_hashes)
            scores = state.inputs.select_candidates(indices).compute_task_scores(
                state.history_state
            )
            state.task_scores = np.concatenate((state.task_scores, scores))
    return indices
