"""Sends commands to the primaries of their shards, pipelined per node."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis import exceptions

from ccformer.store.backends.redis_topology import Client, Topology
from ccformer.store.types import StoreUnavailable

REDIS_ERRORS = (redis.RedisError, exceptions.RedisClusterException)
REDIRECT_ERRORS = (
    exceptions.AskError,
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
    exceptions.ReadOnlyError,
)
"""The command did not run: its slot is moving, or its node is no longer the primary."""

COOLDOWN_SECONDS = 1.0
"""After a timeout, calls fail at once for this long, so that they do not accumulate."""
REPLICATION_TIMEOUT_MS = 500
_READ_RETRY_SECONDS = 1.0
_MIN_REFRESH_INTERVAL_SECONDS = 0.05
_REPLICA_COUNT_TTL_SECONDS = 1.0

Command = tuple[int, Sequence[Any]]
"""A shard, and the command's name and arguments."""

logger = logging.getLogger(__name__)


class RedisRouter:
    def __init__(
        self, topology: Topology, build_error: Callable[[object], StoreUnavailable]
    ) -> None:
        self.topology = topology
        self._build_error = build_error
        self._cooldown_until = 0.0
        self._refresh_lock = threading.Lock()
        self._next_refresh_time = 0.0
        self._online_replicas: dict[Client, tuple[int, float]] = {}

    def read(self, commands: Sequence[Command]) -> list[Any]:
        """Return the responses, following redirects."""
        deadline = time.monotonic() + _READ_RETRY_SECONDS
        while True:
            responses = self.send(commands)
            error = next((r for r in responses if isinstance(r, redis.RedisError)), None)
            if error is None:
                return responses
            if not isinstance(error, REDIRECT_ERRORS) or time.monotonic() > deadline:
                raise self.build_response_error(error)
            time.sleep(0.005)

    def send(self, commands: Sequence[Command], is_write: bool = False) -> list[Any]:
        """Return a response or a ResponseError for each command. Writes wait for replication."""
        with self.translate_errors():
            indices_by_primary = defaultdict(list)
            for index, (shard, _) in enumerate(commands):
                indices_by_primary[self.topology.get_primary(shard)].append(index)
            responses: list[Any] = [None] * len(commands)
            is_redirected = False
            for (client, replica_count), indices in indices_by_primary.items():
                pipeline = [commands[index][1] for index in indices]
                must_wait = is_write and self.topology.has_failover
                if must_wait:
                    replica_count = max(replica_count, self.count_online_replicas(client))
                    pipeline.append(("WAIT", replica_count, REPLICATION_TIMEOUT_MS))
                results = _run_pipeline(client, pipeline)
                for index, result in zip(indices, results, strict=False):
                    responses[index] = result
                    is_redirected |= isinstance(result, REDIRECT_ERRORS)
                if must_wait and any(isinstance(result, int) for result in results[:-1]):
                    self._check_replication(client, results[-1], replica_count)
            if is_redirected:
                self.refresh_topology()
            return responses

    def count_online_replicas(self, client: Client) -> int:
        """The primary knows of a new replica before Sentinel or the slot map does."""
        count, expiry_time = self._online_replicas.get(client, (None, 0.0))
        if count is not None and time.monotonic() < expiry_time:
            return count
        sections = client.info("replication").values()
        new_count = sum(isinstance(s, dict) and s.get("state") == "online" for s in sections)
        self._online_replicas[client] = new_count, time.monotonic() + _REPLICA_COUNT_TTL_SECONDS
        if count not in (None, new_count):
            self.refresh_topology()
        return new_count

    def refresh_topology(self) -> None:
        with self._refresh_lock:
            if time.monotonic() >= self._next_refresh_time:
                with suppress(*REDIS_ERRORS):  # The next command reports the outage.
                    self.topology.refresh()
                self._next_refresh_time = time.monotonic() + _MIN_REFRESH_INTERVAL_SECONDS

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        if time.monotonic() < self._cooldown_until:
            raise self._build_error(f"it timed out less than {COOLDOWN_SECONDS} s ago")
        try:
            yield
        except REDIS_ERRORS as error:
            if isinstance(error, redis.TimeoutError):
                self._cooldown_until = time.monotonic() + COOLDOWN_SECONDS
            self.refresh_topology()
            raise self._build_error(error) from None

    def build_response_error(self, error: Exception) -> StoreUnavailable:
        if isinstance(error, exceptions.AskError | exceptions.TryAgainError):
            return self._build_error("the hash slot is being migrated")
        return self._build_error(error)

    def _check_replication(self, client: Client, confirmed: object, replica_count: int) -> None:
        if not isinstance(confirmed, int) or confirmed < replica_count:
            self._online_replicas.pop(client, None)
            raise redis.RedisError(
                f"not all {replica_count} replicas confirmed the write within"
                f" {REPLICATION_TIMEOUT_MS} ms (WAIT returned {confirmed})"
            )


def _run_pipeline(client: Client, commands: Sequence[Sequence[Any]]) -> list[Any]:
    """Unlike redis-py's Pipeline, this keeps command arguments (users' data) out of errors."""
    pool = client.connection_pool
    connection = pool.get_connection()
    try:
        connection.send_packed_command(connection.pack_commands(commands))
        responses = []
        for _ in commands:
            try:
                responses.append(connection.read_response())
            except redis.ResponseError as error:
                responses.append(error)
        if any(isinstance(response, exceptions.ReadOnlyError) for response in responses):
            connection.disconnect()
        return responses
    except BaseException:
        connection.disconnect()  # Unread responses would answer the next command.
        raise
    finally:
        pool.release(connection)
