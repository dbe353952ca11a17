"""One API call without I/O: its request, its response parsing and its retry policy."""

import random
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx
import pydantic_core
from pydantic import TypeAdapter, ValidationError

from ccformer.client.errors import ApiError, ClientError, TransportError
from ccformer.service.schemas import ErrorResponse

T = TypeVar("T")

_RETRYABLE_STATUS_CODES = frozenset({429, 502, 503, 504})
_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_RETRY_DELAY_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class Operation(Generic[T]):
    """Every operation is idempotent, so it can be retried after any failure."""

    method: str
    path: str
    response_type: TypeAdapter[T]
    body: dict[str, Any] | None = None
    query: dict[str, Any] | None = None
    user_id: str | int | None = None

    def build_request(self, http_client: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        headers, content = {}, None
        if self.body is not None:
            headers["content-type"] = "application/json"
            content = pydantic_core.to_json(self.body, fallback=_convert_array)
        if self.user_id is not None:  # A proxy hashes it to find the replica with a warm cache.
            headers["x-user-id"] = quote(str(self.user_id))
        query = {name: value for name, value in (self.query or {}).items() if value is not None}
        return http_client.build_request(
            self.method, self.path, content=content, params=query, headers=headers
        )

    def parse_response(self, response: httpx.Response) -> T:
        if not response.is_success:
            raise _parse_error(response)
        try:
            return self.response_type.validate_json(response.content or b"null")
        except ValidationError as error:
            message = "The response does not match the ccformer API: check the client's `url`"
            raise ApiError(response.status_code, message) from error


def get_retry_delay(error: ApiError | httpx.RequestError, attempt: int, max_retries: int) -> float:
    """Return the seconds to wait before the next attempt, or raise a ClientError."""
    client_error: ClientError
    if isinstance(error, ApiError):
        client_error, min_delay = error, error.retry_after_seconds or 0.0
        is_retryable = error.status_code in _RETRYABLE_STATUS_CODES
    else:
        client_error = TransportError(f"{type(error).__name__} on attempt {attempt + 1}: {error}")
        client_error.__cause__, min_delay, is_retryable = error, 0.0, True
    if not is_retryable or attempt >= max_retries or min_delay > _MAX_RETRY_DELAY_SECONDS:
        raise client_error
    backoff = min(_INITIAL_BACKOFF_SECONDS * 2 ** min(attempt, 16), _MAX_RETRY_DELAY_SECONDS)
    # Jitter keeps clients that were rejected together from retrying together.
    return min_delay + backoff * random.uniform(0.5, 1)


def encode_path_segment(value: str | int) -> str:
    """Dots are encoded too, or URL normalization would remove the IDs `.` and `..`."""
    return quote(str(value), safe="").replace(".", "%2E")


def _convert_array(value: Any) -> Any:
    """Serialize NumPy and pandas arrays and scalars."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} is not JSON serializable")
    return value.tolist()


def _parse_error(response: httpx.Response) -> ApiError:
    retry_after = _parse_retry_after(response.headers.get("retry-after", ""))
    try:
        detail = ErrorResponse.model_validate_json(response.content).error
    except ValidationError:  # A proxy's own error page.
        return ApiError(response.status_code, response.reason_phrase, None, None, retry_after)
    return ApiError(
        response.status_code, detail.message, detail.field, detail.request_id, retry_after
    )


def _parse_retry_after(value: str) -> float | None:
    """`value` is a number of seconds or an HTTP date."""
    if value.isdecimal():
        return float(value)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None
