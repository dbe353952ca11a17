"""/v1/rank and /v1/recommend. A request makes one hop to a worker thread, which does the work."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response

from ccformer.service.api.openapi import describe_request_body
from ccformer.service.api.request_context import get_request_context
from ccformer.service.context import ServiceContext
from ccformer.service.models.loaded_model import LoadedModel
from ccformer.service.ranking.request_state import RequestState
from ccformer.service.ranking.result import RankResult
from ccformer.service.schemas import RankRequest, RankResponse, RecommendRequest, ScoringRequest

T = TypeVar("T")

_NAME_PARAMETER = {
    "name": "name",
    "in": "path",
    "required": True,
    "example": "ccformer",
    "schema": {"type": "string"},
}


async def submit_ranking(
    context: ServiceContext,
    request: Request,
    parse: Callable[[], ScoringRequest],
    serialize: Callable[[RankResult], T],
    model: LoadedModel | None,
) -> T:
    """Run one request through the pipeline. `parse` and `serialize` run on a worker thread."""
    call = get_request_context(request)
    state = RequestState(
        call.request_id, parse, serialize, model=model, listeners=context.listeners
    )
    try:
        response: T = await context.scheduler.submit_request(state)
    finally:
        if state.model:
            call.model, call.version = state.model.key
    return response


def build_ranking_router(context: ServiceContext) -> APIRouter:
    router, registry = APIRouter(), context.ranker.models

    async def handle_request(request: Request, schema: type[ScoringRequest]) -> Response:
        name = request.path_params.get("name")
        model = None if name is None else registry.get_live_model(name)
        parse = partial(schema.model_validate_json, get_request_context(request).body)
        body = await submit_ranking(context, request, parse, RankResult.to_json, model)
        return Response(body, media_type="application/json")

    def add_route(path: str, schema: type[ScoringRequest]) -> Callable[[T], T]:
        extra: dict[str, Any] = {"parameters": [_NAME_PARAMETER]} if "{name}" in path else {}
        decorator: Any = router.post(
            path, response_model=RankResponse, openapi_extra=describe_request_body(schema) | extra
        )
        return decorator  # type: ignore[no-any-return]

    @add_route("/v1/rank", RankRequest)
    async def rank(request: Request) -> Response:
        """Rank candidates with the live model, or with the user's variant in an experiment."""
        return await handle_request(request, RankRequest)

    @add_route("/v1/models/{name}/rank", RankRequest)
    async def rank_with_model(request: Request) -> Response:
        """Rank candidates with the live version of one model."""
        return await handle_request(request, RankRequest)

    @add_route("/v1/recommend", RecommendRequest)
    async def recommend(request: Request) -> Response:
        """Retrieve candidates from the whole catalog, and rank them."""
        return await handle_request(request, RecommendRequest)

    @add_route("/v1/models/{name}/recommend", RecommendRequest)
    async def recommend_with_model(request: Request) -> Response:
        """Recommend with the live version of one model."""
        return await handle_request(request, RecommendRequest)

    return router
