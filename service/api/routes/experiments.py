"""GET /v1/experiment: the newest experiment's report, and the shadow's metrics."""

from typing import Any

from fastapi import APIRouter, Response

from ccformer.service.api.errors import build_json_response
from ccformer.service.context import ServiceContext
from ccformer.service.experiments.config import read_experiment_config
from ccformer.service.experiments.report.worker import ReportWorker
from ccformer.service.experiments.shadow_totals import summarize_shadow


def build_experiments_router(context: ServiceContext) -> APIRouter:
    router, store = APIRouter(), context.store
    report_worker = ReportWorker(context.settings.home, context.settings.store)
    context.closing.callback(report_worker.close)

    def build_response() -> Response:
        config = read_experiment_config(store)
        body: dict[str, Any] = dict.fromkeys(("experiment", "report", "problem", "shadow"))
        if config.experiments:
            newest = config.experiments[-1]
            body |= {"experiment": newest.name, **report_worker.poll_report(newest)}
        if config.shadow:
            body["shadow"] = summarize_shadow(store, config.shadow).model_dump()
        return build_json_response(body)

    @router.get("/v1/experiment")
    async def get_experiment() -> Response:
        """The newest experiment and the shadow. `report` is null until it has been computed."""
        return await context.store_queue.run(build_response)

    return router
