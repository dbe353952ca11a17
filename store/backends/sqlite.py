"""The embedded backend: one SQLite file in WAL mode, shared by threads and processes.

It uses apsw, which bundles a current SQLite. Releases before 3.51.3, which `sqlite3` links on most
systems, have a race in the WAL reset that can lose commits.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any, get_args

import apsw
import orjson

from ccformer.common.errors import UserError
from ccformer.store.backends.base import (
    ACTIONS_KEY,
    FORMAT_KEY,
    MAX_INT64,
    MIN_INT64,
    REVISION_KEY,
    WRITE_TIMEOUT_SECONDS,
    Backend,
    GlobalTableName,
    NestedTableName,
    Records,
    Snapshot,
    T,
    TableName,
    Transaction,
    UserTableName,
    Writes,
)
from ccformer.store.backends.fair_lock import FairLock

SQLITE_FILE = "store.db"
RESERVE_FILE = "store.reserve"
MIN_RESERVE_BYTES = 1 << 20
MAX_RESERVE_BYTES = 64 << 20

_POLL_SECONDS = 0.0003
_SCAN_RECORDS = 256
_MAX_BOUND_KEYS = 8
_DISK_FULL_ERRORS = (apsw.FullError, apsw.IOError, apsw.CantOpenError)

# `secure_delete` zeroes a deleted record, but not the copies that b-tree rebalancing leaves behind.
# So a personal value is padded until only zeros are in the tree and the rest exactly fills overflow
# pages, which never move. The sizes follow from "B-tree Pages" in SQLite's file format.
_PAGE_BYTES = 2048
_IN_TREE_BYTES = (_PAGE_BYTES - 12) * 32 // 255 - 23
_OVERFLOW_PAGE_BYTES = _PAGE_BYTES - 4
_PADDED_TABLES = {"heads", "directories", "users", "aliases", "merges", "rankings", "pages"}

_SCHEMA = {
    **dict.fromkeys(
        get_args(UserTableName) + get_args(GlobalTableName), "(key INTEGER PRIMARY KEY, value BLOB)"
    ),
    "pages": "(user INT, key INT, value BLOB, UNIQUE (user, key))",
    "links": "(user INT, key INT, value BLOB, PRIMARY KEY (user, key)) WITHOUT ROWID",
}
_WRITER_PRAGMAS = [
    f"page_size = {_PAGE_BYTES}",
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",
    "secure_delete = ON",
    "cache_size = -16384",
    "wal_autocheckpoint = 8192",
    f"journal_size_limit = {64 << 20}",
]
_SNAPSHOT_QUERY = "SELECT " + ", ".join(
    f"(SELECT value FROM {table} WHERE key = {key})"
    for table, key in (
        *((table, "?1") for table in ("heads", "directories", "users", "erased", "aliases")),
        *(("documents", key) for key in (ACTIONS_KEY, REVISION_KEY, FORMAT_KEY)),
    )
)

_Query = Callable[[str, Any], list[Any]]


class _SqliteTransaction(Transaction):
    def __init__(self, backend: Backend, query: _Query) -> None:
        super().__init__(backend)
        self._query = query

    def prefetch(self, keys: Mapping[TableName, Sequence[int]]) -> None:
        for table, table_keys in keys.items():
            records, reads = _select_records(self._query, table, table_keys), self.reads[table]
            for key in table_keys:
                reads[key] = records.get(key)


class SqliteBackend(Backend):
    def __init__(self, path: Path) -> None:
        self.location = str(path)
        self._path = path.absolute()
        self._readers: list[apsw.Connection] = []
        self._write_lock = FairLock()
        self._deadline = 0.0
        try:
            _create_private_file(self._path)
            self._inode = self._path.stat().st_ino
            self._writer = apsw.Connection(str(self._path))
        except (OSError, apsw.Error) as error:
            raise self.build_unavailable_error(error) from error
        try:
            self._run_locked(self._initialize, WRITE_TIMEOUT_SECONDS, lambda: True)
        except BaseException:
            self._writer.close()
            raise

    def get(self, table: TableName, keys: Sequence[int]) -> list[bytes | None]:
        return list(map(_select_records(self._query_reader, table, keys).get, keys))

    def get_nested(
        self, table: NestedTableName, keys: Mapping[int, Sequence[int]]
    ) -> dict[int, Records]:
        return {
            user: _select_records(self._query_reader, table, user_keys, user)
            for user, user_keys in keys.items()
        }

    def scan_nested(self, table: NestedTableName, user: int) -> Iterator[Records]:
        query = f"SELECT key, value FROM {table} WHERE user = ? AND key >= ? ORDER BY key LIMIT ?"
        start = MIN_INT64
        while start <= MAX_INT64 and (
            rows := self._query_reader(query, (user, start, _SCAN_RECORDS))
        ):
            yield _unpad_records(table, rows)
            start = rows[-1][0] + 1

    def get_range(self, table: TableName, start: int, limit: int) -> list[tuple[int, bytes]]:
        query = f"SELECT key, value FROM {table} WHERE key >= ? ORDER BY key LIMIT ?"
        return list(_unpad_records(table, self._query_reader(query, (start, limit))).items())

    def read_snapshot(self, user: int, event_count: int = 0) -> Snapshot:
        (row,) = self._query_reader(_SNAPSHOT_QUERY, (user,))
        head, directory, record, erased, alias, actions, revision, format_version = row
        return Snapshot(
            head and _unpad(head),
            directory and _unpad(directory),
            record and _unpad(record),
            erased,
            alias and _unpad(alias),
            actions,
            revision,
            format_version,
            {},
        )

    def write(self, work: Callable[[Transaction], T], timeout: float = WRITE_TIMEOUT_SECONDS) -> T:
        transaction: Transaction | None = None

        def commit() -> T:
            nonlocal transaction
            self._query_writer("BEGIN IMMEDIATE")
            transaction = _SqliteTransaction(self, self._query_writer)
            result = work(transaction)
            for user in transaction.cleared_users:
                for nested_table in get_args(NestedTableName):
                    self._query_writer(f"DELETE FROM {nested_table} WHERE user = ?", (user,))
            for table, puts in transaction.puts.items():
                self._apply_writes(table, puts)
            for (nested_table, user), puts in transaction.nested_puts.items():
                self._apply_writes(nested_table, puts, user)
            self._query_writer("COMMIT")
            return result

        return self._run_locked(
            commit, timeout, lambda: bool(transaction and transaction.allow_when_full)
        )

    def get_write_version(self) -> object:
        return self._run_locked(lambda: self._query_writer("PRAGMA data_version"))

    def check_health(self) -> None:
        # SQLite keeps committing to an unlinked file, and those commits are lost at exit.
        with suppress(OSError):
            if self._path.stat().st_ino == self._inode:
                return
        raise self.build_unavailable_error("the file was deleted or replaced; restart the process")

    def purge_deleted_data(self, seconds_since_last_purge: float) -> bool:
        def truncate_wal() -> bool:
            return not self._query_writer("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]

        deadline = time.monotonic() + WRITE_TIMEOUT_SECONDS
        while not self._run_locked(truncate_wal, WRITE_TIMEOUT_SECONDS, lambda: True):
            if time.monotonic() > deadline:
                cause = "a long-running reader keeps deleted data in the write-ahead log"
                raise self.build_unavailable_error(cause)
            time.sleep(_POLL_SECONDS)
        self.reserve_space()
        return True

    def copy_atomically(self, path: Path) -> bool:
        try:
            _create_private_file(path)
            with (
                closing(self._connect_reader()) as source,
                closing(apsw.Connection(str(path))) as target,
                target.backup("main", source, "main") as backup,
            ):
                backup.step()
        except apsw.Error as error:
            path.unlink(missing_ok=True)
            raise UserError(f"cannot write the backup {path}: {error}") from error
        return True

    def reserve_space(self) -> None:
        """Grow the reserve file to the size of the database, or until the disk is full."""
        with suppress(OSError):
            database_bytes = sum(Path(f"{self._path}{end}").stat().st_size for end in ("", "-wal"))
            reserve_bytes = min(database_bytes + MIN_RESERVE_BYTES, MAX_RESERVE_BYTES)
            _create_private_file(path := self._path.with_name(RESERVE_FILE))
            with path.open("r+b", buffering=0) as file:
                for _ in range(file.seek(0, os.SEEK_END), reserve_bytes, 1 << 16):
                    file.write(bytes(1 << 16))

    def close(self) -> None:
        with self._write_lock:
            while self._readers:
                self._readers.pop().close()
            self._writer.close()

    def _initialize(self) -> None:
        for pragma in _WRITER_PRAGMAS:
            self._query_writer(f"PRAGMA {pragma}")
        existing_tables = {name for (name,) in self._query_writer("SELECT name FROM sqlite_master")}
        if not existing_tables.issuperset(_SCHEMA):
            self._query_writer("BEGIN IMMEDIATE")
            for table, columns in _SCHEMA.items():
                self._query_writer(f"CREATE TABLE IF NOT EXISTS {table} {columns}")
            self._query_writer("COMMIT")

    def _connect_reader(self) -> apsw.Connection:
        connection = apsw.Connection(str(self._path), apsw.SQLITE_OPEN_READWRITE)
        connection.set_busy_timeout(int(WRITE_TIMEOUT_SECONDS * 1000))
        return connection

    def _query_reader(self, query: str, parameters: Any) -> list[Any]:
        try:
            try:
                reader = self._readers.pop()
            except IndexError:
                reader = self._connect_reader()
            try:
                return reader.execute(query, parameters).fetchall()
            finally:
                self._readers.append(reader)
        except apsw.Error as error:
            raise self.build_unavailable_error(error) from error

    def _query_writer(self, query: str, parameters: Any = None) -> list[Any]:
        # SQLite's busy handler backs off to 100 ms, and would miss the gaps in a bulk job.
        while True:
            try:
                return self._writer.execute(query, parameters).fetchall()
            except apsw.BusyError:
                if time.monotonic() > self._deadline:
                    raise
            time.sleep(_POLL_SECONDS)

    def _run_locked(
        self,
        operation: Callable[[], T],
        timeout: float = WRITE_TIMEOUT_SECONDS,
        may_use_reserve: Callable[[], bool] = lambda: False,
    ) -> T:
        """Run `operation` on the writer connection, and roll back what it leaves uncommitted."""
        deadline = time.monotonic() + timeout
        if not self._write_lock.acquire(timeout=timeout):
            raise self.build_unavailable_error("database is locked")
        self._deadline = deadline
        try:
            try:
                return self._run_or_roll_back(operation)
            except _DISK_FULL_ERRORS:
                if not may_use_reserve():
                    raise
            try:
                with suppress(OSError):
                    os.truncate(self._path.with_name(RESERVE_FILE), 0)
                return self._run_or_roll_back(operation)
            finally:
                self.reserve_space()  # Before ordinary writes take the space.
        except apsw.Error as error:
            raise self.build_unavailable_error(error) from error
        finally:
            self._write_lock.release()

    def _run_or_roll_back(self, operation: Callable[[], T]) -> T:
        try:
            return operation()
        finally:
            if self._writer.in_transaction:
                self._writer.execute("ROLLBACK")

    def _apply_writes(self, table: str, puts: Writes, *user: int) -> None:
        if deleted := [(key, *user) for key, value in puts.items() if value is None]:
            user_condition = " AND user = ?" if user else ""
            self._writer.executemany(f"DELETE FROM {table} WHERE key = ?{user_condition}", deleted)
        is_padded = table in _PADDED_TABLES
        if rows := [
            (*user, key, _pad(value) if is_padded else value)
            for key in sorted(puts)
            if (value := puts[key])
        ]:
            self._writer.executemany(
                f"INSERT INTO {table} VALUES ({'?, ' if user else ''}?, ?)"
                " ON CONFLICT DO UPDATE SET value = excluded.value",
                rows,
            )


def _create_private_file(path: Path) -> None:
    """SQLite gives its WAL and shared-memory files the mode of the database file."""
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)


def _select_records(query: _Query, table: str, keys: Sequence[int], *user: int) -> Records:
    key_count = len(keys) if len(keys) <= _MAX_BOUND_KEYS else None
    parameters = (*user, *keys) if key_count is not None else (*user, orjson.dumps(keys).decode())
    rows = query(_build_select(table, key_count, bool(user)), parameters)
    return _unpad_records(table, rows) if rows else {}


@cache
def _build_select(table: str, key_count: int | None, is_nested: bool) -> str:
    """Without `key_count`, the keys are one JSON parameter, so the statement can be cached."""
    keys = "SELECT value FROM json_each(?)" if key_count is None else ", ".join("?" * key_count)
    return f"SELECT key, value FROM {table} WHERE {'user = ? AND ' * is_nested}key IN ({keys})"


def _pad(value: bytes) -> bytes:
    padding_bytes = -(len(value) + 2) % _OVERFLOW_PAGE_BYTES
    return b"".join((bytes(_IN_TREE_BYTES), value, bytes(padding_bytes), padding_bytes.to_bytes(2)))


def _unpad(stored: bytes) -> bytes:
    return stored[_IN_TREE_BYTES : -2 - int.from_bytes(stored[-2:])]


def _unpad_records(table: str, rows: list[tuple[int, bytes]]) -> Records:
    return {key: _unpad(value) for key, value in rows} if table in _PADDED_TABLES else dict(rows)
