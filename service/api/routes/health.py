"""Probes and Prometheus metrics."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ccformer.service.context import ServiceContext


def build_health_router(context: ServiceContext) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz", name="healthz")
    async def check_liveness() -> dict[str, str]:
        """200 while the process responds."""
        return {"status": "ok"}

    @router.get("/readyz", name="readyz")
    async def check_readiness() -> dict[str, str]:
        """200 unless the server is shutting down or its store is unavailable."""
        context.check_readiness()
        return {"status": "ok"}

    @router.get("/v1/console/metrics", include_in_schema=False)  # Proxies hide /metrics.
    @router.get(
        "/metrics",
        name="metrics",
        response_class=Response,
        responses={200: {"content": {"text/plain": {}}}},
    )
    async def get_metrics() -> Response:
        """Prometheus metrics."""
        text = generate_latest(context.collect_metrics())
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
