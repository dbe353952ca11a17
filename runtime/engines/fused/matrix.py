"""Bounds-safe access to row-major float tensors from a kernel."""

from collections.abc import Iterable
from dataclasses import dataclass

from ccformer.runtime.engines.fused.simd import (
    LANES,
    Buffer,
    Function,
    Index,
    Value,
    Variable,
)
from ccformer.runtime.engines.fused.vector_math import minimum, sqrt
from ccformer.runtime.plan.operators import RMS_EPSILON


@dataclass(frozen=True)
class Row:
    """`width` floats. Lanes beyond them load as 0 and are not stored."""

    data: Buffer
    width: int

    def slice(self, first_column: Index, width: int) -> "Row":
        return Row(self.data + first_column, width)

    def iterate_columns(self) -> Iterable[Index]:
        """Yield the first column of each vector."""
        return self._function.iterate(self.width, LANES)

    def load(self, column: Index) -> Value:
        if self._is_complete(column):
            return self.data.load_vector(column)
        return self.data.load_masked(column, self._get_mask(column))

    def store(self, column: Index, values: Value) -> None:
        if self._is_complete(column):
            self.data[column] = values
        else:
            self.data.store_masked(column, self._get_mask(column), values)

    def compute_inverse_rms(self) -> Value:
        squares = Variable(self._function.make_constant(0))
        for column in self.iterate_columns():
            values = self.load(column)
            squares.value += values * values
        return invert_rms(squares.value.reduce(Value.__add__), self.width)

    @property
    def _function(self) -> Function:
        return self.data.pointer.function

    def _is_complete(self, column: Index) -> bool:
        return self.width % LANES == 0 or (isinstance(column, int) and column + LANES <= self.width)

    def _get_mask(self, column: Index) -> Value:
        return self._function.make_lane_indices(column) < self.width


@dataclass(frozen=True)
class Matrix:
    data: Buffer
    width: int
    row_count: Value
    """At least 1."""
    capacity: Value
    """The rows that are allocated, where packed keys and values need it for their layout."""

    def get_row(self, index: Index) -> Row:
        """An index past the end gives the last row, which also broadcasts a single row."""
        return Row(self.data + minimum(self.row_count - 1, index) * self.width, self.width)

    def get_row_or(self, index: Value, default: Buffer) -> Row:
        """An index outside the matrix gives `default`: zeros to load, or a sink for stores."""
        is_inside = (index > -1) & (index < self.row_count)
        pointer = is_inside.select((self.data + index * self.width).pointer, default.pointer)
        return Row(Buffer(pointer, self.data.element), self.width)


def invert_rms(sum_of_squares: Value, width: int) -> Value:
    return 1 / sqrt(sum_of_squares * (1 / width) + RMS_EPSILON)
