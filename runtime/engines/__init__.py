"""The engine registry."""

import pkgutil
from importlib.util import find_spec
from typing import Any, NamedTuple

from ccformer.common.errors import UserError
from ccformer.runtime.engine_options import Device, EngineName, EngineOptions, Precision
from ccformer.runtime.engines.base import Engine, EngineConfig

__all__ = [
    "Device",
    "EngineName",
    "EngineOptions",
    "Precision",
    "get_engine_class",
    "list_engine_configs",
]


class _Registration(NamedTuple):
    class_path: str
    package: str


_ENGINES = {
    "fused": _Registration("fused.engine:FusedEngine", "llvmlite"),
    "batched": _Registration("batched.engine:BatchedEngine", "torch"),
    "openvino": _Registration("openvino.engine:OpenVinoEngine", "openvino"),
    "onnxruntime": _Registration("onnxruntime:OnnxRuntimeEngine", "onnxruntime"),
    "torchscript": _Registration("torchscript:TorchScriptEngine", "torch"),
}
_FASTEST_FIRST = (
    EngineConfig("fused", "int8", "cpu"),
    EngineConfig("fused", "int16", "cpu"),
    EngineConfig("openvino", "int8", "cpu"),
    EngineConfig("openvino", "bf16", "cpu"),
    EngineConfig("openvino", "fp32", "cpu"),
    EngineConfig("onnxruntime", "fp32", "cpu"),
    EngineConfig("torchscript", "fp32", "cpu"),
    # Slow on a CPU, where they test the GPU's code paths.
    EngineConfig("onnxruntime", "fp16", "cpu"),
    EngineConfig("torchscript", "fp16", "cpu"),
    EngineConfig("batched", "fp32", "cpu"),
    EngineConfig("batched", "fp16", "cpu"),
    EngineConfig("batched", "fp16", "cuda"),
    EngineConfig("batched", "fp32", "cuda"),
    EngineConfig("onnxruntime", "fp16", "cuda"),
    EngineConfig("onnxruntime", "fp32", "cuda"),
    EngineConfig("torchscript", "fp16", "cuda"),
    EngineConfig("torchscript", "fp32", "cuda"),
)


def get_engine_class(config: EngineConfig) -> type[Engine[Any]]:
    class_path = f"{__name__}.{_ENGINES[config.engine].class_path}"
    engine_class: type[Engine[Any]] = pkgutil.resolve_name(class_path)
    return engine_class


def list_engine_configs(options: EngineOptions) -> list[EngineConfig]:
    """Return the installed engines that match `options`, fastest first."""
    on_device = [config for config in _FASTEST_FIRST if config.device == options.device]
    matching = [
        config
        for config in on_device
        if options.engine in ("auto", config.engine)
        and options.precision in ("auto", config.precision)
    ]
    if not matching:
        supported = ", ".join(f"{config.engine} {config.precision}" for config in on_device)
        raise UserError(
            f"engine={options.engine} with precision={options.precision} is not supported on"
            f" {options.device}: choose from {supported}"
        )
    if installed := [config for config in matching if find_spec(_ENGINES[config.engine].package)]:
        return installed
    package = _ENGINES[matching[0].engine].package
    extra = "train" if package == "torch" else options.device.replace("cuda", "gpu")
    raise UserError(f"{package} is not installed: install ccformer with its `{extra}` extra")
