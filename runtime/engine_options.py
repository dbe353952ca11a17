"""The options that select an engine. The command line imports them, so they need no NumPy."""

from dataclasses import dataclass
from typing import Literal

EngineName = Literal["auto", "fused", "batched", "openvino", "onnxruntime", "torchscript"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int16", "int8"]
Device = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class EngineOptions:
    engine: EngineName = "auto"
    precision: Precision = "auto"
    device: Device = "cpu"
    threads: int = 1
    """How many batches may be scored at once. Each uses one core."""
    device_address: str | None = None
    """The socket of the process that owns the device. A server sets it for its workers."""
