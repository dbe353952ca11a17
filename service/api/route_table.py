"""The scope, queue and metric label of every route. A path without a row needs the API key."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from starlette.routing import compile_path


class Scope(Enum):
    """The permission that a route requires. `auth.py` maps each key to its scopes."""

    PUBLIC = auto()
    METADATA = auto()
    RANK = auto()
    WRITE = auto()
    ADMIN = auto()


class Queue(Enum):
    NONE = auto()
    RANK = auto()
    STORE = auto()


class Placement(Enum):
    """Which worker process handles the route, where there are several."""

    ANY = auto()
    PRIMARY = auto()
    """Worker 0, for state that one process must own."""
    LAST_TO_LOAD = auto()
    """A worker that has yet to load a promoted version, if there is one."""
    EVICT_EVERYWHERE = auto()
    """Any worker. All of them then evict erased users from their caches before the response."""
    ALL_METRICS = auto()
    SUPERVISOR = auto()


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    methods: str
    path: str
    scope: Scope
    queue: Queue
    label: str
    """The `route` label of metrics and log lines."""
    placement: Placement = Placement.ANY

    @property
    def is_direct(self) -> bool:
        """Whether the endpoint takes only the request, and bypasses FastAPI's middleware."""
        return self.queue is Queue.RANK or self.label == "events"


ROUTES = (
    Route("POST", "/v1/rank", Scope.RANK, Queue.RANK, "rank"),
    Route("POST", "/v1/models/{name}/rank", Scope.RANK, Queue.RANK, "rank"),
    Route("POST", "/v1/recommend", Scope.RANK, Queue.RANK, "recommend"),
    Route("POST", "/v1/models/{name}/recommend", Scope.RANK, Queue.RANK, "recommend"),
    Route("POST", "/v1/events", Scope.WRITE, Queue.STORE, "events"),
    Route("GET PUT", "/v1/items", Scope.WRITE, Queue.STORE, "items"),
    Route("GET DELETE", "/v1/items/{item_id}", Scope.WRITE, Queue.STORE, "items"),
    # A merge is irreversible, and erases the source user if the target is erased.
    Route("POST", "/v1/users/merge", Scope.ADMIN, Queue.STORE, "users", Placement.EVICT_EVERYWHERE),
    Route("PUT", "/v1/users/{user_id}", Scope.WRITE, Queue.STORE, "users"),
    Route("GET", "/v1/users/{user_id}", Scope.ADMIN, Queue.STORE, "users"),
    Route(
        "DELETE",
        "/v1/users/{user_id}",
        Scope.ADMIN,
        Queue.STORE,
        "users",
        Placement.EVICT_EVERYWHERE,
    ),
    Route("GET", "/v1/models", Scope.METADATA, Queue.NONE, "models", Placement.LAST_TO_LOAD),
    Route("GET", "/v1/experiment", Scope.ADMIN, Queue.STORE, "other", Placement.PRIMARY),
    Route("GET", "/v1/console/metrics", Scope.ADMIN, Queue.NONE, "probe", Placement.ALL_METRICS),
    Route("GET POST", "/v1/console/{name}", Scope.ADMIN, Queue.STORE, "other"),
    Route("POST", "/v2/models/{name}/infer", Scope.RANK, Queue.RANK, "rank"),
    Route("POST", "/v2/models/{name}/versions/{version}/infer", Scope.RANK, Queue.RANK, "rank"),
    Route("GET", "/v2/health/{probe}", Scope.PUBLIC, Queue.NONE, "probe"),
    Route("GET", "/v2", Scope.METADATA, Queue.NONE, "models"),
    Route("GET", "/v2/models{path:path}", Scope.METADATA, Queue.NONE, "models"),
    Route("GET", "/healthz", Scope.PUBLIC, Queue.NONE, "probe", Placement.SUPERVISOR),
    Route("GET", "/readyz", Scope.PUBLIC, Queue.NONE, "probe"),
    Route("GET", "/metrics", Scope.PUBLIC, Queue.NONE, "probe", Placement.ALL_METRICS),
    Route("GET", "/openapi.json", Scope.PUBLIC, Queue.NONE, "other"),
    Route("GET", "/", Scope.PUBLIC, Queue.NONE, "other"),
    Route("GET", "/console/{path:path}", Scope.PUBLIC, Queue.NONE, "other"),
)
UNLISTED_ROUTE = Route("", "", Scope.ADMIN, Queue.NONE, "other")

_STATIC_ROUTES = {
    (method, route.path): route
    for route in ROUTES
    for method in route.methods.split()
    if "{" not in route.path
}
_PARAMETERIZED_ROUTES: list[tuple[list[str], re.Pattern[str], Route]] = [
    (route.methods.split(), compile_path(route.path)[0], route)
    for route in ROUTES
    if "{" in route.path
]


def match_route(method: str, path: str) -> tuple[Route, dict[str, str]]:
    """Return the route and its path parameters.

    `path` and the parameters stay percent-encoded, so only a literal slash separates segments.
    """
    if route := _STATIC_ROUTES.get((method, path)):
        return route, {}
    for methods, pattern, route in _PARAMETERIZED_ROUTES:
        if method in methods and (match := pattern.fullmatch(path)):
            return route, match.groupdict()
    return UNLISTED_ROUTE, {}
