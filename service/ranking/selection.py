"""The select_candidates stage: the caller's candidates or retrieved ones, after the filters."""

from ccformer.service.ranking.backfill import Backfill
from ccformer.service.ranking.candidates import CandidateSet
from ccformer.service.ranking.filters import ItemFilter
from ccformer.service.ranking.item_catalog import ItemCatalog
from ccformer.service.ranking.query import NO_ITEMS
from ccformer.service.ranking.request_state import RequestState
from ccformer.service.schemas import RankRequest, ScoringRequest

_MIN_FILTERED_CANDIDATES = 200
"""A selective filter leaves few retrieved items, so popular ones are added up to this count."""


def select_candidates(state: RequestState, catalog: ItemCatalog) -> CandidateSet | None:
    """Set the state's catalog view and filter. Return None while the catalog is loading."""
    request, query = state.request, state.query
    if not isinstance(request, RankRequest) or request.filter or request.max_per:
        state.catalog = catalog.load_view(_list_feature_names(request), query.revision)
        if state.catalog is None:
            return None
    conditions = request.filter or {}
    if not isinstance(request, RankRequest):
        state.item_filter = ItemFilter(conditions, query.excluded_items, state.catalog, True)
        return _retrieve_candidates(state, state.item_filter, catalog)
    if conditions or len(query.excluded_items):
        state.item_filter = ItemFilter(conditions, query.excluded_items, state.catalog, False)
    return CandidateSet.from_item_ids(request.candidates, state.item_filter)


def _retrieve_candidates(
    state: RequestState, item_filter: ItemFilter, catalog: ItemCatalog
) -> CandidateSet | None:
    query, top_k = state.query, state.request.top_k or 0
    source, candidates = state.candidate_source, CandidateSet(NO_ITEMS)
    if source and query.related_items is not None:
        retrieved = source.retrieve_candidates(
            query.history, query.related_items, item_filter.is_eligible, top_k
        )
        candidates = CandidateSet(retrieved.item_hashes, None, retrieved)
    min_count = max(top_k, _MIN_FILTERED_CANDIDATES if item_filter.has_conditions else 0)
    if (missing_count := min_count - len(candidates.item_hashes)) <= 0:
        return candidates

    backfill = Backfill(item_filter, None, candidates.item_hashes, missing_count)
    if source:
        backfill.search_popular_items(source)
    if not backfill.is_full:
        assert state.catalog is not None
        if not state.catalog.is_complete:
            # The stage runs again, so that its filter reads the complete view.
            catalog.load_view({}, query.revision, require_all_items=True)
            return None
        backfill.search_catalog(state.catalog, source)
    return candidates.append_items(backfill.item_hashes, query, source)


def _list_feature_names(request: ScoringRequest) -> dict[str, str]:
    """Map each feature that `request` names to the field that names it."""
    names = dict.fromkeys(request.max_per or (), "max_per")
    return names | dict.fromkeys(request.filter or (), "filter")
