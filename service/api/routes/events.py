"""POST /v1/events."""

import asyncio
from concurrent.futures import Future

from fastapi import APIRouter, Request, Response

from ccformer.service.api.errors import build_json_response
from ccformer.service.api.openapi import describe_request_body
from ccformer.service.api.request_context import get_request_context
from ccformer.service.api.routes.parameters import check_feature_values
from ccformer.service.context import ServiceContext
from ccformer.service.event_writer import convert_events
from ccformer.service.schemas import EventsWrite, WriteResponse

_MAX_INLINE_BODY_BYTES = 8192  # Parsing this much on the event loop is cheaper than a thread hop.


def build_events_router(context: ServiceContext) -> APIRouter:
    router = APIRouter()

    def submit_events(body: bytes) -> Future[int]:
        events = EventsWrite.model_validate_json(body).events
        contexts = (event.get("context") for event in events)
        check_feature_values(context, "context", contexts, "events.{}.context")
        return context.event_writer.submit(convert_events(events))

    @router.post(
        "/v1/events", response_model=WriteResponse, openapi_extra=describe_request_body(EventsWrite)
    )
    async def post_events(request: Request) -> Response:
        """Store events atomically. Once acknowledged they are durable, and affect rankings."""
        body = get_request_context(request).body
        if len(body) <= _MAX_INLINE_BODY_BYTES:
            commit = submit_events(body)
        else:
            commit = await context.store_queue.run(lambda: submit_events(body))
        accepted_count = await asyncio.wrap_future(commit)
        context.metrics.events_written.inc(accepted_count)
        return build_json_response({"accepted": accepted_count})

    return router
