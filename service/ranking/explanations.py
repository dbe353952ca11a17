"""`explain`: how much each history event and feature moved a score, measured by its removal."""

from collections.abc import Iterator, Mapping, Sequence
from heapq import nlargest
from itertools import compress, pairwise
from typing import Any, Literal

import numpy as np

from ccformer.common.time_utils import format_time
from ccformer.features.arrays import Floats, Ints
from ccformer.features.ids import NO_ID, hash_id
from ccformer.features.spec import Record
from ccformer.service.ranking.candidates import CandidateSet
from ccformer.service.ranking.model_inputs import FeatureIds, ModelInputs
from ccformer.service.ranking.result import RankResult
from ccformer.service.schemas import (
    EventContribution,
    Explanation,
    FeatureContribution,
    ScoringRequest,
)
from ccformer.store import Store

MAX_EXPLAINED_ITEMS = 20
MAX_CONTRIBUTIONS = 5
MAX_HISTORY_PASSES = 256
_NEWEST_EVENT_COUNT = 8
_INITIAL_SPAN_COUNT = 16
_BRANCHING_FACTOR = 4

_Span = tuple[int, int]
_GroupName = Literal["item", "user", "context"]


class Explainer:
    """Explains the first items of a result. Every forward pass scores all of them together."""

    def __init__(
        self, request: ScoringRequest, inputs: ModelInputs, candidates: CandidateSet, store: Store
    ) -> None:
        self._request, self._inputs = request, inputs
        self._candidates, self._store = candidates, store

    def explain_result(self, result: RankResult) -> Iterator[None]:
        """Set `result.explanations`. Yields after each forward pass, so the caller can pause."""
        indices = result.candidate_indices[:MAX_EXPLAINED_ITEMS]
        inputs = self._inputs.select_candidates(indices)
        history_state = inputs.encode_history()
        baseline = inputs.compute_scores(history_state)

        features: list[list[FeatureContribution]] = [[] for _ in indices]
        for group, name, values, feature_ids in self._remove_features(inputs):
            effects = baseline - inputs.replace_features(feature_ids).compute_scores(history_state)
            for item_features, value, effect in zip(
                features, values, effects.tolist(), strict=True
            ):
                if value is not None and effect:
                    item_features.append(
                        FeatureContribution(
                            group=group, name=name, value=value, contribution=effect
                        )
                    )
            yield

        span_effects: dict[_Span, Floats] = {}
        for span in select_spans(len(inputs.query.history.times), len(indices), span_effects):
            reduced = inputs.remove_events(*span)
            span_effects[span] = baseline - reduced.compute_scores(reduced.encode_history())
            yield

        events = self._describe_events(span_effects, len(indices))
        result.explanations = [
            Explanation(
                sources=self._candidates.list_sources(index),
                events=item_events,
                features=nlargest(MAX_CONTRIBUTIONS, item_features, lambda f: abs(f.contribution)),
            )
            for index, item_events, item_features in zip(
                indices.tolist(), events, features, strict=True
            )
        ]

    def _remove_features(
        self, inputs: ModelInputs
    ) -> Iterator[tuple[_GroupName, str, list[Any], FeatureIds]]:
        """For each feature that has a value, yield the items' values and the inputs without it."""
        query, item_hashes = inputs.query, inputs.item_hashes
        item_records = [r.features if r else {} for r in self._store.get_items(item_hashes)]
        groups: tuple[tuple[_GroupName, Ints, Sequence[Record]], ...] = (
            ("item", item_hashes, item_records),
            ("user", np.array([query.user_hash]), [query.user_features]),
            ("context", np.array([NO_ID]), [query.context]),
        )
        for group, id_hashes, records in groups:
            encoder = getattr(inputs.model.encoder, group)
            for name in encoder.field_names[1:]:
                values = [record.get(name) for record in records]
                if any(value is not None for value in values):
                    reduced = encoder.encode(id_hashes, [{**r, name: None} for r in records])
                    feature_ids = inputs.feature_ids._replace(**{group: reduced})
                    yield group, name, values * (len(item_hashes) // len(values)), feature_ids

    def _describe_events(
        self, span_effects: Mapping[_Span, Floats], item_count: int
    ) -> list[list[EventContribution]]:
        """Return each item's most influential events, of those that were removed alone."""
        effects = {
            start: values.tolist()
            for (start, stop), values in span_effects.items()
            if stop - start == 1
        }
        magnitudes = (
            {p: abs(row[item]) for p, row in effects.items()} for item in range(item_count)
        )
        top_positions = [nlargest(MAX_CONTRIBUTIONS, m, m.__getitem__) for m in magnitudes]
        item_ids = self._resolve_event_item_ids(sorted({p for ps in top_positions for p in ps}))
        history, actions = (
            self._inputs.query.history,
            self._inputs.model.encoder.spec.history.actions,
        )
        return [
            [
                EventContribution(
                    item_id=item_id,
                    timestamp=format_time(int(history.times[position])),
                    actions=list(compress(actions, history.actions[position])),
                    contribution=effects[position][item],
                )
                for position in positions
                if effects[position][item] and (item_id := item_ids[position])
            ]
            for item, positions in enumerate(top_positions)
        ]

    def _resolve_event_item_ids(self, positions: list[int]) -> dict[int, str | None]:
        """A history holds only hashes. An id is None if its event was deleted meanwhile."""
        request, history = self._request, self._inputs.query.history
        times, item_hashes = history.times[positions], history.items[positions]
        if request.history is None and request.user_id is not None:
            item_ids = self._store.get_event_item_ids(request.user_id, times, item_hashes)
        else:
            inline_ids = {hash_id(e["item_id"]): e["item_id"] for e in request.history or ()}
            item_ids = [inline_ids.get(item_hash) for item_hash in item_hashes.tolist()]
        return dict(zip(positions, item_ids, strict=True))


def select_spans(
    event_count: int, item_count: int, effects: Mapping[_Span, Floats]
) -> Iterator[_Span]:
    """Yield the spans of events to remove. The caller adds each span's result to `effects`.

    A history of up to MAX_HISTORY_PASSES events has each removed alone. In a longer one, the
    items take turns to follow their most influential unexplored span down to a single event.
    """
    if event_count <= MAX_HISTORY_PASSES:
        yield from pairwise(range(event_count + 1))
        return
    newest_start = event_count - _NEWEST_EVENT_COUNT
    yield from pairwise(range(newest_start, event_count + 1))
    roots = _split_span((0, newest_start), _INITIAL_SPAN_COUNT)
    yield from roots
    frontiers = [set(roots) for _ in range(item_count)]
    while any(frontiers):
        for item_index, frontier in enumerate(frontiers):
            spans = list(frontier)
            while spans:
                span = max(spans, key=lambda span: abs(effects[span][item_index]))
                frontier.discard(span)
                if span[1] - span[0] == 1:
                    break
                spans = _split_span(span, _BRANCHING_FACTOR)
                for child in spans:
                    if child not in effects:
                        if len(effects) == MAX_HISTORY_PASSES:
                            return
                        yield child
                frontier.update(child for child in spans if child[1] - child[0] > 1)


def _split_span(span: _Span, count: int) -> list[_Span]:
    start, stop = span
    return list(pairwise(sorted({start + (stop - start) * i // count for i in range(count + 1)})))
