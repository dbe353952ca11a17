"""The only mapping from an exception to an HTTP status and an error body."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import orjson
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ccformer.common.errors import OverloadedError, UserError
from ccformer.service import schemas
from ccformer.service.api.request_context import HttpResponse, RequestContext
from ccformer.service.models.registry import UnknownModelError
from ccformer.store import StoreUnavailable

_MAX_FIELD_LENGTH = 300
_MAX_MESSAGE_LENGTH = 1200

logger = logging.getLogger(__name__)


def build_json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def build_error_response(error: Exception, call: RequestContext) -> HttpResponse:
    status, field, headers = 422, None, [(b"content-type", b"application/json")]
    match error:
        case OverloadedError():
            status, message = 503, str(error)
        case HTTPException():
            status, message = error.status_code, error.detail
            headers += [(k.lower().encode(), v.encode()) for k, v in (error.headers or {}).items()]
        case StoreUnavailable():
            logger.warning("%s", error, extra={"request_id": call.request_id})
            status, message = 503, "The store is unreachable or full; retry after 1 s"
        case UnknownModelError():
            status, message = 404, str(error)
        case UserError():
            message, field = str(error), error.field
        case ValidationError():
            message, field = _describe_validation_error(error)
        case RequestValidationError():
            first = error.errors()[0]
            message, field = first["msg"], _format_location(first["loc"][1:])
        case _:
            logger.error("a request failed", exc_info=error, extra={"request_id": call.request_id})
            status, message = 500, "Internal error: search the server's log for this request_id"
    error.__traceback__ = None  # A reference cycle would retain the body until the next GC run.
    if status == 503:
        headers.append((b"retry-after", b"1"))
    message, field = message[:_MAX_MESSAGE_LENGTH], field and field[:_MAX_FIELD_LENGTH]
    detail: object = {"message": message, "field": field, "request_id": call.request_id}
    if call.path.startswith("/v2"):  # The Open Inference Protocol requires a string.
        detail = f"{field}: {message}" if field else message
    return HttpResponse(status, headers, orjson.dumps({"error": detail}))


def _describe_validation_error(error: ValidationError) -> tuple[str, str | None]:
    """Report one error. An unknown field comes first: it often explains a missing one."""
    errors = error.errors(include_url=False, include_context=False, include_input=False)
    first = next((e for e in errors if e["type"] == "extra_forbidden"), errors[0])
    message, model = first["msg"], getattr(schemas, error.title, None)
    if first["type"] == "extra_forbidden" and model:
        schema = _get_json_schema(model)
        if names := _list_field_names(schema, first["loc"][:-1], schema.get("$defs", {})):
            message = f"Unknown field. The valid fields are: {', '.join(names)}"
    return message, _format_location(first["loc"])


@cache
def _get_json_schema(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema()


def _list_field_names(
    schema: Any, location: Sequence[int | str], definitions: Mapping[str, Any]
) -> list[str]:
    """Return the property names of the object at `location` in a JSON schema."""
    if not isinstance(schema, dict):
        return []
    if reference := schema.get("$ref"):
        return _list_field_names(definitions[reference.rpartition("/")[2]], location, definitions)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        # pydantic inserts the member's name into the location, except for an optional.
        return [
            name
            for option in options
            for name in _list_field_names(option, location, definitions)
            or _list_field_names(option, location[1:], definitions)
        ]
    properties = schema.get("properties", {})
    if not location:
        return list(properties)
    child = properties.get(location[0]) or schema.get("items") or schema.get("additionalProperties")
    return _list_field_names(child, location[1:], definitions)


def _format_location(location: Sequence[int | str]) -> str | None:
    return ".".join(map(str, location)) or None
