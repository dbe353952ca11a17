"""Copying every record from one backend to another."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import get_args

import orjson

from ccformer.common.errors import UserError, check_format_version
from ccformer.features.ids import hash_id
from ccformer.store import ranking_log
from ccformer.store.aliases import find_linked_users
from ccformer.store.backends.base import (
    FORMAT_KEY,
    MIN_INT64,
    Backend,
    GlobalTableName,
    NestedTableName,
    Records,
    StaleReadError,
    TableName,
    Transaction,
    UserTableName,
    Writes,
)
from ccformer.store.backends.sqlite import SqliteBackend
from ccformer.store.documents import FORMAT_VERSION, read_document, update_document
from ccformer.store.events.pages import Head
from ccformer.store.types import StoreNotFoundError

INCOMPLETE_DOCUMENT = "incomplete_copy"
"""Present in the target until the copy is complete. Such a store does not open."""

_TABLES: tuple[TableName, ...] = get_args(UserTableName) + get_args(GlobalTableName)
_SCAN_RECORDS = 256
_MAX_BUFFERED_RECORDS = 8192
_MAX_BUFFERED_BYTES = 2 << 20
_MAX_COPY_ATTEMPTS = 100


def migrate_store(source: Backend, target: Backend) -> Counter[str]:
    """Copy a store that is not being written. Return the record count of each table."""
    if not (version := read_document(source, "format")) or read_document(
        source, INCOMPLETE_DOCUMENT
    ):
        raise StoreNotFoundError(f"there is no complete store at {source.location}")
    check_format_version(f"the store at {source.location}", version, FORMAT_VERSION)
    write_version = source.get_write_version()
    _prepare_target(target)
    counts = _Copier(source, target).copy_store()
    if source.get_write_version() != write_version:
        raise UserError(
            f"the store at {source.location} was written during the copy: stop the servers and"
            " jobs that use it, and run the command again"
        )
    update_document(target, INCOMPLETE_DOCUMENT, lambda _: None)
    return counts


def copy_to_file(source: Backend, path: Path) -> None:
    """Copy a store that is in use. Each user's events are copied as of one moment."""
    with closing(SqliteBackend(path)) as target:
        _Copier(source, target).copy_store()


def _prepare_target(target: Backend) -> None:
    """Reject a target that has data, unless it is from an interrupted copy."""
    if not read_document(target, INCOMPLETE_DOCUMENT):
        for table in _TABLES:
            keys = {key for key, _ in target.get_range(table, MIN_INT64, 2)}
            if keys - ({FORMAT_KEY} if table == "documents" else set()):
                raise UserError(f"the store at {target.location} is not empty: use a new one")
        update_document(target, INCOMPLETE_DOCUMENT, lambda _: True)
        return
    buffer = _WriteBuffer(target)
    for table in _TABLES:
        for key in target.scan_keys(table):
            if table == "directories":
                buffer.clear_user(key)
            if (table, key) != ("documents", hash_id(INCOMPLETE_DOCUMENT)):
                buffer.put(table, key, None)
    buffer.flush()


class _WriteBuffer:
    """Collects writes, and commits them in order, in transactions of bounded size."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._reset()

    def put(self, table: TableName, key: int, value: bytes | None) -> None:
        self._puts[table][key] = value
        self._add_size(1, len(value or b""))

    def put_nested(self, table: NestedTableName, user: int, records: Records) -> None:
        self._nested_puts[table, user].update(records)
        self._add_size(len(records), sum(map(len, records.values())))

    def clear_user(self, user: int) -> None:
        for table in get_args(NestedTableName):
            self._nested_puts.pop((table, user), None)
        self._cleared_users.append(user)

    def flush(self) -> None:
        def apply_writes(transaction: Transaction) -> None:
            transaction.cleared_users += self._cleared_users
            transaction.puts.update(self._puts)
            transaction.nested_puts.update(self._nested_puts)

        self._backend.write_bulk(apply_writes)
        self._reset()

    def _add_size(self, record_count: int, byte_count: int) -> None:
        self._record_count += record_count
        self._byte_count += byte_count
        if self._record_count >= _MAX_BUFFERED_RECORDS or self._byte_count >= _MAX_BUFFERED_BYTES:
            self.flush()

    def _reset(self) -> None:
        self._puts: dict[TableName, Writes] = defaultdict(dict)
        self._nested_puts: dict[tuple[NestedTableName, int], Writes] = defaultdict(dict)
        self._cleared_users: list[int] = []
        self._record_count = self._byte_count = 0


class _Copier:
    def __init__(self, source: Backend, target: Backend) -> None:
        self._source, self._buffer = source, _WriteBuffer(target)
        self._counts = Counter[str]()

    def copy_store(self) -> Counter[str]:
        # A merge or erasure during the copy changes users that may already have been copied.
        pending_merges = self._source.get_range("merges", MIN_INT64, 1)
        erased, aliased = (set(self._source.scan_keys(t)) for t in ("erased", "aliases"))
        for heads in self._source.scan("heads", _SCAN_RECORDS):
            self._copy_events(heads)
        self._copy_table("users")
        for table in _TABLES:  # Documents come last, so they list every action in use.
            if table not in ("heads", "directories", "users", "ranked"):
                self._copy_table(table)
        changed_users = {*self._source.scan_keys("erased")} - erased
        changed_users |= {*self._source.scan_keys("aliases")} - aliased
        for _, packed in pending_merges:
            changed_users.update(orjson.loads(packed)[:2])
        self._recopy_users(find_linked_users(self._source, changed_users))
        self._buffer.flush()
        return self._counts

    def _copy_table(self, table: TableName) -> None:
        for records in self._source.scan(table, _SCAN_RECORDS):
            self._counts[table] += len(records)
            for key, value in records:
                self._buffer.put(table, key, value)
                if table == "rankings":  # Rebuilt, so that it matches a chunk that is growing.
                    self._buffer.put("ranked", key, ranking_log.build_user_index(value))

    def _copy_events(self, heads: list[tuple[int, bytes]]) -> None:
        self._counts["heads"] += len(heads)
        directories = self._source.get("directories", [user for user, _ in heads])
        for (user, head), directory in zip(heads, directories, strict=True):
            if directory or Head.unpack(head).has_pages:
                self._copy_paged_user(user)
            else:
                self._buffer.put("heads", user, head)

    def _copy_paged_user(self, user: int) -> None:
        for _ in range(_MAX_COPY_ATTEMPTS):
            snapshot = self._source.read_snapshot(user)
            # The directory goes first: it is how a later run finds the pages of an interrupted one.
            self._buffer.put("directories", user, snapshot.directory)
            self._buffer.put("heads", user, snapshot.head)
            for table in get_args(NestedTableName):
                for records in self._source.scan_nested(table, user):
                    self._buffer.put_nested(table, user, records)
            if self._source.get("directories", [user]) == [snapshot.directory]:
                return
            self._buffer.clear_user(user)
        raise StaleReadError

    def _recopy_users(self, users: Iterable[int]) -> None:
        for user in users:
            self._buffer.clear_user(user)
            self._copy_paged_user(user)
            for table in get_args(UserTableName):
                if table not in ("heads", "directories"):
                    self._buffer.put(table, user, self._source.get(table, [user])[0])
