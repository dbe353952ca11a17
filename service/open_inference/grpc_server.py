"""The gRPC service. Each RPC is transcoded to its REST route and handled in this process, so
both protocols share authentication, admission control, limits, metrics and logs.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Protocol
from urllib.parse import quote

import grpc
import orjson
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError

from ccformer.common.errors import UserError
from ccformer.service.open_inference.binary import (
    HEADER_LENGTH_FIELD,
    encode_bytes_tensor,
    split_body,
)
from ccformer.service.open_inference.codec import MAX_DIMENSIONS, MAX_TENSORS
from ccformer.service.open_inference.grpc_messages import MESSAGE_CLASSES
from ccformer.service.schemas import MAX_CANDIDATES

_MAX_CONCURRENT_RPCS = 1024
_READ_TIMEOUT_SECONDS = 30
_SHUTDOWN_TIMEOUT_SECONDS = 20
_FORWARDED_METADATA = ("authorization", "x-user-id")
_ROUTES = {
    "ServerLive": ("GET", "/v2/health/live"),
    "ServerReady": ("GET", "/v2/health/ready"),
    "ServerMetadata": ("GET", "/v2"),
    "ModelReady": ("GET", "/v2/models/{model}/ready"),
    "ModelMetadata": ("GET", "/v2/models/{model}"),
    "ModelConfig": ("GET", "/v2/models/{model}/config"),
    "ModelInfer": ("POST", "/v2/models/{model}/infer"),
}
_STATUS_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    503: grpc.StatusCode.UNAVAILABLE,
}

logger = logging.getLogger(__name__)


class HttpResponse(Protocol):
    @property
    def status(self) -> int: ...
    @property
    def headers(self) -> Sequence[tuple[bytes, bytes]]: ...
    @property
    def body(self) -> bytes: ...


class HttpHandler(Protocol):
    """The methods of the API layer's RequestMiddleware. `path` is percent-encoded."""

    def begin_request(
        self, method: str, path: str, query: bytes, headers: dict[bytes, bytes]
    ) -> Any: ...
    async def finish_request(self, request: Any) -> HttpResponse: ...
    async def handle_request(
        self, method: str, path: str, headers: dict[bytes, bytes], body: bytes = b""
    ) -> HttpResponse: ...


@asynccontextmanager
async def serve_grpc(
    handler: HttpHandler, host: str, port: int, max_message_bytes: int
) -> AsyncIterator[None]:
    """Serve on the running event loop. `host` is an IP address, and `port` 0 is any free port."""
    # On the wire, a unary request is a stream of one message, which the handler reads on demand.
    handlers = {
        rpc_name: grpc.stream_unary_rpc_method_handler(partial(_handle_rpc, handler, rpc_name))
        for rpc_name in _ROUTES
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)],
        # With SO_REUSEPORT, gRPC's default, a second server would silently share the port.
        options=[("grpc.max_receive_message_length", max_message_bytes), ("grpc.so_reuseport", 0)],
        maximum_concurrent_rpcs=_MAX_CONCURRENT_RPCS,
    )
    host = f"[{host}]" if ":" in host else host
    try:
        bound_port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise UserError(f"cannot listen on {host}:{port} for --grpc-port") from None
    await server.start()
    logger.info("gRPC is serving on %s:%d", host, bound_port)
    try:
        yield
    finally:
        await server.stop(_SHUTDOWN_TIMEOUT_SECONDS)


async def _handle_rpc(handler: HttpHandler, rpc_name: str, _: object, context: Any) -> bytes:
    try:
        response = await _forward_rpc(handler, rpc_name, context)
    except (DecodeError, UserError) as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except TimeoutError:
        message = f"The request message did not arrive within {_READ_TIMEOUT_SECONDS} s"
        await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, message)
    if rpc_name.endswith("Ready") and response.status in (404, 503):
        return b""  # The serialized form of `ready: false`.
    if response.status != 200:
        status_code = _STATUS_CODES.get(response.status, grpc.StatusCode.INTERNAL)
        await context.abort(status_code, orjson.loads(response.body)["error"])
    serialized_response: bytes = _transcode_response(rpc_name, response).SerializeToString()
    return serialized_response


async def _forward_rpc(handler: HttpHandler, rpc_name: str, context: Any) -> HttpResponse:
    method, path = _ROUTES[rpc_name]
    headers = {
        key.encode(): value.encode(errors="surrogateescape")
        for key, value in context.invocation_metadata()
        if key in _FORWARDED_METADATA
    }
    # Authentication and admission do not depend on the model, so they precede reading the message.
    precheck = handler.begin_request(method, path, b"", headers)
    if precheck.error:
        return await handler.finish_request(precheck)
    async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
        serialized_request = await context.read()
    if serialized_request is grpc.aio.EOF:
        raise UserError("The call has no request message, or one above the size limit")
    request, body = MESSAGE_CLASSES[f"{rpc_name}Request"].FromString(serialized_request), b""
    if rpc_name == "ModelInfer":
        path = path.format(model=_encode_model(request.model_name, request.model_version))
        header, tensors = _transcode_infer_request(request)
        headers[HEADER_LENGTH_FIELD], body = b"%d" % len(header), b"".join((header, *tensors))
    elif rpc_name.startswith("Model"):
        path = path.format(model=_encode_model(request.name, request.version))
    return await handler.handle_request(method, path, headers, body)


def _encode_model(name: str, version: str) -> str:
    if not name:
        raise UserError("The model name is empty")
    # A longer name matches no model, and quoting megabytes would block the event loop.
    name, version = quote(name[:1024], safe=""), quote(version[:1024], safe="")
    return f"{name}/versions/{version}" if version else name


def _transcode_infer_request(request: Any) -> tuple[bytes, list[bytes]]:
    """Return the JSON header and the binary tensors. The size checks bound the time taken here."""
    inputs, tensors = request.inputs, request.raw_input_contents
    if max(len(inputs), len(request.outputs)) > MAX_TENSORS:
        raise UserError(f"A request has at most {MAX_TENSORS} inputs and {MAX_TENSORS} outputs")
    if any(len(tensor.shape) > MAX_DIMENSIONS for tensor in inputs):
        raise UserError(f"An input has at most {MAX_DIMENSIONS} dimensions")
    if not tensors:
        contents = [tensor.contents.bytes_contents for tensor in inputs]
        if sum(map(len, contents)) > MAX_CANDIDATES + MAX_TENSORS:
            raise UserError(f"candidates: A request has at most {MAX_CANDIDATES} candidates")
        tensors = list(map(encode_bytes_tensor, contents))
    if len(tensors) != len(inputs):
        raise UserError(f"raw_input_contents has {len(tensors)} entries for {len(inputs)} inputs")
    tensors = list(tensors)
    header = {
        "id": request.id,
        "parameters": {"binary_data_output": True},
        "inputs": [
            {
                "name": tensor.name,
                "datatype": tensor.datatype,
                "shape": list(tensor.shape),
                "parameters": {"binary_data_size": len(data)},
            }
            for tensor, data in zip(inputs, tensors, strict=True)
        ],
        "outputs": [{"name": output.name} for output in request.outputs],
    }
    return orjson.dumps(header), tensors


def _transcode_response(rpc_name: str, response: HttpResponse) -> Any:
    header, binary_data = split_body(response.body, dict(response.headers).get(HEADER_LENGTH_FIELD))
    fields, message_class = orjson.loads(header), MESSAGE_CLASSES[f"{rpc_name}Response"]
    if rpc_name != "ModelInfer":
        fields = {"config": fields} if rpc_name == "ModelConfig" else fields
        return ParseDict(fields, message_class(), ignore_unknown_fields=True)
    tensors, offset = [], 0
    for output in fields["outputs"]:
        size = output.pop("parameters")["binary_data_size"]
        tensors.append(binary_data[offset : offset + size])
        offset += size
    fields["parameters"] = [
        {"key": key, "value": {"string_param": value}}
        for key, value in fields["parameters"].items()
    ]
    return message_class(**fields, raw_output_contents=tensors)
