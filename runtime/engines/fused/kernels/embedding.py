"""Embedding lookup, directly from the INT8 table."""

from ccformer.runtime.engines.fused.kernels.base import Kernel
from ccformer.runtime.engines.fused.matrix import Row
from ccformer.runtime.engines.fused.simd import FLOAT, INDEX, INT32, LANES, Buffer, Value, Variable
from ccformer.runtime.plan.operators import Embed

_PREFETCH_ROWS = 8
_CACHE_LINE_BYTES = 64
_ACCUMULATED_COLUMNS = 64


class EmbedKernel(Kernel[Embed]):
    """The caller has checked that every index is a row of the table."""

    def emit_body(self) -> None:
        function, width, indices = self.function, self.operator.width, self.inputs[0]
        for row in function.loop(self.start, self.output.row_count):
            self._prefetch_rows(indices.get_row(row + _PREFETCH_ROWS).data.cast(INT32))
            output, row_indices = self.output.get_row(row), indices.get_row(row).data.cast(INT32)
            if self.operator.is_summed:
                self._sum_rows(row_indices, indices.width, output)
            else:
                for field in function.loop(0, indices.width):
                    self._sum_rows(row_indices + field, 1, output.slice(field * width, width))

    def _prefetch_rows(self, indices: Buffer) -> None:
        """A large table is not in any cache, and its rows are read in random order."""
        for field in self.function.loop(0, self.inputs[0].width):
            values, scale = self._get_table_row(indices[field])
            last = self.operator.width - 1
            for offset in {*range(0, last, _CACHE_LINE_BYTES), last}:
                (values + offset).prefetch()
            scale.prefetch()

    def _sum_rows(self, indices: Buffer, count: int, output: Row) -> None:
        function, width = self.function, self.operator.width
        for first in range(0, width, _ACCUMULATED_COLUMNS):
            columns = range(first, min(first + _ACCUMULATED_COLUMNS, width), LANES)
            totals = [Variable(function.make_constant(0)) for _ in columns]
            for field in function.loop(0, count):
                values, scale = self._get_table_row(indices[field])
                with function.branch_if((scale[0] > 0) | (scale[0] < 0)):  # Skips padding.
                    for column, total in zip(columns, totals, strict=True):
                        if column + LANES <= width:
                            integers = values.load_vector(column)
                        else:
                            is_inside = function.make_lane_indices(column) < width
                            integers = values.load_masked(column, is_inside)
                        total.value += integers.convert(FLOAT) * scale[0]
            for column, total in zip(columns, totals, strict=True):
                output.store(column, total.value)

    def _get_table_row(self, index: Value) -> tuple[Buffer, Buffer]:
        index = index.convert(INDEX)
        values = self.resources.table_values + index * self.operator.width
        return values, self.resources.table_scales.cast(FLOAT) + index
