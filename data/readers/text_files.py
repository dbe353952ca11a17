"""What DuckDB does not do for text files: decode them, find the header, and map rows to lines."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ccformer.common.errors import UserError

MAX_LINE_BYTES = 2**21

_BLOCK_SIZE = 2**20
# A comma before exactly three digits could also be a thousands separator.
_DECIMAL_COMMA_CELL = re.compile(
    r'(?:^|;)[ "]*-?(?:[\d.]+,(?!\d{3}\b)|0,)\d+[ "]*(?:;|$)', re.MULTILINE
)

csv.field_size_limit(MAX_LINE_BYTES)


def iter_line_blocks(path: Path, encoding: str) -> Iterator[list[str]]:
    """Yield the decompressed, decoded lines with universal newlines and no byte-order marks."""
    line_count = 0
    try:
        with io.TextIOWrapper(pa.input_stream(path), encoding, "surrogateescape") as file:
            while lines := file.readlines(_BLOCK_SIZE):
                if not line_count and "\0" in lines[0]:  # Binary data, or UTF-16 read as UTF-8.
                    raise UnicodeError
                if not (text := "".join(lines)).isascii():
                    if invalid := re.search("[\udc80-\udcff]", text):
                        line_count += text.count("\n", 0, invalid.start())
                        raise UnicodeError
                    lines = [line.removeprefix("\ufeff") for line in lines]
                line_count += len(lines)
                yield lines
    except UnicodeError:
        raise UserError(
            f"{path}, line {line_count + 1}: not {encoding} text: save it as UTF-8, or give its"
            " encoding, as in --encoding cp1252 or utf-16"
        ) from None
    except LookupError:
        raise UserError(f"--encoding: {encoding!r} is not an encoding") from None
    except OSError as error:
        raise UserError(f"{path}, after line {line_count}: {error}") from None


class TextRow(NamedTuple):
    line_number: int
    text: str
    error: str | None
    """Why the row is malformed. It follows "line N" in a message."""


@dataclass(kw_only=True)
class TextFile(ABC):
    """A UTF-8 copy in which every line that is not data is blank, so line numbers are preserved."""

    copy_path: Path
    line_count: int = 0
    repeated_header_count: int = 0
    ends_with_newline: bool = True

    def write_copy(
        self,
        blocks: Iterator[list[str]],
        skip_count: int = 0,
        header_line: str = "",
        blank_lines: Collection[str] = (),
    ) -> None:
        excluded_lines = {header_line, *blank_lines}
        with self.copy_path.open("w", encoding="utf-8", newline="\n") as file:
            for lines in blocks:
                if not lines[-1].endswith("\n"):
                    self.ends_with_newline = False
                    lines[-1] += "\n"
                if not self.line_count:
                    lines[:skip_count] = ["\n"] * skip_count
                self.line_count += len(lines)
                self.repeated_header_count += lines.count(header_line)
                lines = ["\n" if s in excluded_lines or s.isspace() else s for s in lines]
                file.write(text := "".join(lines))
                self._inspect_block(lines, text)

    def remove_malformed_rows(self) -> list[TextRow]:
        malformed_rows = [row for row in self.iter_rows() if row.error]
        self.remove_lines({row.line_number for row in malformed_rows})
        return malformed_rows

    def remove_lines(self, line_numbers: Collection[int]) -> None:
        cleaned_path = self.copy_path.with_suffix(".cleaned")
        with self._open_copy() as lines, cleaned_path.open("w", encoding="utf-8") as file:
            file.writelines("\n" if n in line_numbers else s for n, s in enumerate(lines, 1))
        cleaned_path.replace(self.copy_path)
        self.ends_with_newline |= self.line_count in line_numbers

    def find_malformed_row(self) -> TextRow | None:
        return next((row for row in self.iter_rows() if row.error), None)

    @abstractmethod
    def iter_rows(self) -> Iterator[TextRow]:
        """Yield the rows that DuckDB reads, in order. A malformed row is one line."""

    def _inspect_block(self, lines: list[str], text: str) -> None:  # noqa: B027
        pass

    def _open_copy(self) -> io.TextIOWrapper:
        return self.copy_path.open(encoding="utf-8")


class JsonFile(TextFile):
    def iter_rows(self) -> Iterator[TextRow]:
        with self._open_copy() as lines:
            for line_number, line in enumerate(lines, 1):
                if line != "\n":
                    yield TextRow(line_number, line, _check_json_line(line))


def _check_json_line(line: str) -> str | None:
    try:
        return None if isinstance(json.loads(line), dict) else ": not a JSON object"
    except json.JSONDecodeError as error:
        return f", column {min(error.pos + 1, len(line))}: not one complete JSON object on a line"


@dataclass(kw_only=True)
class CsvFile(TextFile):
    names: Sequence[str]
    delimiter: str
    quote: str
    escape: str
    is_quote_explicit: bool
    has_unpaired_quotes: bool = False
    has_backslash_quotes: bool = False
    has_decimal_commas: bool = False

    def iter_rows(self) -> Iterator[TextRow]:
        with self._open_copy() as file:
            pending_lines: deque[str] = deque()
            row_lines: list[str] = []

            def read_line() -> str:
                if line := pending_lines.popleft() if pending_lines else file.readline():
                    row_lines.append(line)
                return line

            line_number = 1
            rows = split_csv_lines(iter(read_line, ""), self.delimiter, self.quote, self.escape)
            while True:
                try:
                    cells: list[str] | None = next(rows)
                except StopIteration:
                    return
                except csv.Error:
                    cells = None
                if error := self._check_row(cells, row_lines):
                    # Resume at the next line: an unclosed quote must not consume valid rows.
                    pending_lines.extendleft(reversed(row_lines[1:]))
                    del row_lines[1:]
                    lines = iter(read_line, "")
                    rows = split_csv_lines(lines, self.delimiter, self.quote, self.escape)
                if row_lines != ["\n"]:
                    yield TextRow(line_number, "".join(row_lines), error)
                line_number += len(row_lines)
                row_lines.clear()

    def is_last_cell_truncated(self) -> bool:
        """Whether the file ends within a last cell whose width is otherwise constant."""
        if self.ends_with_newline:
            return False
        with self.copy_path.open("rb") as file:
            file.seek(max(0, self.copy_path.stat().st_size - 8192))
            lines = list(filter(None, file.read().split(b"\n")[1:]))
        widths = [len(line.rpartition(self.delimiter.encode())[2]) for line in lines]
        return len(set(widths[:-1])) == 1 and widths[-1] < widths[0]

    def _check_row(self, cells: list[str] | None, lines: list[str]) -> str | None:
        column_count = len(self.names)
        no_quoting_hint = "If quotes are ordinary characters in this file, give --quote none"
        if len(lines[0]) > MAX_LINE_BYTES:
            return f": the line is longer than {MAX_LINE_BYTES:,} bytes"
        if cells is None:
            return f": a quote is not closed, or is not doubled inside a cell. {no_quoting_hint}"
        if 0 < len(cells) < column_count:
            name = self.names[len(cells)]
            return f", column {name}: the line ends, with {len(cells)} of {column_count} cells"
        if any(cells[column_count:]):
            return (
                f": {len(cells)} of {column_count} cells: quote any cell that contains"
                f" {self.delimiter!r}"
            )
        if len(lines) > 1 and not self.is_quote_explicit:
            counts = {line.count(self.delimiter) + 1 for line in lines if line != "\n"}
            if counts == {column_count}:
                return (
                    f": a quoted cell spans {len(lines)} lines that each look like a row."
                    f" {no_quoting_hint}; if it is one cell, give --quote '{self.quote}'"
                )
        return None

    def _inspect_block(self, lines: list[str], text: str) -> None:
        if self.quote and self.quote in text:
            self.has_backslash_quotes |= f"\\{self.quote}" in text
            if not self.has_unpaired_quotes:
                self.has_unpaired_quotes = any(line.count(self.quote) % 2 for line in lines)
        if self.delimiter == ";" and not self.has_decimal_commas and "," in text:
            self.has_decimal_commas = bool(_DECIMAL_COMMA_CELL.search(text))


def split_csv_lines(
    lines: Iterator[str], delimiter: str, quote: str, escape: str
) -> Iterator[list[str]]:
    """Split as DuckDB does, which allows a long delimiter and spaces after a closing quote."""
    if len(delimiter) > 1:
        pattern, delimiter = re.escape(delimiter), "\x1f"
        lines = (re.sub(pattern, "\x1f", line) for line in lines)
    if quote and delimiter != " ":
        padding = re.compile(f"(?<={re.escape(quote)}) +(?=[{re.escape(delimiter)}\n])")
        lines = (padding.sub("", line) if quote in line else line for line in lines)
    return csv.reader(
        lines,
        delimiter=delimiter,
        quotechar=quote or None,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        escapechar=escape if escape != quote else None,
        skipinitialspace=delimiter != " ",
        strict=True,
    )
