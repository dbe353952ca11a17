"""Server processes under test: ours or a baseline, on loopback, pinned to cores."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self

import orjson
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from ccformer.common.errors import UserError
from ccformer.loadtest.harness.load_generator import HOST, Traffic, run_closed_loop
from ccformer.loadtest.harness.report import Row

_START_TIMEOUT_SECONDS = 300


@contextmanager
def split_cores() -> Iterator[list[int]]:
    """Pin this process to the last of its cores, and yield them all."""
    if sys.platform != "linux":
        raise UserError("the benchmark pins processes to cores, which needs Linux")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield sorted(cores)
    finally:
        os.sched_setaffinity(0, cores)


class Server:
    """Runs `command` with a free port as its last argument, until `ready_path` responds."""

    def __init__(
        self,
        command: Sequence[object],
        ready_path: str,
        directory: Path,
        cores: Sequence[int],
        variables: Mapping[str, str] | None = None,
    ) -> None:
        with socket.create_server((HOST, 0)) as listener:
            self.port: int = listener.getsockname()[1]
        self.directory = directory
        # A CCFORMER_STORE in the user's shell must not send synthetic events to their real store.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("CCFORMER_")}
        log, start_time = directory / "server.log", time.perf_counter()
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [
                    "taskset",
                    "--cpu-list",
                    ",".join(map(str, cores)),
                    *map(str, (*command, self.port)),
                ],
                stdout=output,
                stderr=output,
                cwd=directory,
                env=inherited | dict(variables or {}),
                process_group=0,
            )
        try:
            while not self._is_ready(ready_path):
                if (
                    self._process.poll() is not None
                    or time.perf_counter() > start_time + _START_TIMEOUT_SECONDS
                ):
                    raise UserError(f"a server did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.05)
        except BaseException:
            self.close()
            raise
        self.ready_seconds = time.perf_counter() - start_time

    @classmethod
    def start_ccformer(cls, home: Path, cores: Sequence[int], *options: str) -> Self:
        serve = [sys.executable, "-c", "from ccformer.cli.main import main; main()", "serve"]
        return cls([*serve, "--home", home, *options, "--port"], "/readyz", home, cores)

    def send_request(self, path: str, body: Any = None) -> bytes:
        content = None if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        with closing(HTTPConnection(HOST, self.port, timeout=60)) as connection:
            method = "GET" if body is None else "POST"
            connection.request(method, path, content, {"content-type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise UserError(f"{path} returned {response.status}: {response.read(500)!r}")
            return response.read()

    def get_model_info(self, name: str = "ccformer") -> dict[str, Any]:
        """Our server's entry in /v1/models."""
        models: list[dict[str, Any]] = orjson.loads(self.send_request("/v1/models"))["models"]
        return next(model for model in models if model["name"] == name)

    def read_engine_seconds(self) -> float:
        """The time that our server has spent encoding histories and scoring candidates."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.send_request("/metrics").decode())
            for sample in family.samples
            if sample.name == "ccformer_stage_seconds_sum"
            and sample.labels["stage"] in ("history", "score")
        )

    def read_cpu_seconds(self) -> float:
        main = psutil.Process(self._process.pid)
        return float(sum(sum(p.cpu_times()[:2]) for p in (main, *main.children(recursive=True))))

    def read_memory_mb(self) -> float:
        """Resident memory, with the pages of mapped tables that have been read."""
        return float(psutil.Process(self._process.pid).memory_info().rss / 2**20)

    def pause(self) -> None:
        """Servers poll while idle, which would take time from the one being measured."""
        self._send_signal(signal.SIGSTOP)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        self._send_signal(signal.SIGCONT)
        try:
            yield
        finally:
            self.pause()

    def close(self) -> None:
        """Its state is a temporary copy, so there is nothing to end gracefully."""
        self._send_signal(signal.SIGKILL)
        self._process.wait()

    def _send_signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            main = psutil.Process(self._process.pid)
            for process in (*main.children(recursive=True), main):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def _is_ready(self, path: str) -> bool:
        with suppress(OSError, UserError):
            self.send_request(path)
            return True
        return False


def measure_sequential_cost(server: Server, traffic: Traffic, seconds: float) -> Row:
    """What an exchange costs our server. With one caller no other work runs inside a stage."""
    uvloop.run(run_closed_loop(server.port, traffic, seconds / 10, 1))
    engine, cpu = server.read_engine_seconds(), server.read_cpu_seconds()
    result = uvloop.run(run_closed_loop(server.port, traffic, seconds, 1))
    cpu, engine = server.read_cpu_seconds() - cpu, server.read_engine_seconds() - engine
    ms_per_exchange = 1000 / max(1, len(result.latencies))
    return {
        "p50 ms": result.get_percentile_ms(50),
        "p99 ms": result.get_percentile_ms(99),
        "CPU ms": cpu * ms_per_exchange,
        "engine ms": engine * ms_per_exchange,
        "outside ms": (cpu - engine) * ms_per_exchange,
        "failed": result.failure_count,
    }
