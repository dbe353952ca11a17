"""Starts the device process, and restarts it if it exits."""

import logging
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from tempfile import TemporaryDirectory

from ccformer.runtime.engine_options import EngineOptions

_POLL_SECONDS = 0.5
_THREADS_PER_WORKER = 2  # One prepares the next batch while the other waits for the device.

logger = logging.getLogger(__name__)


def needs_device_process(options: EngineOptions) -> bool:
    """For a server with several workers."""
    return options.device == "cuda" or options.engine == "batched"


@contextmanager
def run_device_process(options: EngineOptions, cache_mb: int) -> Iterator[EngineOptions]:
    """Yield the options with which the workers' executors use the device process."""
    stopping = threading.Event()

    def supervise_process() -> None:
        command = [sys.executable, "-P", "-m", "ccformer.runtime.device.server"]
        while not stopping.is_set():
            with subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
            ) as process:
                assert process.stdin
                with suppress(BrokenPipeError):
                    configuration = replace(options, threads=1), cache_mb * 2**20, listener.fileno()
                    process.stdin.write(pickle.dumps(configuration))
                while not stopping.wait(_POLL_SECONDS) and process.poll() is None:
                    pass
                if process.returncode is not None:
                    logger.error("the device process exited with status %d", process.returncode)
                process.kill()

    # The directory is private, so only this user can connect.
    with (
        TemporaryDirectory(prefix="ccformer-") as directory,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(address := f"{directory}/device.sock")
        listener.listen()
        (thread := threading.Thread(target=supervise_process, name="device-supervisor")).start()
        try:
            threads = max(options.threads, _THREADS_PER_WORKER)
            yield replace(options, threads=threads, device_address=address)
        finally:
            stopping.set()
            thread.join()
