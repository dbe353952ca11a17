"""Applies the rules of `features.timestamps` to Arrow columns, calling Python per distinct hour."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC
from functools import cached_property
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ccformer.common.errors import UserError
from ccformer.common.time_utils import MINUTE, SECOND
from ccformer.data.readers.columns import get_decimal_mark
from ccformer.data.readers.sql import quote_literal
from ccformer.data.readers.sql_table import TEXT, RowBatch, SqlTable, match_pattern, to_mask
from ccformer.data.source import LogSource
from ccformer.features import timestamps
from ccformer.features.arrays import Bools, Ints
from ccformer.features.values import is_missing_date

TIME_COLUMN_NAMES = ("timestamp", "event_time", "event_timestamp", "ts", "datetime")

_EPOCH_FORMAT = "%s"
_EPOCH_PATTERN = r"^(?P<integer>[0-8]?\d{1,18})(?:\.(?P<fraction>\d*))?$"
_CLOCK_PATTERN = (
    r"^(?P<head>[^:]*(?:[T _]\d\d?|/\d{4}:\d\d)):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d+))?)?(?P<tail>(?:[^:.,\d].*)?)$"
)


class TimestampParser:
    """Parses one column of several files, which determine the day and month order together."""

    def __init__(self, columns: Sequence[tuple[SqlTable, str]], options: LogSource) -> None:
        self._columns, self._format = columns, options.time_format
        try:
            self._zone = timestamps.load_time_zone(options.time_zone)
        except ValueError as error:
            raise UserError(f"--time-zone {options.time_zone!r} {error}") from None
        if "%Z" in (self._format or ""):
            raise UserError("--time-format: %Z is ambiguous. Use %z, or give --time-zone")

    def parse_times(self, batch: RowBatch, column: str, is_required: bool, hint: str = "") -> Any:
        """Return epoch microseconds, with null for a missing or rejected value."""
        micros = self._cast_typed(batch.arrays[column])
        if micros is None:
            micros = self._parse_text(batch, column, hint)
        numbers = micros.fill_null(0).to_numpy()
        is_invalid = (numbers < timestamps.MIN_TIMESTAMP) | (numbers > timestamps.MAX_TIMESTAMP)
        if is_required:
            is_invalid |= to_mask(micros.is_null())
        if is_invalid.any():
            batch.reject(np.flatnonzero(is_invalid), column, "is not a time", hint)
            return pc.if_else(is_invalid, None, micros)
        return micros

    def _cast_typed(self, cells: Any) -> Any:
        if pa.types.is_timestamp(cells.type) and (cells.type.tz or self._zone is UTC):
            return cells.cast(pa.timestamp("us", cells.type.tz), safe=False).cast(pa.int64())
        return None

    def _parse_text(self, batch: RowBatch, column: str, hint: str) -> Any:
        cells = batch.get_text(column)
        if get_decimal_mark(batch.table) == ",":
            cells = pc.replace_substring_regex(cells, r"^(\d+),(\d+)$", r"\1.\2")
        if self._format and self._format != _EPOCH_FORMAT:
            cells = self._apply_format(batch.table, cells)
        if (iso_micros := self._cast_iso(cells)) is not None:
            return iso_micros
        micros, is_parsed = self._parse_epochs(cells)
        is_remaining = ~is_parsed & to_mask(cells.is_valid())
        if is_remaining.any():
            hours, offsets = _truncate_to_hour(cells)
            parsed = batch.parse_cells(
                column, hours, self._parse_cell, pa.int64(), is_remaining, hint
            )
            micros[is_remaining] = parsed.fill_null(0).to_numpy() + offsets[is_remaining]
            is_parsed[is_remaining] = to_mask(parsed.is_valid())
        return pa.array(micros, mask=~is_parsed)

    def _apply_format(self, table: SqlTable, cells: Any) -> Any:
        """Rewrite the cells that match --time-format as ISO 8601."""
        parsed = f"try_strptime(cell, {quote_literal(self._format)})::VARCHAR"
        try:
            relation = table.connection.from_arrow(pa.table({"cell": cells}))
            result = relation.project(f"coalesce({parsed}, cell)").to_arrow_table()
        except duckdb.Error as error:
            raise UserError(f"--time-format: {str(error).splitlines()[0]}") from None
        return result.column(0).combine_chunks().cast(TEXT)

    def _cast_iso(self, cells: Any) -> Any:
        for zone in ("UTC", None) if self._zone is UTC else ("UTC",):
            with suppress(pa.ArrowInvalid):
                cells[:100].drop_null().cast(pa.timestamp("us", zone))  # A failing cast is slow.
                return cells.cast(pa.timestamp("us", zone)).cast(pa.int64())
        return None

    def _parse_epochs(self, cells: Any) -> tuple[Ints, Bools]:
        """Return microseconds, and the mask of the cells that are unambiguous epoch numbers."""
        is_epoch = match_pattern(cells, _EPOCH_PATTERN)
        micros = np.zeros(len(cells), np.int64)
        if not is_epoch.any():
            return micros, is_epoch
        texts, fractions = cells.filter(is_epoch), np.zeros(1)
        if to_mask(pc.match_substring(texts, ".")).any():
            texts, digits = pc.extract_regex(texts, _EPOCH_PATTERN).flatten()
            fractions = _concatenate("0.", digits, "0").cast(pa.float64()).to_numpy()
        integers = texts.cast(pa.int64()).to_numpy()
        max_magnitudes, nanos_per_unit = np.array(timestamps.EPOCH_UNITS).T
        scales = (nanos_per_unit // 1000)[max_magnitudes.searchsorted(integers)]
        epochs = np.where(scales > 0, integers * scales, integers // 1000)
        micros[is_epoch] = epochs + np.rint(fractions * scales).astype(np.int64)

        is_unusual = (epochs < timestamps.YEAR_1980) | (
            epochs > timestamps.get_max_plausible_epoch()
        )
        if is_unusual.any() and self._format != _EPOCH_FORMAT:
            first_day, last_day = timestamps.DAY_NUMBER_RANGE
            is_date = match_pattern(texts, timestamps.COMPACT_DATE_PATTERN)
            is_date = is_unusual & (is_date | ((integers >= first_day) & (integers <= last_day)))
            # Among relative times that count from 0, a few look like dates by coincidence.
            if 2 * is_date.sum() > is_unusual.sum():
                is_epoch[np.flatnonzero(is_epoch)[is_date]] = False
        return micros, is_epoch

    def _parse_cell(self, cell: str) -> int | None:
        if is_missing_date(cell):
            return None
        needs_order = not self._format and re.match(timestamps.DAY_MONTH_PATTERN, cell)
        try:
            return timestamps.parse_timestamp(
                cell, self._day_first if needs_order else None, self._zone
            )
        except ValueError as error:
            if self._format:
                raise ValueError(f"does not match --time-format {self._format!r}") from None
            if isinstance(error, timestamps.AmbiguousValueError):
                raise
            raise ValueError(f"{error}, or give --time-format") from None

    @cached_property
    def _day_first(self) -> bool | None:
        pattern = quote_literal(timestamps.DAY_MONTH_PATTERN)
        for field_number, day_first in ((1, True), (2, False)):
            condition = f"try_cast(regexp_extract(cell, {pattern}, {field_number}) AS INT) > 12"
            if any(table.has_cell(column, condition) for table, column in self._columns):
                return day_first
        return None


def format_times(micros: Any) -> Any:
    """Return ISO 8601 text in UTC, without trailing zeros in the fraction."""
    texts = pc.replace_substring(micros.cast(pa.timestamp("us")).cast(TEXT), " ", "T")
    return _concatenate(pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), "."), "Z")


def _truncate_to_hour(cells: Any) -> tuple[Any, Ints]:
    """Return the text with the clock set to the hour, and the microseconds that were removed."""
    head, minute, second, fraction, tail = pc.extract_regex(cells, _CLOCK_PATTERN).flatten()
    fraction = pc.utf8_slice_codeunits(pc.ascii_rpad(fraction, 6, "0"), 0, 6)
    offsets = np.zeros(len(cells), np.int64)
    for digits, unit in ((minute, MINUTE), (pc.ascii_lpad(second, 1, "0"), SECOND), (fraction, 1)):
        offsets += digits.cast(pa.int64()).fill_null(0).to_numpy() * unit
    return pc.coalesce(_concatenate(head, ":00", tail), cells), offsets


def _concatenate(*parts: Any) -> Any:
    arguments = (pa.scalar(part, TEXT) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*arguments)
