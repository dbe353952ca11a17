"""Checks of the Redis nodes: durability settings, restarts and data loss; and file rewrites."""

import logging
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis

from ccformer.store.backends.redis_router import RedisRouter
from ccformer.store.backends.redis_topology import Client
from ccformer.store.backends.redis_url import RedisUrl
from ccformer.store.types import StoreUnavailable

COMMIT_COUNT_KEY = "commits"

_SAMPLED_SHARDS = 8
_URL_SCHEMES = {"cluster": "redis+cluster://", "sentinel": "redis+sentinel://"}
_MAX_AWAITED_BYTES = 64 << 20
_REWRITE_TIMEOUT_SECONDS = 1.0
_REWRITE_INTERVAL_FACTOR = 10
_REWRITE_FLAGS = ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress")

logger = logging.getLogger(__name__)


class RedisMonitor:
    """Each shard counts its commits, so a count below one seen earlier means lost writes."""

    def __init__(self, url: RedisUrl, router: RedisRouter) -> None:
        self._url, self._router, self._topology = url, router, router.topology
        self._max_commit_counts = [0] * len(self._topology.key_prefixes)
        self._run_ids: dict[Client, str] = {}
        self._check_count = 0

    def record_commit(self, shard: int, commit_count: int) -> None:
        self._max_commit_counts[shard] = max(self._max_commit_counts[shard], commit_count)

    def check_nodes(self) -> bool:
        """Check the new primaries and one other. Return whether cached data may be invalid."""
        with self._router.translate_errors():
            self._topology.poll()
            shards_by_client = self._group_shards()
            self._check_count += 1
            run_ids = {c: self._run_ids[c] for c in shards_by_client if c in self._run_ids}
            sampled_shards = {len(self._max_commit_counts) - 1}
            for index, (client, shards) in enumerate(shards_by_client.items()):
                if client in run_ids and index != self._check_count % len(shards_by_client):
                    continue
                # Removed first, so that a node that fails is checked on every call.
                old_run_id = self._run_ids.pop(client, None)
                run_ids[client] = self._check_primary(client, old_run_id)
                is_same_process = run_ids[client] == old_run_id
                sample_size = min(len(shards), _SAMPLED_SHARDS) if is_same_process else len(shards)
                sampled_shards.update(random.sample(shards, sample_size))
                if is_same_process:
                    self._run_ids[client] = run_ids[client]
        has_lost_writes = self._detect_lost_writes(list(sampled_shards))
        has_new_primary, self._run_ids = run_ids != self._run_ids, run_ids
        return has_lost_writes or has_new_primary

    def read_commit_counts(self, shards: Sequence[int]) -> list[Any]:
        """A count is bytes, None before the first commit, or an error while its slot moves."""
        prefixes = self._topology.key_prefixes
        return self._router.send([(s, ("GET", prefixes[s] + COMMIT_COUNT_KEY)) for s in shards])

    def rewrite_files(self, seconds_since_last_rewrite: float) -> bool:
        """Start rewriting each node's AOF and RDB files, which retain deleted values."""
        with self._router.translate_errors():
            clients = [*self._group_shards(), *self._topology.list_replicas()]
            infos = [_wait_for_rewrite(client) for client in clients]
            rewrite_seconds = max(info.get("aof_last_rewrite_time_sec", 0) for info in infos)
            # Rewrites fork and write the whole data set, so they get a tenth of the time at most.
            is_due = seconds_since_last_rewrite >= _REWRITE_INTERVAL_FACTOR * rewrite_seconds
            if not is_due or any(map(_is_rewriting, infos)):
                return False
            for client, info in zip(clients, infos, strict=True):
                try:
                    if info.get("aof_enabled"):
                        client.bgrewriteaof()
                    # A replica writes an RDB file at each full synchronization.
                    is_replica = info.get("role") == "slave"
                    if is_replica or info.get("rdb_saves") or _get_config(client, "save"):
                        client.bgsave(schedule=True)
                except redis.ResponseError as error:
                    if "in progress" in str(error):
                        return False
                    logger.warning("erased data stays in Redis's files until a rewrite: %s", error)
            for client in clients:
                _wait_for_rewrite(client)
        return True

    def _group_shards(self) -> dict[Client, list[int]]:
        shards_by_client = defaultdict(list)
        for shard in range(len(self._max_commit_counts)):
            shards_by_client[self._topology.get_primary(shard).client].append(shard)
        return shards_by_client

    def _check_primary(self, client: Client, old_run_id: str | None) -> str:
        """Return the server's run id."""
        info = client.info()
        mode = info.get("redis_mode") or info.get("server_mode")
        if mode in _URL_SCHEMES and self._url.mode == "standalone":
            raise redis.RedisError(f"it runs in {mode} mode; use a {_URL_SCHEMES[mode]} URL")
        if info.get("role") == "slave":
            raise redis.RedisError("it is a read-only replica")
        run_id = str(info.get("run_id"))
        if self._url.allow_volatile:
            return run_id
        # INFO works where CONFIG is disabled. Keys have no expiry, so volatile-* evicts none.
        settings = [] if info.get("aof_enabled") else ["appendonly yes"]
        if run_id != old_run_id and _get_config(client, "appendfsync") not in (None, "always"):
            settings.append("appendfsync always")
        if str(info.get("maxmemory_policy")).startswith("allkeys"):
            settings.append("maxmemory-policy noeviction")
        if settings:
            raise StoreUnavailable(
                f"the store at {self._url.location} can lose acknowledged writes: configure Redis"
                f" with {', '.join(f'`{setting}`' for setting in settings)}. To accept the risk,"
                " pass --allow-volatile-store to `serve`, or add ?allow_volatile=true to the URL"
            )
        return run_id

    def _detect_lost_writes(self, shards: Sequence[int]) -> bool:
        expected_counts = [self._max_commit_counts[shard] for shard in shards]
        lost_count = 0
        for shard, expected, response in zip(
            shards, expected_counts, self.read_commit_counts(shards), strict=True
        ):
            if isinstance(response, redis.RedisError):
                continue
            if (actual := int(response or 0)) < expected:
                lost_count += expected - actual
                self._max_commit_counts[shard] = actual
            self.record_commit(shard, actual)
        if lost_count:
            logger.error(
                "the store at %s lost at least %d commits: it restarted empty or from an older"
                " snapshot. Caches are dropped; repeat recent writes and erasures",
                self._url.location,
                lost_count,
            )
        return lost_count > 0


def _get_config(client: Client, name: str) -> str | None:
    """None where CONFIG is disabled, as on most managed services."""
    with suppress(redis.ResponseError):
        value: str | None = client.config_get(name).get(name)
        return value
    return None


def _is_rewriting(info: dict[str, Any]) -> bool:
    return any(map(info.get, _REWRITE_FLAGS))


def _wait_for_rewrite(client: Client) -> dict[str, Any]:
    """Return the node's INFO, after a short wait if a small data set is being rewritten."""
    deadline = time.monotonic() + _REWRITE_TIMEOUT_SECONDS
    while True:
        info: dict[str, Any] = client.info()
        is_small = info.get("used_memory", 0) < _MAX_AWAITED_BYTES
        if not (is_small and _is_rewriting(info) and time.monotonic() < deadline):
            return info
        time.sleep(0.01)
