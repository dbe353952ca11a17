"""HTTP/1.1 on httptools' parser, with limits that apply before any key is checked.

Bodies are complete in memory in both directions, so a response is one write and needs no ASGI
messages. uvicorn's protocol also has no header limit, read timeout or write timeout.
"""

import asyncio
import logging
import math
from collections import OrderedDict, deque
from email.utils import formatdate
from http import HTTPStatus
from typing import cast

import httptools

from ccformer.service.api.middleware import IncomingRequest, RequestMiddleware
from ccformer.service.api.request_context import HttpResponse

MAX_HEADER_BYTES = 64 * 2**10
MAX_PIPELINED_REQUESTS = 128
MAX_UNSENT_BYTES = 128 * 2**20
READ_TIMEOUT_SECONDS = 60.0
WRITE_TIMEOUT_SECONDS = 30.0
IDLE_TIMEOUT_SECONDS = 75.0  # Longer than a proxy's, so that the proxy closes first.
SWEEP_INTERVAL_SECONDS = 1.0

_STATUS_LINES = {
    int(status): f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}
_MALFORMED_REQUEST = HttpResponse(
    400,
    [(b"content-type", b"application/json")],
    b'{"error":{"message":"Malformed HTTP request","field":null,"request_id":""}}',
)

logger = logging.getLogger(__name__)


class ConnectionManager:
    """Creates a listener's connections, and bounds their count, duration and unsent bytes."""

    def __init__(self, middleware: RequestMiddleware, max_connections: int) -> None:
        self.middleware = middleware
        self.loop = asyncio.get_running_loop()
        self.connections: OrderedDict[HttpProtocol, None] = OrderedDict()
        """Least recently used first."""
        self.tasks: set[asyncio.Task[None]] = set()
        self._max_connections = max_connections
        self._sweep_connections()

    def create_protocol(self) -> "HttpProtocol":
        return HttpProtocol(self)

    def add_connection(self, connection: "HttpProtocol") -> None:
        self.connections[connection] = None
        if len(self.connections) > self._max_connections:
            next(other for other in self.connections if not other.is_processing).abort()

    async def close(self, timeout_seconds: float) -> None:
        """Close each connection once it is idle, and abort the remaining ones at the timeout."""
        deadline = self.loop.time() + timeout_seconds
        while (self.connections or self.tasks) and self.loop.time() < deadline:
            await asyncio.sleep(0.05)  # A request that is already in transit arrives first.
            for connection in list(self.connections):
                connection.close_if_idle()
        for connection in list(self.connections):
            connection.abort()
        self._sweep_timer.cancel()

    def _sweep_connections(self) -> None:
        """One timer for all connections, which is cheaper than a timer per request."""
        self.common_headers = (
            f"date: {formatdate(usegmt=True)}\r\nx-content-type-options: nosniff\r\n".encode()
        )
        now, unsent_bytes = self.loop.time(), 0
        for connection in list(reversed(self.connections)):
            size = connection.transport.get_write_buffer_size()
            unsent_bytes += size
            if now > connection.deadline or (size and unsent_bytes > MAX_UNSENT_BYTES):
                connection.abort()
        self._sweep_timer = self.loop.call_later(SWEEP_INTERVAL_SECONDS, self._sweep_connections)


class HttpProtocol(asyncio.Protocol):
    """One connection. The `on_*` methods are the parser's callbacks."""

    transport: asyncio.Transport

    def __init__(self, manager: ConnectionManager) -> None:
        self.is_processing = False
        self._manager, self._middleware, self._loop = manager, manager.middleware, manager.loop
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._header_bytes = 0
        self._incoming: IncomingRequest | None = None
        """The request whose body is being read, until it moves to `_queue`."""
        self._queue: deque[tuple[IncomingRequest, bool]] = deque()
        """Requests that await their response, each with its keep-alive flag."""
        self._wakeup: asyncio.Future[bool] = self._loop.create_future()
        """Resolves to True when there are requests to process, or False on disconnection."""
        self._keep_alive = True
        self._accepts_requests = True
        self._is_reading_paused = False
        self._expects_continue = False
        self._idle_deadline = self._loop.time() + IDLE_TIMEOUT_SECONDS
        self._read_deadline = self._write_deadline = math.inf

    @property
    def deadline(self) -> float:
        if self.is_processing:
            return self._write_deadline
        return min(self._idle_deadline, self._read_deadline, self._write_deadline)

    def abort(self) -> None:
        self._manager.connections.pop(self, None)
        self.transport.abort()

    def close_if_idle(self) -> None:
        if not self._queue and not self.is_processing and self._read_deadline == math.inf:
            self.transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)  # Any unsent byte starts the write timeout.
        task = self._loop.create_task(self._process_requests())
        self._manager.tasks.add(task)
        task.add_done_callback(self._finish_task)
        self._manager.add_connection(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._manager.connections.pop(self, None)
        if self._incoming:
            self._middleware.discard_request(self._incoming)
        while self._queue:
            self._middleware.discard_request(self._queue.pop()[0])
        if not self._wakeup.done():
            self._wakeup.set_result(False)
        del self._parser  # It refers back to this object.

    def eof_received(self) -> bool:
        """Keep a half-closed connection open until its complete requests have their responses."""
        self._accepts_requests = False
        return bool(self._queue) or self.is_processing

    def pause_writing(self) -> None:
        self._write_deadline = self._loop.time() + WRITE_TIMEOUT_SECONDS

    def resume_writing(self) -> None:
        self._write_deadline = math.inf
        self._start_processing()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)  # Callbacks reset it whenever the parser makes progress.
        while data:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                if self._headers.pop(b"upgrade", None) is None:  # CONNECT
                    self._reject_malformed_request()
                    break
                data = self._restart_parser() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                self._reject_malformed_request()
                break
        if self._header_bytes > MAX_HEADER_BYTES:
            self.abort()

    def on_message_begin(self) -> None:
        self._url, self._headers = b"", {}
        self._read_deadline = self._loop.time() + READ_TIMEOUT_SECONDS
        self._idle_deadline = math.inf

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value.rstrip(b" \t")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        parser = self._parser
        if parser.should_upgrade() or not self._accepts_requests:
            return
        headers, self._headers = self._headers, {}  # Trailers must not replace checked headers.
        url = httptools.parse_url(self._url)
        method, path = parser.get_method().decode(), (url.path or b"/").decode("ascii")
        request = self._middleware.begin_request(method, path, url.query or b"", headers)
        self._incoming = request
        self._keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        if b"expect" in headers:
            if request.error:
                self._keep_alive = False  # The client may or may not send the body.
            else:
                self._expects_continue = True
                self._write_continue()
        if request.error and (self._keep_alive or b"expect" in headers):
            self._enqueue_request(request)

    def on_body(self, chunk: bytes) -> None:
        self._header_bytes = 0
        if request := self._incoming:
            self._middleware.append_body(request, chunk)
            # Closing with unread data would reset the connection, and lose the response.
            if request.error and self._keep_alive:
                self._enqueue_request(request)

    def on_message_complete(self) -> None:
        self._header_bytes, self._read_deadline = 0, math.inf
        if self._incoming:
            self._enqueue_request(self._incoming)
        else:
            self._idle_deadline = self._loop.time() + IDLE_TIMEOUT_SECONDS

    def _restart_parser(self) -> bytes:
        """Decline an upgrade, such as h2c: return the request's head for parsing without it.

        The parser treats the body of an upgrade request as data of the new protocol.
        """
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        self._parser = httptools.HttpRequestParser(self)
        header_lines = b"".join(b"%b: %b\r\n" % header for header in self._headers.items())
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._url, version, header_lines)

    def _reject_malformed_request(self) -> None:
        self._accepts_requests = False
        if self._queue or self.is_processing:
            self.transport.pause_reading()  # The last response closes the connection.
        else:
            self._write_response(_MALFORMED_REQUEST, "GET", keep_alive=False)

    def _enqueue_request(self, request: IncomingRequest) -> None:
        self._incoming, self._expects_continue = None, False
        self._accepts_requests = self._keep_alive and len(self._queue) < MAX_PIPELINED_REQUESTS
        self._queue.append((request, self._accepts_requests))
        if len(self._queue) > 1 and not self._is_reading_paused:
            self._is_reading_paused = True
            self.transport.pause_reading()
        self._start_processing()

    def _start_processing(self) -> None:
        if self._queue and self._write_deadline == math.inf and not self._wakeup.done():
            self.is_processing = True
            self._wakeup.set_result(True)

    async def _process_requests(self) -> None:
        """One task per connection, which is cheaper than one per request."""
        while await self._wakeup:
            while self._queue and self._write_deadline == math.inf:
                request, keep_alive = self._queue.popleft()
                if self._is_reading_paused and not self._queue and self._accepts_requests:
                    self._is_reading_paused = False
                    self.transport.resume_reading()
                response = await self._middleware.finish_request(request)
                if self.transport.is_closing():
                    break
                keep_alive &= self._accepts_requests or bool(self._queue)
                keep_alive &= not self._middleware.is_draining
                self._write_response(response, request.method, keep_alive)
                if not keep_alive:
                    break
            self.is_processing = False
            if self.transport.is_closing():
                return
            self._wakeup = self._loop.create_future()
            if self._expects_continue:
                self._write_continue()

    def _finish_task(self, task: asyncio.Task[None]) -> None:
        """No timeout applies while `is_processing`, so a failed task must close the connection."""
        self._manager.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("failed to write a response", exc_info=error)
            self.abort()

    def _write_continue(self) -> None:
        """Write `100 Continue`, unless the response to an earlier request must precede it."""
        if not self._queue and not self.is_processing:
            self._expects_continue = False
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _write_response(self, response: HttpResponse, method: str, keep_alive: bool) -> None:
        status, headers, body = response
        parts = [_STATUS_LINES[status], self._manager.common_headers]
        for name, value in headers:
            if name != b"content-length":
                parts += (name, b": ", value, b"\r\n")
        if not keep_alive:
            parts.append(b"connection: close\r\n")
        if status in (204, 304):
            parts.append(b"\r\n")
        else:
            parts += (b"content-length: %d\r\n\r\n" % len(body), b"" if method == "HEAD" else body)
        self._manager.connections.move_to_end(self)
        self._idle_deadline = self._loop.time() + IDLE_TIMEOUT_SECONDS
        self.transport.write(b"".join(parts))
        if not keep_alive:
            self.transport.close()
