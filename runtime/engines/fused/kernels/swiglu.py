"""Gated feed-forward layers and grouped token mixing. The hidden layer stays in the L1 cache."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from ccformer.features.arrays import Array
from ccformer.runtime.engines.fused.kernels.base import Kernel, Weights
from ccformer.runtime.engines.fused.kernels.linear import BLOCK_ROWS
from ccformer.runtime.engines.fused.matmul import (
    Quantization,
    QuantizedBlock,
    Segment,
    pad_segments,
)
from ccformer.runtime.engines.fused.matrix import Row
from ccformer.runtime.engines.fused.simd import LANES, Buffer, Value, map_interleaved, round_up
from ccformer.runtime.engines.fused.vector_math import minimum, silu
from ccformer.runtime.plan.operators import SwiGLU


class SwiGLUKernel(Kernel[SwiGLU]):
    """A row of each matrix product is one group of tensor rows, within one subspace."""

    @cached_property
    def _channels(self) -> int:
        return self.output_type.width // self.operator.subspaces

    @cached_property
    def _quantizations(self) -> tuple[Quantization, Quantization]:
        operator = self.operator
        is_int8 = operator.allows_int8 and self.precision == "int8"
        return (
            Quantization(self.isa, (self._channels,) * operator.group_rows, is_int8),
            Quantization(self.isa, (operator.hidden_width,), is_int8),
        )

    def pack_weights(self, weights: Weights) -> Array:
        """For each subspace: gate and value panels in turn, and then the output panels."""
        inner, outer = self._quantizations
        parts = []
        for gate, value, out in zip(weights["gate"], weights["value"], weights["out"], strict=True):
            parts.append(np.hstack([inner.pack_weights(gate), inner.pack_weights(value)]).ravel())
            parts.append(outer.pack_weights(pad_segments(out, inner.segment_widths, 0)).ravel())
        return np.concatenate(parts)

    def get_first_output_row(self, first_changed_row: Any) -> Any:
        return first_changed_row // self.operator.group_rows * self.operator.group_rows

    def emit_body(self) -> None:
        function, operator, (inner, outer) = self.function, self.operator, self._quantizations
        block_size = BLOCK_ROWS * operator.group_rows
        self._source, self._hidden = (
            QuantizedBlock(quantization, BLOCK_ROWS, self.allocate)
            for quantization in (inner, outer)
        )
        self._activations = self.allocate(BLOCK_ROWS * outer.padded_width)
        self._inverse_rms, self._sink = self.allocate(block_size), self.allocate(self.output.width)
        self._zeros = function.make_zeros(self.output.width)
        inner_bytes = 2 * outer.padded_width // LANES * inner.panel_bytes
        outer_bytes = inner.padded_width // LANES * outer.panel_bytes
        # A block that is one whole row is normalized by its quantization scale alone.
        self._is_whole_row = operator.group_rows == operator.subspaces == 1

        for first in function.loop(self.start, self.output.row_count, block_size):
            row_count = minimum(self.output.row_count - first, block_size)
            group_count = (row_count + operator.group_rows - 1) // operator.group_rows
            if operator.normalize and not self._is_whole_row:
                for row in function.loop(0, group_count * operator.group_rows):
                    self._inverse_rms[row] = (
                        self.inputs[0].get_row(first + row).compute_inverse_rms()
                    )
            for subspace in function.loop(0, operator.subspaces):
                weights = self.resources.weights + subspace * (inner_bytes + outer_bytes)
                get_segments = partial(self._get_segments, first, subspace)
                normalize = operator.normalize and self._is_whole_row
                self._source.quantize_rows(group_count, get_segments, normalize)
                self._emit_hidden_layer(weights, group_count)
                self._hidden.quantize_rows(group_count, lambda n: [Segment(self._get_hidden(n))])
                self._emit_output_layer(weights + inner_bytes, group_count, first, subspace)

    def _get_hidden(self, group: Value) -> Row:
        width = round_up(self.operator.hidden_width)
        return Row(self._activations + group * width, width)

    def _get_segments(self, first: Value, subspace: Value, group: Value) -> list[Segment]:
        segments = []
        for member in range(self.operator.group_rows):
            offset = group * self.operator.group_rows + member
            row = self.inputs[0].get_row_or(first + offset, self._zeros)
            has_factor = self.operator.normalize and not self._is_whole_row
            factor = self._inverse_rms[offset] if has_factor else None
            segments.append(Segment(row.slice(subspace * self._channels, self._channels), factor))
        return segments

    def _emit_hidden_layer(self, weights: Buffer, group_count: Value) -> None:
        inner, outer = self._quantizations
        for panel in self.function.loop(0, outer.padded_width // LANES):
            panels = [weights + (2 * panel + n) * inner.panel_bytes for n in range(2)]
            for tile in self.function.loop(0, group_count, self.isa.tile_rows):
                gates, values = zip(*self._source.multiply_tile(tile, panels), strict=True)
                for offset, hidden in enumerate(map_interleaved(_apply_gate, gates, values)):
                    self._get_hidden(tile + offset).store(panel * LANES, hidden)

    def _emit_output_layer(
        self, weights: Buffer, group_count: Value, first: Value, subspace: Value
    ) -> None:
        inner, outer = self._quantizations
        panel_count, member_panels = inner.padded_width // LANES, round_up(self._channels) // LANES
        tile_panels = 1 if panel_count % self.isa.tile_panels else self.isa.tile_panels
        channels = subspace * self._channels, self._channels
        for panel in self.function.loop(0, panel_count, tile_panels):
            panels = [weights + (panel + n) * outer.panel_bytes for n in range(tile_panels)]
            for tile in self.function.loop(0, group_count, self.isa.tile_rows):
                for offset, results in enumerate(self._hidden.multiply_tile(tile, panels)):
                    for n, result in enumerate(results):
                        member, column = (
                            (panel + n) // member_panels,
                            (panel + n) % member_panels * LANES,
                        )
                        row = first + (tile + offset) * self.operator.group_rows + member
                        if self.operator.has_addend:
                            result += self.inputs[-1].get_row(row).slice(*channels).load(column)
                        self.output.get_row_or(row, self._sink).slice(*channels).store(
                            column, result
                        )


def _apply_gate(gate: Value, value: Value) -> Value:
    return silu(gate) * value
