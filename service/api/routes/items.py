"""Writing, reading, listing and deleting items."""

from fastapi import APIRouter, HTTPException, Request, Response

from ccformer.service.api.errors import build_json_response
from ccformer.service.api.openapi import describe_request_body
from ccformer.service.api.request_context import get_request_context
from ccformer.service.api.routes.parameters import Cursor, ItemId, Limit, check_feature_values
from ccformer.service.context import ServiceContext
from ccformer.service.schemas import ItemResponse, ItemsResponse, ItemsWrite, WriteResponse


def build_items_router(context: ServiceContext) -> APIRouter:
    router = APIRouter()
    store, run = context.store, context.store_queue.run

    @router.put("/v1/items", openapi_extra=describe_request_body(ItemsWrite))
    async def put_items(request: Request) -> WriteResponse:
        """Merge features into items, atomically. null removes a feature."""

        def write_items() -> WriteResponse:
            items = ItemsWrite.model_validate_json(get_request_context(request).body).items
            check_feature_values(
                context, "item", (item["features"] for item in items), "items.{}.features"
            )
            store.put_items([(item["item_id"], item["features"]) for item in items])
            return WriteResponse(accepted=len(items))

        return await run(write_items)

    @router.get("/v1/items", response_model=ItemsResponse)
    async def list_items(cursor: Cursor = None, limit: Limit = 100) -> Response:
        """The stored items, in pages. The order is stable but arbitrary."""

        def read_page() -> Response:
            records, next_cursor = store.list_items(cursor, limit)
            items = [{"item_id": record.id, "features": record.features} for record in records]
            return build_json_response({"items": items, "next_cursor": next_cursor})

        return await run(read_page)

    @router.get("/v1/items/{item_id}", response_model=ItemResponse)
    async def get_item(item_id: ItemId) -> Response:
        """An item's stored features."""
        if not (record := await run(lambda: store.get_item(item_id))):
            raise HTTPException(404, "No stored item has this ID")
        return build_json_response({"item_id": record.id, "features": record.features})

    @router.delete("/v1/items/{item_id}", status_code=204)
    async def delete_item(item_id: ItemId) -> None:
        """Delete an item's features and never recommend it, until a PUT restores it."""
        await run(lambda: store.delete_items([item_id]))

    return router
