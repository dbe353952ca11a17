"""Events, items, users, routing and the ranking log, in SQLite or Redis."""

from ccformer.store.store import Store, allow_volatile_store, open_store
from ccformer.store.types import (
    ANY_ACTION,
    Event,
    EventBatch,
    FeatureRecord,
    ImportCounts,
    ItemChanges,
    MergeConflictError,
    Ranking,
    Routing,
    StoreNotFoundError,
    StoreStatus,
    StoreUnavailable,
    UserState,
)

__all__ = [
    "ANY_ACTION",
    "Event",
    "EventBatch",
    "FeatureRecord",
    "ImportCounts",
    "ItemChanges",
    "MergeConflictError",
    "Ranking",
    "Routing",
    "Store",
    "StoreNotFoundError",
    "StoreStatus",
    "StoreUnavailable",
    "UserState",
    "allow_volatile_store",
    "open_store",
]
