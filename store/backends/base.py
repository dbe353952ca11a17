"""The backend interface: tables of bytes under 64-bit keys, and transactions over them."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from ccformer.features.arrays import Bools, Ints
from ccformer.features.ids import hash_id
from ccformer.store.types import StoreUnavailable

T = TypeVar("T")

UserTableName = Literal["heads", "directories", "users", "erased", "aliases", "merged_ids"]
"""Keyed by user hash. A sharded backend keeps all records of one user in one shard."""
GlobalTableName = Literal[
    "items",
    "deleted_items",
    "changes",
    "rankings",
    "ranked",
    "merges",
    "count_segments",  # Before the deltas, so that a live copy never counts a sealed delta twice.
    "count_deltas",
    "documents",
]
TableName = UserTableName | GlobalTableName
NestedTableName = Literal["pages", "links"]
"""Keyed by (user hash, key). They change only together with that user's directory."""

Records = dict[int, bytes]
Writes = dict[int, bytes | None]
"""None deletes the key."""
CommitFilter = Callable[[Ints], Bools]
"""Marks the user hashes whose writes were committed."""

ACTIONS_KEY = hash_id("actions")
REVISION_KEY = hash_id("revision")
FORMAT_KEY = hash_id("format")
MIN_INT64 = -(2**63)
MAX_INT64 = 2**63 - 1

WRITE_TIMEOUT_SECONDS = 3.0
BULK_WRITE_TIMEOUT_SECONDS = 60.0


class StaleReadError(StoreUnavailable):
    """A page was replaced after its directory was read. The read must be retried."""

    def __init__(self) -> None:
        super().__init__("a page that the user's directory lists is missing from the store")


class Snapshot(NamedTuple):
    """One user's records, read atomically, and the documents that ranking needs."""

    head: bytes | None
    directory: bytes | None
    record: bytes | None
    erased: bytes | None
    alias: bytes | None
    actions: bytes | None
    revision: bytes | None
    format_version: bytes | None
    pages: Records
    """Cache of this snapshot's pages. A remote backend fills it to save a round trip."""


class Transaction(ABC):
    """Buffers writes until the commit. Reads see them, and still hold at the commit."""

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
        self.reads: dict[TableName, Writes] = defaultdict(dict)
        self.puts: dict[TableName, Writes] = defaultdict(dict)
        self.nested_puts: dict[tuple[NestedTableName, int], Writes] = defaultdict(dict)
        self.cleared_users: list[int] = []
        """Users whose nested records are all deleted, before `nested_puts` are applied."""
        self.allow_when_full = False
        """Lets a deletion commit when the disk or Redis's memory is full."""

    @abstractmethod
    def prefetch(self, keys: Mapping[TableName, Sequence[int]]) -> None:
        """Load `keys` into `reads` in one round trip. A key that is there keeps its value."""

    def get(self, table: TableName, keys: Sequence[int]) -> list[bytes | None]:
        reads = self.reads[table]
        if missing_keys := [key for key in keys if key not in reads]:
            self.prefetch({table: missing_keys})
        if puts := self.puts.get(table):
            return [puts.get(key, reads[key]) for key in keys]
        return [reads[key] for key in keys]

    def get_nested(
        self, table: NestedTableName, keys: Mapping[int, Sequence[int]]
    ) -> dict[int, Records]:
        records = self.backend.get_nested(table, keys)
        for user, stored in records.items():
            if puts := self.nested_puts.get((table, user)):
                records[user] = {
                    key: value for key in keys[user] if (value := puts.get(key, stored.get(key)))
                }
        return records

    def find_erased(self, users: Sequence[int]) -> set[int]:
        return {user for user, mark in zip(users, self.get("erased", users), strict=True) if mark}

    def write_global(self, work: Callable[["Transaction", CommitFilter | None], None]) -> None:
        """Run `work`, which writes global tables only, as a consequence of writes to users.

        A sharded backend runs it at most once, in a second transaction, with a `CommitFilter`.
        """
        work(self, None)


class Backend(ABC):
    location: str
    """A path, or a URL without credentials."""
    generation = 0
    """Incremented by `check_health` when the data may have been replaced by an older state."""

    @abstractmethod
    def get(self, table: TableName, keys: Sequence[int]) -> list[bytes | None]: ...

    @abstractmethod
    def get_nested(
        self, table: NestedTableName, keys: Mapping[int, Sequence[int]]
    ) -> dict[int, Records]:
        """Return, for each user, the records of the keys that exist."""

    @abstractmethod
    def scan_nested(self, table: NestedTableName, user: int) -> Iterator[Records]:
        """Yield all of one user's records, in chunks."""

    @abstractmethod
    def get_range(self, table: TableName, start: int, limit: int) -> list[tuple[int, bytes]]:
        """Return the first `limit` records whose key is at least `start`, in key order."""

    @abstractmethod
    def read_snapshot(self, user: int, event_count: int = 0) -> Snapshot:
        """`event_count` hints how many of the user's newest events will be read next."""

    @abstractmethod
    def write(self, work: Callable[[Transaction], T], timeout: float = WRITE_TIMEOUT_SECONDS) -> T:
        """Run `work`, possibly more than once, and commit its writes durably or not at all.

        A sharded backend commits each shard on its own, so `work` that writes to several users
        must be idempotent.
        """

    @abstractmethod
    def get_write_version(self) -> object:
        """Return a value that changes whenever another process commits a write."""

    @abstractmethod
    def check_health(self) -> None:
        """Raise StoreUnavailable unless the backend can make a write durable."""

    @abstractmethod
    def purge_deleted_data(self, seconds_since_last_purge: float) -> bool:
        """Remove deleted records from the database's files. False means: call again later."""

    @abstractmethod
    def close(self) -> None: ...

    def copy_atomically(self, path: Path) -> bool:
        """Write a point-in-time SQLite copy to `path`. False if the backend cannot."""
        return False

    def reserve_space(self) -> None:
        """Set aside the space that `Transaction.allow_when_full` needs, if any."""
        return

    def write_bulk(self, work: Callable[[Transaction], T]) -> T:
        """Commit one step of a long job, then yield the write lock to waiting live writes."""
        result = self.write(work, BULK_WRITE_TIMEOUT_SECONDS)
        time.sleep(0.001)
        return result

    def scan(
        self, table: TableName, limit: int, start: int = MIN_INT64
    ) -> Iterator[list[tuple[int, bytes]]]:
        """Yield a table in key order. No lock or cursor is held between chunks."""
        while start <= MAX_INT64 and (records := self.get_range(table, start, limit)):
            yield records
            start = records[-1][0] + 1

    def scan_keys(self, table: TableName) -> Iterator[int]:
        return (key for records in self.scan(table, 4096) for key, _ in records)

    def build_unavailable_error(self, cause: object) -> StoreUnavailable:
        return StoreUnavailable(f"the store at {self.location} is unavailable: {cause}")


Reader = Backend | Transaction
