"""Locates the header of a CSV file: the first line that names the id columns."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ccformer.data.readers.sql_table import normalize_name
from ccformer.data.readers.text_files import split_csv_lines

DELIMITERS = (",", "\t", ";", "|", "::")
_MAX_PREAMBLE_LINES = 100


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    line_index: int
    """Of the header, or of the first row if the file has none."""


def find_header(
    lines: Sequence[str], id_names: Sequence[Sequence[str]], delimiters: Sequence[str], quote: str
) -> Header:
    """`id_names` has the accepted names of each id column. Defaults to the first line of data."""
    lines = lines[:_MAX_PREAMBLE_LINES]
    key_sets = [set(map(normalize_name, names)) for names in id_names]
    # A comment may mention the columns, so it is the header only if no other line is.
    for index in sorted(range(len(lines)), key=lambda index: lines[index].startswith("#")):
        for delimiter in delimiters:
            names = _split_line(lines[index].removeprefix("# "), delimiter, quote)
            matches = [keys.intersection(map(normalize_name, names)) for keys in key_sets]
            if not all(matches):
                continue
            # A lone "id" or "item" could be a value, unless the lines above are too short for rows.
            is_distinctive = len(matches) > 1 or not matches[0] <= {"id", "item", "user"}
            if is_distinctive or all(
                _is_comment(line) or len([*filter(None, cells)]) < len(names)
                for line in lines[:index]
                for cells in [_split_line(line, delimiter, quote)]
            ):
                return Header(names, delimiter, index)
    return find_first_row(lines, delimiters, quote)


def find_first_row(
    lines: Sequence[str], delimiters: Sequence[str], quote: str, column_count: int | None = None
) -> Header:
    """Split by the delimiter that gives `column_count` cells, or else the most cells."""
    index = next((index for index, line in enumerate(lines) if not _is_comment(line)), 0)
    candidates = [Header(_split_line(lines[index], d, quote), d, index) for d in delimiters]
    return max(candidates, key=lambda row: (len(row.names) == column_count, len(row.names)))


def _is_comment(line: str) -> bool:
    return not line.strip() or line.startswith(("# ", "#\n", "sep=", '"sep='))


def _split_line(line: str, delimiter: str, quote: str) -> list[str]:
    for line_quote in (quote, ""):
        with suppress(csv.Error):
            [cells] = split_csv_lines(iter([line]), delimiter, line_quote, line_quote)
            return [cell.strip() for cell in cells]
    return []
