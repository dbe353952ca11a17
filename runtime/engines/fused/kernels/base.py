"""What every kernel implements, and its native calling convention."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ccformer.features.arrays import Array, Floats
from ccformer.runtime.engines.fused.instruction_sets import InstructionSet
from ccformer.runtime.engines.fused.matrix import Matrix
from ccformer.runtime.engines.fused.simd import (
    FLOAT,
    INDEX,
    POINTER,
    VECTOR_BYTES,
    Buffer,
    Function,
    Value,
    round_up,
)
from ccformer.runtime.plan.operators import BaseOperator
from ccformer.runtime.plan.tensors import TensorType

OperatorType = TypeVar("OperatorType", bound=BaseOperator)
Weights = Mapping[str, Floats]


class Target(NamedTuple):
    isa: InstructionSet
    precision: str


class Resources(NamedTuple):
    """The memory that a kernel uses besides its tensors."""

    weights: Buffer
    workspace: Buffer
    table_values: Buffer
    table_scales: Buffer


class Kernel(ABC, Generic[OperatorType]):
    """Computes an operator's output rows from `start` on, and may rewrite no row before it."""

    function: Function
    resources: Resources
    start: Value
    output: Matrix
    inputs: list[Matrix]

    def __init__(
        self, operator: OperatorType, input_types: Sequence[TensorType], target: Target
    ) -> None:
        self.operator, self.input_types = operator, input_types
        self.output_type = operator.infer_type(input_types)
        self.isa, self.precision = target
        self.workspace_bytes = 0

    @abstractmethod
    def emit_body(self) -> None: ...

    def pack_weights(self, weights: Weights) -> Array:
        """Return the bytes that the kernel finds at `resources.weights`."""
        return np.zeros(0, np.uint8)

    def get_first_output_row(self, first_changed_row: Any) -> Any:
        """Return the first output row that depends on an input row from `first_changed_row` on."""
        return first_changed_row

    def get_first_input_row(self, input_index: int, first_output_row: Any) -> Any:
        """Return the first row of an input that the kernel reads. It may be negative."""
        return first_output_row

    def emit_function(self, module: Any, name: str) -> None:
        tensor_types = [self.output_type, *self.input_types]
        parameters = [*[POINTER] * 4, INDEX, *[POINTER, INDEX, INDEX] * len(tensor_types)]
        self.function = Function(module, name, parameters)
        arguments = iter(self.function.arguments)
        self.resources = Resources._make(Buffer(next(arguments)) for _ in Resources._fields)
        self.start = next(arguments)
        self.output, *self.inputs = (
            Matrix(Buffer(next(arguments), FLOAT), type_.width, next(arguments), next(arguments))
            for type_ in tensor_types
        )
        self.emit_body()
        self.function.return_status()

    def emit_call(
        self, caller: Function, resources: Resources, start: Value, tensors: Sequence[Matrix]
    ) -> None:
        """`tensors` are the output and then the inputs."""
        operands = [x for m in tensors for x in (m.data.pointer, m.row_count, m.capacity)]
        caller.call(self.function, [*(buffer.pointer for buffer in resources), start, *operands])

    def allocate(self, float_count: int) -> Buffer:
        """Reserve whole vectors of the workspace."""
        buffer = (self.resources.workspace + self.workspace_bytes).cast(FLOAT)
        self.workspace_bytes += round_up(4 * float_count, VECTOR_BYTES)
        return buffer


def pack_floats(*arrays: Array) -> Array:
    return np.concatenate([np.ravel(array) for array in arrays]).astype(np.float32).view(np.uint8)
