"""Users and items, summarized for display."""

import random
from collections.abc import Mapping
from itertools import islice
from typing import Any

from ccformer.common.time_utils import format_time
from ccformer.features.ids import hash_ids
from ccformer.features.values import format_value
from ccformer.store import Store

_SUGGESTED_USER_COUNT = 32
_SUGGESTED_CANDIDATE_COUNT = 60
_MAX_HISTORY_EVENTS = 200
_MAX_DISPLAYED_FEATURES = 4
_TITLE_FEATURES = ("title", "name")


def sample_suggestions(store: Store) -> dict[str, list[str]]:
    """Sample users, feature names and candidates, preferring items from recent events."""
    user_ids = store.sample_user_ids(_SUGGESTED_USER_COUNT)
    item_ids = {
        event.item_id
        for user_id in random.sample(user_ids, min(len(user_ids), 12))
        for event in store.list_user_events(user_id, None, 20)[0]
    }
    records, _ = store.list_items(limit=_SUGGESTED_CANDIDATE_COUNT)
    if len(item_ids) < _SUGGESTED_CANDIDATE_COUNT:
        item_ids.update(record.id for record in records)
    return {
        "users": user_ids,
        "candidates": random.sample(list(item_ids), min(len(item_ids), _SUGGESTED_CANDIDATE_COUNT)),
        "item_features": sorted({name for record in records for name in record.features}),
    }


def describe_user(store: Store, user_id: str) -> dict[str, object]:
    state = store.read_user(user_id)
    events, next_cursor = store.list_user_events(user_id, None, _MAX_HISTORY_EVENTS)
    items = describe_items(store, [event.item_id for event in events])
    return {
        "erased": state.erased,
        "details": _format_features(state.features),
        "events": [
            item | {"timestamp": format_time(event.time), "actions": event.actions}
            for item, event in zip(items, events, strict=True)
        ],
        "is_truncated": next_cursor is not None,
    }


def describe_items(store: Store, item_ids: list[str]) -> list[dict[str, object]]:
    descriptions: list[dict[str, object]] = []
    for item_id, record in zip(item_ids, store.get_items(hash_ids(item_ids)), strict=True):
        features = dict(record.features) if record else {}
        names = (name for title in _TITLE_FEATURES for name in features if name.lower() == title)
        descriptions.append(
            {
                "item_id": item_id,
                "is_stored": record is not None,
                "title": format_value(features.pop(next(names, ""), None))[:200],
                "details": _format_features(features),
            }
        )
    return descriptions


def _format_features(features: Mapping[str, Any]) -> str:
    names = islice(features, _MAX_DISPLAYED_FEATURES)
    return " · ".join(f"{name} {format_value(features[name])}"[:60] for name in names)
