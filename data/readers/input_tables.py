"""Opens all the files of a `LogSource`, and accounts for them afterward."""

from collections.abc import Sequence
from pathlib import Path

import orjson

from ccformer.common.errors import UserError
from ccformer.common.files import stage_file
from ccformer.data.preparation.prepared_log import ReadReport
from ccformer.data.readers.events import CONTEXT_PREFIX, get_header_id_names
from ccformer.data.readers.feature_kinds import parse_kind_overrides
from ccformer.data.readers.features import get_id_column_names
from ccformer.data.readers.files import list_files
from ccformer.data.readers.formats import TableOpener, add_partition_columns
from ccformer.data.readers.sql_table import SqlTable, normalize_name


class InputTables:
    """`tables` and `stored_tables` have the keys "events", "items" and "users"."""

    def __init__(self, opener: TableOpener, stored_paths: dict[str, Path]) -> None:
        self._source = source = opener.options
        self._skipped_files: dict[str, str] = {}
        self.tables = {
            "events": self._open_tables(
                opener, "events", get_header_id_names(source), source.columns
            ),
            "items": self._open_tables(
                opener, "items", [get_id_column_names(source, "items")], source.item_file_columns
            ),
            "users": self._open_tables(opener, "users", [get_id_column_names(source, "users")], ()),
        }
        self.stored_tables = {name: opener.open_table(path) for name, path in stored_paths.items()}
        for table in self.tables["events"]:
            add_partition_columns(table)
        for table in self.tables["items"] if source.item_time_column else ():
            add_partition_columns(table, source.item_time_column)
        self._check_option_columns()

    def finish_report(self) -> ReadReport:
        """Write the skipped rows to --invalid-rows-file, and return the counts."""
        all_tables = [table for tables in self.tables.values() for table in tables]
        stored_events = self.stored_tables.get("events")
        report = ReadReport(
            file_count=len(all_tables),
            skipped_files=self._skipped_files,
            skipped_line_count=sum(table.skipped_line_count for table in all_tables),
            stored_row_count=stored_events.row_count if stored_events else 0,
        )
        for name, tables in self.tables.items():
            if tables:
                row_count = sum(table.row_count + len(table.malformed_rows) for table in tables)
                report.row_counts[name] = row_count
                report.invalid_row_counts[name] = sum(t.count_invalid_rows() for t in tables)
                if report.invalid_row_counts[name] == row_count > 0:
                    raise UserError(f"every row is invalid. {_format_first_error(tables)}")
        if any(report.invalid_row_counts.values()):
            self._write_invalid_rows(all_tables)
            report.invalid_rows_file = str(self._source.invalid_rows_file)
        return report

    def _open_tables(
        self,
        opener: TableOpener,
        name: str,
        id_names: Sequence[Sequence[str]],
        column_names: Sequence[str],
    ) -> list[SqlTable]:
        paths, tables = list_files(self._source.paths_by_table[name], self._skipped_files), []
        for path in paths:
            if path.resolve() == self._source.invalid_rows_file.resolve():
                raise UserError(f"{path} is the --invalid-rows-file, so it cannot be an input")
            if table := opener.open_table(path, id_names, column_names):
                tables.append(table)
            else:
                self._skipped_files[str(path)] = "empty"
        if paths and not tables:
            raise UserError(f"{paths[0]} is empty")
        return tables

    def _check_option_columns(self) -> None:
        """A misspelled --ignore would admit a column that leaks the label."""
        source = self._source
        parse_kind_overrides(source.kinds)
        tables = [table for tables in self.tables.values() for table in tables]
        keys = {
            normalize_name(name)
            for table in (*tables, *filter(None, self.stored_tables.values()))
            for column in table.columns
            for name in (column, column.removeprefix(CONTEXT_PREFIX))
        }
        for option, entries in {"ignore": source.ignore, "kinds": source.kinds}.items():
            for entry in entries:
                name = entry.rsplit("=", 1)[0] if option == "kinds" else entry
                if normalize_name(name) not in keys and entry not in source.inherited_options:
                    raise UserError(f"--{option}: none of the files has a column {name!r}")

    def _write_invalid_rows(self, tables: Sequence[SqlTable]) -> None:
        with stage_file(self._source.invalid_rows_file) as path, path.open("wb") as file:
            for table in tables:
                for row in table.iter_invalid_rows():
                    file.write(orjson.dumps({"file": str(table.path), **row}) + b"\n")


def _format_first_error(tables: Sequence[SqlTable]) -> str:
    table = next(table for table in tables if table.count_invalid_rows())
    if table.rejections:
        return table.format_rejection(table.rejections)
    return (
        f"{table.path}, line {table.malformed_rows[0].line_number}{table.malformed_rows[0].error}"
    )
