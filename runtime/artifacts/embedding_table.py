"""The embedding table: symmetric INT8 with one scale per row."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ccformer.common.shared_arrays import load_array
from ccformer.features.arrays import Floats, TableRows

_BATCH_ROWS = 65_536


class Int8Table(NamedTuple):
    values: NDArray[np.int8]
    scales: Floats

    @classmethod
    def quantize(cls, weights: Floats) -> Self:
        table = cls(np.empty(weights.shape, np.int8), np.empty(len(weights), np.float32))
        for start in range(0, len(weights), _BATCH_ROWS):
            batch = slice(start, start + _BATCH_ROWS)
            table.scales[batch] = np.abs(weights[batch]).max(1) / 127
            divisors = np.maximum(table.scales[batch], np.finfo(np.float32).tiny)
            table.values[batch] = np.rint(weights[batch] / divisors[:, None])
        return table

    def gather_rows(self, rows: TableRows) -> tuple[NDArray[np.int8], Floats]:
        """Return the rows' INT8 values and their scales."""
        return self.values.take(rows, axis=0), self.scales.take(rows)

    def dequantize_rows(self, rows: TableRows) -> Floats:
        values, scales = self.gather_rows(rows)
        return np.multiply(values, scales[..., None], dtype=np.float32)

    def save(self, directory: Path) -> None:
        np.save(directory / "table_values.npy", self.values)
        np.save(directory / "table_scales.npy", self.scales)

    @classmethod
    def load(cls, directory: Path) -> Self:
        paths = (directory / f"table_{field}.npy" for field in cls._fields)
        return cls(*map(load_array, paths))
