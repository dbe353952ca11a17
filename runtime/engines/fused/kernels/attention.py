"""Multi-head attention with an online softmax over chunks of keys that fit in the L1 cache.

A token's value scale is folded into its logit, so that both factors of the second product are
integers. A chunk's sum is at most CHUNK_KEYS * MAX_WEIGHT * MAX_VALUE, which is below 2 ** 31.
"""

from functools import partial
from typing import NamedTuple

from ccformer.features.arrays import Array
from ccformer.runtime.engines.fused.kernels.base import Kernel, Weights, pack_floats
from ccformer.runtime.engines.fused.kernels.key_values import KeyValueLayout
from ccformer.runtime.engines.fused.matmul import QuantizedBlock
from ccformer.runtime.engines.fused.simd import (
    FLOAT,
    INT16,
    INT32,
    INTS,
    LANES,
    Buffer,
    Value,
    Variable,
    map_interleaved,
    round_up,
)
from ccformer.runtime.engines.fused.tile import Tile, compute_panel_offsets, compute_row_offsets
from ccformer.runtime.engines.fused.vector_math import LOG2_E, exp2_negative, log2, maximum, minimum
from ccformer.runtime.plan.operators import Attention

CHUNK_KEYS = 128
MAX_WEIGHT = 8_191
_BLOCK_QUERIES = 256
_GROUP_QUERIES = LANES
_INTERLEAVED_ROWS = 2
_MASKED_LOGIT = -1e30


class _Step(NamedTuple):
    """A group of queries against a chunk of keys, for one head."""

    head: Value
    first_key: Value
    key_count: Value
    first_query: Value
    query_count: Value


class AttentionKernel(Kernel[Attention]):
    def pack_weights(self, weights: Weights) -> Array:
        return pack_floats(weights["slopes"]) if weights else super().pack_weights(weights)

    def emit_body(self) -> None:
        function, packed = self.function, self.inputs[1]
        self._layout = layout = KeyValueLayout(self.input_types[1])
        self._padded_width = round_up(layout.head_width)
        quantization = layout.get_quantization(self.isa)
        self._queries = QuantizedBlock(quantization, _BLOCK_QUERIES, self.allocate)
        # For each query: the largest logit so far, the softmax denominator and its numerators.
        self._max_logits = self.allocate(_BLOCK_QUERIES)
        self._totals = self.allocate(_BLOCK_QUERIES * LANES)
        self._numerators = self.allocate(_BLOCK_QUERIES * self._padded_width)
        self._query_offsets = self.allocate(_BLOCK_QUERIES).cast(INT32)
        # For each key, or value channel, of the chunk.
        self._key_offsets = self.allocate(CHUNK_KEYS).cast(INT32)
        self._value_offsets = self.allocate(self._padded_width).cast(INT32)
        self._key_scales, self._biases, self._inverse_scales = (
            self.allocate(CHUNK_KEYS) for _ in range(3)
        )
        # For each query of the group.
        self._logits = self.allocate(_GROUP_QUERIES * CHUNK_KEYS)
        self._weights = self.allocate(_GROUP_QUERIES * CHUNK_KEYS // 2).cast(INT16)
        self._decays = self.allocate(_GROUP_QUERIES)
        self._weight_offsets = self.allocate(_GROUP_QUERIES).cast(INT32)

        for first in function.loop(self.start, self.output.row_count, _BLOCK_QUERIES):
            query_count = minimum(self.output.row_count - first, _BLOCK_QUERIES)
            get_segments = partial(layout.split_heads, self.inputs[0], first)
            self._queries.quantize_rows(query_count, get_segments)
            for head in function.loop(0, layout.type.heads):
                self._reset_queries(head, query_count)
                for first_key in function.loop(0, packed.row_count, CHUNK_KEYS):
                    key_count = minimum(packed.row_count - first_key, CHUNK_KEYS)
                    self._prepare_keys(head, first_key, key_count)
                    for group in function.loop(0, query_count, _GROUP_QUERIES):
                        count = minimum(query_count - group, _GROUP_QUERIES)
                        self._attend_group(_Step(head, first_key, key_count, group, count))
                self._write_outputs(head, first, query_count)

    def _reset_queries(self, head: Value, query_count: Value) -> None:
        function, tile_rows = self.function, self.isa.tile_rows
        for query in function.loop(0, (query_count + tile_rows - 1) // tile_rows * tile_rows):
            self._max_logits[query] = function.make_constant(_MASKED_LOGIT, FLOAT)
            words = self._get_query_words(head, query)
            self._query_offsets[query] = compute_row_offsets(
                self.isa, [words], self._padded_width // 2
            )[0]
            self._totals[query * LANES] = function.make_constant(0)
            for column in range(0, self._padded_width, LANES):
                self._numerators[query * self._padded_width + column] = function.make_constant(0)

    def _get_query_words(self, head: Value, query: Value) -> Buffer:
        row = self._queries.words + query * self._queries.quantization.row_words
        return row + head * (self._padded_width // 2)

    def _prepare_keys(self, head: Value, first_key: Value, key_count: Value) -> None:
        """Logits are in units of log2."""
        function, packed, layout = self.function, self.inputs[1], self._layout
        key_scales, value_scales = layout.get_scales(packed)
        for column in range(0, self._padded_width, LANES):
            self._value_offsets[column] = function.make_constant(0, INTS)
        for offset in function.loop(0, key_count, LANES):
            key = first_key + offset
            later_count = (packed.row_count - 1).convert(INT32) - function.make_lane_indices(key)
            biases = log2(value_scales.load_vector(key))
            if len(self.inputs) == 3:
                slopes = self.resources.weights.cast(FLOAT) + head
                ages = self.inputs[2].data.load_masked(key, later_count > -1)
                biases -= log2(later_count.convert(FLOAT) + 1) * slopes[0]
                biases -= log2(ages + 1) * slopes[layout.type.heads]
            self._biases[offset] = (later_count > -1).select(biases, _MASKED_LOGIT)
            self._key_scales[offset] = key_scales.load_vector(key) * (self.operator.scale * LOG2_E)
            self._inverse_scales[offset] = 1 / value_scales.load_vector(key)
            keys = layout.get_key_panel(packed, head, key // LANES)
            self._key_offsets[offset] = compute_panel_offsets(self.isa, keys, layout.key_steps)
            for panel in range(layout.value_panels):
                values = layout.get_value_panel(packed, head, key // LANES, panel)
                total = self._value_offsets + panel * LANES
                total[0] = total.load_vector() + compute_panel_offsets(self.isa, values, LANES // 2)

    def _attend_group(self, step: _Step) -> None:
        """Each phase covers several tiles, so that the next phase never waits for a result."""
        function, tile_rows = self.function, self.isa.tile_rows
        for tile in function.loop(0, step.query_count, tile_rows):
            self._compute_logits(step, tile)
        old_maxima = self._max_logits.load_vector(step.first_query)
        for tile in function.loop(0, step.query_count, tile_rows):
            self._update_max_logits(step, tile)
        self._decays[0] = exp2_negative(old_maxima - self._max_logits.load_vector(step.first_query))
        for row in function.loop(0, step.query_count, _INTERLEAVED_ROWS):
            self._compute_weights(step, [row + offset for offset in range(_INTERLEAVED_ROWS)])
        word_count = (step.key_count + LANES - 1) // LANES * (LANES // 2)
        for tile in function.loop(0, step.query_count, tile_rows):
            weights = (self._weights + tile * CHUNK_KEYS).cast(INT32)
            rows = [weights + row * (CHUNK_KEYS // 2) for row in range(tile_rows)]
            for index, offset in enumerate(compute_row_offsets(self.isa, rows, word_count)):
                self._weight_offsets[tile + index] = offset
        for tile in function.loop(0, step.query_count, tile_rows):
            self._accumulate_values(step, tile)

    def _compute_logits(self, step: _Step, tile: Value) -> None:
        layout, queries, query = self._layout, self._queries, step.first_query + tile
        words = self._get_query_words(step.head, query)
        for offset in self.function.loop(0, step.key_count, LANES):
            block = (step.first_key + offset) // LANES
            keys = layout.get_key_panel(self.inputs[1], step.head, block)
            products = Tile(
                self.isa, self._query_offsets + query, [self._key_offsets.load_vector(offset)]
            )
            products.accumulate(words, queries.quantization.row_words, [keys], layout.key_steps)
            scales, biases = self._key_scales.load_vector(offset), self._biases.load_vector(offset)
            logits = self._logits + tile * CHUNK_KEYS + offset
            for row, (total,) in enumerate(products.get_sums()):
                logits[row * CHUNK_KEYS] = total * scales * (queries.scales + query)[row] + biases

    def _update_max_logits(self, step: _Step, tile: Value) -> None:
        stored, logits = (
            self._max_logits + step.first_query + tile,
            self._logits + tile * CHUNK_KEYS,
        )
        maxima = [Variable(stored[row].broadcast()) for row in range(self.isa.tile_rows)]
        for offset in self.function.loop(0, step.key_count, LANES):
            for row, max_logit in enumerate(maxima):
                max_logit.value = maximum(
                    max_logit.value, (logits + offset).load_vector(row * CHUNK_KEYS)
                )
        for row, max_logit in enumerate(maxima):
            stored[row] = max_logit.value.reduce(maximum)

    def _compute_weights(self, step: _Step, rows: list[Value]) -> None:
        maxima = [self._max_logits[step.first_query + row] for row in rows]
        stored_totals = [self._totals + (step.first_query + row) * LANES for row in rows]
        totals = [
            Variable(stored.load_vector() * self._decays[row])
            for row, stored in zip(rows, stored_totals, strict=True)
        ]
        for offset in self.function.loop(0, step.key_count, LANES):
            logits = [
                self._logits.load_vector(row * CHUNK_KEYS + offset) - max_logit
                for row, max_logit in zip(rows, maxima, strict=True)
            ]
            # One less than MAX_WEIGHT leaves a margin for the error of the exponential.
            weights = map_interleaved(partial(exp2_negative, factor=MAX_WEIGHT - 1), logits)
            for row, total, vector in zip(rows, totals, weights, strict=True):
                total.value += vector * self._inverse_scales.load_vector(offset)
                self._weights[row * CHUNK_KEYS + offset] = self.isa.round_to_int16(vector)
        for stored, total in zip(stored_totals, totals, strict=True):
            stored[0] = total.value

    def _accumulate_values(self, step: _Step, tile: Value) -> None:
        layout, function = self._layout, self.function
        weights = (self._weights + tile * CHUNK_KEYS).cast(INT32)
        numerators = self._numerators + (step.first_query + tile) * self._padded_width
        tile_panels = 1 if layout.value_panels % self.isa.tile_panels else self.isa.tile_panels
        for panel in function.loop(0, layout.value_panels, tile_panels):
            indices = [panel + n for n in range(tile_panels)]
            offsets = [self._value_offsets.load_vector(index * LANES) for index in indices]
            products = Tile(self.isa, self._weight_offsets + tile, offsets)
            for offset in function.loop(0, step.key_count, LANES):
                block = (step.first_key + offset) // LANES
                panels = [
                    layout.get_value_panel(self.inputs[1], step.head, block, n) for n in indices
                ]
                products.accumulate(weights + offset // 2, CHUNK_KEYS // 2, panels, LANES // 2)
            for row, sums in enumerate(products.get_sums()):
                for index, total in zip(indices, sums, strict=True):
                    vector = numerators + row * self._padded_width + index * LANES
                    vector[0] = vector.load_vector() * self._decays[tile + row] + total

    def _write_outputs(self, head: Value, first: Value, query_count: Value) -> None:
        width = self._layout.head_width
        for query in self.function.loop(0, query_count):
            inverse = 1 / self._totals.load_vector(query * LANES).reduce(Value.__add__)
            output = self.output.get_row(first + query).slice(head * width, width)
            for column in output.iterate_columns():
                numerators = self._numerators.load_vector(query * self._padded_width + column)
                output.store(column, numerators * inverse)
