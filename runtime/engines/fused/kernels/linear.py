"""Linear layers and convolutions, with their normalization and epilogue."""

from collections.abc import Sequence
from functools import cached_property, partial
from operator import add, mul
from typing import Any

from ccformer.features.arrays import Array
from ccformer.runtime.engines.fused import vector_math
from ccformer.runtime.engines.fused.kernels.base import Kernel, Weights
from ccformer.runtime.engines.fused.matmul import Quantization, QuantizedBlock, Segment
from ccformer.runtime.engines.fused.simd import LANES, Buffer, Value, map_interleaved, round_up
from ccformer.runtime.engines.fused.vector_math import minimum
from ccformer.runtime.plan.operators import Linear

BLOCK_ROWS = 32
"""Rows that are quantized together, and then reuse each weight panel from the L1 cache."""


class LinearKernel(Kernel[Linear]):
    @cached_property
    def _quantization(self) -> Quantization:
        sources = self.input_types[: self.operator.count_sources(len(self.input_types))]
        widths = tuple(source.width for source in sources) * self.operator.window
        return Quantization(
            self.isa, widths, self.operator.allows_int8 and self.precision == "int8"
        )

    def pack_weights(self, weights: Weights) -> Array:
        return self._quantization.pack_weights(weights["weight"], weights["bias"])

    def get_first_output_row(self, first_changed_row: Any) -> Any:
        return first_changed_row // self.operator.stride

    def get_first_input_row(self, input_index: int, first_output_row: Any) -> Any:
        if input_index > 0:  # Only a first input has a window.
            return first_output_row
        return (first_output_row + 1) * self.operator.stride - self.operator.window

    def emit_body(self) -> None:
        function, panel_bytes = self.function, self._quantization.panel_bytes
        block = QuantizedBlock(self._quantization, BLOCK_ROWS, self.allocate)
        sink = self.allocate(self.output.width)
        panel_count = round_up(self.output.width) // LANES
        tile_panels = 1 if panel_count % self.isa.tile_panels else self.isa.tile_panels
        for first in function.loop(self.start, self.output.row_count, BLOCK_ROWS):
            row_count = minimum(self.output.row_count - first, BLOCK_ROWS)
            block.quantize_rows(
                row_count, partial(self._get_segments, first), self.operator.normalize
            )
            for panel in function.loop(0, panel_count, tile_panels):
                panels = [
                    self.resources.weights + (panel + n) * panel_bytes for n in range(tile_panels)
                ]
                for tile in function.loop(0, row_count, self.isa.tile_rows):
                    rows = [first + tile + offset for offset in range(self.isa.tile_rows)]
                    for n, results in enumerate(
                        zip(*block.multiply_tile(tile, panels), strict=True)
                    ):
                        self._emit_epilogue(results, rows, (panel + n) * LANES, sink)

    def _get_segments(self, first: Value, offset: Value) -> list[Segment]:
        operator, row = self.operator, first + offset
        if operator.window == 1:
            sources = self.inputs[: operator.count_sources(len(self.inputs))]
            return [Segment(source.get_row(row)) for source in sources]
        source, oldest = self.inputs[0], self.get_first_input_row(0, row)
        zeros = self.function.make_zeros(source.width)
        return [Segment(source.get_row_or(oldest + n, zeros)) for n in range(operator.window)]

    def _emit_epilogue(
        self, results: Sequence[Value], rows: Sequence[Value], column: Value, sink: Buffer
    ) -> None:
        operator = self.operator
        operands = self.inputs[operator.count_sources(len(self.inputs)) :]
        steps = [mul] * operator.has_multiplier + [add] * operator.has_addend
        for combine, operand in zip(steps, operands, strict=True):
            results = [*map(combine, results, (operand.get_row(row).load(column) for row in rows))]
        if operator.activation:
            results = map_interleaved(getattr(vector_math, operator.activation), results)
        for row, result in zip(rows, results, strict=True):
            self.output.get_row_or(row, sink).store(column, result)
