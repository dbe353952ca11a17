"""Client and AsyncClient. Each method is defined once, and returns an Operation that the
synchronous or the asynchronous client then executes.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from functools import wraps
from itertools import count
from typing import (
    Any,
    Concatenate,
    Generic,
    NotRequired,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

import httpx
from pydantic import TypeAdapter

from ccformer.client.errors import ApiError
from ccformer.client.operation import Operation, encode_path_segment, get_retry_delay
from ccformer.service import schemas

P = ParamSpec("P")
T = TypeVar("T")

Id = str | int
Timestamp = datetime | str | float
Features = Mapping[str, Any]

_RANK_RESPONSE = TypeAdapter(schemas.RankResponse)
_WRITE_RESPONSE = TypeAdapter(schemas.WriteResponse)
_ITEM_RESPONSE = TypeAdapter(schemas.ItemResponse)
_ITEMS_RESPONSE = TypeAdapter(schemas.ItemsResponse)
_USER_RESPONSE = TypeAdapter(schemas.UserResponse)
_MODELS_RESPONSE = TypeAdapter(schemas.ModelsResponse)
_JSON_RESPONSE = TypeAdapter(dict[str, Any])
_EMPTY_RESPONSE = TypeAdapter[None](None)


class Event(TypedDict):
    user_id: Id
    item_id: Id
    actions: Iterable[str]
    timestamp: NotRequired[Timestamp | None]
    request_id: NotRequired[Id | None]
    context: NotRequired[Features | None]
    value: NotRequired[float | None]


class ScoringOptions(TypedDict, total=False):
    """The request fields that /v1/rank and /v1/recommend share. None selects the default."""

    user_id: Id | None
    top_k: int | None
    weights: Mapping[str, float] | None
    context: Features | None
    history: Iterable[Mapping[str, Any]] | None
    at: Timestamp | None
    filter: Mapping[str, Any] | None
    exclude: Mapping[str, Any] | None
    max_per: Mapping[str, int] | None
    explain: bool | None


class _ApiMethod(Generic[P, T]):
    """Binds an Operation builder as a method of Client, or as a coroutine of AsyncClient."""

    def __init__(self, build_operation: Callable[Concatenate[Any, P], Operation[T]]) -> None:
        self._build_operation = build_operation
        self.__doc__ = build_operation.__doc__

    @overload
    def __get__(self, client: None, owner: type) -> Self: ...
    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", owner: type
    ) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        if client is None:
            return self
        build_operation = self._build_operation.__get__(client)

        @wraps(build_operation)
        def call_api(*args: Any, **kwargs: Any) -> Any:
            return client._execute(build_operation(*args, **kwargs))

        return call_api


HttpClient = TypeVar("HttpClient", httpx.Client, httpx.AsyncClient)


class _BaseClient(Generic[HttpClient]):
    _http_client_class: type[HttpClient]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout_seconds: float = 10.0,
        max_retries: int = 3,
        **httpx_options: Any,
    ) -> None:
        """`timeout_seconds` limits each attempt's connect, write and read phases.

        `httpx_options`, such as `verify` or `limits`, are passed to the httpx client.
        """
        if not url.lower().startswith(("http://", "https://")):
            raise ValueError("`url` must start with http:// or https://")
        self._max_retries = max_retries
        headers = httpx.Headers(httpx_options.pop("headers", None), encoding="utf-8")
        if api_key := (api_key or "").strip():
            if not api_key.isprintable():  # httpx's own error would quote the key.
                raise ValueError("`api_key` contains a control character")
            headers["authorization"] = f"Bearer {api_key}"
        self._http_client: HttpClient = self._http_client_class(
            base_url=url, headers=headers, timeout=timeout_seconds, **httpx_options
        )

    @_ApiMethod
    def rank(
        self,
        candidates: Iterable[Id],
        *,
        model: str | None = None,
        **options: Unpack[ScoringOptions],
    ) -> Operation[schemas.RankResponse]:
        """Rank `candidates` with `model`, or with the default model or the user's variant."""
        return _build_scoring_operation("rank", model, {"candidates": candidates, **options})

    @_ApiMethod
    def recommend(
        self,
        *,
        related_to: Iterable[Id] | None = None,
        model: str | None = None,
        **options: Unpack[ScoringOptions],
    ) -> Operation[schemas.RankResponse]:
        """Retrieve items from the whole catalog and rank them."""
        return _build_scoring_operation("recommend", model, {"related_to": related_to, **options})

    @_ApiMethod
    def post_events(self, events: Iterable[Event]) -> Operation[schemas.WriteResponse]:
        """Store events atomically. One without a `timestamp` gets the time of this call."""
        # With the server's clock, each attempt would add a row. The times differ because the
        # server merges rows with the same user, item and time.
        rows, now = list(events), datetime.now(UTC)
        for index, event in enumerate(rows):
            if event.get("timestamp") is None:
                rows[index] = {
                    **event,
                    "timestamp": now - timedelta(microseconds=len(rows) - index),
                }
        user_id = rows[0].get("user_id") if rows else None
        return Operation("POST", "/v1/events", _WRITE_RESPONSE, {"events": rows}, user_id=user_id)

    @_ApiMethod
    def put_items(
        self, features_by_id: Mapping[str, Features] | Mapping[int, Features]
    ) -> Operation[schemas.WriteResponse]:
        """Merge features into items atomically. A value of None removes a feature."""
        items = [{"item_id": key, "features": value} for key, value in features_by_id.items()]
        return Operation("PUT", "/v1/items", _WRITE_RESPONSE, {"items": items})

    @_ApiMethod
    def list_items(
        self, *, cursor: str | None = None, limit: int | None = None
    ) -> Operation[schemas.ItemsResponse]:
        """Return one page of items. Pass its `next_cursor` as `cursor` until that is None."""
        query = {"cursor": cursor, "limit": limit}
        return Operation("GET", "/v1/items", _ITEMS_RESPONSE, query=query)

    @_ApiMethod
    def get_item(self, item_id: Id) -> Operation[schemas.ItemResponse]:
        """Return an item's features. Raises ApiError with status 404 if it has no record."""
        return Operation("GET", f"/v1/items/{encode_path_segment(item_id)}", _ITEM_RESPONSE)

    @_ApiMethod
    def delete_item(self, item_id: Id) -> Operation[None]:
        """Remove an item from the catalog."""
        return Operation("DELETE", f"/v1/items/{encode_path_segment(item_id)}", _EMPTY_RESPONSE)

    @_ApiMethod
    def get_user(
        self, user_id: Id, *, cursor: str | None = None, limit: int | None = None
    ) -> Operation[schemas.UserResponse]:
        """Return a user's features, and one page of their events and rankings, newest first."""
        path, query = (
            f"/v1/users/{encode_path_segment(user_id)}",
            {"cursor": cursor, "limit": limit},
        )
        return Operation("GET", path, _USER_RESPONSE, query=query)

    @_ApiMethod
    def put_user(self, user_id: Id, features: Features) -> Operation[schemas.WriteResponse]:
        """Merge features into a user. A value of None removes a feature."""
        path = f"/v1/users/{encode_path_segment(user_id)}"
        return Operation("PUT", path, _WRITE_RESPONSE, {"features": features})

    @_ApiMethod
    def delete_user(self, user_id: Id) -> Operation[None]:
        """Erase a user permanently."""
        return Operation("DELETE", f"/v1/users/{encode_path_segment(user_id)}", _EMPTY_RESPONSE)

    @_ApiMethod
    def merge_users(
        self, *, source_user_id: Id, target_user_id: Id
    ) -> Operation[schemas.WriteResponse]:
        """Move the source user's history to the target user. This cannot be undone."""
        body = {"source_user_id": source_user_id, "target_user_id": target_user_id}
        return Operation("POST", "/v1/users/merge", _WRITE_RESPONSE, body)

    @_ApiMethod
    def list_models(self) -> Operation[schemas.ModelsResponse]:
        """Return the live version of each model."""
        return Operation("GET", "/v1/models", _MODELS_RESPONSE)

    @_ApiMethod
    def get_experiment(self) -> Operation[dict[str, Any]]:
        """Return the newest experiment's report and the shadow model's statistics."""
        return Operation("GET", "/v1/experiment", _JSON_RESPONSE)


def _build_scoring_operation(
    route: str, model: str | None, fields: dict[str, Any]
) -> Operation[schemas.RankResponse]:
    path = f"/v1/{route}" if model is None else f"/v1/models/{encode_path_segment(model)}/{route}"
    body = {name: value for name, value in fields.items() if value is not None}
    return Operation("POST", path, _RANK_RESPONSE, body, user_id=body.get("user_id"))


class Client(_BaseClient[httpx.Client]):
    """A thread-safe client with a connection pool. Create one and reuse it."""

    _http_client_class = httpx.Client

    def close(self) -> None:
        self._http_client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _execute(self, operation: Operation[T]) -> T:
        request = operation.build_request(self._http_client)
        attempts = count()
        while True:
            try:
                return operation.parse_response(self._http_client.send(request))
            except (ApiError, httpx.RequestError) as error:
                time.sleep(get_retry_delay(error, next(attempts), self._max_retries))


class AsyncClient(_BaseClient[httpx.AsyncClient]):
    """Client for asyncio: the same methods, as coroutines."""

    _http_client_class = httpx.AsyncClient

    async def close(self) -> None:
        await self._http_client.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _execute(self, operation: Operation[T]) -> T:
        request = operation.build_request(self._http_client)
        attempts = count()
        while True:
            try:
                return operation.parse_response(await self._http_client.send(request))
            except (ApiError, httpx.RequestError) as error:
                await asyncio.sleep(get_retry_delay(error, next(attempts), self._max_retries))
