"""The shared backend: Redis or Valkey, with optimistic transactions.

A record is the string `<prefix><table>:<key>`, and a sorted set per table lists the keys. A user's
pages, and their links, are one hash each. On a cluster the prefix has the shard's hash tag.
"""

import hashlib
import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, get_args

import numpy as np
import redis

from ccformer.store.backends.base import (
    ACTIONS_KEY,
    FORMAT_KEY,
    MAX_INT64,
    MIN_INT64,
    REVISION_KEY,
    WRITE_TIMEOUT_SECONDS,
    Backend,
    CommitFilter,
    NestedTableName,
    Records,
    Snapshot,
    StaleReadError,
    T,
    TableName,
    Transaction,
    UserTableName,
    Writes,
)
from ccformer.store.backends.fair_lock import FairLock
from ccformer.store.backends.redis_health import COMMIT_COUNT_KEY, RedisMonitor
from ccformer.store.backends.redis_router import (
    REDIRECT_ERRORS,
    REDIS_ERRORS,
    Command,
    RedisRouter,
)
from ccformer.store.backends.redis_topology import USER_SHARD_BITS, connect_topology
from ccformer.store.backends.redis_url import parse_redis_url
from ccformer.store.types import StoreUnavailable

_Item = TypeVar("_Item")

_SHARDED_TABLES = {*get_args(UserTableName), *get_args(NestedTableName)}
_SNAPSHOT_TABLES = ("heads", "directories", "users", "erased", "aliases", "pages")
_MAX_COMMAND_KEYS = 1000
"""Lua's `unpack` takes at most 8,000 values."""

# Walks the directory (pages.Directory) from its newest page until it has ARGV[1] events.
_SNAPSHOT_SCRIPT = b"""
local reply = redis.call('MGET', unpack(KEYS, 1, 5))
local remaining = tonumber(ARGV[1])
if reply[2] and remaining > 0 then
  local pages = cjson.decode(reply[2])[1]
  for i = #pages, 1, -1 do
    table.insert(reply, pages[i][1])
    table.insert(reply, redis.call('HGET', KEYS[6], pages[i][1]))
    remaining = remaining - pages[i][2]
    if remaining <= 0 then break end
  end
end
return reply
"""

# Compare-and-set. KEYS: the commit count, a key that never exists, the keys read, the keys written.
# ARGV: allow_when_full, the number of keys read, their SHA-1 digests, length-prefixed commands.
# The absent key makes a cluster reject the whole script while its slot is being migrated.
# Redis applies `maxmemory` only to a script's first write, and never to a deletion.
_COMMIT_SCRIPT = b"""
local i = tonumber(ARGV[2]) + 3
for k = 3, i - 1 do
  local value = redis.call('GET', KEYS[k])
  if (value and redis.sha1hex(value) or '') ~= ARGV[k] then return 0 end
end
if ARGV[1] == '1' then redis.call('UNLINK', KEYS[2]) end
local commit_count = redis.call('INCR', KEYS[1])
while ARGV[i] do
  local last = i + tonumber(ARGV[i])
  redis.call(unpack(ARGV, i + 1, last))
  i = last + 1
end
return commit_count
"""

logger = logging.getLogger(__name__)


class _RedisTransaction(Transaction):
    backend: "RedisBackend"

    def __init__(self, backend: "RedisBackend") -> None:
        super().__init__(backend)
        self.global_writes: list[Callable[[Transaction, CommitFilter | None], None]] = []

    def prefetch(self, keys: Mapping[TableName, Sequence[int]]) -> None:
        if "heads" in keys:  # Comparing the directory covers the pages and links that are read.
            keys = {**keys, "directories": [*keys["heads"], *keys.get("directories", ())]}
        for table, key, value in self.backend.fetch_records(keys):
            self.reads[table].setdefault(key, value)

    def write_global(self, work: Callable[[Transaction, CommitFilter | None], None]) -> None:
        if self.backend.is_sharded:
            self.global_writes.append(work)
        else:
            super().write_global(work)


class _ShardCommit:
    """The arguments of `_COMMIT_SCRIPT` for one shard."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self.written_keys: list[str] = []
        self.arguments: list[Any] = []

    def add_command(self, name: str, keys: Sequence[str], arguments: Sequence[Any]) -> None:
        self.written_keys += keys
        self.arguments += len(arguments) + 1, name, *arguments

    def build_command(self, prefix: str, allow_when_full: bool) -> Sequence[Any]:
        keys = [prefix + COMMIT_COUNT_KEY, f"{prefix}absent", *self.digests]
        keys += [key for key in dict.fromkeys(self.written_keys) if key not in self.digests]
        header = int(allow_when_full), len(self.digests), *self.digests.values()
        return "EVAL", _COMMIT_SCRIPT, len(keys), *keys, *header, *self.arguments


class RedisBackend(Backend):
    def __init__(self, url: str) -> None:
        parsed_url = parse_redis_url(url)
        self.location = parsed_url.location
        try:
            topology = connect_topology(parsed_url)
        except REDIS_ERRORS as error:
            raise self.build_unavailable_error(error) from None
        self._router = RedisRouter(topology, self.build_unavailable_error)
        self._monitor = RedisMonitor(parsed_url, self._router)
        self._prefixes = topology.key_prefixes
        self._global_shard = len(self._prefixes) - 1
        self.is_sharded = self._global_shard > 0
        self._write_lock = FairLock()
        document_keys = ACTIONS_KEY, REVISION_KEY, FORMAT_KEY
        self._read_documents_command: Command = (
            self._global_shard,
            ("MGET", *(f"{self._prefixes[-1]}documents:{key}" for key in document_keys)),
        )
        try:
            self._monitor.check_nodes()
        except BaseException:
            self.close()
            raise

    def get(self, table: TableName, keys: Sequence[int]) -> list[bytes | None]:
        values = {key: value for _, key, value in self.fetch_records({table: keys})}
        return [values[key] for key in keys]

    def fetch_records(
        self, keys: Mapping[TableName, Sequence[int]]
    ) -> Iterator[tuple[TableName, int, bytes | None]]:
        keys_by_shard = defaultdict(list)
        for table, table_keys in keys.items():
            for key in table_keys:
                keys_by_shard[self._get_shard(table, key)].append((table, key))
        commands = [
            (shard, ("MGET", *(f"{self._prefixes[shard]}{table}:{key}" for table, key in pairs)))
            for shard, pairs in keys_by_shard.items()
        ]
        for pairs, values in zip(keys_by_shard.values(), self._router.read(commands), strict=True):
            for (table, key), value in zip(pairs, values, strict=True):
                yield table, key, value

    def get_nested(
        self, table: NestedTableName, keys: Mapping[int, Sequence[int]]
    ) -> dict[int, Records]:
        responses = self._router.read(
            [self._build_hash_command("HMGET", table, user, *keys[user]) for user in keys]
        )
        return {
            user: {key: value for key, value in zip(keys[user], values, strict=True) if value}
            for user, values in zip(keys, responses, strict=True)
        }

    def scan_nested(self, table: NestedTableName, user: int) -> Iterator[Records]:
        cursor = None
        while cursor != b"0":
            command = self._build_hash_command("HSCAN", table, user, cursor or 0, "COUNT", 256)
            ((cursor, fields),) = self._router.read([command])
            yield dict(zip(map(int, fields[::2]), fields[1::2], strict=True))

    def get_range(self, table: TableName, start: int, limit: int) -> list[tuple[int, bytes]]:
        # Shards partition the key range in order. They are read in groups that double in size.
        shard, last_shard = self._get_shard(table, start), self._get_shard(table, MAX_INT64)
        arguments = b"[" + _to_member(start), "+", "LIMIT", 0, limit
        members: list[bytes] = []
        group_size = 1
        while shard <= last_shard and len(members) < limit:
            group = range(shard, min(shard + group_size, last_shard + 1))
            for response in self._router.read(
                [
                    (s, ("ZRANGEBYLEX", f"{self._prefixes[s]}{table}:keys", *arguments))
                    for s in group
                ]
            ):
                members += response
            shard, group_size = group.stop, 2 * group_size
        keys = [int.from_bytes(member) + MIN_INT64 for member in members[:limit]]
        records = [
            (k, value) for k, value in zip(keys, self.get(table, keys), strict=True) if value
        ]
        # If they were all deleted in between, an empty result would end a scan early.
        return records if records or not keys else self.get_range(table, keys[-1] + 1, limit)

    def read_snapshot(self, user: int, event_count: int = 0) -> Snapshot:
        shard = self._get_shard("heads", user)
        keys = [f"{self._prefixes[shard]}{table}:{user}" for table in _SNAPSHOT_TABLES]
        command = shard, ("EVAL", _SNAPSHOT_SCRIPT, len(keys), *keys, event_count)
        values, documents = self._router.read([command, self._read_documents_command])
        pages = {key: page for key, page in zip(values[5::2], values[6::2], strict=True) if page}
        return Snapshot._make((*values[:5], *documents, pages))

    def write(self, work: Callable[[Transaction], T], timeout: float = WRITE_TIMEOUT_SECONDS) -> T:
        deadline = time.monotonic() + timeout
        error = conflict_error = self.build_unavailable_error(
            f"the write conflicted with other writes for {timeout} s"
        )
        # This process's threads take turns, so that only other processes can cause a retry.
        while (remaining := deadline - time.monotonic()) > 0 and self._write_lock.acquire(
            remaining
        ):
            transaction, committed_shards = _RedisTransaction(self), list[int]()
            try:
                result = work(transaction)
                failures = self._commit(transaction, committed_shards)
            except StaleReadError:
                failures = [None]
            finally:
                self._write_lock.release()
                if transaction.global_writes and committed_shards:
                    self._commit_global_writes(transaction, committed_shards)
            if not failures:
                return result
            for failure in failures:
                error = self._router.build_response_error(failure) if failure else conflict_error
                if failure and not isinstance(failure, REDIRECT_ERRORS):
                    raise error
            time.sleep(random.uniform(0, 0.02 if any(failures) else 0.003))
        raise error

    def get_write_version(self) -> object:
        return self._monitor.read_commit_counts(range(len(self._prefixes)))

    def check_health(self) -> None:
        self.generation += self._monitor.check_nodes()

    def purge_deleted_data(self, seconds_since_last_purge: float) -> bool:
        return self._monitor.rewrite_files(seconds_since_last_purge)

    def close(self) -> None:
        self._router.topology.close()

    def _get_shard(self, table: str, key: int) -> int:
        if self.is_sharded and table in _SHARDED_TABLES:
            return (key - MIN_INT64) >> (64 - USER_SHARD_BITS)
        return self._global_shard

    def _build_hash_command(self, name: str, table: str, user: int, *arguments: Any) -> Command:
        shard = self._get_shard(table, user)
        return shard, (name, f"{self._prefixes[shard]}{table}:{user}", *arguments)

    def _commit(
        self, transaction: Transaction, committed_shards: list[int]
    ) -> list[redis.RedisError | None]:
        """Fill `committed_shards`. Return each other shard's error, or None for a conflict."""
        commits = self._build_commits(transaction)
        commands = [
            (shard, commit.build_command(self._prefixes[shard], transaction.allow_when_full))
            for shard, commit in commits.items()
        ]
        failures = []
        for shard, response in zip(commits, self._router.send(commands, True), strict=True):
            if isinstance(response, int) and response:
                self._monitor.record_commit(shard, response)
                committed_shards.append(shard)
            else:
                failures.append(response or None)
        return failures

    def _commit_global_writes(self, transaction: _RedisTransaction, shards: list[int]) -> None:
        def run_global_writes(global_transaction: Transaction) -> None:
            global_transaction.allow_when_full = transaction.allow_when_full
            for work in transaction.global_writes:
                work(global_transaction, mark_committed)

        def mark_committed(users: Any) -> Any:
            return np.isin((users >> (64 - USER_SHARD_BITS)) + (1 << USER_SHARD_BITS - 1), shards)

        try:
            self.write(run_global_writes)
        except StoreUnavailable as error:
            logger.warning("item counters miss the events of one committed write: %s", error)

    def _build_commits(self, transaction: Transaction) -> dict[int, _ShardCommit]:
        commits: dict[int, _ShardCommit] = defaultdict(_ShardCommit)
        for user in transaction.cleared_users:
            for nested_table in get_args(NestedTableName):
                shard, (name, key) = self._build_hash_command("UNLINK", nested_table, user)
                commits[shard].add_command(name, [key], [key])
        for table, puts in transaction.puts.items():
            puts_by_shard: dict[int, Writes] = defaultdict(dict)
            for record_key, value in puts.items():
                puts_by_shard[self._get_shard(table, record_key)][record_key] = value
            for shard, shard_puts in puts_by_shard.items():
                _add_record_writes(commits[shard], f"{self._prefixes[shard]}{table}:", shard_puts)
        for (nested_table, user), puts in transaction.nested_puts.items():
            shard = self._get_shard(nested_table, user)
            _add_hash_writes(commits[shard], f"{self._prefixes[shard]}{nested_table}:{user}", puts)

        # A retry may find its rows already on the primary. It still commits, to wait for replicas.
        reads = [
            (self._get_shard(table, record_key), table, record_key, value)
            for table, values in transaction.reads.items()
            for record_key, value in values.items()
        ]
        shards = {*commits, *(shard for shard, table, _, _ in reads if table in ("heads", "users"))}
        for shard, table, record_key, value in reads:
            if shard in shards or not shards:
                digest = hashlib.sha1(value, usedforsecurity=False).hexdigest() if value else ""
                commits[shard].digests[f"{self._prefixes[shard]}{table}:{record_key}"] = digest
        return commits


def _add_record_writes(commit: _ShardCommit, prefix: str, puts: Writes) -> None:
    index_key = f"{prefix}keys"
    for chunk in _split([key for key, value in puts.items() if not value]):
        names = [f"{prefix}{key}" for key in chunk]
        commit.add_command("UNLINK", names, names)
        commit.add_command("ZREM", [index_key], [index_key, *map(_to_member, chunk)])
    for chunk in _split([key for key, value in puts.items() if value]):
        names = [f"{prefix}{key}" for key in chunk]
        commit.add_command("MSET", names, _flatten(zip(names, map(puts.get, chunk), strict=True)))
        members = _flatten((0, _to_member(key)) for key in chunk)
        commit.add_command("ZADD", [index_key], [index_key, *members])


def _add_hash_writes(commit: _ShardCommit, hash_key: str, puts: Writes) -> None:
    add_command = partial(commit.add_command, keys=[hash_key])
    for fields in _split([key for key, value in puts.items() if not value]):
        add_command("HDEL", arguments=[hash_key, *fields])
    for pairs in _split([(key, value) for key, value in puts.items() if value]):
        add_command("HSET", arguments=[hash_key, *_flatten(pairs)])


def _split(items: list[_Item]) -> Iterator[list[_Item]]:
    starts = range(0, len(items), _MAX_COMMAND_KEYS)
    return (items[start : start + _MAX_COMMAND_KEYS] for start in starts)


def _flatten(pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    return [value for pair in pairs for value in pair]


def _to_member(key: int) -> bytes:
    """Encode `key` so that lexicographic order equals numeric order."""
    return (key - MIN_INT64).to_bytes(8)
