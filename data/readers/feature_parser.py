"""Converts a feature column to the values that the API would store."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ccformer.common.time_utils import SECOND
from ccformer.data.preparation.prepared_log import VECTOR, ColumnKind
from ccformer.data.readers.columns import get_decimal_mark, normalize_numbers
from ccformer.data.readers.sql_table import (
    TEXT,
    RowBatch,
    SqlTable,
    is_list_array,
    match_pattern,
    to_mask,
)
from ccformer.data.readers.timestamps import TimestampParser, format_times
from ccformer.data.source import LogSource
from ccformer.features import values
from ccformer.features.timestamps import AmbiguousValueError

_MAX_DAY_NUMBER = 80_000


class FeatureParser:
    """Parses one feature of several files. `separator` applies to lists without brackets."""

    def __init__(
        self,
        kind: ColumnKind,
        columns: Sequence[tuple[SqlTable, str]],
        source: LogSource,
        separator: str = values.LIST_SEPARATOR,
    ) -> None:
        self.kind, self._separator = kind, separator
        self._time_parser = TimestampParser(columns, source)
        self._vector_length = 0

    @property
    def result_type(self) -> Any:
        return VECTOR if self.kind == "vector" else TEXT

    def parse_column(self, batch: RowBatch, column: str) -> Any:
        """Return canonical text, or float32 lists for a vector. A missing value is null."""
        hint = f"correct or empty it, or give --kinds {column}=category"
        if self.kind == "vector":
            return self._parse_vectors(batch, column, f"to read a list, give --kinds {column}=list")
        if batch.table.export:
            return batch.get_text(column)
        if self.kind == "number":
            return normalize_numbers(batch, column, hint)
        if self.kind == "date":
            return self._parse_dates(batch, column, hint)
        cells = batch.get_text(column)
        if self.kind == "list":
            return batch.parse_cells(column, cells, self._normalize_list, hint=hint)
        if batch.table.columns[column].has_containers:
            cells = batch.normalize_cells(column, cells, match_pattern(cells, r"^\["), _join_array)
        if self.kind == "category":
            if get_decimal_mark(batch.table) == ",":
                cells = pc.replace_substring_regex(cells, r"^(-?\d+),0$", r"\1")
            return batch.parse_cells(column, cells, values.parse_category)
        is_null = pc.is_in(cells, pa.array(list(values.NULL_MARKERS), TEXT))
        return pc.if_else(is_null, None, cells)

    def _normalize_list(self, cell: str | None) -> str | None:
        return values.format_value(values.parse_list(cell, self._separator)) or None

    def _parse_dates(self, batch: RowBatch, column: str, hint: str) -> Any:
        micros = self._time_parser.parse_times(batch, column, is_required=False, hint=hint)
        if not batch.table.options.time_format:
            numbers = micros.fill_null(0).to_numpy()
            is_day_number = (numbers > 0) & (numbers < _MAX_DAY_NUMBER * SECOND)
            error = AmbiguousValueError(
                "could be a spreadsheet's day number", "format the column as dates"
            )
            batch.reject(np.flatnonzero(is_day_number), column, error, hint)
        return format_times(micros)

    def _parse_vectors(self, batch: RowBatch, column: str, hint: str) -> Any:
        """The store accepted an export's values, so an invalid one is missing, as in serving."""
        rejection_count = len(batch.rejections)
        if is_list_array(vectors := batch.arrays[column]):
            vectors = vectors.cast(VECTOR)
        else:
            cells = batch.get_text(column)
            vectors = batch.parse_cells(column, cells, values.parse_vector, VECTOR, hint=hint)
        lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
        if lengths.any() and not self._vector_length:
            self._vector_length = int(np.bincount(lengths)[1:].argmax()) + 1
        is_invalid = (lengths > 0) & (lengths != self._vector_length)
        is_invalid |= lengths > values.MAX_VECTOR_LENGTH
        non_finite = np.flatnonzero(~to_mask(pc.is_finite(vectors.flatten())))
        is_invalid[lengths.cumsum().searchsorted(non_finite, side="right")] = True
        length = min(self._vector_length, values.MAX_VECTOR_LENGTH)
        message = f"is not a vector of {length} finite numbers"
        batch.reject(np.flatnonzero(is_invalid), column, message, hint)
        if batch.table.export:
            del batch.rejections[rejection_count:]
        return vectors.take(pa.array(np.arange(len(vectors)), mask=is_invalid | (lengths == 0)))


def _join_array(cell: str) -> str | None:
    with suppress(orjson.JSONDecodeError):
        if not any(isinstance(member, list | dict) for member in orjson.loads(cell)):
            return values.format_value(orjson.loads(cell)) or None
    return cell
