"""The REST routes of the Open Inference Protocol v2."""

from importlib.metadata import version

from fastapi import APIRouter, Request, Response

from ccformer.service.api.errors import build_json_response
from ccformer.service.api.middleware import MAX_BODY_BYTES
from ccformer.service.api.request_context import get_request_context
from ccformer.service.api.routes.ranking import submit_ranking
from ccformer.service.context import ServiceContext
from ccformer.service.models.loaded_model import LoadedModel
from ccformer.service.models.registry import UnknownModelError
from ccformer.service.open_inference.binary import HEADER_LENGTH_FIELD, decode_bytes_tensor
from ccformer.service.open_inference.codec import InferenceCodec, describe_config, describe_tensors


def build_open_inference_router(context: ServiceContext) -> APIRouter:
    """The protocol has its own specification, so these routes are not in /openapi.json."""
    router, registry = APIRouter(include_in_schema=False), context.ranker.models
    decode_bytes_tensor(b"", 0, "")  # Compiles its kernel before the first request.
    server_metadata = {
        "name": "ccformer",
        "version": version("ccformer"),
        "extensions": ["binary_tensor_data"],
    }

    def list_loaded_versions(name: str) -> list[str]:
        return sorted(model.version for model in registry.loaded.values() if model.name == name)

    def get_model(request: Request) -> LoadedModel:
        name, model_version = request.path_params["name"], request.path_params.get("version")
        if model_version is None:
            return registry.get_live_model(name)
        if model := registry.loaded.get((name, model_version)):
            return model
        versions = ", ".join(list_loaded_versions(name)) or "none"
        raise UnknownModelError(f"That version is not loaded. The loaded versions are: {versions}")

    @router.get("/v2/health/live")
    async def check_server_liveness() -> Response:
        return build_json_response({"live": True})

    @router.get("/v2/health/ready")
    async def check_server_readiness() -> Response:
        context.check_readiness()
        return build_json_response({"ready": True})

    @router.get("/v2")
    async def get_server_metadata() -> Response:
        return build_json_response(server_metadata)

    async def check_model_readiness(request: Request) -> Response:
        model = get_model(request)
        context.check_readiness()
        return build_json_response({"name": model.name, "ready": True})

    async def get_model_metadata(request: Request) -> Response:
        model = get_model(request)
        metadata = {
            "name": model.name,
            "versions": list_loaded_versions(model.name),
            "platform": "ccformer",
        }
        return build_json_response(metadata | describe_tensors(len(model.tasks)))

    async def get_model_config(request: Request) -> Response:
        return build_json_response(describe_config(get_model(request).name))

    async def run_inference(request: Request) -> Response:
        call = get_request_context(request)
        codec = InferenceCodec(call.body, call.headers, MAX_BODY_BYTES)
        body, header_length = await submit_ranking(
            context, request, codec.parse_request, codec.serialize_response, get_model(request)
        )
        if header_length is None:
            return Response(body, media_type="application/json")
        headers = {HEADER_LENGTH_FIELD.decode(): str(header_length)}
        return Response(body, headers=headers, media_type="application/octet-stream")

    for model_path in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        router.get(model_path)(get_model_metadata)
        router.get(f"{model_path}/ready")(check_model_readiness)
        router.get(f"{model_path}/config")(get_model_config)
        router.post(f"{model_path}/infer")(run_inference)
    return router
