"""Attention over a few keys, with its query and output projections applied to those keys.

The folded matrices depend on the request, so they are not quantized: this kernel is in floats.
"""

from collections.abc import Sequence
from functools import cached_property

from ccformer.features.arrays import Array
from ccformer.runtime.engines.fused.kernels.base import Kernel, Weights, pack_floats
from ccformer.runtime.engines.fused.kernels.linear import BLOCK_ROWS
from ccformer.runtime.engines.fused.matmul import pad_segments
from ccformer.runtime.engines.fused.matrix import Matrix
from ccformer.runtime.engines.fused.simd import FLOAT, LANES, Buffer, Value, Variable, round_up
from ccformer.runtime.engines.fused.vector_math import LOG2_E, exp2_negative, maximum, minimum
from ccformer.runtime.plan.operators import FoldedAttention

_MASKED_LOGIT = -1e30


class FoldedAttentionKernel(Kernel[FoldedAttention]):
    @cached_property
    def _head_lanes(self) -> int:
        """Each head's keys fill one short vector."""
        return LANES // 2 if self.input_types[1].rows.size <= LANES // 2 else LANES

    def pack_weights(self, weights: Weights) -> Array:
        matrices = weights["query"] * (self.operator.scale * LOG2_E), weights["out"].T
        return pack_floats(*(pad_segments(matrix, matrix.shape[1:], 1) for matrix in matrices))

    def emit_body(self) -> None:
        function, (source, keys, values, *_) = self.function, self.inputs
        key_count = self.operator.heads * self._head_lanes
        logit_width, source_width = round_up(key_count), round_up(source.width)
        weights = self.resources.weights.cast(FLOAT)
        folded_keys = self._fold_projection(keys, weights, source_width)
        folded_values = self._fold_projection(
            values, weights + keys.width * source_width, round_up(self.output.width)
        )
        transposed = self.allocate(source.width * logit_width)
        for channel in function.loop(0, source.width):
            for key in function.loop(0, logit_width):
                folded_key = folded_keys + minimum(key, key_count - 1) * source_width
                transposed[channel * logit_width + key] = folded_key[channel]

        logits, sink = self.allocate(BLOCK_ROWS * logit_width), self.allocate(self.output.width)
        offsets = range(self.isa.tile_rows)
        for first in function.loop(self.start, self.output.row_count, BLOCK_ROWS):
            row_count = minimum(self.output.row_count - first, BLOCK_ROWS)
            for tile in function.loop(0, row_count, self.isa.tile_rows):
                rows = [source.get_row(first + tile + offset).data for offset in offsets]
                for column in function.loop(0, logit_width, LANES):
                    products = _multiply_floats(
                        rows, transposed + column, logit_width, source.width
                    )
                    for offset, product in enumerate(products):
                        logits[(tile + offset) * logit_width + column] = product
            for row in function.loop(0, row_count):
                self._apply_softmax(logits + row * logit_width, first + row)
            for tile in function.loop(0, row_count, self.isa.tile_rows):
                rows = [logits + (tile + offset) * logit_width for offset in offsets]
                for column in function.loop(0, self.output.width, LANES):
                    stride = round_up(self.output.width)
                    products = _multiply_floats(rows, folded_values + column, stride, key_count)
                    for offset, product in enumerate(products):
                        row = first + tile + offset
                        if self.operator.has_addend:
                            product += self.inputs[-1].get_row(row).load(column)
                        self.output.get_row_or(row, sink).store(column, product)

    def _fold_projection(self, tokens: Matrix, weights: Buffer, width: int) -> Buffer:
        """Return [heads, head lanes, width]: each head's part of `tokens` times its weight rows."""
        function, heads = self.function, self.operator.heads
        folded, head_width = self.allocate(heads * self._head_lanes * width), tokens.width // heads
        for head in function.loop(0, heads):
            for tile in function.loop(0, self._head_lanes, self.isa.tile_rows):
                offsets = range(self.isa.tile_rows)
                rows = [tokens.get_row(tile + n).data + head * head_width for n in offsets]
                for column in function.loop(0, width, LANES):
                    panel = weights + head * (head_width * width) + column
                    for n, product in enumerate(_multiply_floats(rows, panel, width, head_width)):
                        folded[(head * self._head_lanes + tile + n) * width + column] = product
        return folded

    def _apply_softmax(self, logits: Buffer, row: Value) -> None:
        lanes = self._head_lanes
        is_key = (
            self.function.make_lane_indices().shuffle(range(lanes)) < self.input_types[1].rows.size
        )
        factor = self.inputs[0].get_row(row).compute_inverse_rms() if self.operator.normalize else 1
        for head in range(self.operator.heads):
            scaled = is_key.select(logits.load_vector(head * lanes, lanes) * factor, _MASKED_LOGIT)
            weights = exp2_negative(scaled - scaled.reduce(maximum))
            logits[head * lanes] = weights * (1 / weights.reduce(Value.__add__))


def _multiply_floats(rows: Sequence[Buffer], panel: Buffer, stride: int, depth: int) -> list[Value]:
    """Return each row's product with 16 columns of a matrix that has `depth` rows."""
    function = panel.pointer.function
    totals = [Variable(function.make_constant(0)) for _ in rows]
    for step in function.loop(0, depth):
        weights = panel.load_vector(step * stride)
        for row, total in zip(rows, totals, strict=True):
            total.value += weights * row[step]
    return [total.value for total in totals]
