"""OpenAPI for routes that parse their own bodies, off the event loop."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from ccformer.service import schemas

_REFERENCE_TEMPLATE = "#/components/schemas/{model}"
_REQUEST_MODELS = (
    schemas.RankRequest,
    schemas.RecommendRequest,
    schemas.UserMerge,
    schemas.EventsWrite,
    schemas.ItemsWrite,
    schemas.UserWrite,
)

ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.ErrorResponse, "description": "Invalid request."},
    503: {
        "model": schemas.ErrorResponse,
        "description": "Overloaded, or the store is down. Retry.",
    },
}


def describe_request_body(body: type[BaseModel]) -> dict[str, Any]:
    """Return the `openapi_extra` of a route with this body."""
    content = {
        "application/json": {"schema": {"$ref": _REFERENCE_TEMPLATE.format(model=body.__name__)}}
    }
    return {"requestBody": {"required": True, "content": content}}


def build_openapi_document(app: FastAPI) -> dict[str, Any]:
    document = app.openapi()
    bodies = models_json_schema(
        [(b, "validation") for b in _REQUEST_MODELS], ref_template=_REFERENCE_TEMPLATE
    )[1]
    document["components"]["schemas"].update(bodies["$defs"])
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}, {}]
    return document
