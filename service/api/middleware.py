"""What every request passes through: request ID, authorization, limits, metrics and access log."""

import asyncio
from time import perf_counter, time

from starlette.exceptions import HTTPException

from ccformer.common.errors import OverloadedError
from ccformer.service.api.auth import Authenticator
from ccformer.service.api.errors import build_error_response
from ccformer.service.api.request_context import HttpResponse, RequestContext, RequestHandler
from ccformer.service.api.route_table import UNLISTED_ROUTE, match_route
from ccformer.service.json_logging import JsonLogHandler
from ccformer.service.metrics import RequestMetrics
from ccformer.service.ranking.request_state import generate_request_id
from ccformer.service.settings import ServerSettings

MAX_BODY_BYTES = 8 * 2**20
MAX_BUFFERED_BYTES = 128 * 2**20
_SMALL_BODY_BYTES = 64 * 2**10
_REJECTION_INTERVAL_SECONDS = 0.004
_MAX_REJECTION_DELAY_SECONDS = 0.25
_READINESS_PATHS = ("/readyz", "/v2/health/ready")


class IncomingRequest:
    """A request between `begin_request` and `finish_request` or `discard_request`."""

    __slots__ = ("accepts_body", "body_chunks", "body_size", "call", "error", "method")

    def __init__(self, call: RequestContext, method: str) -> None:
        self.call = call
        self.method = method
        """As received. For HEAD, `call.method` is GET."""
        self.accepts_body = False
        self.body_chunks: list[bytes] = []
        self.body_size = 0
        self.error: Exception | None = None
        """Set once the request is rejected. It can then be finished before its body ends."""


class RequestMiddleware:
    def __init__(
        self,
        handler: RequestHandler,
        settings: ServerSettings,
        metrics: RequestMetrics,
        log_handler: JsonLogHandler,
    ) -> None:
        self.is_draining = False
        self._handler, self._metrics = handler, metrics
        self._access_log = log_handler if settings.log_requests else None
        self._authenticator = Authenticator(settings)
        self._buffered_bytes = 0
        self._next_rejection_time = 0.0

    async def handle_request(
        self, method: str, path: str, headers: dict[bytes, bytes], body: bytes = b""
    ) -> HttpResponse:
        """Process a complete request from another transport, such as gRPC."""
        request = self.begin_request(method, path, b"", headers)
        self.append_body(request, body)
        return await self.finish_request(request)

    def begin_request(
        self, method: str, path: str, query: bytes, headers: dict[bytes, bytes]
    ) -> IncomingRequest:
        """Run the checks that need only the headers."""
        routed_method = "GET" if method == "HEAD" else method
        route, path_params = match_route(routed_method, path)
        request_id = generate_request_id()
        call = RequestContext(
            request_id, perf_counter(), routed_method, path, query, headers, route, path_params
        )
        request = IncomingRequest(call, method)
        try:
            self._authenticator.check_access(route.scope, headers)
            if self.is_draining and path in _READINESS_PATHS:
                raise HTTPException(503, "The server is shutting down")
            self._handler.check_capacity(route)
            if method in ("POST", "PUT") and route is not UNLISTED_ROUTE:
                if path.startswith("/v1/"):
                    _check_content_type(headers.get(b"content-type", b""))
                self._check_body_size(int(headers.get(b"content-length", 0)))
                request.accepts_body = True
        except Exception as error:
            request.error = error.with_traceback(None)
        return request

    def append_body(self, request: IncomingRequest, chunk: bytes) -> None:
        if not request.accepts_body:
            return
        request.body_chunks.append(chunk)
        request.body_size += len(chunk)
        self._buffered_bytes += len(chunk)
        if len(request.body_chunks) > 4096:  # Bounds the overhead of a body sent in tiny chunks.
            request.body_chunks[:] = [b"".join(request.body_chunks)]
        try:
            self._check_body_size(request.body_size)
        except Exception as error:
            request.error = error.with_traceback(None)
            self.discard_request(request)

    def discard_request(self, request: IncomingRequest) -> None:
        """Release the request's body. Calling it again has no effect."""
        self._buffered_bytes -= request.body_size
        request.accepts_body, request.body_size, request.call.body = False, 0, b""
        request.body_chunks.clear()

    async def finish_request(self, request: IncomingRequest) -> HttpResponse:
        call = request.call
        try:
            if request.error:
                response = build_error_response(request.error, call)
            else:
                call.body = b"".join(request.body_chunks)
                request.body_chunks.clear()
                response = await self._handler.handle_request(call)
        except Exception as error:
            response = build_error_response(error, call)
        finally:
            self.discard_request(request)
        if response.status == 503 and call.route.label != "probe":
            await self._throttle_rejection()
        response.headers.append((b"x-request-id", call.request_id.encode()))
        self._record_request(call, request.method, response.status)
        return response

    def _check_body_size(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, "The body exceeds the limit of 8 MB: send smaller batches")
        if size > _SMALL_BODY_BYTES and self._buffered_bytes > MAX_BUFFERED_BYTES:
            raise OverloadedError(
                f"Buffered request bodies total {self._buffered_bytes} bytes, above the limit of"
                f" {MAX_BUFFERED_BYTES}; retry after 1 s"
            )

    async def _throttle_rejection(self) -> None:
        """Rate-limit 503s, or clients that retry immediately would take the CPU from inference."""
        now = perf_counter()
        next_time = max(self._next_rejection_time + _REJECTION_INTERVAL_SECONDS, now)
        self._next_rejection_time = min(next_time, now + _MAX_REJECTION_DELAY_SECONDS)
        if next_time > now:
            await asyncio.sleep(self._next_rejection_time - now)

    def _record_request(self, call: RequestContext, method: str, status: int) -> None:
        seconds, label = perf_counter() - call.start_time, call.route.label
        self._metrics.record_request(label, call.model, call.version, status, seconds)
        if self._access_log and label != "probe":
            # The path is omitted, because it may contain a user ID.
            self._access_log.add_entry(
                {
                    "time": time(),
                    "level": "info",
                    "message": "request",
                    "request_id": call.request_id,
                    "method": method,
                    "route": label,
                    "model": call.model,
                    "status": status,
                    "ms": int(seconds * 100_000) / 100,
                }
            )


def _check_content_type(content_type: bytes) -> None:
    """Browsers send other types from any origin without a CORS preflight."""
    if (
        content_type != b"application/json"
        and content_type.partition(b";")[0].strip().lower() != b"application/json"
    ):
        raise HTTPException(415, "Send JSON, with the header `Content-Type: application/json`")
