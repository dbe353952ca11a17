"""Reading, writing, merging and erasing users."""

from fastapi import APIRouter, HTTPException, Request, Response

from ccformer.common.time_utils import format_time
from ccformer.service.api.errors import build_json_response
from ccformer.service.api.openapi import describe_request_body
from ccformer.service.api.request_context import get_request_context
from ccformer.service.api.routes.parameters import (
    Cursor,
    Limit,
    NewUserId,
    UserId,
    check_feature_values,
)
from ccformer.service.context import ServiceContext
from ccformer.service.schemas import UserMerge, UserResponse, UserWrite, WriteResponse
from ccformer.store import Event, MergeConflictError, Ranking, Store


def build_users_router(context: ServiceContext) -> APIRouter:
    router = APIRouter()
    store, run = context.store, context.store_queue.run

    @router.get("/v1/users/{user_id}", response_model=UserResponse)
    async def get_user(user_id: UserId, cursor: Cursor = None, limit: Limit = 100) -> Response:
        """Everything stored about a user, newest first, in pages."""
        return await run(lambda: build_json_response(_read_page(store, user_id, cursor, limit)))

    @router.put("/v1/users/{user_id}", openapi_extra=describe_request_body(UserWrite))
    async def put_user(user_id: NewUserId, request: Request) -> WriteResponse:
        """Merge features into a user. null removes a feature. An erased user is skipped."""

        def write_user() -> WriteResponse:
            features = UserWrite.model_validate_json(get_request_context(request).body).features
            check_feature_values(context, "user", [features], "features")
            store.put_users([(user_id, features)])
            return WriteResponse(accepted=not store.read_user(user_id).erased)

        return await run(write_user)

    @router.delete("/v1/users/{user_id}", status_code=204)
    async def delete_user(user_id: UserId) -> None:
        """Erase a user permanently. Later events, imports and training do not restore them."""
        await run(lambda: context.ranker.erase_user(user_id))

    @router.post("/v1/users/merge", openapi_extra=describe_request_body(UserMerge))
    async def merge_users(request: Request) -> WriteResponse:
        """Move a visitor's data to a user, and make the visitor's ID an alias. Idempotent."""

        def write_merge() -> WriteResponse:
            merge = UserMerge.model_validate_json(get_request_context(request).body)
            try:
                is_merged = store.merge_users(merge.source_user_id, merge.target_user_id)
            except MergeConflictError as error:
                raise HTTPException(409, str(error)) from None
            return WriteResponse(accepted=is_merged)

        return await run(write_merge)

    return router


def _read_page(store: Store, user_id: str, cursor: str | None, limit: int) -> dict[str, object]:
    """`cursor` is "EVENT_CURSOR~RANKING_CURSOR", where an empty half marks an exhausted list."""
    event_cursor, ranking_cursor = cursor.partition("~")[::2] if cursor else (None, None)
    events, rankings = list[Event](), list[Ranking]()
    if event_cursor != "":
        events, event_cursor = store.list_user_events(user_id, event_cursor, limit)
    if ranking_cursor != "":
        rankings, ranking_cursor = store.list_user_rankings(user_id, ranking_cursor, limit)
    state = store.read_user(user_id)
    return {
        "user_id": user_id,
        "erased": state.erased,
        "features": state.features,
        "events": list(map(_format_row, events)),
        "rankings": list(map(_format_row, rankings)),
        "next_cursor": f"{event_cursor or ''}~{ranking_cursor or ''}".rstrip("~") or None,
    }


def _format_row(row: Event | Ranking) -> dict[str, object]:
    fields = {name: value for name, value in row._asdict().items() if value is not None}
    del fields["user_id"]
    return {"timestamp": format_time(fields.pop("time")), **fields}
