"""A request and its response, as passed between the HTTP protocol, middleware and application."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from starlette.requests import Request

from ccformer.service.api.route_table import Route


@dataclass(slots=True, eq=False)
class RequestContext:
    request_id: str
    start_time: float
    """`perf_counter()` when the headers were complete."""
    method: str
    path: str
    """Percent-encoded."""
    query: bytes
    headers: dict[bytes, bytes]
    """Names are lowercase."""
    route: Route
    path_params: dict[str, str]
    body: bytes = b""
    model: str = ""
    version: str = ""
    """With `model`, a label of metrics and log lines. A ranking endpoint sets both."""


class HttpResponse(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


class RequestHandler(Protocol):
    """The application in this process, or a pool of worker processes that each run one."""

    def check_capacity(self, route: Route) -> None:
        """Raise if a request should be rejected before its body is read."""

    async def handle_request(self, call: RequestContext) -> HttpResponse:
        """Return the response, or raise an exception that `errors.py` maps to one."""


def get_request_context(request: Request) -> RequestContext:
    call: RequestContext = request.scope["call"]
    return call
