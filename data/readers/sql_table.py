"""A file of any format as batches of Arrow columns, with errors that name the line and column."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from ccformer.common.errors import UserError
from ccformer.data.readers.sql import Connection, quote_literal
from ccformer.data.readers.text_files import CsvFile, TextFile, TextRow
from ccformer.data.source import LogSource, Shape
from ccformer.features.arrays import Bools, Ints
from ccformer.features.timestamps import AmbiguousValueError

MAX_BATCH_ROWS = 500_000
TEXT = pa.large_string()

_MAX_BATCH_BYTES = 2**25
_SKIP_HINT = "To leave out and count such rows, give --skip-invalid-rows"


class ExportMetadata(BaseModel):
    """What an export needs, besides its rows, to be read as it was written."""

    actions: tuple[str, ...] = ()
    conditions: dict[str, str] = {}
    shape: Shape | None = None


class Column(NamedTuple):
    sql: str = ""
    json_pointer: str = ""
    """Replaces `sql` in a JSON file."""
    has_containers: bool = False
    """Whether some cells are arrays or objects, which are read as JSON text."""
    is_object: bool = False
    """Whether all values are objects. Their keys are nested columns."""
    is_nested: bool = False
    max_exact_integer: int | None = None
    """For a floating-point column, the limit from which the file has rounded integers."""


class Rejection(NamedTuple):
    row_indices: Ints
    column: str
    message: str
    """Completes "<value> ..."."""
    is_ambiguous: bool = False


@dataclass
class SqlTable:
    connection: Connection
    path: Path
    options: LogSource
    from_clause: str
    columns: dict[str, Column] = field(default_factory=dict)
    text_file: TextFile | None = None
    export: ExportMetadata | None = None
    """Set for an export, whose values the API has accepted and are not normalized again."""
    bytes_per_row: float = 1
    row_count: int = 0
    skipped_line_count: int = 0
    malformed_rows: list[TextRow] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)

    def find_column(self, *names: str) -> str | None:
        """Return the column with the first of `names`, ignoring case and punctuation."""
        for name in names:
            if name in self.columns:
                return name
            for column in self.columns:
                if normalize_name(column) == normalize_name(name):
                    return column
        return None

    def require_column(self, names: Sequence[str], hint: str) -> str:
        if column := self.find_column(*names):
            return column
        actual = ", ".join(islice(self.columns, 30))[:400]
        raise UserError(f"{self.path} has no column {names[0]!r}, only {actual!r}: {hint}")

    def format_select(self, names: Iterable[str]) -> str:
        """Return a query for the columns, which it names c0, c1 and so on."""
        columns, from_clause = [self.columns[name] for name in names], self.from_clause
        if any(column.json_pointer for column in columns):  # One call parses each row once.
            pointers = ", ".join(quote_literal(column.json_pointer or "/") for column in columns)
            cells = f"json_extract_string(json, [{pointers}])"
            from_clause = f"(SELECT {cells} AS cells FROM {from_clause})"
        expressions = (
            f"{column.sql or f'cells[{index + 1}]'} AS c{index}"
            for index, column in enumerate(columns)
        )
        return f"SELECT {', '.join(expressions)} FROM {from_clause}"

    def run_query(self, sql: str) -> list[Any]:
        with self._translate_errors():
            return self.connection.execute(sql).fetchall()

    def has_cell(self, column: str, condition: str) -> bool:
        """Whether the SQL `condition` on `cell` holds in some row."""
        cells = f"SELECT trim(c0::VARCHAR) AS cell FROM ({self.format_select([column])})"
        return bool(self.run_query(f"FROM ({cells}) WHERE {condition} LIMIT 1"))

    def iter_batches(
        self, names: Iterable[str], max_rows: int | None = None
    ) -> Iterator["RowBatch"]:
        names = list(dict.fromkeys(names))
        rows_in_budget = max(1, int(_MAX_BATCH_BYTES / self.bytes_per_row))
        start = 0
        with self._translate_errors(), self.connection.cursor() as cursor:
            relation = cursor.sql(self.format_select(names))
            for batch in relation.to_arrow_reader(min(max_rows or MAX_BATCH_ROWS, rows_in_budget)):
                arrays = dict(zip(names, batch.columns, strict=True))
                yield RowBatch(self, start, len(batch), arrays)
                start += len(batch)
        self.row_count = start

    def reject_rows(self, rejections: Sequence[Rejection]) -> None:
        """Record the rows if --skip-invalid-rows is set. Otherwise raise for the first."""
        if rejections and not self.options.skip_invalid_rows:
            raise UserError(self.format_rejection(rejections))
        self.rejections += rejections

    def format_rejection(self, rejections: Sequence[Rejection]) -> str:
        first = min(rejections, key=lambda rejection: rejection.row_indices.min())
        row_index = int(first.row_indices.min())
        query = f"SELECT c0::VARCHAR FROM ({self.format_select([first.column])})"
        [(value,)] = self.run_query(f"{query} LIMIT 1 OFFSET {row_index}")
        location = f"row {row_index + 1}"
        if self.text_file:
            row = next(islice(self.text_file.iter_rows(), row_index, None))
            location = f"line {row.line_number}"
        cell = repr(value[:80]) if value else "an empty cell"
        message = f"{self.path}, {location}, column {first.column}: {cell} {first.message}"
        has_hint = not (first.is_ambiguous or self.options.skip_invalid_rows)
        return f"{message}. {_SKIP_HINT}" if has_hint else message

    def check_row_structure(self) -> None:
        """Remove the malformed rows if --skip-invalid-rows is set. Otherwise raise for one."""
        if self.text_file and self.options.skip_invalid_rows:
            self.malformed_rows += self.text_file.remove_malformed_rows()
        elif self.text_file and (row := self.text_file.find_malformed_row()):
            raise UserError(f"{self.path}, line {row.line_number}{row.error}. {_SKIP_HINT}")

    def check_last_line(self) -> None:
        """A CSV file that was cut within its last cell has a well-formed but wrong last row."""
        if not (isinstance(file := self.text_file, CsvFile) and file.is_last_cell_truncated()):
            return
        self.check_row_structure()
        if not file.is_last_cell_truncated():  # The line was malformed, and has been removed.
            return
        error = (
            f", column {file.names[-1]}: the last line looks truncated. If it is complete, end it"
            " with a line break"
        )
        [row] = deque(file.iter_rows(), maxlen=1)
        if not self.options.skip_invalid_rows:
            raise UserError(f"{self.path}, line {row.line_number}{error}")
        self.malformed_rows.append(row._replace(error=error))
        file.remove_lines(range(row.line_number, file.line_count + 1))

    def count_invalid_rows(self) -> int:
        indices = [np.zeros(0, np.int64), *(rejection.row_indices for rejection in self.rejections)]
        return len(self.malformed_rows) + len(np.unique(np.concatenate(indices)))

    def iter_invalid_rows(self) -> Iterator[dict[str, object]]:
        for line_number, text, error in self.malformed_rows:
            yield {"line": line_number, "error": str(error)[2:], "text": text.rstrip("\n")}
        errors = {
            row_index: f"column {rejection.column}: the value {rejection.message}"
            for rejection in reversed(self.rejections)
            for row_index in rejection.row_indices.tolist()
        }
        if errors and self.text_file:
            for index, (line_number, text, _) in enumerate(self.text_file.iter_rows()):
                if index in errors:
                    yield {"line": line_number, "error": errors[index], "text": text.rstrip("\n")}
        elif errors:
            names = [name for name, column in self.columns.items() if not column.is_nested]
            for batch in self.iter_batches(names):
                indices = np.flatnonzero(~batch.get_valid_mask())
                cells = pa.table({name: batch.get_text(name).take(indices) for name in names})
                row_indices = (batch.start + indices).tolist()
                for index, row in zip(row_indices, cells.to_pylist(), strict=True):
                    yield {"row": index + 1, "error": errors[index], "cells": row}

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, OSError) as error:
            if not self.options.skip_invalid_rows:
                self.check_row_structure()
            raise UserError(f"{self.path}, reading failed: {str(error).splitlines()[0]}") from None


@dataclass
class RowBatch:
    """Consecutive rows of a table. Parsers reject rows, and `finish` reports them."""

    table: SqlTable
    start: int
    row_count: int
    arrays: dict[str, Any]
    """Text, except for Parquet's timestamps and lists of floats."""
    rejections: list[Rejection] = field(default_factory=list)

    def get_text(self, column: str) -> Any:
        """Return the column as text, with null for an empty cell."""
        cells = self.arrays[column]
        if is_list_array(cells):
            values = cells.to_pylist()
            return pa.array([v if v is None else orjson.dumps(v).decode() for v in values], TEXT)
        cells = cells.cast(TEXT)
        if isinstance(self.table.text_file, CsvFile):
            cells = pc.utf8_trim(cells, " \xa0")
        is_empty = pc.equal(cells, "")
        return pc.if_else(is_empty, None, cells) if pc.any(is_empty).as_py() else cells

    def parse_cells(
        self,
        column: str,
        cells: Any,
        parse: Callable[[Any], object],
        result_type: Any = TEXT,
        mask: Bools | None = None,
        hint: str = "",
    ) -> Any:
        """Call `parse` once per distinct cell, and reject the rows for which it raises ValueError.

        With `mask`, the result has only the selected rows.
        """
        row_indices = np.arange(len(cells)) if mask is None else np.flatnonzero(mask)
        cells = cells if mask is None else cells.take(row_indices)
        encoded = pc.dictionary_encode(cells, null_encoding="encode")
        results: list[object] = []
        failures = defaultdict(list)
        for code, cell in enumerate(encoded.dictionary.to_pylist()):
            try:
                results.append(parse(cell))
            except ValueError as error:
                results.append(None)
                failures[str(error), getattr(error, "hint", "")].append(code)
        for (message, option_hint), codes in failures.items():
            error_rows = row_indices[np.isin(encoded.indices.to_numpy(), codes)]
            failure = AmbiguousValueError(message, option_hint) if option_hint else message
            self.reject(error_rows, column, failure, hint)
        return pa.array(results, result_type).take(encoded.indices)

    def normalize_cells(
        self, column: str, cells: Any, mask: Bools, parse: Callable[[Any], object], hint: str = ""
    ) -> Any:
        """Replace the text cells that `mask` selects, and keep the others."""
        if not mask.any():
            return cells
        parsed = self.parse_cells(column, cells, parse, TEXT, mask, hint)
        return pc.replace_with_mask(cells, mask, parsed)

    def reject(
        self, indices: Ints, column: str, error: str | AmbiguousValueError, hint: str = ""
    ) -> None:
        is_ambiguous = isinstance(error, AmbiguousValueError)
        hints = "; or ".join(filter(None, (getattr(error, "hint", ""), hint)))
        if len(indices):
            message = f"{error}: {hints}" if hints else str(error)
            self.rejections.append(Rejection(self.start + indices, column, message, is_ambiguous))

    def finish(self) -> Bools:
        """Report the rejected rows to the table, and return the mask of the others."""
        self.table.reject_rows(self.rejections)
        return self.get_valid_mask()

    def get_valid_mask(self) -> Bools:
        is_valid = np.ones(self.row_count, np.bool_)
        for rejection in self.table.rejections:
            indices = rejection.row_indices - self.start
            is_valid[indices[(indices >= 0) & (indices < self.row_count)]] = False
        return is_valid


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def is_list_array(array: Any) -> bool:
    return bool(pa.types.is_large_list(array.type) or pa.types.is_list(array.type))


def to_mask(booleans: Any) -> Bools:
    """Convert an Arrow array of booleans, with null as False."""
    mask: Bools = booleans.fill_null(False).to_numpy(zero_copy_only=False)
    return mask


def match_pattern(cells: Any, pattern: str) -> Bools:
    return to_mask(pc.match_substring_regex(cells, pattern))
