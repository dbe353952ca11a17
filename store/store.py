"""The store's interface. Times are microseconds; calls are safe across threads and processes."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson

from ccformer.common.errors import UserError, check_format_version
from ccformer.features.arrays import Bools, Ints
from ccformer.features.count_entries import load_entry_kernel
from ccformer.features.events import MAX_ACTIONS, encode_actions
from ccformer.features.history import HistoryRule
from ccformer.features.ids import hash_id, hash_ids
from ccformer.features.values import LIST_SEPARATOR
from ccformer.store import erasure, feature_records, item_changes, merging, migration, ranking_log
from ccformer.store.aliases import find_linked_users, resolve_aliases
from ccformer.store.backends.base import (
    ACTIONS_KEY,
    MAX_INT64,
    MIN_INT64,
    Backend,
    Transaction,
)
from ccformer.store.backends.sqlite import SQLITE_FILE, SqliteBackend
from ccformer.store.counters import CounterLog
from ccformer.store.documents import (
    FORMAT_VERSION,
    put_document,
    read_document,
    read_documents,
    update_document,
)
from ccformer.store.events import bulk
from ccformer.store.events.codec import encode_events
from ccformer.store.events.pages import Head
from ccformer.store.events.reader import EMPTY_HISTORY, UserReader, read_with_retry
from ccformer.store.events.writer import add_rows
from ccformer.store.feature_records import Update
from ccformer.store.types import (
    ANY_ACTION,
    Event,
    EventBatch,
    FeatureRecord,
    ImportCounts,
    ItemChanges,
    Ranking,
    Routing,
    StoreNotFoundError,
    StoreStatus,
    StoreUnavailable,
    UserState,
    format_cursor,
    parse_cursor,
)

_SCAN_RECORDS = 1000


def open_store(home: Path, url: str | None = None, *, create: bool = True) -> "Store":
    """Open the Redis store at `url`, or else the SQLite store in `home`."""
    backend = open_backend(home, url, create)
    try:
        return Store(backend, create)
    except BaseException:
        backend.close()
        raise


def open_backend(home: Path, url: str | None, create: bool) -> Backend:
    if url:
        from ccformer.store.backends.redis import RedisBackend  # Importing redis takes 0.1 s.

        backend = RedisBackend(url)
        if create:
            _create_home(home)
        return backend
    if create:
        _create_home(home)
    elif not (home / SQLITE_FILE).is_file():
        raise StoreNotFoundError(
            f"there is no store in {home.absolute()}: check --home, or pass --store for Redis"
        )
    return SqliteBackend(home / SQLITE_FILE)


def allow_volatile_store(url: str | None) -> str | None:
    """Return `url` with the option that accepts a Redis that can lose acknowledged writes."""
    return url and f"{url}{'&' if '?' in url else '?'}allow_volatile=true"


class Store:
    """A write is durable when it returns. Any call may raise StoreUnavailable.

    The id of a user who was merged into another user refers to that user in every method.
    """

    def __init__(self, backend: Backend, create: bool = True) -> None:
        self.backend, self.location = backend, backend.location
        self._merge_lock = threading.Lock()
        version, routing, is_incomplete = read_documents(
            backend, "format", "routing", migration.INCOMPLETE_DOCUMENT
        )
        if is_incomplete:
            raise UserError(
                f"the store at {self.location} is an incomplete copy: run `ccformer store migrate`"
                " again"
            )
        self.is_new = version is None
        """Whether opening it created the store."""
        if self.is_new and not create:
            raise StoreNotFoundError(
                f"there is no store at {self.location}: check --store and its database number"
            )
        version = version or update_document(backend, "format", lambda old: old or FORMAT_VERSION)
        check_format_version(f"the store at {self.location}", version, FORMAT_VERSION)
        self._has_seen_routing = routing is not None
        backend.reserve_space()
        self.counters = CounterLog(backend)
        if version == 1:
            self.counters.backfill(bulk.scan_rows(backend))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.backend.close()

    # Operation

    def check_health(self) -> StoreStatus:
        """Raise StoreUnavailable if the store is down, emptied, read-only or not durable."""
        self.backend.check_health()
        version, routing, count = read_documents(self.backend, "format", "routing", "erasure_count")
        self._check_not_emptied(version, routing)
        return StoreStatus(self.backend.generation, count or 0)

    def run_maintenance(self) -> None:
        """Complete an interrupted merge and a deferred purge. Call it every few seconds."""
        with self._merge_lock:
            if merge := merging.read_pending_merge(self.backend):
                merging.complete_merge(self.backend, merge)
        erasure.purge_erased_data(self.backend)
        self.backend.reserve_space()

    def create_backup(self, path: Path) -> None:
        """Copy the store to a new SQLite file while it is in use."""
        if path.exists():
            raise UserError(f"{path} exists: back up to a new file")
        if not self.backend.copy_atomically(path):
            migration.copy_to_file(self.backend, path)

    # Events

    def list_actions(self) -> tuple[str, ...]:
        return _parse_actions(self.backend.get("documents", [ACTIONS_KEY])[0])

    def add_actions(self, names: Iterable[str]) -> tuple[str, ...]:
        """The list only grows, so an action keeps its bit."""
        new_names, registered_names = list(names), self.list_actions()
        for name in new_names:
            if not name or LIST_SEPARATOR in name:
                raise UserError(f"the action name {name!r} is empty or contains '|'")

        def extend_actions(old_names: list[str] | None) -> list[str]:
            all_names = list(dict.fromkeys([*(old_names or ()), *new_names]))
            if len(all_names) > MAX_ACTIONS:
                raise UserError(
                    f"the store would have {len(all_names)} actions, above the limit of"
                    f" {MAX_ACTIONS}"
                )
            return all_names

        if set(new_names) <= set(registered_names):
            return registered_names
        return tuple(update_document(self.backend, "actions", extend_actions))

    def add_events(self, events: Sequence[Event]) -> int:
        """Add all events or none (on a cluster: for each user). Return the accepted count.

        The events of erased users are not accepted.
        """
        if not events:
            return 0
        load_entry_kernel()
        users = list(map(hash_id, {event.user_id for event in events}))

        def write_events(transaction: Transaction) -> int:
            transaction.prefetch(
                {"heads": users, "erased": users, "aliases": users, "documents": [ACTIONS_KEY]}
            )
            action_names = _parse_actions(transaction.reads["documents"][ACTIONS_KEY])
            return add_rows(encode_events(events, action_names), transaction).added

        return self.backend.write(write_events)

    def import_events(self, batches: Iterable[EventBatch]) -> ImportCounts:
        """Add rows in short transactions. Idempotent, and fastest when sorted by user and time."""
        counts = ImportCounts()
        for batch in batches:
            counts += bulk.import_batch(self.backend, batch, self.add_actions(batch.action_names))
        with suppress(StoreUnavailable):  # The next reader of the counters seals them instead.
            self.counters.seal_deltas()
        return counts

    def delete_events(self, user_ids: Iterable[str] | None, start: int, end: int) -> int:
        """Delete these users' rows (None: all users') with `start <= time <= end`; count them."""
        users = self.backend.scan_keys("heads") if user_ids is None else self._hash_users(user_ids)
        return bulk.delete_events(self.backend, users, start, end)

    def delete_expired(self, before: int) -> int:
        """Delete older events and rankings, in short transactions. Return the event count."""
        ranking_log.delete_expired(self.backend, before)
        event_count = bulk.delete_expired(self.backend, before)
        self.counters.delete_expired(before)
        return event_count

    def scan_events(self, user_ids: Iterable[str] | None = None) -> Iterator[EventBatch]:
        """Yield every row, or those of some users. A user's rows are adjacent, in history order."""
        users = None if user_ids is None else self._hash_users(user_ids)
        return bulk.scan_events(self.backend, users)

    # Users

    def read_user(
        self,
        user_id: str,
        rule: HistoryRule | None = None,
        cutoff_time: int | None = None,
        acted_on: Collection[str] | None = None,
    ) -> UserState:
        """Read what ranking needs, as of strictly before `cutoff_time`.

        `acted_on` (action names, or ANY_ACTION) also asks for the items that have one of them.
        """
        generation = self.backend.generation

        def read_state(reader: UserReader) -> UserState:
            snapshot, acted_items = reader.snapshot, None
            if not snapshot.format_version:
                raise self._build_emptied_error()
            action_names = _parse_actions(snapshot.actions)
            history = (
                reader.read_history(rule, action_names, cutoff_time) if rule else EMPTY_HISTORY
            )
            if acted_on is not None:
                mask = encode_actions(set(acted_on).intersection(action_names), action_names)
                acted_items = reader.read_acted_items(
                    MAX_INT64 if acted_on == ANY_ACTION else mask, cutoff_time
                )
            return UserState(
                history,
                feature_records.unpack_record(snapshot.record).features if snapshot.record else {},
                bool(snapshot.erased),
                item_changes.qualify_revision(snapshot.revision, generation),
                reader.user,
                acted_items,
            )

        event_count = rule.length - 1 if rule else 0
        return read_with_retry(self.backend, hash_id(user_id), read_state, event_count)

    def list_acted_items(
        self, user_id: str, actions: Collection[str] | None = None, cutoff_time: int | None = None
    ) -> Ints:
        """Return the sorted hashes of the items with one of `actions` (None: any action)."""
        items = self.read_user(
            user_id, None, cutoff_time, ANY_ACTION if actions is None else actions
        )[-1]
        assert items is not None
        return items

    def get_event_item_ids(
        self, user_id: str, event_times: Ints, item_hashes: Ints
    ) -> list[str | None]:
        """Return the item ids of some events of a History, or None for a deleted event."""
        positions = list(zip(event_times.tolist(), item_hashes.tolist(), strict=True))
        return read_with_retry(self.backend, hash_id(user_id), lambda r: r.read_item_ids(positions))

    def list_user_events(
        self, user_id: str, cursor: str | None = None, limit: int = 100
    ) -> tuple[list[Event], str | None]:
        """Return the rows of `limit` events, newest first, and the next page's cursor if any."""
        position = parse_cursor(cursor, MAX_INT64)
        span = read_with_retry(
            self.backend, hash_id(user_id), lambda r: r.read_span(position, limit, backward=True)
        )
        events = bulk.decode_spans(self.backend, [span]).to_events()[::-1]
        return events, format_cursor(span.rows[0].item()[:2]) if span.has_more else None

    def sample_user_ids(self, limit: int) -> list[str]:
        """Return some of the users who have events."""
        heads = self.backend.get_range("heads", MIN_INT64, limit)
        return [Head.unpack(head).user_id.decode() for _, head in heads]

    def scan_user_ids(self) -> Iterator[list[str]]:
        """Yield each user who has events or features, once."""
        for heads in self.backend.scan("heads", _SCAN_RECORDS):
            yield [Head.unpack(head).user_id.decode() for _, head in heads]
        for records in self.scan_users():
            user_heads = self.backend.get("heads", [hash_id(record.id) for record in records])
            if user_ids := [r.id for r, head in zip(records, user_heads, strict=True) if not head]:
                yield user_ids

    def put_users(self, updates: Iterable[Update]) -> None:
        feature_records.put_records(self.backend, "users", updates)

    def import_users(self, updates: Iterable[Update], as_of: int = 0) -> ImportCounts:
        return feature_records.import_records(self.backend, "users", updates, as_of)

    def scan_users(self) -> Iterator[list[FeatureRecord]]:
        return feature_records.scan_records(self.backend, "users")

    def merge_users(self, source_user_id: str, target_user_id: str) -> bool:
        """Move the source's events and features to the target, for good. Idempotent.

        Returns False, and changes nothing, if either user is erased.
        """
        with self._merge_lock:
            return merging.merge_users(self.backend, source_user_id, target_user_id)

    def resolve_user_ids(self, user_ids: Iterable[str]) -> list[str]:
        """Replace the id of each merged user with that of their target."""
        user_ids = list(user_ids)
        users, resolved_ids = hash_ids(user_ids).tolist(), user_ids.copy()
        for start in range(0, len(users), _SCAN_RECORDS):
            aliases = resolve_aliases(self.backend, users[start : start + _SCAN_RECORDS])
            for index in range(start, min(start + _SCAN_RECORDS, len(users))):
                if alias := aliases.get(users[index]):
                    resolved_ids[index] = alias.user_id or user_ids[index]
        return resolved_ids

    def erase_user(self, user_id: str) -> Ints:
        """Delete all data of a user and of the ids merged with theirs. Return those ids' hashes.

        The hashes stay, so that later writes leave the user out.
        """
        return np.array(sorted(erasure.erase_user(self.backend, hash_id(user_id))), np.int64)

    def list_erased_users(self) -> Ints:
        """Return their hashes, sorted."""
        return np.fromiter(self.backend.scan_keys("erased"), np.int64)

    def get_erasure_count(self) -> int:
        """Return a number that changes at each erasure."""
        return int(read_document(self.backend, "erasure_count") or 0)

    # Items

    def put_items(self, updates: Iterable[Update]) -> None:
        """Merge features, all or nothing. None removes a feature."""
        feature_records.put_records(self.backend, "items", updates)

    def import_items(self, updates: Iterable[Update], as_of: int = 0) -> ImportCounts:
        """Merge a file's features, except those written or deleted live after `as_of`."""
        return feature_records.import_records(self.backend, "items", updates, as_of)

    def delete_items(self, item_ids: Iterable[str]) -> int:
        """Mark items as deleted until they are put again. Return how many had a record."""
        items = list({hash_id(item_id) for item_id in item_ids})
        return self.backend.write(partial(feature_records.delete_items, items))

    def get_item(self, item_id: str) -> FeatureRecord | None:
        return feature_records.get_items(self.backend, [hash_id(item_id)])[0]

    def get_items(self, hashes: Ints) -> list[FeatureRecord | None]:
        return feature_records.get_items(self.backend, hashes.tolist())

    def list_items(
        self, cursor: str | None = None, limit: int = 100
    ) -> tuple[list[FeatureRecord], str | None]:
        """Return `limit` items in hash order, and the next page's cursor if any."""
        return feature_records.list_items(self.backend, cursor, limit)

    def scan_items(self) -> Iterator[list[FeatureRecord]]:
        return feature_records.scan_records(self.backend, "items")

    def list_newest_items(self, limit: int) -> list[tuple[str, int]]:
        """Return the ids and creation times of the last items that `put_items` created."""
        newest_items = read_document(self.backend, "newest_items") or []
        return [(item_id, created_time) for item_id, created_time in newest_items[:limit]]

    def list_deleted_items(self) -> Ints:
        """Return their hashes, sorted."""
        return np.fromiter(self.backend.scan_keys("deleted_items"), np.int64)

    def find_deleted_items(self, hashes: Ints) -> Bools:
        return np.fromiter(map(bool, self.backend.get("deleted_items", hashes.tolist())), np.bool_)

    def get_revision(self) -> int:
        """Return a number that changes whenever an item does. It is valid in this process only."""
        generation = self.backend.generation
        return item_changes.qualify_revision(read_document(self.backend, "revision"), generation)

    def list_changed_items(self, since: int) -> tuple[int, Ints | None]:
        """Return the current revision, and the items changed after `since` or None if unknown."""
        return item_changes.list_changed_items(self.backend, since)

    def read_item_changes(self, since: int | None) -> ItemChanges:
        """Return what a copy of the catalog at revision `since` (None: no copy) must apply."""
        revision, items = self.list_changed_items(-1 if since is None else since)
        if items is None:
            return ItemChanges(revision, True, self.scan_items(), self.list_deleted_items())
        chunks = [items[i : i + _SCAN_RECORDS] for i in range(0, len(items), _SCAN_RECORDS)]
        deleted = np.concatenate([items[:0], *(c[self.find_deleted_items(c)] for c in chunks)])
        pages = (list(filter(None, self.get_items(chunk))) for chunk in chunks)
        return ItemChanges(revision, False, filter(None, pages), deleted)

    # Routing and documents

    def get_routing(self) -> Routing:
        version, routing = read_documents(self.backend, "format", "routing")
        self._check_not_emptied(version, routing)
        return _parse_routing(routing)

    def promote_if_unset(self, name: str, version: str) -> bool:
        """Make a version live if its name has none. Return whether it did."""

        def promote(transaction: Transaction) -> bool:
            live, default = _parse_routing(read_document(transaction, "routing"))
            put_document(transaction, "routing", ({name: version} | live, default or name))
            return name not in live

        return self.backend.write(promote)

    def promote_version(self, name: str, version: str, default: bool = False) -> None:
        def promote(document: Any) -> Any:
            live, default_name = _parse_routing(document)
            return live | {name: version}, name if default else default_name or name

        # A rollback must not depend on free space.
        update_document(self.backend, "routing", promote, allow_when_full=True)

    def retire_model(self, name: str) -> None:
        """Remove a model name from routing, unless it is the default."""

        def retire(document: Any) -> Any:
            live, default = _parse_routing(document)
            if name == default:
                raise UserError(
                    f"{name} answers /v1/rank: first run `ccformer promote OTHER --default`"
                )
            return {other: live[other] for other in live if other != name}, default

        update_document(self.backend, "routing", retire, allow_when_full=True)

    def get_document(self, name: str) -> Any:
        """Return a small JSON value, or None."""
        return read_document(self.backend, f"user/{name}")

    def update_document(self, name: str, update: Callable[[Any], Any]) -> Any:
        """Replace a value atomically. `update` may run more than once, and aborts by raising."""
        return update_document(self.backend, f"user/{name}", update)

    # Ranking log

    def log_rankings(self, rankings: Sequence[Ranking], max_rankings: int = 1_000_000) -> None:
        """Append to the log, which retains about the newest `max_rankings` rankings."""
        ranking_log.append_rankings(self.backend, rankings, max_rankings)

    def scan_rankings(self) -> Iterator[list[Ranking]]:
        """Yield the log, oldest first."""
        return ranking_log.scan_rankings(self.backend)

    def is_ranking_log_trimmed(self) -> bool:
        """Whether the log has lost its oldest rankings to its limit or to retention."""
        return ranking_log.is_trimmed(self.backend)

    def list_user_rankings(
        self, user_id: str, cursor: str | None = None, limit: int = 100
    ) -> tuple[list[Ranking], str | None]:
        """Return `limit` rankings, newest first, and the next page's cursor if any."""
        users = find_linked_users(self.backend, [hash_id(user_id)])
        return ranking_log.list_user_rankings(self.backend, users, cursor, limit)

    def _hash_users(self, user_ids: Iterable[str]) -> list[int]:
        return list(dict.fromkeys(map(hash_id, self.resolve_user_ids(user_ids))))

    def _check_not_emptied(self, version: int | None, routing: object) -> None:
        # Another process may have initialized the emptied store, but routing is never deleted.
        if version is None or (routing is None and self._has_seen_routing):
            raise self._build_emptied_error()
        if routing is not None:
            self._has_seen_routing = True

    def _build_emptied_error(self) -> StoreUnavailable:
        return self.backend.build_unavailable_error(
            "it was emptied after this process opened it; restore it from a backup"
        )


def _create_home(home: Path) -> None:
    """A new home is private. An existing directory, such as a volume, keeps its mode."""
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create the home directory {home}: {error.strerror}") from error


@lru_cache(maxsize=8)
def _parse_actions(packed: bytes | None) -> tuple[str, ...]:
    return tuple(orjson.loads(packed or b"[]"))


def _parse_routing(document: Any) -> Routing:
    return Routing._make(document or ({}, None))
