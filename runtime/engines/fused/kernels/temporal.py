"""Temporal mixing: each group of rows is multiplied by a matrix of its time distances."""

from typing import Any

import numpy as np

from ccformer.features.arrays import Array
from ccformer.runtime.engines.fused.kernels.base import Kernel, Weights, pack_floats
from ccformer.runtime.engines.fused.matmul import pad_segments
from ccformer.runtime.engines.fused.simd import FLOAT, LANES, Buffer, Value, Variable, round_up
from ccformer.runtime.engines.fused.vector_math import LOG2_E, exp2, log2, maximum
from ccformer.runtime.plan.operators import TemporalMixing


class TemporalMixingKernel(Kernel[TemporalMixing]):
    def pack_weights(self, weights: Weights) -> Array:
        """The position weights, for each gap the pairs (i, j) that it lies between, and `decay`."""
        size = self.operator.group_rows
        gap, i, j = np.meshgrid(*[np.arange(size)] * 3, indexing="ij")
        is_between = (np.minimum(i, j) < gap) & (gap <= np.maximum(i, j))
        matrices = np.concatenate([weights["position"][None], is_between]).reshape(size + 1, -1)
        return pack_floats(pad_segments(matrices, [size * size], 1), weights["decay"])

    def get_first_output_row(self, first_changed_row: Any) -> Any:
        return first_changed_row // self.operator.group_rows * self.operator.group_rows

    def emit_body(self) -> None:
        function, size, source = self.function, self.operator.group_rows, self.inputs[0]
        mixing, inverse_rms = self.allocate(size * size), self.allocate(size)
        zeros, sink = function.make_zeros(source.width), self.allocate(source.width)
        for first in function.loop(self.start, self.output.row_count, size):
            self._emit_mixing_matrix(first, mixing, zeros)
            if self.operator.normalize:
                for member in function.loop(0, size):
                    inverse_rms[member] = source.get_row(first + member).compute_inverse_rms()
                for member in function.loop(0, size * size, size):
                    for other in range(size):
                        mixing[member + other] *= inverse_rms[other]
            rows = [source.get_row_or(first + member, zeros) for member in range(size)]
            for member in function.loop(0, size):
                output = self.output.get_row_or(first + member, sink)
                addend = self.inputs[-1].get_row(first + member)
                factors = [mixing[member * size + other].broadcast() for other in range(size)]
                for column in function.loop(0, source.width, LANES):
                    has_addend = self.operator.has_addend
                    total = addend.load(column) if has_addend else function.make_constant(0)
                    for factor, row in zip(factors, rows, strict=True):
                        total += factor * row.load(column)
                    output.store(column, total)

    def _emit_mixing_matrix(self, first: Value, mixing: Buffer, zeros: Buffer) -> None:
        """A distance is a sum of gaps: a difference of cumulative times would lose small ones."""
        function, size = self.function, self.operator.group_rows
        weights, matrix_size = self.resources.weights.cast(FLOAT), round_up(size * size)
        alpha, log_beta, gamma = (weights[(size + 1) * matrix_size + n] for n in range(3))
        gaps = [self.inputs[1].get_row_or(first + member, zeros).data[0] for member in range(size)]
        for pair in function.loop(0, matrix_size, LANES):
            distance = Variable(function.make_constant(0))
            for member, gap in enumerate(gaps):
                distance.value += weights.load_vector(pair + (member + 1) * matrix_size) * gap
            power = exp2(log2(maximum(distance.value, self.operator.min_distance)) * gamma)
            mixing[pair] = exp2(power * (log_beta * LOG2_E)) * alpha + weights.load_vector(pair)
