"""The FastAPI application, and its adapter to the server's request handler interface."""

from functools import cache
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Message

from ccformer.service.api.errors import build_json_response
from ccformer.service.api.openapi import ERROR_RESPONSES, build_openapi_document
from ccformer.service.api.request_context import HttpResponse, RequestContext
from ccformer.service.api.route_table import Queue, Route
from ccformer.service.api.routes import (
    events,
    experiments,
    health,
    items,
    models,
    open_inference,
    ranking,
    users,
)
from ccformer.service.console.routes import create_console_router
from ccformer.service.context import ServiceContext

ROUTER_BUILDERS = (
    ranking.build_ranking_router,
    open_inference.build_open_inference_router,
    events.build_events_router,
    items.build_items_router,
    users.build_users_router,
    models.build_models_router,
    health.build_health_router,
    experiments.build_experiments_router,
    create_console_router,
)


def build_app(routers: list[APIRouter]) -> FastAPI:
    app = FastAPI(
        title="ccformer",
        summary="Ranks candidates by a user's long history.",
        version=version("ccformer"),
        responses=ERROR_RESPONSES,
        openapi_url=None,  # It would add documentation pages that load scripts from a CDN.
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for router in routers:
        app.include_router(router)

    async def propagate_error(request: Request, error: Exception) -> Response:
        raise error

    for error_type in (HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error_type, propagate_error)

    get_document = cache(lambda: build_openapi_document(app))
    app.add_route(
        "/openapi.json", lambda _: build_json_response(get_document()), include_in_schema=False
    )
    return app


class Application:
    """The `RequestHandler` that runs the endpoints in this process."""

    def __init__(self, context: ServiceContext) -> None:
        self._context = context
        routers = [build_router(context) for build_router in ROUTER_BUILDERS]
        self._app = build_app(routers)
        self._post_endpoints = {
            route.path: route.endpoint
            for router in routers
            for route in router.routes
            if isinstance(route, APIRoute) and route.methods == {"POST"}
        }

    def check_capacity(self, route: Route) -> None:
        if route.queue is Queue.NONE:
            return
        context = self._context
        context.check_readiness()
        if route.queue is Queue.RANK:
            context.scheduler.check_capacity()
        else:
            context.store_queue.check_capacity()

    async def handle_request(self, call: RequestContext) -> HttpResponse:
        if call.route.is_direct and (endpoint := self._post_endpoints.get(call.route.path)):
            path_params = {name: unquote(value) for name, value in call.path_params.items()}
            scope = {
                "type": "http",
                "call": call,
                "headers": call.headers.items(),
                "path_params": path_params,
            }
            response = await endpoint(Request(scope))
            return HttpResponse(response.status_code, response.raw_headers, response.body)
        return await self._call_asgi(call)

    async def _call_asgi(self, call: RequestContext) -> HttpResponse:
        scope: dict[str, Any] = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": "1.1",
            "scheme": "http",
            "method": call.method,
            # Not decoded, so that the router and the route table match the same string.
            "path": call.path,
            "query_string": call.query,
            "headers": list(call.headers.items()),
            "call": call,
        }
        messages: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request", "body": call.body}

        async def send(message: Message) -> None:
            messages.append(message)

        await self._app(scope, receive, send)
        start, *chunks = messages
        body = b"".join(chunk.get("body", b"") for chunk in chunks)
        return HttpResponse(start["status"], list(start["headers"]), body)
