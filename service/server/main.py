"""The server's life cycle: bind, load, accept connections, drain."""

import asyncio
import ipaddress
import logging
import math
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import replace

from ccformer.common.errors import UserError
from ccformer.common.system import count_allowed_cores
from ccformer.runtime.device.process import needs_device_process, run_device_process
from ccformer.runtime.engines import EngineOptions, list_engine_configs
from ccformer.service.api.app import Application
from ccformer.service.api.auth import Authenticator
from ccformer.service.api.middleware import MAX_BODY_BYTES, RequestMiddleware
from ccformer.service.api.request_context import RequestHandler
from ccformer.service.context import ServiceContext
from ccformer.service.json_logging import JsonLogHandler, capture_logs
from ccformer.service.metrics import ProcessMetrics, RequestMetrics
from ccformer.service.server import process
from ccformer.service.server.http_protocol import ConnectionManager
from ccformer.service.server.load_balancer import LoadBalancer
from ccformer.service.server.supervisor import Supervisor
from ccformer.service.settings import ServerSettings
from ccformer.store import open_store

_MAX_DEFAULT_WORKERS = 32
_WORKER_MEMORY_BYTES = 768 * 2**20
_RESERVED_DESCRIPTORS = 128  # For the store, model files and the workers' pipes.
_SHUTDOWN_TIMEOUT_SECONDS = 20
_BACKLOG = 2048

logger = logging.getLogger(__name__)


def print_url(url: str) -> None:
    with suppress(OSError):  # Standard output may be a file on a full disk.
        print(f"ccformer is serving on {url}", flush=True)


def serve(settings: ServerSettings, on_ready: Callable[[str], object] = print_url) -> None:
    """Serve until SIGTERM or Ctrl-C. Raises UserError if the server cannot start."""
    thread_count = settings.threads or count_allowed_cores()
    worker_count = settings.workers or get_default_worker_count(thread_count, settings.cache_mb)
    threads_per_worker = math.ceil(thread_count / worker_count)
    options = EngineOptions(
        settings.engine, settings.precision, settings.device, threads_per_worker
    )
    list_engine_configs(options)  # Rejects a missing engine, even if there is no model yet.
    if options.device == "cuda":
        process.require_cuda()
    process.tune_for_serving(runs_inference=worker_count == 1)
    with capture_logs() as log_handler, _bind_listener(settings) as listener:
        _prepare_store(settings)
        server = _Server(settings, listener, log_handler)
        process.run_event_loop(server.run(options, worker_count, on_ready))


def get_default_worker_count(thread_count: int, cache_mb: int) -> int:
    """One process per inference thread, so that no two share a GIL, as far as memory allows."""
    if sys.platform == "win32":  # It cannot pass a socket pair to a child.
        return 1
    memory_bound = (process.get_memory_limit() - cache_mb * 2**20) // _WORKER_MEMORY_BYTES
    return max(1, min(thread_count, memory_bound, _MAX_DEFAULT_WORKERS))


class _Server:
    def __init__(
        self, settings: ServerSettings, listener: socket.socket, log_handler: JsonLogHandler
    ) -> None:
        self._settings, self._listener, self._log_handler = settings, listener, log_handler
        self._request_metrics = RequestMetrics()

    async def run(
        self, options: EngineOptions, worker_count: int, on_ready: Callable[[str], object]
    ) -> None:
        settings, loop = self._settings, asyncio.get_running_loop()
        descriptor_limit = process.raise_open_file_limit()
        max_connections = max(16, descriptor_limit - _RESERVED_DESCRIPTORS - 3 * worker_count)
        async with AsyncExitStack() as stack:
            handler = await self._start_handler(stack, options, worker_count)
            middleware = RequestMiddleware(
                handler, settings, self._request_metrics, self._log_handler
            )
            manager = ConnectionManager(middleware, max_connections)
            stack.push_async_callback(manager.close, _SHUTDOWN_TIMEOUT_SECONDS)
            server = await loop.create_server(
                manager.create_protocol, sock=self._listener, backlog=_BACKLOG
            )
            stack.callback(server.close)
            if settings.grpc_port is not None:
                from ccformer.service.open_inference.grpc_server import serve_grpc  # An extra.

                host = self._listener.getsockname()[0]
                await stack.enter_async_context(
                    serve_grpc(middleware, host, settings.grpc_port, MAX_BODY_BYTES)
                )

            stopping = asyncio.Event()

            def request_shutdown(*_: object) -> None:
                middleware.is_draining = True
                if not loop.is_closed():
                    loop.call_soon_threadsafe(stopping.set)

            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, request_shutdown)
            self._log_handler.start_writing()
            on_ready(_format_url(self._listener))
            await stopping.wait()
            await asyncio.sleep(settings.drain_seconds)

    async def _start_handler(
        self, stack: AsyncExitStack, options: EngineOptions, worker_count: int
    ) -> RequestHandler:
        settings = replace(
            self._settings, cache_mb=math.ceil(self._settings.cache_mb / worker_count)
        )
        if worker_count == 1:
            context = stack.enter_context(closing(ServiceContext(settings, options)))
            context.metrics.registry.register(self._request_metrics)
            return Application(context)
        if needs_device_process(options):
            options = stack.enter_context(run_device_process(options, self._settings.cache_mb))
        metrics = ProcessMetrics()
        metrics.registry.register(self._request_metrics)
        supervisor = Supervisor(settings, options, self._log_handler, metrics)
        stack.push_async_callback(supervisor.stop_workers)
        await supervisor.start_workers(worker_count)
        return LoadBalancer(supervisor)


def _prepare_store(settings: ServerSettings) -> None:
    """Create the home and the store once, before any worker opens them."""
    is_new_home = not settings.home.exists()
    with open_store(settings.home, settings.store) as store:
        if store.is_new:
            logger.warning("created an empty store at %s", store.location)
        if settings.actions:
            store.add_actions(settings.actions)
    if is_new_home:
        logger.warning("created a new home directory at %s", settings.home.absolute())


def _bind_listener(settings: ServerSettings) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda entry: entry[0])  # IPv4 first.
        is_protected = settings.trust_network or Authenticator(settings).has_keys
        if not (is_protected or ipaddress.ip_address(address[0]).is_loopback):
            raise UserError(
                f"other machines can reach {settings.host}: set --api-key, or pass --trust-network"
                " if a firewall or proxy restricts access"
            )
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot listen on {settings.host}:{settings.port}: {error}") from error
    return listener


def _format_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
