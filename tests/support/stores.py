"""Real Redis servers for tests: one node, a Sentinel service, or a cluster. All on loopback."""

import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import psutil
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ccformer.store import StoreUnavailable
from support.programs import require_program

SLOT_COUNT = 16384


def retry_until_available(call, timeout_seconds=30):
    """Return the first result of `call` that is not a connection error or StoreUnavailable."""
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(StoreUnavailable, redis.ConnectionError):
            return call()
        time.sleep(0.02)
    return call()


def wait_for_redis(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "Redis did not reach the expected state"
        time.sleep(0.02)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class RedisServer:
    """Has the settings that make a write durable, unless `settings` override them."""

    def __init__(self, directory, password=None, **settings):
        self.directory, self.port = directory, find_free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, protocol=2, retry=Retry(NoBackoff(), 0))
        self.settings = {
            "appendonly": "yes",
            "appendfsync": "always",
            "save": '""',
            "hz": 100,
            "repl_diskless_sync_delay": 0,
            "requirepass": password or '""',
            **settings,
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self, *arguments):
        self.directory.mkdir(parents=True, exist_ok=True)
        settings = {"bind": "127.0.0.1", "port": self.port, "logfile": "redis.log", **self.settings}
        lines = (f"{name.replace('_', '-')} {value}\n" for name, value in settings.items())
        (self.directory / "redis.conf").write_text("".join(lines))
        command = [require_program("redis-server"), "./redis.conf", *arguments]
        self.process = subprocess.Popen(command, cwd=self.directory)

        def ping():
            assert self.process.poll() is None, (self.directory / "redis.log").read_text()
            self.client.ping()

        try:
            retry_until_available(ping)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """Kill the server, as a crash would."""
        self.client.connection_pool.disconnect()
        if self.process.poll() is None:
            self.kill_children()
        self.process.kill()
        self.process.wait()

    def is_primary(self):
        return self.client.info("replication")["role"] == "master"

    def wait_for_sync(self):
        wait_for_redis(lambda: self.client.info("replication").get("master_link_status") == "up")

    def read_files(self):
        """Return the contents of the AOF and RDB files."""
        while True:
            with suppress(FileNotFoundError):  # A rewrite replaced the file.
                return b"".join(p.read_bytes() for p in self.directory.rglob("*.[ar][od][fb]"))

    def kill_children(self):
        """Abort a running snapshot or rewrite."""
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                child.send_signal(signal.SIGUSR1)  # Redis does not count this as a failure.


class SentinelService(ExitStack):
    """A primary, one replica and one Sentinel."""

    def __init__(self, directory):
        super().__init__()
        with ExitStack() as stack:
            primary = stack.enter_context(RedisServer(directory / "primary"))
            replicaof = f"127.0.0.1 {primary.port}"
            replica = stack.enter_context(RedisServer(directory / "replica", replicaof=replicaof))
            replica.wait_for_sync()
            self.nodes, self.sentinel = [primary, replica], RedisServer(directory / "sentinel")
            self.sentinel.settings = {"sentinel monitor main": f"{replicaof} 1"}
            self.sentinel.start("--sentinel")
            stack.callback(self.sentinel.stop)
            list_replicas = self.sentinel.client.sentinel_slaves
            wait_for_redis(
                lambda: [r["master-link-status"] for r in list_replicas("main")] == ["ok"]
            )
            self.enter_context(stack.pop_all())
        self.url = f"redis+sentinel://127.0.0.1:{self.sentinel.port}/main"


class RedisClusterNodes(ExitStack):
    """Three primaries that share the slots evenly."""

    def __init__(self, directory):
        super().__init__()
        self._directory, self.nodes = directory, []
        try:
            for index in range(3):
                slots = SLOT_COUNT * index // 3, SLOT_COUNT * (index + 1) // 3 - 1
                self._start_node().client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
                self.nodes[-1].client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            for node in self.nodes[1:]:
                self._join_cluster(node)
            self._wait_for_agreement()
        except BaseException:
            self.close()
            raise
        self.url = f"redis+cluster://127.0.0.1:{self.nodes[0].port}"

    def add_replica(self, primary):
        replica = self._start_node()
        self._join_cluster(replica)
        self._wait_for_agreement()
        replica.client.execute_command("CLUSTER", "REPLICATE", get_node_id(primary))
        replica.wait_for_sync()
        # A primary votes only for a node that it already knows as a replica.
        command = "CLUSTER", "REPLICAS", get_node_id(primary)
        wait_for_redis(lambda: all(node.client.execute_command(*command) for node in self.nodes))
        return replica

    def move_slot(self, slot, source, target):
        """The steps of `redis-cli --cluster reshard`, with one key per MIGRATE."""
        target_id = get_node_id(target)
        target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", get_node_id(source))
        source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while keys := source.client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 1):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
        for node in (target, source):
            node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)

    def flush(self):
        for node in filter(RedisServer.is_primary, self.nodes):
            node.client.flushall()

    def _start_node(self):
        directory = self._directory / f"node{len(self.nodes)}"
        node = RedisServer(directory, cluster_enabled="yes", cluster_port=find_free_port())
        self.nodes.append(self.enter_context(node))
        return node

    def _join_cluster(self, node):
        for other in self.nodes[: self.nodes.index(node)]:
            address = "127.0.0.1", other.port, other.settings["cluster_port"]
            node.client.execute_command("CLUSTER", "MEET", *address)

    def _wait_for_agreement(self):
        def is_ready(node):
            info = node.client.execute_command("CLUSTER", "INFO")
            members = node.client.execute_command("CLUSTER", "NODES").splitlines()
            is_joined = sum(b"handshake" not in line for line in members) == len(self.nodes)
            return is_joined and b"cluster_state:ok" in info

        wait_for_redis(lambda: all(map(is_ready, self.nodes)))


def get_node_id(node):
    return node.client.execute_command("CLUSTER", "MYID")
