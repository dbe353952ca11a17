"""A worker process: one ServiceContext, which handles the requests that the supervisor forwards.

The supervisor sends (call_id, method name, arguments), and receives (call_id, result). Call 0 is
the worker's start: its result is None, or the error that prevented it.
"""

import asyncio
import os
import pickle
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from typing import Any

from ccformer.common.errors import OverloadedError, UserError
from ccformer.service.api.app import Application
from ccformer.service.api.errors import build_error_response
from ccformer.service.api.request_context import RequestContext
from ccformer.service.api.route_table import match_route
from ccformer.service.context import ServiceContext
from ccformer.service.json_logging import capture_logs
from ccformer.service.metrics import MetricsSnapshot
from ccformer.service.server.channel import Channel
from ccformer.service.server.process import run_event_loop, tune_for_serving

START_CALL_ID = 0

ForwardedResponse = tuple[int, list[tuple[bytes, bytes]], bytes, str, str, int]
"""Status, headers, body, model, version, and the number of entries in the history cache."""


class WorkerService:
    """The methods that the supervisor calls."""

    def __init__(self, context: ServiceContext) -> None:
        self._context, self._application = context, Application(context)

    async def handle_request(
        self,
        request_id: str,
        start_time: float,
        method: str,
        path: str,
        query: bytes,
        headers: dict[bytes, bytes],
        body: bytes,
    ) -> ForwardedResponse:
        route, path_params = match_route(method, path)
        call = RequestContext(
            request_id, start_time, method, path, query, headers, route, path_params, body
        )
        try:
            self._application.check_capacity(route)
            response = await self._application.handle_request(call)
        except Exception as error:
            response = build_error_response(error, call)
        return *response, call.model, call.version, len(self._context.ranker.history_cache)

    async def ping(self) -> None:
        """The reply shows that the event loop is running."""

    async def collect_metrics(self) -> MetricsSnapshot:
        return self._context.collect_metrics()

    async def evict_erased_users(self) -> None:
        await self._context.store_queue.run(self._context.ranker.evict_erased_users)

    async def has_pending_version(self) -> bool:
        return await self._context.store_queue.run(self._context.has_pending_version)


async def _serve_calls(service: WorkerService | Exception, connection: socket.socket) -> None:
    """Run until the supervisor closes the channel."""
    loop, closed, tasks = asyncio.get_running_loop(), asyncio.Event(), dict[int, object]()

    async def run_call(call_id: int, method_name: str, arguments: tuple[Any, ...]) -> None:
        result = None
        try:
            with suppress(UserError, OverloadedError):  # The store is down, or its queue is full.
                result = await getattr(service, method_name)(*arguments)
        finally:
            channel.send_message((call_id, result))
            del tasks[call_id]

    def start_call(message: tuple[int, str, tuple[Any, ...]]) -> None:
        tasks[message[0]] = loop.create_task(run_call(*message))

    channel = Channel(start_call, closed.set)
    await channel.open(connection)
    channel.send_message((START_CALL_ID, str(service) if isinstance(service, Exception) else None))
    await closed.wait()


def _exit_with_supervisor() -> None:
    """Standard input reaches EOF when the supervisor dies, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    # A signal to the whole process group must not stop workers before the supervisor has drained.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: None)
    settings, options, worker_index, descriptor = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    tune_for_serving()
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    with ExitStack() as stack:
        stack.enter_context(capture_logs(worker=worker_index)).start_writing()
        service: WorkerService | Exception
        try:
            context = ServiceContext(settings, options, is_primary=worker_index == 0)
            stack.callback(context.close)
            service = WorkerService(context)
        except (UserError, OSError) as error:
            service = error
        run_event_loop(_serve_calls(service, connection))
