"""Applies the id and number rules of `features.values` to Arrow columns.

A vectorized test finds the cells that a rule could change or reject. Only those reach Python.
"""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ccformer.data.readers.sql import quote_literal
from ccformer.data.readers.sql_table import TEXT, RowBatch, SqlTable, match_pattern, to_mask
from ccformer.data.readers.text_files import CsvFile
from ccformer.data.source import LogSource
from ccformer.features import values
from ccformer.features.arrays import Bools
from ccformer.features.timestamps import AmbiguousValueError

_FLOAT_ID_PATTERN = r"^-?\d{1,15}\.0$"
_DATA_FRAME_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__")


def get_user_column_names(source: LogSource) -> list[str]:
    return [source.user_column] if source.user_column else ["user_id", "user"]


def get_item_column_names(source: LogSource) -> list[str]:
    return [source.item_column] if source.item_column else ["item_id", "item"]


def is_data_frame_index(column: str) -> bool:
    return bool(_DATA_FRAME_INDEX.fullmatch(column))


class IdParser:
    def __init__(self, table: SqlTable, column: str) -> None:
        self._table, self.column = table, column

    def parse_ids(self, batch: RowBatch) -> Any:
        cells = self._read_cells(batch)
        if self._table.export:
            return batch.normalize_cells(
                self.column, cells, to_mask(cells.is_null()), values.parse_id
            )
        return batch.normalize_cells(self.column, cells, find_invalid_ids(cells), values.parse_id)

    def parse_request_ids(self, batch: RowBatch) -> Any:
        cells = self._read_cells(batch)
        if self._table.export:
            return cells
        keys = pc.ascii_lower(pc.ascii_trim_whitespace(cells))
        is_absent = _is_in(keys, values.PLACEHOLDER_REQUEST_IDS)
        if (is_zero := to_mask(pc.equal(cells, "0"))).any() and not self._has_request_one:
            is_absent |= is_zero
        cells = pc.if_else(is_absent, None, cells) if is_absent.any() else cells
        mask = find_invalid_ids(cells) & to_mask(cells.is_valid())
        return batch.normalize_cells(self.column, cells, mask, values.parse_request_id)

    def _read_cells(self, batch: RowBatch) -> Any:
        cells, column = batch.get_text(self.column), self._table.columns[self.column]
        if column.has_containers:
            keys = [name for name in self._table.columns if name.startswith(f"{self.column}.")]
            hint = f"name a key, such as {keys[0]}" if keys else "for lists, see --shown-column"
            indices = np.flatnonzero(match_pattern(cells, r"^[\[{]"))
            batch.reject(indices, self.column, "is an object or a list, not an id", hint)
        if limit := column.max_exact_integer:
            is_rounded = to_mask(pc.greater_equal(pc.abs(cells.cast(pa.float64())), float(limit)))
            message = "is not an id: it is a rounded number, because the column is floating-point"
            batch.reject(np.flatnonzero(is_rounded), self.column, message)
        if not self._table.export and to_mask(pc.ends_with(cells, ".0")).any() and self._has_floats:
            return pc.replace_substring_regex(cells, r"^(-?\d{1,15})\.0$", r"\1")
        return cells

    @cached_property
    def _has_floats(self) -> bool:
        """pandas writes every 72 as 72.0 once a column has had a missing value."""
        is_float = f"regexp_matches(cell, '{_FLOAT_ID_PATTERN}')"
        is_missing = f"lower(cell) IN ({', '.join(map(quote_literal, values.MISSING_MARKERS))})"
        return not self._table.has_cell(self.column, f"NOT ({is_float} OR {is_missing})")

    @cached_property
    def _has_request_one(self) -> bool:
        """Request id 0 is a placeholder, unless the ids count up from it."""
        return self._table.has_cell(self.column, "cell IN ('1', '1.0')")


def find_invalid_ids(cells: Any) -> Bools:
    is_invalid = ~to_mask(pc.less_equal(pc.binary_length(cells), values.MAX_ID_BYTES))
    is_invalid |= _is_in(cells, values.PLACEHOLDER_IDS)
    return is_invalid | match_pattern(cells, values.ROUNDED_ID_PATTERN)


def get_decimal_mark(table: SqlTable) -> values.DecimalMark | None:
    has_decimal_commas = isinstance(table.text_file, CsvFile) and table.text_file.has_decimal_commas
    return table.options.decimal_mark or ("," if has_decimal_commas else None)


def normalize_numbers(batch: RowBatch, column: str, hint: str = "") -> Any:
    """Return the numbers as canonical text, which keeps the digits of large integers."""
    decimal_mark = get_decimal_mark(batch.table)
    is_inferred = decimal_mark != batch.table.options.decimal_mark

    def normalize(cell: str) -> str | None:
        if is_inferred and re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", cell):
            raise AmbiguousValueError(
                "could have a thousands separator, because the file has decimal commas",
                'give --decimal-mark ","',
            )
        if values.parse_number(cell, decimal_mark) is None:
            return None
        return values.normalize_number(cell, decimal_mark)

    cells = batch.get_text(column)
    fraction = "" if decimal_mark == "," else r"(\.(\d\d+|[1-9]))?"
    mask = to_mask(cells.is_valid()) & ~match_pattern(cells, rf"^-?\d{{1,30}}{fraction}$")
    return batch.normalize_cells(column, cells, mask, normalize, hint)


def parse_numbers(batch: RowBatch, column: str) -> Any:
    return normalize_numbers(batch, column).cast(pa.float64())


def _is_in(cells: Any, texts: Collection[str]) -> Bools:
    return to_mask(pc.is_in(cells, pa.array(list(texts), TEXT)))
