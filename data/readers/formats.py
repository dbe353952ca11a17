"""Opens CSV, JSON and Parquet files as tables."""

import re
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import duckdb
import orjson
import pyarrow.parquet as pq

from ccformer.common.errors import UserError
from ccformer.data.readers.files import get_file_format
from ccformer.data.readers.header import DELIMITERS, find_first_row, find_header
from ccformer.data.readers.sql import Connection, quote_identifier, quote_literal, quote_path
from ccformer.data.readers.sql_table import Column, ExportMetadata, SqlTable
from ccformer.data.readers.text_files import MAX_LINE_BYTES, CsvFile, JsonFile, iter_line_blocks
from ccformer.data.source import LogSource

EXPORT_KEY = b"ccformer.export"
"""The Parquet metadata key that marks an export."""
EXPORT_METADATA_KEY = b"ccformer.store"

_MAX_EXACT_INTEGERS = {"float": 2**24, "double": 2**53}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class TableOpener:
    connection: Connection
    scratch_directory: Path
    options: LogSource

    def open_table(
        self, path: Path, id_names: Sequence[Sequence[str]] = (), names: Sequence[str] = ()
    ) -> SqlTable | None:
        """Return None for an empty file. `id_names` identify the header; `names` replace it."""
        file_format = get_file_format(path)
        if path.is_file() and not path.stat().st_size:
            return None
        if file_format == "parquet" or (not file_format and _has_parquet_magic(path)):
            return self._open_parquet(path)
        blocks = iter_line_blocks(path, self.options.encoding)
        first_lines = next(blocks, [])
        if not (first_line := next((line for line in first_lines if line.strip()), "").strip()):
            return None
        blocks = chain([first_lines], blocks)
        copy_path = self.scratch_directory / secrets.token_hex(8)
        if file_format == "json" or (not file_format and first_line.startswith('{"')):
            return self._open_json(path, copy_path, blocks, first_lines)
        return self._open_csv(path, copy_path, blocks, first_lines, id_names, names)

    def _open_csv(
        self,
        path: Path,
        copy_path: Path,
        blocks: Iterator[list[str]],
        first_lines: list[str],
        id_names: Sequence[Sequence[str]],
        names: Sequence[str],
    ) -> SqlTable:
        options = self.options
        quote = '"' if options.quote is None else options.quote
        delimiters = (options.delimiter, *DELIMITERS) if options.delimiter else DELIMITERS
        if names:
            header = find_first_row(first_lines, delimiters, quote, len(names))
        else:
            header = find_header(first_lines, id_names, delimiters, quote)
        if len(header.names) == 1 < len(names):
            raise UserError(
                f"{path}, line {header.line_index + 1}: none of the delimiters"
                f" {', '.join(map(repr, delimiters))} gives {len(names)} cells: give --delimiter"
            )
        header_line = "" if names else first_lines[header.line_index].rstrip("\n") + "\n"
        skipped_line_count = sum(bool(line.strip()) for line in first_lines[: header.line_index])
        file = CsvFile(
            copy_path=copy_path,
            names=names or header.names or [""],
            delimiter=header.delimiter,
            quote=quote,
            escape=quote,
            is_quote_explicit=options.quote is not None,
        )
        for name, count in Counter(filter(None, file.names)).items():
            if count > 1:
                raise UserError(
                    f"{path}, line {header.line_index + 1}: two columns are named {name!r}"
                )
        blank_lines = [file.delimiter.join([s] * len(file.names)) + "\n" for s in ("", quote * 2)]
        file.write_copy(blocks, header.line_index + bool(header_line), header_line, blank_lines)

        if file.has_backslash_quotes and not self._is_readable(_format_read_csv(file)):
            file.escape = "\\"
            if not self._is_readable(_format_read_csv(file)):
                file.escape = quote
        columns = {name: Column(f"cell{index}") for index, name in enumerate(file.names) if name}
        table = SqlTable(self.connection, path, options, _format_read_csv(file), columns, file)
        table.skipped_line_count = skipped_line_count + file.repeated_header_count
        table.bytes_per_row = copy_path.stat().st_size / file.line_count
        if file.has_unpaired_quotes or self._needs_cleaning(table):
            table.check_row_structure()
        return table

    def _open_json(
        self, path: Path, copy_path: Path, blocks: Iterator[list[str]], first_lines: list[str]
    ) -> SqlTable:
        preamble = list(takewhile(re.compile(r"\s*(#|//|$)").match, first_lines))
        is_array = "".join(first_lines[len(preamble) :][:1]).lstrip().startswith("[")
        file = JsonFile(copy_path=copy_path)
        file.write_copy(blocks, len(preamble))
        from_clause = (
            f"read_json_objects({quote_path(copy_path)}, hive_partitioning = false,"
            f" format = '{'array' if is_array else 'newline_delimited'}')"
        )
        table = SqlTable(self.connection, path, self.options, from_clause)
        table.skipped_line_count = sum(bool(line.strip()) for line in preamble)
        if not is_array:
            table.text_file = file
            table.bytes_per_row = copy_path.stat().st_size / file.line_count
        if self._needs_cleaning(table):
            table.check_row_structure()
        query = f"SELECT json_structure(json) AS keys FROM {from_clause} GROUP BY keys"
        for (structure,) in table.run_query(f"{query} ORDER BY count(*) DESC, keys"):
            if isinstance(structure := orjson.loads(structure), dict):
                _add_json_columns(table.columns, structure)
        if not table.columns:
            table.check_row_structure()
        return table

    def _open_parquet(self, path: Path) -> SqlTable:
        from_clause = f"read_parquet({quote_path(path)}, hive_partitioning = false)"
        table = SqlTable(self.connection, path, self.options, from_clause)
        table.run_query(f"DESCRIBE FROM {from_clause}")
        relation, metadata = self.connection.sql(f"FROM {from_clause}"), pq.read_metadata(path)
        # DuckDB renames a column whose name differs from another only in case.
        names = metadata.schema.to_arrow_schema().names
        for name, sql_name, sql_type in zip(names, relation.columns, relation.types, strict=True):
            _add_parquet_columns(table.columns, name, quote_identifier(sql_name), sql_type)
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        byte_count = sum(row_group.total_byte_size for row_group in row_groups)
        table.bytes_per_row = (byte_count + 1) / (metadata.num_rows + 1)
        if EXPORT_KEY in (entries := metadata.metadata or {}):
            export_json = entries.get(EXPORT_METADATA_KEY, "{}")
            table.export = ExportMetadata.model_validate_json(export_json)
        return table

    def _needs_cleaning(self, table: SqlTable) -> bool:
        return self.options.skip_invalid_rows and not self._is_readable(table.from_clause)

    def _is_readable(self, from_clause: str) -> bool:
        try:
            self.connection.execute(f"SELECT count(COLUMNS(*)) FROM {from_clause}").fetchall()
        except duckdb.Error:
            return False
        return True


def add_partition_columns(table: SqlTable, only_name: str | None = None) -> None:
    """Add a constant column for each directory such as action=buy/ in the table's path."""
    for part in reversed(table.path.absolute().parent.parts):
        if match := re.fullmatch(r"([^=]+)=([^=]*)", part):
            name, value = map(unquote, match.groups())
            if only_name in (None, name) and not table.find_column(name):
                table.columns[name] = Column(quote_literal("" if value == _HIVE_NULL else value))


def _has_parquet_magic(path: Path) -> bool:
    if not path.is_file():  # Reading from a pipe would consume its first bytes.
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _format_read_csv(file: CsvFile) -> str:
    types = {f"cell{index}": "VARCHAR" for index in range(len(file.names))}
    return (
        f"read_csv({quote_path(file.copy_path)}, auto_detect = false, header = false,"
        f" delim = {quote_literal(file.delimiter)}, quote = {quote_literal(file.quote)},"
        f" escape = {quote_literal(file.escape)}, columns = {types},"
        f" max_line_size = {MAX_LINE_BYTES}, hive_partitioning = false)"
    ) + " WHERE cell0 IS NOT NULL" * (len(types) == 1)  # A blank line is then a row of one NULL.


def _add_json_columns(
    columns: dict[str, Column], structure: dict[str, Any], prefix: str = "", pointer: str = ""
) -> None:
    """Merge one result of DuckDB's `json_structure` into `columns`."""
    for key, value_type in structure.items():
        name, key_pointer = prefix + key, f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}"
        # DuckDB reports an empty object as "JSON".
        is_object = isinstance(value_type, dict) or value_type == "JSON"
        column = columns.get(name, Column("", key_pointer, is_object=True, is_nested=bool(prefix)))
        columns[name] = column._replace(
            has_containers=column.has_containers or is_object or isinstance(value_type, list),
            is_object=column.is_object and (is_object or value_type == "NULL"),
        )
        if isinstance(value_type, dict):
            _add_json_columns(columns, value_type, f"{name}.", key_pointer)


def _add_parquet_columns(
    columns: dict[str, Column], name: str, sql: str, sql_type: Any, is_nested: bool = False
) -> None:
    type_id = sql_type.id
    has_containers = type_id in ("list", "array", "struct", "map")
    if type_id.startswith(("timestamp", "date")) or str(sql_type) in ("FLOAT[]", "DOUBLE[]"):
        expression = sql
    elif has_containers:
        expression = f"to_json({sql})::VARCHAR"
    elif type_id in ("float", "double"):
        expression = rf"nullif(regexp_replace({sql}::VARCHAR, '\.0$', ''), 'nan')"
    elif type_id == "decimal":
        expression = rf"regexp_replace({sql}::VARCHAR, '\.0+$', '')"
    elif type_id == "blob":
        expression = f"coalesce(try(decode({sql})), hex({sql}))"
    else:
        expression = f"{sql}::VARCHAR"
    columns[name] = Column(
        expression,
        has_containers=has_containers,
        is_object=type_id == "struct",
        is_nested=is_nested,
        max_exact_integer=_MAX_EXACT_INTEGERS.get(type_id),
    )
    for key, child_type in sql_type.children if type_id == "struct" else ():
        child_sql = f"struct_extract({sql}, {quote_literal(key)})"
        _add_parquet_columns(columns, f"{name}.{key}", child_sql, child_type, is_nested=True)
