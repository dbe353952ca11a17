"""Starts worker processes, calls them, and replaces those that exit or hang."""

import asyncio
import logging
import pickle
import socket
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from ccformer.common.errors import OverloadedError, UserError
from ccformer.runtime.engines import EngineOptions
from ccformer.service.json_logging import JsonLogHandler
from ccformer.service.metrics import MetricsSnapshot, ProcessMetrics, merge_snapshots
from ccformer.service.server.channel import Channel
from ccformer.service.server.worker import START_CALL_ID
from ccformer.service.settings import ServerSettings

_WORKER_CODE = "from ccformer.service.server.worker import main; main()"
_STOP_TIMEOUT_SECONDS = 8
_BROADCAST_TIMEOUT_SECONDS = 5
_MAX_RESTART_DELAY_SECONDS = 30
_PING_INTERVAL_SECONDS: float = 5
_MAX_MISSED_PINGS = 12

logger = logging.getLogger(__name__)


class WorkerProcess:
    def __init__(self, index: int, on_exit: Callable[[], None]) -> None:
        self.index, self._on_exit = index, on_exit
        self.cached_users: OrderedDict[int, None] = OrderedDict()
        """The load balancer's mirror of the worker's history cache, least recently used first."""
        self.pending_write_count = 0
        self.pending_calls: dict[int, asyncio.Future[Any]] = {}
        self.exited = asyncio.Event()
        self.last_snapshot: MetricsSnapshot | None = None
        self._loop = asyncio.get_running_loop()
        self._call_ids = count(START_CALL_ID + 1)
        self._channel = Channel(self._complete_call, self._fail_pending_calls)

    async def start(
        self, settings: ServerSettings, options: EngineOptions, log_handler: JsonLogHandler
    ) -> None:
        """Return once the worker has loaded its models. Raises UserError if it cannot."""
        started = self.pending_calls[START_CALL_ID] = self._loop.create_future()
        supervisor_socket, worker_socket = socket.socketpair()
        with worker_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_CODE],
                stdin=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[worker_socket.fileno()],
            )
            assert self._process.stdin
            pickle.dump(
                (settings, options, self.index, worker_socket.fileno()), self._process.stdin
            )
            self._process.stdin.flush()
        self._log_reader = threading.Thread(target=self._read_log, args=[log_handler], daemon=True)
        self._log_reader.start()
        try:
            await self._channel.open(supervisor_socket)
            if error_message := await started:
                raise UserError(error_message)
        except BaseException as error:
            self._process.kill()
            status = await self.stop()
            if isinstance(error, OverloadedError):
                log_handler.start_writing()  # The log has the worker's traceback.
                raise ChildProcessError(
                    f"worker {self.index} exited with status {status} while starting"
                ) from None
            raise

    def call_method(self, method_name: str, *arguments: object) -> asyncio.Future[Any]:
        """Call a method of the worker's `WorkerService`."""
        call_id, future = next(self._call_ids), self._loop.create_future()
        self.pending_calls[call_id] = future
        self._channel.send_message((call_id, method_name, arguments))
        return future

    async def monitor_until_exit(self) -> None:
        """Return once the worker has exited. One whose event loop is blocked is killed."""
        ping, missed_count = self.call_method("ping"), 0
        while not self.exited.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self.exited.wait(), _PING_INTERVAL_SECONDS)
            # Intervals are counted, so that a pause of the whole server is not a failure.
            missed_count += 1
            if ping.done() and not ping.exception():
                ping, missed_count = self.call_method("ping"), 0
            elif missed_count == _MAX_MISSED_PINGS:
                logger.error("worker %d is unresponsive: killing it", self.index)
                self._process.kill()

    async def stop(self) -> int:
        """Let the worker flush its buffers and exit. Returns its exit status."""
        self._channel.close()
        return await asyncio.to_thread(self._wait_for_exit)

    def _wait_for_exit(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_TIMEOUT_SECONDS)
        self._process.kill()
        assert self._process.stdin
        self._process.stdin.close()
        self._log_reader.join(timeout=1)
        return self._process.wait()

    def _read_log(self, log_handler: JsonLogHandler) -> None:
        """One process writes the server's log, so that lines never interleave."""
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                log_handler.add_line(line)

    def _complete_call(self, message: tuple[int, object]) -> None:
        future = self.pending_calls.pop(message[0])
        if not future.done():
            future.set_result(message[1])

    def _fail_pending_calls(self) -> None:
        """Requests are not resent: one that crashes a worker would crash them all."""
        self.exited.set()
        self._on_exit()
        while self.pending_calls:
            if not (future := self.pending_calls.popitem()[1]).done():
                future.set_exception(OverloadedError("A worker process exited; retry after 1 s"))


class Supervisor:
    def __init__(
        self,
        settings: ServerSettings,
        options: EngineOptions,
        log_handler: JsonLogHandler,
        metrics: ProcessMetrics,
    ) -> None:
        self._start_arguments = settings, options, log_handler
        self._metrics = metrics
        self.ready_workers: list[WorkerProcess] = []
        """In index order."""
        self._workers: list[WorkerProcess] = []
        self._monitors: list[asyncio.Task[None]] = []
        self._exited_snapshot = MetricsSnapshot([], {})
        """The counters of workers that exited, so that the server's totals never decrease."""
        self._restarts = metrics.create_counter("worker_restarts", "Worker processes replaced.")
        metrics.create_gauge("workers", "Worker processes that are ready.").set_function(
            lambda: len(self.ready_workers)
        )

    async def start_workers(self, worker_count: int) -> None:
        starts = (self._start_worker(index) for index in range(worker_count))
        results = await asyncio.gather(*starts, return_exceptions=True)
        self._workers = [result for result in results if isinstance(result, WorkerProcess)]
        for result in results:
            if isinstance(result, BaseException):
                raise result
        self._update_ready_workers()
        self._monitors = [asyncio.create_task(self._monitor_worker(i)) for i in range(worker_count)]

    async def stop_workers(self) -> None:
        for monitor in self._monitors:
            monitor.cancel()
        stops = (worker.stop() for worker in self._workers)
        await asyncio.gather(*self._monitors, *stops, return_exceptions=True)

    async def broadcast_call(
        self, method_name: str, *arguments: object
    ) -> dict[WorkerProcess, Any]:
        """Call every ready worker. The result omits those that exit or time out."""
        futures = {
            worker: worker.call_method(method_name, *arguments) for worker in self.ready_workers
        }
        if futures:
            await asyncio.wait(futures.values(), timeout=_BROADCAST_TIMEOUT_SECONDS)
        return {
            worker: future.result()
            for worker, future in futures.items()
            if not future.cancel() and not future.exception()
        }

    async def collect_metrics(self) -> MetricsSnapshot:
        for worker, snapshot in (await self.broadcast_call("collect_metrics")).items():
            if not worker.exited.is_set():
                worker.last_snapshot = snapshot
        snapshots = [worker.last_snapshot for worker in self._workers if worker.last_snapshot]
        return merge_snapshots([self._metrics.take_snapshot(), self._exited_snapshot, *snapshots])

    def _update_ready_workers(self) -> None:
        self.ready_workers = [worker for worker in self._workers if not worker.exited.is_set()]

    async def _start_worker(self, index: int) -> WorkerProcess:
        worker = WorkerProcess(index, self._update_ready_workers)
        await worker.start(*self._start_arguments)
        return worker

    async def _monitor_worker(self, index: int) -> None:
        while True:
            worker = self._workers[index]
            await worker.monitor_until_exit()
            if worker.last_snapshot:
                snapshots = self._exited_snapshot, worker.last_snapshot.drop_gauges()
                self._exited_snapshot, worker.last_snapshot = merge_snapshots(snapshots), None
            logger.error("worker %d exited with status %d", index, await worker.stop())
            self._workers[index] = await self._restart_worker(index)
            self._update_ready_workers()
            self._restarts.inc()

    async def _restart_worker(self, index: int) -> WorkerProcess:
        delay_seconds = 0.5
        while True:
            try:
                return await self._start_worker(index)
            except (UserError, OSError) as error:
                logger.error("worker %d failed to restart: %s", index, error)
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, _MAX_RESTART_DELAY_SECONDS)
