"""The integer matrix product that all kernels share, and the quantization of its operands.

Each row of activations and each output channel of weights has its own scale, so no row's result
depends on another row. No int32 accumulator can overflow, for any width up to MAX_WIDTH:
  int16  Both operands are scaled to an L2 norm of INT16_NORM, to which rounding adds at most
         sqrt(MAX_WIDTH) / 2 < 91. By Cauchy-Schwarz, every partial sum is below 16,100 ** 2.
  int8   |sum| <= MAX_WIDTH * (255 + 128) * 127 < 2 ** 31, with the offset of unsigned operands.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ccformer.features.arrays import Array, Floats
from ccformer.runtime.engines.fused.instruction_sets import InstructionSet
from ccformer.runtime.engines.fused.matrix import Row, invert_rms
from ccformer.runtime.engines.fused.simd import (
    FLOAT,
    INT8,
    INT16,
    INT32,
    LANES,
    VECTOR_BYTES,
    Buffer,
    Index,
    Value,
    Variable,
    round_up,
)
from ccformer.runtime.engines.fused.tile import Tile, compute_row_offsets
from ccformer.runtime.engines.fused.vector_math import ROUNDER, absolute, maximum, sqrt

INT16_NORM = 16_000
_INT8_MAX, _UINT8_OFFSET = 127, 128
_MIN_MAGNITUDE = 1e-15
"""A floor for a row's norm, above anything that underflow could have dropped from it."""
_PANEL_HEADER_VECTORS = 3


class Segment(NamedTuple):
    """A part of the row that is quantized, multiplied by `factor` if there is one."""

    row: Row
    factor: Value | None = None

    def load(self, column: Index) -> Value:
        return self.row.load(column) if self.factor is None else self.row.load(column) * self.factor


@dataclass(frozen=True)
class Quantization:
    """The format of a product's operands, whose rows are segments that are padded to vectors."""

    isa: InstructionSet
    segment_widths: tuple[int, ...]
    is_int8: bool = False

    @property
    def bits(self) -> int:
        """Without VNNI, int8 values are stored as int16, which gives the same sums."""
        return 8 if self.is_int8 and self.isa.has_int8_dot else 16

    @property
    def padded_width(self) -> int:
        return sum(map(round_up, self.segment_widths))

    @property
    def row_words(self) -> int:
        return self.padded_width * self.bits // 32

    @property
    def step_count(self) -> int:
        """The 32-bit words of a row, in pairs, without the rest of its last segment's padding."""
        width = self.padded_width - -self.segment_widths[-1] % LANES
        return round_up(-(-width * self.bits // 32), 2)

    @property
    def panel_bytes(self) -> int:
        return (_PANEL_HEADER_VECTORS + self.step_count) * VECTOR_BYTES

    def pack_weights(self, weight: Floats, bias: Floats | None = None) -> Array:
        """Return [panels, bytes] for weight [outputs, inputs].

        A panel has 16 outputs: a vector each of scales, biases and initial sums, then one per step.
        """
        padded = pad_segments(pad_segments(weight, self.segment_widths, 1), [len(weight)], 0)
        padded = padded.astype(np.float64)
        if self.is_int8:
            scales = np.abs(padded).max(1) / _INT8_MAX
        else:
            scales = np.linalg.norm(padded, axis=1) / INT16_NORM
        integers = np.rint(padded / np.maximum(scales, 1e-300)[:, None]).astype(f"int{self.bits}")
        biases = pad_segments(np.zeros(len(weight)) if bias is None else bias, [len(weight)], 0)
        if self.isa.uses_winograd:
            pairs = integers.reshape(len(integers), -1, 2, 2).astype(np.int64)
            initial_sums = -pairs.prod(2).sum((1, 2))
        else:
            initial_sums = integers.sum(1) * (-_UINT8_OFFSET if self.bits == 8 else 0)
        words = np.column_stack(
            [
                *(x.astype(np.float32).view(np.int32) for x in (scales, biases)),
                initial_sums.astype(np.int32),
                np.ascontiguousarray(integers).view(np.int32)[:, : self.step_count],
            ]
        )
        panels = words.reshape(-1, LANES, words.shape[1]).transpose(0, 2, 1)
        return np.ascontiguousarray(panels).reshape(len(panels), -1).view(np.uint8)


def pad_segments(array: Array, widths: Sequence[int], axis: int) -> Array:
    """Pad each segment along `axis` with zeros, to a whole number of vectors."""
    positions = np.repeat(np.cumsum(widths), [-width % LANES for width in widths])
    return np.insert(array, positions, 0, axis)


class QuantizedBlock:
    """Up to `max_rows` quantized rows of activations, in a kernel's workspace."""

    def __init__(
        self, quantization: Quantization, max_rows: int, allocate: Callable[[int], Buffer]
    ) -> None:
        self.quantization, self._isa = quantization, quantization.isa
        self.words = allocate(max_rows * quantization.row_words).cast(INT32)
        self.scales, self._squares, self._multipliers = (allocate(max_rows) for _ in range(3))
        self._row_offsets = allocate(max_rows).cast(INT32)
        self._function = self.words.pointer.function

    def quantize_rows(
        self,
        row_count: Value,
        get_segments: Callable[[Value], Sequence[Segment]],
        normalize: bool = False,
    ) -> None:
        """Three passes, so that no row waits for the square root and division of the last.

        RMSNorm changes only a row's scale.
        """
        function, quantization = self._function, self.quantization
        for row in function.loop(0, row_count):
            self._measure_row(row, get_segments(row), normalize)
        for row in function.loop(0, row_count, LANES):
            squares = self._squares.load_vector(row)
            if quantization.is_int8:
                scales = maximum(self.scales.load_vector(row), _MIN_MAGNITUDE) * (1 / _INT8_MAX)
            else:
                scales = sqrt(squares + _MIN_MAGNITUDE**2) * (1 / INT16_NORM)
            self._multipliers[row] = 1 / scales
            if normalize:
                scales = scales * invert_rms(squares, sum(quantization.segment_widths))
            self.scales[row] = scales
        for row in function.loop(0, row_count):
            self._round_row(row, get_segments(row))
        for row in function.loop(0, row_count):
            words = self.words + row * quantization.row_words
            self._row_offsets[row] = compute_row_offsets(
                self._isa, [words], quantization.row_words
            )[0]

    def multiply_tile(self, first_row: Value, panels: Sequence[Buffer]) -> list[list[Value]]:
        """Return x W + bias as [tile rows][panels] vectors.

        Rows past the block's row count hold stale values, whose results must be discarded.
        """
        quantization, isa = self.quantization, self._isa
        words = self.words + first_row * quantization.row_words
        results: list[list[Value]] = [[] for _ in range(isa.tile_rows)]
        for first in range(0, len(panels), isa.tile_panels):
            group = [panel.cast(INT32) for panel in panels[first : first + isa.tile_panels]]
            initial_sums = [panel.load_vector(2 * LANES) for panel in group]
            tile = Tile(isa, self._row_offsets + first_row, initial_sums, quantization.bits)
            weights = [panel + _PANEL_HEADER_VECTORS * LANES for panel in group]
            tile.accumulate(
                words, quantization.row_words, weights, quantization.step_count, prefetch=True
            )
            headers = [[p.cast(FLOAT).load_vector(n * LANES) for n in (0, 1)] for p in group]
            for row, sums in enumerate(tile.get_sums()):
                row_scale = self.scales[first_row + row]
                for total, (scales, biases) in zip(sums, headers, strict=True):
                    results[row].append(total * scales * row_scale + biases)
        return results

    def _measure_row(self, row: Value, segments: Sequence[Segment], normalize: bool) -> None:
        squares, max_abs = (Variable(self._function.make_constant(0)) for _ in range(2))
        for segment in segments:
            for column in segment.row.iterate_columns():
                values = segment.load(column)
                squares.value += values * values
                max_abs.value = maximum(absolute(values), max_abs.value)
        if normalize or not self.quantization.is_int8:
            self._squares[row] = squares.value.reduce(Value.__add__)
        if self.quantization.is_int8:
            self.scales[row] = max_abs.value.reduce(maximum)

    def _round_row(self, row: Value, segments: Sequence[Segment]) -> None:
        quantization, multiplier = self.quantization, self._multipliers[row]
        element = INT8 if quantization.bits == 8 else INT16
        destination = (self.words + row * quantization.row_words).cast(element)
        for source, factor in segments:
            scaled = Segment(source, multiplier if factor is None else multiplier * factor)
            for column in source.iterate_columns():
                if quantization.bits == 8:
                    rounded = scaled.load(column) + (ROUNDER + _UINT8_OFFSET)
                    destination[column] = rounded.reinterpret(INT32).convert(INT8)
                else:
                    destination[column] = self._isa.round_to_int16(scaled.load(column))
            destination += round_up(source.width)
