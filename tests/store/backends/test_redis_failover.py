"""Failovers and resharding under write load, on real multi-node servers."""

import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from select import select

import pytest

from ccformer.store import Event, StoreUnavailable, open_store
from support.stores import (
    RedisClusterNodes,
    RedisServer,
    SentinelService,
    retry_until_available,
    wait_for_redis,
)

USER_IDS = [f"u{n}" for n in range(12)]


class WriteLoad:
    """Writes one event for each user, again and again, and retries as an HTTP client would."""

    def __init__(self, store):
        self._store, self.acknowledged_count, self._is_stopping = store, 0, False
        self._pool = ThreadPoolExecutor(1)

    def __enter__(self):
        self._future = self._pool.submit(self._write_until_stopped)
        self.wait_for_writes()
        return self

    def __exit__(self, error_type, *_):
        try:
            if not error_type:
                self.wait_for_writes()
        finally:
            self._is_stopping = True
            self._pool.shutdown()
        self._future.result()

    def wait_for_writes(self):
        expected_count = self.acknowledged_count + 3
        wait_for_redis(lambda: self.acknowledged_count >= expected_count or self._future.done())

    def assert_all_stored(self, store):
        """Every acknowledged event is stored, exactly once."""
        for user_id in USER_IDS:
            times = [t for batch in store.scan_events([user_id]) for t in batch.times.tolist()]
            assert times == list(range(self.acknowledged_count))

    def _write_until_stopped(self):
        for time in count():
            events = [Event(user_id, "i", time, [], f"r{time}") for user_id in USER_IDS]
            retry_until_available(lambda events=events: self._store.add_events(events))
            self.acknowledged_count += 1
            if self._is_stopping:
                return


@contextmanager
def serve_proxy(get_port):
    """Yield the port of a stable address. Each new connection goes to `get_port()`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", get_port())) as upstream:
                peers = {self.request: upstream, upstream: self.request}
                while data := (source := select(list(peers), [], [])[0][0]).recv(65536):
                    peers[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads, proxy.block_on_close = True, False
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()


def test_a_failover_behind_a_stable_address_reconnects(tmp_path):
    with (
        RedisServer(tmp_path / "old") as old,
        RedisServer(tmp_path / "new", replicaof=f"127.0.0.1 {old.port}") as new,
    ):
        new.wait_for_sync()
        with pytest.raises(StoreUnavailable, match="read-only replica"):
            open_store(tmp_path, new.url)
        target = [old]
        with (
            serve_proxy(lambda: target[-1].port) as port,
            open_store(tmp_path, url := f"redis://127.0.0.1:{port}") as store,
            open_store(tmp_path, url) as reading_store,
        ):
            with WriteLoad(store) as load:
                old.client.execute_command("FAILOVER")
                wait_for_redis(lambda: new.is_primary() and not old.is_primary())
                with pytest.raises(StoreUnavailable):
                    reading_store.check_health()
                target.append(new)
            assert retry_until_available(reading_store.check_health).generation == 1
            load.assert_all_stored(reading_store)


def test_a_sentinel_failover_loses_no_acknowledged_write(tmp_path):
    """The old primary keeps accepting writes for seconds after its replica is promoted."""
    with (
        SentinelService(tmp_path) as service,
        # A replica that has just synchronized may not confirm writes for another second.
        retry_until_available(lambda: open_store(tmp_path, service.url)) as store,
    ):
        old, new = service.nodes
        with open_store(tmp_path, service.url) as reading_store:
            store.add_events([Event("<erased>", "i", 1)])
            store.erase_user("<erased>")
            wait_for_redis(lambda: b"<erased>" not in old.read_files() + new.read_files())
            with WriteLoad(store) as load:
                service.sentinel.client.execute_command("SENTINEL", "FAILOVER", "main")
                # Sentinel closes the connections of the node that it promotes.
                wait_for_redis(lambda: retry_until_available(new.is_primary))
                wait_for_redis(lambda: retry_until_available(reading_store.check_health).generation)
            old.stop()
            load.assert_all_stored(reading_store)


def test_a_cluster_loses_no_acknowledged_write_in_resharding_and_failovers(tmp_path):
    with RedisClusterNodes(tmp_path) as cluster, open_store(tmp_path, cluster.url) as store:
        first, second, third = cluster.nodes
        with WriteLoad(store) as load:
            for source, target in ((first, second), (second, third), (third, first)):
                tags = {key.partition(b"}")[0] + b"}" for key in source.client.scan_iter()}
                assert len(tags) >= 2  # Users are spread over the primaries.
                # The last tag is the global one, where this node has it.
                for tag in (min(tags), max(tags)):
                    slot = source.client.execute_command("CLUSTER", "KEYSLOT", tag)
                    cluster.move_slot(slot, source, target)
                load.wait_for_writes()

            replica = cluster.add_replica(first)
            load.wait_for_writes()
            replica.client.execute_command("CLUSTER", "FAILOVER")  # Planned.
            wait_for_redis(lambda: replica.is_primary() and not first.is_primary())
            first.wait_for_sync()
            wait_for_redis(lambda: replica.client.info("replication")["connected_slaves"])
            load.wait_for_writes()

            replica.stop()  # Unplanned: the new primary crashes.
            first.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
        load.assert_all_stored(store)
        retry_until_available(store.check_health)
