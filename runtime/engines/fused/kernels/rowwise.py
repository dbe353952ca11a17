"""The float operators that cost too little to need fusing."""

import math
from collections.abc import Callable
from typing import Any

from ccformer.runtime.engines.fused import vector_math
from ccformer.runtime.engines.fused.kernels.base import Kernel
from ccformer.runtime.engines.fused.simd import FLOAT, INDEX, LANES, Value, Variable, round_up
from ccformer.runtime.plan.operators import (
    DotInteraction,
    Elementwise,
    Normalize,
    Pool,
    Reduce,
    SplitRow,
)


class ElementwiseKernel(Kernel[Elementwise]):
    def emit_body(self) -> None:
        functions: dict[str, Callable[..., Value]] = {
            "add": Value.__add__,
            "multiply": Value.__mul__,
            "scale": lambda x: x * self.operator.factor,
            "log1p": lambda x: vector_math.log2(x + 1) * math.log(2),
            "silu": vector_math.silu,
            "relu": vector_math.relu,
            "sigmoid": vector_math.sigmoid,
        }
        for row in self.function.loop(self.start, self.output.row_count):
            output, inputs = self.output.get_row(row), [x.get_row(row) for x in self.inputs]
            for column in self.function.loop(0, output.width, LANES):
                operands = (input_.load(column) for input_ in inputs)
                output.store(column, functions[self.operator.function](*operands))


class NormalizeKernel(Kernel[Normalize]):
    def emit_body(self) -> None:
        for row in self.function.loop(self.start, self.output.row_count):
            source, output = self.inputs[0].get_row(row), self.output.get_row(row)
            inverse_rms = source.compute_inverse_rms()
            for column in self.function.loop(0, output.width, LANES):
                output.store(column, source.load(column) * inverse_rms)


class PoolKernel(Kernel[Pool]):
    def get_first_output_row(self, first_changed_row: Any) -> Any:
        return first_changed_row // self.operator.stride

    def get_first_input_row(self, input_index: int, first_output_row: Any) -> Any:
        return first_output_row * self.operator.stride

    def emit_body(self) -> None:
        stride, zero = self.operator.stride, self.function.make_zeros(1)
        members = range(stride) if self.operator.function == "sum" else [stride - 1]
        for row in self.function.loop(self.start, self.output.row_count):
            first, *rest = (
                self.inputs[0].get_row_or(row * stride + n, zero).data[0] for n in members
            )
            self.output.data[row] = sum(rest, first)


class ReduceKernel(Kernel[Reduce]):
    def emit_body(self) -> None:
        function, source, output = self.function, self.inputs[0], self.output.get_row(0)
        count = source.row_count.convert(FLOAT)
        if self.operator.function == "count":
            output.data[0] = count
            return
        for column in function.loop(0, output.width, LANES):
            total = Variable(function.make_constant(0))
            for row in function.loop(0, source.row_count):
                total.value += source.get_row(row).load(column)
            output.store(column, total.value / count)


class SplitRowKernel(Kernel[SplitRow]):
    def emit_body(self) -> None:
        self.function.copy_bytes(self.output.data, self.inputs[0].data, 4 * self.inputs[0].width)


class DotInteractionKernel(Kernel[DotInteraction]):
    def emit_body(self) -> None:
        function, width = self.function, self.operator.field_width
        field_count, stride = sum(x.width for x in self.inputs) // width, round_up(width)
        fields = self.allocate(field_count * stride)
        for row in function.loop(self.start, self.output.row_count):
            destination = fields
            for input_ in self.inputs:
                for field in function.loop(0, input_.width // width):
                    source = input_.get_row(row).slice(field * width, width)
                    for column in source.iterate_columns():
                        destination[field * stride + column] = source.load(column)
                destination += input_.width // width * stride
            output, pair = self.output.get_row(row).data, Variable(function.make_constant(0, INDEX))
            for first in function.loop(0, field_count * stride, stride):
                for second in function.loop(first + stride, field_count * stride, stride):
                    total = function.make_constant(0)
                    for n in range(0, stride, LANES):
                        total += fields.load_vector(first + n) * fields.load_vector(second + n)
                    output[pair.value] = total.reduce(Value.__add__)
                    pair.value += 1
