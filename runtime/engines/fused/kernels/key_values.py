"""The packed layout of attention's keys and values, and the kernel that writes it."""

from dataclasses import dataclass
from functools import partial

from ccformer.runtime.engines.fused.instruction_sets import InstructionSet
from ccformer.runtime.engines.fused.kernels.base import Kernel
from ccformer.runtime.engines.fused.kernels.linear import BLOCK_ROWS
from ccformer.runtime.engines.fused.matmul import Quantization, QuantizedBlock, Segment
from ccformer.runtime.engines.fused.matrix import Matrix
from ccformer.runtime.engines.fused.simd import (
    FLOAT,
    INT32,
    LANES,
    Buffer,
    Index,
    Value,
    Variable,
    round_up,
)
from ccformer.runtime.engines.fused.vector_math import ROUNDER, absolute, maximum, minimum
from ccformer.runtime.plan.operators import PackKeyValues
from ccformer.runtime.plan.tensors import TensorType

MAX_VALUE = 2_047
"""The magnitude that each token's values are quantized to."""
_MIN_VALUE_MAGNITUDE = 1e-9


@dataclass(frozen=True)
class KeyValueLayout:
    """Key scales, value scales, and then for each head its blocks of 16 tokens.

    A block is one panel of keys, with a token in each lane, and then the panels of values, with a
    channel in each lane and a pair of tokens in each word.
    """

    type: TensorType

    @property
    def head_width(self) -> int:
        return self.type.width // self.type.heads

    @property
    def key_steps(self) -> int:
        return round_up(self.head_width, 4) // 2

    @property
    def value_panels(self) -> int:
        return round_up(self.head_width) // LANES

    @property
    def block_words(self) -> int:
        return (self.key_steps + self.value_panels * LANES // 2) * LANES

    @property
    def row_bytes(self) -> int:
        return 4 * (2 + self.type.heads * self.block_words // LANES)

    def get_quantization(self, isa: InstructionSet) -> Quantization:
        """Of keys and queries."""
        return Quantization(isa, (self.head_width,) * self.type.heads)

    def split_heads(self, matrix: Matrix, first: Value, offset: Value) -> list[Segment]:
        row, width = matrix.get_row(first + offset), self.head_width
        return [Segment(row.slice(head * width, width)) for head in range(self.type.heads)]

    def get_scales(self, packed: Matrix) -> tuple[Buffer, Buffer]:
        return packed.data, packed.data + packed.capacity

    def get_key_panel(self, packed: Matrix, head: Index, block: Value) -> Buffer:
        blocks = (packed.data + 2 * packed.capacity).cast(INT32)
        return blocks + (packed.capacity // LANES * head + block) * self.block_words

    def get_value_panel(self, packed: Matrix, head: Index, block: Value, panel: Index) -> Buffer:
        keys = self.get_key_panel(packed, head, block)
        return keys + self.key_steps * LANES + panel * (LANES * LANES // 2)


class PackKeyValuesKernel(Kernel[PackKeyValues]):
    def emit_body(self) -> None:
        function, packed, layout = self.function, self.output, KeyValueLayout(self.output_type)
        keys = QuantizedBlock(layout.get_quantization(self.isa), BLOCK_ROWS, self.allocate)
        key_scales, value_scales = layout.get_scales(packed)
        for first in function.loop(self.start, packed.row_count, BLOCK_ROWS):
            row_count = minimum(packed.row_count - first, BLOCK_ROWS)
            keys.quantize_rows(row_count, partial(layout.split_heads, self.inputs[0], first))
            for offset in function.loop(0, row_count):
                key_scales[first + offset] = keys.scales[offset]
                words = keys.words + offset * keys.quantization.row_words
                self._scatter_key(layout, first + offset, words)
                value_scales[first + offset] = self._measure_value(first + offset)
            for row in function.loop(first, first + row_count):
                self._write_value(layout, row, 1 / value_scales[row])
        # Attention reads whole blocks, so the lanes after the last token need finite
        # scales and values.
        for row in function.loop(packed.row_count, (packed.row_count + LANES - 1) // LANES * LANES):
            key_scales[row] = function.make_constant(0, FLOAT)
            value_scales[row] = function.make_constant(1, FLOAT)
            self._write_value(layout, row, function.make_constant(0, FLOAT))

    def _scatter_key(self, layout: KeyValueLayout, row: Value, words: Buffer) -> None:
        for head in self.function.loop(0, layout.type.heads):
            lane = layout.get_key_panel(self.output, head, row // LANES) + row % LANES
            source = words + head * (round_up(layout.head_width) // 2)
            for step in range(layout.key_steps):
                lane[step * LANES] = source[step]

    def _measure_value(self, row: Value) -> Value:
        values, max_abs = self.inputs[1].get_row(row), Variable(self.function.make_constant(0))
        for column in values.iterate_columns():
            max_abs.value = maximum(absolute(values.load(column)), max_abs.value)
        return maximum(max_abs.value.reduce(maximum), _MIN_VALUE_MAGNITUDE) * (1 / MAX_VALUE)

    def _write_value(self, layout: KeyValueLayout, row: Value, multiplier: Value) -> None:
        """An even token clears the high half of its words, and an odd token then fills it."""
        is_odd = (row % 2).convert(INT32)
        for head in self.function.loop(0, layout.type.heads):
            values = self.inputs[1].get_row(row).slice(head * layout.head_width, layout.head_width)
            for panel in range(layout.value_panels):
                words = layout.get_value_panel(self.output, head, row // LANES, panel)
                words += row % LANES // 2 * LANES
                rounded = (values.load(panel * LANES) * multiplier + ROUNDER).reinterpret(INT32)
                low_half = words.load_vector() & is_odd * 0xFFFF
                words[0] = low_half | (rounded & 0xFFFF) << is_odd * 16
