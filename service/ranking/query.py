"""A request resolved against the store: who asks, when, and with which history."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ccformer.common.errors import UserError
from ccformer.common.time_utils import from_datetime, get_current_time
from ccformer.features.arrays import Array, Ints
from ccformer.features.events import encode_actions, make_rows, merge_rows
from ccformer.features.history import History, HistoryRule
from ccformer.features.ids import NO_ID, hash_id, hash_ids
from ccformer.features.spec import Record
from ccformer.features.values import InvalidFeatureError, validate_features
from ccformer.service.models.loaded_model import LoadedModel
from ccformer.service.schemas import PastEvent, RecommendRequest, ScoringRequest
from ccformer.store import ANY_ACTION, Store

NO_ITEMS = np.empty(0, np.int64)
_OTHER_ACTION = -(2**63)  # The one bit that stands for none of a model's actions.
_EMPTY_HISTORY = History(NO_ITEMS, NO_ITEMS, np.empty((0, 0), np.bool_))


class Query(NamedTuple):
    user_hash: int
    """NO_ID for an anonymous or erased user."""
    user_features: Record
    history: History
    context: Record
    time: int
    is_replay: bool
    """Whether the request set `at`."""
    revision: int
    """The revision of the store's items when the user was read."""
    task_weights: Array | None
    related_items: Ints | None
    """The hashes of `related_to`, or None if the request supplies its own candidates."""
    excluded_items: Ints


def resolve_query(request: ScoringRequest, model: LoadedModel | None, store: Store) -> Query:
    """Read the user from one snapshot, and validate the fields that depend on the model."""
    task_weights = None
    if model and request.weights:
        task_weights = _build_task_weights(request.weights, model.tasks)
    if model and request.context:
        try:
            validate_features(request.context, model.context_kinds)
        except InvalidFeatureError as error:
            raise UserError(str(error), f"context.{error.name}") from None

    cutoff = from_datetime(request.at) if request.at else None
    rule, events = model.encoder.spec.history if model else None, request.history
    excluded_actions = _get_excluded_actions(request, store)
    user_hash, acted_items = NO_ID, NO_ITEMS
    history = model.empty_history if model else _EMPTY_HISTORY
    if request.user_id is None:
        user_features: Record = {}
        revision = store.get_revision()
    else:
        if events is None:
            user = store.read_user(request.user_id, rule, cutoff, acted_on=excluded_actions)
            history = user.history
            acted_items = NO_ITEMS if user.acted_items is None else user.acted_items
        else:
            user = store.read_user(request.user_id)
        user_features, revision = user.features, user.revision
        user_hash = NO_ID if user.erased else user.user_hash
    if events and rule:
        history = _build_inline_history(events, rule, store.list_actions(), cutoff)
    if events and excluded_actions is not None:
        acted_items = _list_acted_items(events, excluded_actions, cutoff)

    related_items, excluded_items = None, acted_items
    if isinstance(request, RecommendRequest):
        related_items = hash_ids(dict.fromkeys(request.related_to or ()))
        excluded_items = np.concatenate((excluded_items, related_items))
    if request.exclude and request.exclude.item_ids:
        excluded_items = np.concatenate((excluded_items, hash_ids(request.exclude.item_ids)))
    time = get_current_time() if cutoff is None else cutoff
    return Query(
        user_hash,
        user_features,
        history,
        request.context or {},
        time,
        cutoff is not None,
        revision,
        task_weights,
        related_items,
        excluded_items,
    )


def _build_task_weights(weights: Mapping[str, float], tasks: Sequence[str]) -> Array:
    for task in weights:
        if task not in tasks:
            message = f"Unknown task. This model predicts: {', '.join(tasks)}"
            raise UserError(message, f"weights.{task}")
    return np.array([weights.get(task, 0.0) for task in tasks])


def _get_excluded_actions(request: ScoringRequest, store: Store) -> Collection[str] | None:
    """Return the actions whose items are excluded, or None."""
    seen, actions = (
        (request.exclude.seen, request.exclude.actions) if request.exclude else (None, [])
    )
    if actions:
        registered_actions = store.list_actions()
        if unknown_actions := set(actions).difference(registered_actions):
            raise _build_action_error(unknown_actions, registered_actions, "exclude.actions")
    if isinstance(request, RecommendRequest) if seen is None else seen:
        return ANY_ACTION
    return actions or None


def _list_acted_items(
    events: Sequence[PastEvent], actions: Collection[str], cutoff: int | None
) -> Ints:
    selected = None if actions is ANY_ACTION else set(actions)
    return hash_ids(
        event["item_id"]
        for event in events
        if event["actions"]
        and (selected is None or not selected.isdisjoint(event["actions"]))
        and (cutoff is None or from_datetime(event["timestamp"]) < cutoff)
    )


def _build_inline_history(
    events: Sequence[PastEvent],
    rule: HistoryRule,
    registered_actions: Sequence[str],
    cutoff: int | None,
) -> History:
    """Return the history that `events` would give if they were stored."""
    event_actions = [tuple(event["actions"]) for event in events]
    masks = {}
    for names in dict.fromkeys(event_actions):
        other_actions = set(names).difference(rule.actions)
        if unknown_actions := other_actions.difference(registered_actions):
            field = f"history.{event_actions.index(names)}.actions"
            raise _build_action_error(unknown_actions, (*registered_actions, *rule.actions), field)
        masks[names] = encode_actions(set(names) - other_actions, rule.actions)
        masks[names] += bool(other_actions) * _OTHER_ACTION
    rows = make_rows(
        hash_ids([event["item_id"] for event in events]),
        [from_datetime(event["timestamp"]) for event in events],
        [hash_id(request) if (request := event.get("request_id")) else NO_ID for event in events],
        [masks[names] for names in event_actions],
    )
    return rule.build_history(merge_rows(rows).rows, rule.actions, cutoff)


def _build_action_error(unknown: set[str], valid: Sequence[str], field: str) -> UserError:
    names = ", ".join(dict.fromkeys(valid))
    return UserError(f"Unknown action {min(unknown)!r}. The actions are: {names}", field)
