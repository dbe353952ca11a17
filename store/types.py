"""The types that the store takes and returns."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from ccformer.common.errors import UserError
from ccformer.features.arrays import Ints
from ccformer.features.events import decode_actions
from ccformer.features.history import History
from ccformer.features.spec import Record

ANY_ACTION = ("|",)
"""Stands for all actions. No action can have this name."""

_CURSOR = struct.Struct(">qq")


class StoreUnavailable(UserError):
    """The disk is full, a lock timed out, or Redis is down. The same call may succeed later."""


class StoreNotFoundError(UserError):
    """There is no store at the location, and the caller did not ask to create one."""


class MergeConflictError(UserError):
    """The source user is already merged into another user."""


class Event(NamedTuple):
    """One row of a log. Rows that share a user and item, and a request or time, are one event."""

    user_id: str
    item_id: str
    time: int
    actions: Sequence[str] = ()
    request_id: str | None = None
    context: Record | None = None
    value: float | None = None


@dataclass(frozen=True)
class EventBatch:
    """Rows of a log as columns."""

    action_names: Sequence[str]
    user_ids: Sequence[str]
    item_ids: Sequence[str]
    times: Ints
    actions: Ints
    """Bit i stands for `action_names[i]`."""
    request_ids: Sequence[str | None] | None = None
    contexts: Sequence[Record | None] | None = None
    values: Sequence[float | None] | None = None
    event_times: Ints | None = None
    """The time of the event that each row belongs to. Scans set it, and writes ignore it."""

    def __len__(self) -> int:
        return len(self.times)

    def to_events(self) -> list[Event]:
        actions = [decode_actions(bits, self.action_names) for bits in self.actions.tolist()]
        nulls = [None] * len(self)
        optional = (column or nulls for column in (self.request_ids, self.contexts, self.values))
        columns = self.user_ids, self.item_ids, self.times.tolist(), actions, *optional
        return list(map(Event._make, zip(*columns, strict=True)))


@dataclass(frozen=True)
class ImportCounts:
    """How imported rows or records compare with the stored ones."""

    added: int = 0
    """New, or with actions or features that the stored one lacked."""
    unchanged: int = 0
    conflicting: int = 0
    """The store keeps an action or value that the input contradicts."""
    skipped: int = 0
    """Belonging to erased users."""

    def __add__(self, other: "ImportCounts") -> "ImportCounts":
        return ImportCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class UserState(NamedTuple):
    """All that a ranking needs from the store."""

    history: History
    features: Record
    erased: bool
    revision: int
    """The item catalog's revision."""
    user_hash: int = 0
    """The hash of the user's id or, after a merge, of the target's id."""
    acted_items: Ints | None = None
    """Sorted item hashes, if `read_user` was given `acted_on`."""


class FeatureRecord(NamedTuple):
    """An item or a user."""

    id: str
    features: dict[str, Any]


class ItemChanges(NamedTuple):
    """What a copy of the catalog must apply to reach `revision`: `pages`, then `deleted`."""

    revision: int
    is_snapshot: bool
    """Whether this is the whole catalog, which replaces the copy."""
    pages: Iterator[list[FeatureRecord]]
    deleted: Ints


class StoreStatus(NamedTuple):
    generation: int
    """Changes when Redis restarts, fails over or loses writes. Caches must then be dropped."""
    erasure_count: int
    """Changes at each erasure, in any process."""


class Routing(NamedTuple):
    live: dict[str, str]
    """The live version of each model name."""
    default: str | None
    """The model name that serves /v1/rank."""


class Ranking(NamedTuple):
    """One served request in the ranking log."""

    request_id: str
    user_id: str | None
    time: int
    model: str | None
    version: str | None
    items: Sequence[str]
    scores: Sequence[float]
    experiment: str | None = None
    variant: str | None = None


def format_cursor(position: tuple[int, int]) -> str:
    return _CURSOR.pack(*position).hex()


def parse_cursor(cursor: str | None, default: int) -> tuple[int, int]:
    try:
        return _CURSOR.unpack(bytes.fromhex(cursor)) if cursor else (default, default)
    except (ValueError, struct.error):
        raise UserError("cursor must be the next_cursor of an earlier page", "cursor") from None
