"""The console's static files, and the routes that it needs in addition to the public API."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import Field, TypeAdapter

from ccformer.common.errors import UserError
from ccformer.service.api.errors import build_json_response
from ccformer.service.api.request_context import get_request_context
from ccformer.service.console import entities, versions
from ccformer.service.context import ServiceContext
from ccformer.service.schemas import Id, check_id

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_STATIC_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self';"
        " img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
        " require-trusted-types-for 'script'"
    ),
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_ITEM_IDS = TypeAdapter[list[str]](Annotated[list[Id], Field(max_length=100, fail_fast=True)])


def create_console_router(context: ServiceContext) -> APIRouter:
    """`/` and `/console/` are public and return no data. `/v1/console/` needs the API key."""
    router = APIRouter(include_in_schema=False)
    settings, store, run_query = context.settings, context.store, context.store_queue.run
    cli_options = versions.format_cli_options(settings.home, settings.store)
    static_files = {
        path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in _STATIC_DIRECTORY.iterdir()
        if path.suffix in _MEDIA_TYPES
    }

    @router.get("/")
    async def get_page() -> Response:
        return await get_static_file("console.html")

    @router.get("/console/config")
    async def get_config() -> Response:
        return build_json_response({"has_api_key": bool((settings.api_key or "").strip())})

    @router.get("/console/{name}")
    async def get_static_file(name: str) -> Response:
        if name not in static_files:
            raise HTTPException(404)
        content, media_type = static_files[name]
        return Response(content, headers=_STATIC_HEADERS, media_type=media_type)

    @router.get("/v1/console/server")
    async def get_server_info() -> Response:
        is_simulated = (settings.home / "simulated").exists()
        return build_json_response({"simulated": is_simulated, "cli_options": cli_options})

    @router.get("/v1/console/suggestions")
    async def get_suggestions() -> Response:
        return build_json_response(await run_query(lambda: entities.sample_suggestions(store)))

    # The ID is in the query string, because a browser removes the path segments "." and "..".
    @router.get("/v1/console/history")
    async def get_history(user_id: str) -> Response:
        try:
            check_id(user_id)
        except ValueError as error:
            raise UserError(str(error), "user_id") from None
        return build_json_response(await run_query(lambda: entities.describe_user(store, user_id)))

    @router.post("/v1/console/items")
    async def describe_items(request: Request) -> Response:
        item_ids = _ITEM_IDS.validate_json(get_request_context(request).body)
        return build_json_response(
            await run_query(lambda: entities.describe_items(store, item_ids))
        )

    @router.get("/v1/console/models")
    async def list_models() -> Response:
        return build_json_response(versions.describe_live_models(context.ranker.models))

    @router.get("/v1/console/versions")
    async def list_versions() -> Response:
        arguments = context.versions, store, context.ranker.models, cli_options
        return build_json_response(await run_query(lambda: versions.describe_versions(*arguments)))

    return router
