"""GET /v1/models."""

from fastapi import APIRouter

from ccformer.common.time_utils import format_time
from ccformer.service.context import ServiceContext
from ccformer.service.models.loaded_model import LoadedModel
from ccformer.service.schemas import ModelInfo, ModelsResponse


def build_models_router(context: ServiceContext) -> APIRouter:
    router, registry = APIRouter(), context.ranker.models

    @router.get("/v1/models")
    async def list_models() -> ModelsResponse:
        """The live version of each model."""
        models = registry.live.values()
        return ModelsResponse(models=[_describe_model(m, m is registry.default) for m in models])

    return router


def _describe_model(model: LoadedModel, is_default: bool) -> ModelInfo:
    manifest, encoder = model.manifest, model.encoder
    return ModelInfo(
        name=model.name,
        version=model.version,
        default=is_default,
        model=manifest.model,
        tasks=manifest.tasks,
        actions=list(manifest.spec.history.actions),
        features={g: getattr(encoder, g).field_names[1:] for g in ("item", "user", "context")},
        engine=model.executor.engine,
        precision=model.executor.precision,
        architecture=manifest.architecture,
        created=format_time(manifest.created),
        trained_through=format_time(manifest.trained_through),
        test=manifest.report.get("test"),
    )
