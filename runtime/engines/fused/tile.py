"""The innermost loop of every matrix product: a tile of integer accumulators in registers.

A word is 32 bits: two int16 or four int8 values. A step multiplies one word of each row by one
vector of each panel, whose lanes are 16 outputs.

Without VNNI, pairs of steps use Winograd's inner product,
    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1,
whose last two terms are offsets that depend on the row alone and on the panel alone. It replaces
half of the multiplications with additions, for which a core has more execution ports. The result
is exact: the sums of operands fit in int16, and int32 wraps around to the true total.
"""

from collections.abc import Sequence
from itertools import product

from llvmlite import ir

from ccformer.runtime.engines.fused.instruction_sets import InstructionSet, multiply_pairs
from ccformer.runtime.engines.fused.simd import (
    FLOAT,
    INT16,
    INT32,
    INTS,
    LANES,
    Buffer,
    Index,
    Value,
    Variable,
)

_PREFETCH_WORDS = 2_048
_SHORTS = ir.VectorType(INT16, 2 * LANES)
_ROW_WORDS = ir.VectorType(INT32, LANES // 2)


class Tile:
    """Accumulators for `isa.tile_rows` rows by one vector for each of `panel_offsets`."""

    def __init__(
        self,
        isa: InstructionSet,
        row_offsets: Buffer,
        panel_offsets: Sequence[Value],
        bits: int = 16,
    ) -> None:
        self._isa, self._function, self._bits = isa, row_offsets.pointer.function, bits
        self._sums = [
            [Variable(x + row_offsets[row] if isa.uses_winograd else x) for x in panel_offsets]
            for row in range(isa.tile_rows)
        ]

    def accumulate(
        self,
        rows: Buffer,
        row_words: int,
        panels: Sequence[Buffer],
        step_count: int,
        prefetch: bool = False,
    ) -> None:
        """Add an even number of steps. `prefetch` is for panels outside the L1 cache."""
        for step in self._function.loop(0, step_count, 2):
            weights = [[panel.load_vector((step + n) * LANES) for n in (0, 1)] for panel in panels]
            for panel, n in product(panels if prefetch else (), (0, 1)):
                (panel + (step + n) * LANES + _PREFETCH_WORDS).prefetch()
            for row, sums in enumerate(self._sums):
                words = [(rows + step)[row * row_words + n].broadcast() for n in (0, 1)]
                for total, vectors in zip(sums, weights, strict=True):
                    total.value = self._add_two_steps(total.value, words, vectors)

    def get_sums(self) -> list[list[Value]]:
        return [[total.value.convert(FLOAT) for total in row] for row in self._sums]

    def _add_two_steps(self, total: Value, words: list[Value], weights: list[Value]) -> Value:
        if self._isa.uses_winograd:
            factors = (
                (word.bitcast(_SHORTS) + weight.bitcast(_SHORTS)).bitcast(INTS)
                for word, weight in zip(words, reversed(weights), strict=True)
            )
            return total + multiply_pairs(*factors)
        for word, weight in zip(words, weights, strict=True):
            total = self._isa.accumulate_dot(total, word, weight, self._bits)
        return total


def compute_row_offsets(
    isa: InstructionSet, rows: Sequence[Buffer], word_count: Index
) -> list[Value]:
    """Return -a0 a1, summed over each row. `word_count` is a multiple of 8."""
    function = rows[0].pointer.function
    if not isa.uses_winograd:
        return [function.make_constant(0, INT32) for _ in rows]
    zeros = function.make_constant(0, _ROW_WORDS)
    totals = [Variable(zeros) for _ in rows]
    for first in function.iterate(word_count, 8):
        for row, total in zip(rows, totals, strict=True):
            words = row.load_vector(first, 8)
            total.value -= multiply_pairs(words, words.shuffle([1, 8, 3, 8, 5, 8, 7, 8], zeros))
    return [total.value.reduce(Value.__add__) for total in totals]


def compute_panel_offsets(isa: InstructionSet, panel: Buffer, step_count: int) -> Value:
    """Return -b0 b1, summed over the steps of a panel."""
    total = panel.pointer.function.make_constant(0, INTS)
    for step in range(0, step_count if isa.uses_winograd else 0, 2):
        total -= multiply_pairs(*(panel.load_vector((step + n) * LANES) for n in (0, 1)))
    return total
