"""Which Redis node serves a key: one server, a Sentinel service, or a cluster."""

from abc import ABC, abstractmethod
from itertools import starmap
from typing import Any, NamedTuple

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.crc import key_slot
from redis.retry import Retry
from redis.sentinel import Sentinel

from ccformer.store.backends.redis_url import RedisUrl

Client = Any
"""A `redis.Redis` for one node. Its annotations mix synchronous and awaitable results."""

USER_SHARD_BITS = 10
"""Part of the stored format. A cluster has 1,024 user shards, each under one hash tag."""


class Primary(NamedTuple):
    client: Client
    replica_count: int
    """Replicas that a failover could promote. A write is acknowledged once all of them have it."""


class Topology(ABC):
    key_prefixes: tuple[str, ...] = ("ccformer:",)
    """One for each shard. The last shard has the global tables."""
    has_failover = True

    @abstractmethod
    def get_primary(self, shard: int) -> Primary: ...

    @abstractmethod
    def list_replicas(self) -> list[Client]: ...

    @abstractmethod
    def refresh(self) -> None:
        """Rediscover the nodes, after an error or a change in replication."""

    @abstractmethod
    def close(self) -> None: ...

    def poll(self) -> None:
        """Notice a failover that the old primary does not report."""
        return


class StandaloneTopology(Topology):
    has_failover = False

    def __init__(self, url: RedisUrl) -> None:
        address = dict(zip(("host", "port"), *url.addresses, strict=True)) if url.addresses else {}
        self._pool = redis.ConnectionPool(**address, **url.options, retry=_disable_retries())
        self._primary = Primary(redis.Redis(connection_pool=self._pool), 0)

    def get_primary(self, shard: int) -> Primary:
        return self._primary

    def list_replicas(self) -> list[Client]:
        return []

    def refresh(self) -> None:
        # Behind a stable address, only a new connection reaches the new primary.
        self._pool.disconnect(inuse_connections=False)

    def close(self) -> None:
        self._pool.disconnect()


class SentinelTopology(Topology):
    def __init__(self, url: RedisUrl) -> None:
        self._service_name = url.service_name
        self._options: dict[str, Any] = url.options | {"retry": _disable_retries()}
        sentinel_options = {
            name: value for name, value in self._options.items() if name not in ("db", "username")
        }
        self._sentinel: Any = Sentinel(
            url.addresses, sentinel_kwargs=sentinel_options | {"password": url.sentinel_password}
        )
        self._client = self._sentinel.master_for(url.service_name, **self._options)
        self._replica_addresses: list[tuple[str, int]] = []
        self.refresh()

    def get_primary(self, shard: int) -> Primary:
        return Primary(self._client, len(self._replica_addresses))

    def list_replicas(self) -> list[Client]:
        return [redis.Redis(*address, **self._options) for address in self._replica_addresses]

    def refresh(self) -> None:
        pool = self._client.connection_pool
        address = pool.get_master_address()
        # Discovery moves the Sentinel that answered to the front. During a failover it still lists
        # the promoted replica as linked, so the old primary cannot acknowledge another write.
        replicas = self._sentinel.sentinels[0].sentinel_slaves(self._service_name)
        if pool.get_master_address() != address:
            self.refresh()
            return
        self._replica_addresses = self._sentinel.filter_slaves(
            [replica for replica in replicas if replica.get("master-link-status") == "ok"]
        )

    def poll(self) -> None:
        self.refresh()

    def close(self) -> None:
        for client in (self._client, *self._sentinel.sentinels):
            client.connection_pool.disconnect()


class ClusterTopology(Topology):
    key_prefixes = tuple(f"ccformer:{{{tag}}}:" for tag in (*range(1 << USER_SHARD_BITS), "global"))

    def __init__(self, url: RedisUrl) -> None:
        self._cluster: Any = RedisCluster(
            startup_nodes=list(starmap(ClusterNode, url.addresses)),
            retry=_disable_retries(),
            **url.options,
        )
        self._slots = [key_slot(prefix.encode()) for prefix in self.key_prefixes]

    def get_primary(self, shard: int) -> Primary:
        nodes = self._cluster.nodes_manager.slots_cache[self._slots[shard]]
        return Primary(self._cluster.get_redis_connection(nodes[0]), len(nodes) - 1)

    def list_replicas(self) -> list[Client]:
        return list(map(self._cluster.get_redis_connection, self._cluster.get_replicas()))

    def refresh(self) -> None:
        self._cluster.nodes_manager.initialize()

    def close(self) -> None:
        self._cluster.close()


def connect_topology(url: RedisUrl) -> Topology:
    if url.mode == "cluster":
        return ClusterTopology(url)
    return SentinelTopology(url) if url.mode == "sentinel" else StandaloneTopology(url)


def _disable_retries() -> Retry:
    """A write whose response was lost may have committed, so only the caller may retry it."""
    return Retry(NoBackoff(), 0)
