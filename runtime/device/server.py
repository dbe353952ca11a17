"""The device process: runs whatever the workers have sent as one batch, without waiting."""

import logging
import os
import pickle
import selectors
import signal
import socket
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from cachetools import TTLCache

from ccformer.common.errors import UserError
from ccformer.features.encoder import EncodedHistory, EncodedRequest
from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.device.channel import Channel
from ccformer.runtime.engines import EngineOptions
from ccformer.runtime.engines.base import EngineConfig
from ccformer.runtime.executor import Executor, HistoryState

STATE_TTL_SECONDS = 60
"""Bounds how long an erased user's encoded history stays on the device."""
_HISTORY_ARRAYS = len(EncodedHistory._fields)
_REQUEST_ARRAYS = _HISTORY_ARRAYS + len(EncodedRequest._fields) - 1

logger = logging.getLogger(__name__)


class _Job(NamedTuple):
    """One worker's batch."""

    channel: Channel
    keys: list[bytes]
    requests: list[EncodedRequest]


class DeviceServer:
    def __init__(self, options: EngineOptions, cache_bytes: int) -> None:
        self._options, self._selector = options, selectors.DefaultSelector()
        # A version is unloaded when the last connection to it closes.
        self._executors = WeakValueDictionary[Path, Executor]()
        self._load_lock = threading.Lock()
        self._states: TTLCache[bytes, HistoryState] = TTLCache(
            cache_bytes, STATE_TTL_SECONDS, getsizeof=lambda state: state.nbytes
        )

    def accept_connections(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._register, args=listener.accept()[:1], daemon=True).start()

    def process_ready_jobs(self, timeout: float) -> None:
        jobs = defaultdict(list)
        for key, _ in self._selector.select(timeout):
            channel, executor = key.data
            try:
                jobs[executor].append(self._receive_job(channel))
            except (OSError, EOFError):
                self._selector.unregister(channel.connection)
        for executor, batch in jobs.items():
            self._run_jobs(executor, batch)
        self._states.expire()

    def _register(self, peer: socket.socket) -> None:
        """Load on this thread, so that the versions in service keep running."""
        with suppress(OSError, EOFError):
            channel = Channel.accept(peer)
            directory = channel.connection.recv()
            try:
                with self._load_lock:
                    version = Version.open(directory)
                    executor = self._executors.get(directory) or Executor(version, self._options)
                    self._executors[directory] = executor
            except Exception as error:
                channel.connection.send(UserError(str(error)))
                return
            config = EngineConfig(executor.engine, executor.precision, self._options.device)
            event_counts = range(version.manifest.spec.history.length)
            self._selector.register(channel.connection, selectors.EVENT_READ, (channel, executor))
            channel.connection.send((config, [*map(executor.get_padded_length, event_counts)]))

    def _receive_job(self, channel: Channel) -> _Job:
        keys, layout = channel.connection.recv()
        arrays, requests = channel.view_arrays(layout), []
        for start in range(0, len(arrays), _REQUEST_ARRAYS):
            own = arrays[start : start + _REQUEST_ARRAYS]
            # A state keeps its history, so that must not be a view of the shared memory.
            history = EncodedHistory._make(array.copy() for array in own[:_HISTORY_ARRAYS])
            requests.append(EncodedRequest(history, *own[_HISTORY_ARRAYS:]))
        return _Job(channel, keys, requests)

    def _run_jobs(self, executor: Executor, jobs: list[_Job]) -> None:
        """If the batch fails, each job is retried alone. Its worker then isolates the request."""
        keys = [key for job in jobs for key in job.keys]
        requests = [request for job in jobs for request in job.requests]
        try:
            previous = [self._states.pop(key, None) for key in keys]
            states = executor.encode_histories([request.history for request in requests], previous)
            scores = iter(executor.score_candidates(states, requests))
        except Exception as error:
            if "CUDA error" in str(error):  # It persists, so only a new process can recover.
                raise
            if len(jobs) == 1:
                logger.exception("a batch failed")
                _send_response(jobs[0].channel, RuntimeError(f"the device process failed: {error}"))
            for job in jobs if len(jobs) > 1 else ():
                self._run_jobs(executor, [job])
            return
        for job in jobs:
            _send_response(job.channel, job.channel.write_arrays(next(scores) for _ in job.keys))
        for key, state in zip(keys, states, strict=True):
            if state.nbytes <= self._states.maxsize:
                self._states[key] = state


def _send_response(channel: Channel, message: object) -> None:
    with suppress(OSError):  # The next read detects a closed connection.
        channel.connection.send(message)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    """Standard input carries the configuration, and is closed when the parent exits."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # The workers must drain first.
        signal.signal(signal_number, signal.SIG_IGN)
    options, cache_bytes, descriptor = pickle.load(sys.stdin.buffer)
    server, listener = DeviceServer(options, cache_bytes), socket.socket(fileno=descriptor)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    threading.Thread(target=server.accept_connections, args=[listener], daemon=True).start()
    while True:
        server.process_ready_jobs(timeout=1)


if __name__ == "__main__":
    main()
