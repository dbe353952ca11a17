"""Reads item and user features from feature files, from the store and from the log's columns."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ccformer.common.errors import UserError
from ccformer.data.preparation.prepared_log import FEATURE_PREFIX, ColumnKind
from ccformer.data.readers.columns import (
    IdParser,
    get_item_column_names,
    get_user_column_names,
    is_data_frame_index,
)
from ccformer.data.readers.events import EventReader
from ccformer.data.readers.feature_kinds import infer_parsers
from ccformer.data.readers.feature_merge import (
    STATIC_TIME,
    STORED_TIME,
    MergedFeatures,
    merge_feature_rows,
)
from ccformer.data.readers.sql import Connection, quote_identifier, quote_path
from ccformer.data.readers.sql_table import (
    TEXT,
    Rejection,
    RowBatch,
    SqlTable,
    match_pattern,
    normalize_name,
)
from ccformer.data.readers.text_files import CsvFile
from ccformer.data.readers.timestamps import TIME_COLUMN_NAMES, TimestampParser
from ccformer.data.source import LogSource

EntityName = Literal["items", "users"]

_VERSION_TIME_NAMES = (
    *("valid_from", "as_of", "effective_from", "effective_date", "snapshot_date", "snapshot_time"),
    *("updated_at", "modified_at", "changed_at", *TIME_COLUMN_NAMES, "date", "dt", "time"),
)


def get_id_column_names(source: LogSource, entity: EntityName) -> list[str]:
    if entity == "items":
        return [*get_item_column_names(source), "item_id", "id"]
    return [*get_user_column_names(source), "user_id", "id"]


class FeatureReader:
    """Merges tables by id. `stored_table` supplies the values that the others leave empty."""

    def __init__(
        self,
        entity: EntityName,
        tables: Sequence[SqlTable],
        stored_table: SqlTable | None,
        source: LogSource,
        event_reader: EventReader | None = None,
    ) -> None:
        self._tables = [*tables, stored_table] if stored_table else list(tables)
        self._stored_table, self._event_reader = stored_table, event_reader
        hint = f"give it that header, or name the column with --{entity[:-1]}-column"
        id_names = get_id_column_names(source, entity)
        self._id_columns = [table.require_column(id_names, hint) for table in self._tables]
        self._time_columns: list[str | None] = [None] * len(self._tables)
        if entity == "items":
            self._time_columns[: len(tables)] = _find_time_columns(tables, self._id_columns, source)
        timed = [(t, c) for t, c in zip(self._tables, self._time_columns, strict=True) if c]
        self._time_parser = TimestampParser(timed, source)
        self._feature_columns = list(
            map(_list_feature_columns, self._tables, self._id_columns, self._time_columns)
        )
        columns = list(zip(self._tables, self._feature_columns, strict=True))
        columns += (
            [(f.table, f.roles.item_features) for f in event_reader.files] if event_reader else []
        )
        self._parsers = infer_parsers(columns, source, entity)
        self._schema = pa.schema(
            {"id": TEXT, "time": pa.int64(), "table_index": pa.int64(), "row_index": pa.int64()}
            | {FEATURE_PREFIX + name: parser.result_type for name, parser in self._parsers.items()}
        )

    @property
    def kinds(self) -> dict[str, ColumnKind]:
        return {name: parser.kind for name, parser in self._parsers.items()}

    def read_features(self, connection: Connection, scratch_directory: Path) -> MergedFeatures:
        parts = [self._schema.empty_table()]
        for index, table in enumerate(self._tables):
            columns = self._id_columns[index], self._time_columns[index]
            parts += self._read_table(table, index, *columns, self._feature_columns[index])
        parts += self._read_log_changes(connection, scratch_directory / "item_features.parquet")
        rows = pa.concat_tables(parts, promote_options="default")
        feature_names = [FEATURE_PREFIX + name for name in self._parsers]
        merged, is_conflict = merge_feature_rows(rows, feature_names)
        if is_conflict.any():
            self._reject_conflicts(rows.filter(is_conflict))
            merged, _ = merge_feature_rows(rows.filter(~is_conflict), feature_names)
        return merged

    def _read_table(
        self,
        table: SqlTable,
        table_index: int,
        id_column: str,
        time_column: str | None,
        feature_columns: Mapping[str, str],
        event_time_parser: TimestampParser | None = None,
    ) -> Iterator[Any]:
        id_parser, time_parser = IdParser(table, id_column), event_time_parser or self._time_parser
        static_time = STORED_TIME if table is self._stored_table else STATIC_TIME
        columns = [id_column, *filter(None, [time_column]), *feature_columns.values()]
        for batch in table.iter_batches(columns):
            rows = {
                "id": id_parser.parse_ids(batch),
                "time": time_parser.parse_times(batch, time_column, is_required=True)
                if time_column
                else np.full(batch.row_count, static_time),
                "table_index": np.full(batch.row_count, table_index),
                "row_index": batch.start + np.arange(batch.row_count),
            }
            for name, column in feature_columns.items():
                cells = self._parsers[name].parse_column(batch, column)
                # A dated row is a complete record, so its empty cell replaces an earlier value.
                if time_column and not event_time_parser and cells.type == TEXT:
                    cells = cells.fill_null("")
                rows[FEATURE_PREFIX + name] = cells
            if isinstance(table.text_file, CsvFile) and not time_column:
                self._reject_totals(batch, id_column, feature_columns)
            is_valid = batch.finish()
            yield pa.table(rows) if is_valid.all() else pa.table(rows).filter(is_valid)

    def _reject_totals(
        self, batch: RowBatch, id_column: str, feature_columns: Mapping[str, str]
    ) -> None:
        """Reject a spreadsheet's totals row: one labeled "Total" that has only numbers."""
        is_total = match_pattern(batch.get_text(id_column), r"(?i)^((grand |sub)?totals?|sum):?$")
        for name, column in feature_columns.items() if is_total.any() else ():
            if self._parsers[name].kind != "number":
                is_total &= ~match_pattern(batch.get_text(column), r"\pL")
        batch.reject(
            np.flatnonzero(is_total), id_column, "labels a row of totals, and is not an id"
        )

    def _read_log_changes(self, connection: Connection, spill_path: Path) -> Iterator[Any]:
        """Yield, for each column of --item-features, the rows at which an item's value changes."""
        reader = self._event_reader
        if not (reader and (files := [f for f in reader.files if f.roles.item_features])):
            return
        names = [FEATURE_PREFIX + name for name in files[0].roles.item_features]
        schema = pa.schema([self._schema.field(name) for name in ("id", "time", *names)])
        with pq.ParquetWriter(spill_path, schema) as writer:
            for table, roles, *_ in files:
                columns = roles.item, roles.time, roles.item_features
                for rows in self._read_table(table, -1, *columns, reader.time_parser):
                    writer.write_table(rows.select(schema.names))
        for name in names:
            column = quote_identifier(name)
            changes = connection.sql(
                f"SELECT id, time, max({column}) AS value FROM {quote_path(spill_path)}"
                f" WHERE {column} IS NOT NULL GROUP BY id, time"
                " QUALIFY value IS DISTINCT FROM lag(value) OVER (PARTITION BY id ORDER BY time)"
            ).to_arrow_table()
            yield pa.table(changes.columns, ["id", "time", name]).cast(
                pa.schema([schema.field(key) for key in ("id", "time", name)])
            )

    def _reject_conflicts(self, rows: Any) -> None:
        if rows["table_index"].null_count:
            raise UserError("--item-features: the log and an item file differ at the same time")
        message = "is listed before with other features: keep one row for it"
        if any(self._time_columns):
            message += " and each time"
        for index, table in enumerate(self._tables):
            indices = rows.filter(pc.equal(rows["table_index"], index))["row_index"].to_numpy()
            if len(indices):
                table.reject_rows([Rejection(indices, self._id_columns[index], message)])


def _list_feature_columns(
    table: SqlTable, id_column: str, time_column: str | None
) -> dict[str, str]:
    """Map feature names to column names. An object contributes its keys, as a.b."""
    ignored_keys = set(map(normalize_name, table.options.ignore))
    features = {}
    for column, properties in table.columns.items():
        # An export prefixes a feature that has the name of the id column.
        name = id_column if column == FEATURE_PREFIX + id_column else column
        keys = {normalize_name(name), normalize_name(name.partition(".")[0])}
        is_excluded = keys & ignored_keys or is_data_frame_index(column) or properties.is_object
        if not is_excluded and column not in (id_column, time_column, ""):
            features[name] = column
    return features


def _find_time_columns(
    tables: Sequence[SqlTable], id_columns: Sequence[str], source: LogSource
) -> list[str | None]:
    """A column dates the rows if --item-time-column names it, or if an id has several times."""
    if name := source.item_time_column:
        columns = [table.find_column(name) for table in tables]
        if tables and not any(columns):
            tables[0].require_column([name], "--item-time-column names it")
        return columns
    ignored_keys = set(map(normalize_name, source.ignore))
    for name in _VERSION_TIME_NAMES:
        columns = [table.find_column(name) for table in tables]
        if any(columns) and normalize_name(name) not in ignored_keys:
            rows = " UNION ALL ".join(
                f"SELECT c0::VARCHAR, c1::VARCHAR FROM ({table.format_select([id_column, column])})"
                for table, id_column, column in zip(tables, id_columns, columns, strict=True)
                if column
            )
            query = f"SELECT 1 FROM ({rows}) t(id, time) GROUP BY id HAVING min(time) < max(time)"
            if tables[0].run_query(f"{query} LIMIT 1"):
                return columns
    return [None] * len(tables)
