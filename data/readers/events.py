"""Reads event files as batches of validated rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ccformer.common.errors import UserError
from ccformer.common.time_utils import DAY, get_current_time
from ccformer.data.preparation.prepared_log import ColumnKind
from ccformer.data.readers import actions as log_actions
from ccformer.data.readers.actions import ACTION_LIST_COLUMN, FileActions
from ccformer.data.readers.columns import (
    IdParser,
    get_item_column_names,
    get_user_column_names,
    parse_numbers,
)
from ccformer.data.readers.feature_kinds import infer_parsers
from ccformer.data.readers.feature_parser import FeatureParser
from ccformer.data.readers.pages import MAX_BATCH_PAGES, PageParser
from ccformer.data.readers.sql_table import TEXT, RowBatch, SqlTable, normalize_name
from ccformer.data.readers.text_files import CsvFile
from ccformer.data.readers.timestamps import TIME_COLUMN_NAMES, TimestampParser
from ccformer.data.source import LogSource, Shape
from ccformer.features.arrays import Ints
from ccformer.features.timestamps import MAX_FUTURE_MICROS, AmbiguousValueError

CONTEXT_PREFIX = "context."
"""Columns with this prefix are stored even if --context does not make them model inputs."""


class EventColumns(NamedTuple):
    """Arrow arrays, except for `times` and `action_masks`."""

    user_ids: Any
    item_ids: Any
    request_ids: Any
    values: Any
    times: Ints
    action_masks: Ints
    context: dict[str, Any]


class ColumnRoles(NamedTuple):
    user: str
    item: str
    """The list of shown items, in a log with one row per page."""
    time: str
    request: str | None
    value: str | None
    clicked: str | None
    context: dict[str, str]
    item_features: dict[str, str]

    @property
    def event_columns(self) -> list[str]:
        columns = self.user, self.item, self.time, self.request, self.value, self.clicked
        return [*filter(None, columns), *self.context.values()]


class EventFile(NamedTuple):
    table: SqlTable
    roles: ColumnRoles
    actions: FileActions
    has_pages: bool = False


class EventReader:
    """Assigns roles to the columns. `stored_table` is the store's events, to be read as well."""

    def __init__(
        self, tables: Sequence[SqlTable], stored_table: SqlTable | None, source: LogSource
    ) -> None:
        self.files = _inspect_files(tables, source)
        self.ignored_columns = [
            name
            for table, roles, actions, _ in self.files
            for used in [{*roles.event_columns, *roles.item_features.values(), *actions.columns}]
            for name, column in table.columns.items()
            if name not in used
            and not column.is_nested
            and not any(other.startswith(f"{name}.") for other in used)
        ]
        self.empty_page_count = 0
        if stored_table:
            roles = _find_roles(stored_table, LogSource(context=source.context))
            actions = log_actions.read_named_actions(stored_table, ACTION_LIST_COLUMN)
            self.files.append(EventFile(stored_table, roles, actions))
        all_actions = [file.actions for file in self.files]
        has_impressions = any(actions.has_impressions for actions in all_actions)
        self.shape: Shape = source.shape or ("impressions" if has_impressions else "actions")
        self.tasks, self.actions = (
            log_actions.choose_tasks(all_actions, source) if all_actions else ([], [])
        )
        self.time_parser = TimestampParser([(f.table, f.roles.time) for f in self.files], source)

        names = sorted({name for file in self.files for name in file.roles.context})
        requested_columns = [
            (table, {name: roles.context[name] for name in source.context if name in roles.context})
            for table, roles, *_ in self.files
        ]
        self._context_parsers = {name: FeatureParser("text", [], source) for name in names}
        self._context_parsers |= infer_parsers(requested_columns, source, "context")

    @property
    def context_kinds(self) -> dict[str, ColumnKind]:
        return {name: parser.kind for name, parser in self._context_parsers.items()}

    def iter_batches(self) -> Iterator[EventColumns]:
        for file in self.files:
            yield from self._read_file(file)

    def _read_file(self, file: EventFile) -> Iterator[EventColumns]:
        table, roles, actions, has_pages = file
        user_parser, item_parser = IdParser(table, roles.user), IdParser(table, roles.item)
        request_parser = IdParser(table, roles.request) if roles.request else None
        page_parser = PageParser(table, roles.item, roles.clicked) if has_pages else None
        columns = [*roles.event_columns, *actions.columns]
        for batch in table.iter_batches(columns, MAX_BATCH_PAGES if has_pages else None):
            nulls = pa.nulls(batch.row_count, TEXT)
            pages = page_parser.parse_pages(batch) if page_parser else None
            events = EventColumns(
                user_parser.parse_ids(batch),
                nulls if pages else item_parser.parse_ids(batch),
                request_parser.parse_request_ids(batch) if request_parser else nulls,
                parse_numbers(batch, roles.value) if roles.value else nulls.cast(pa.float64()),
                self._parse_times(batch, roles.time),
                actions.parse_masks(batch, self.actions),
                {
                    name: parser.parse_column(batch, roles.context[name])
                    if name in roles.context
                    else nulls
                    for name, parser in self._context_parsers.items()
                },
            )
            is_valid = batch.finish()
            if pages:
                indices = np.flatnonzero(is_valid[pages.page_indices])
                page_indices = pages.page_indices[indices]
                self.empty_page_count += int(is_valid.sum()) - len(np.unique(page_indices))
                events = _take_rows(events, page_indices)
                action_masks = events.action_masks * pages.is_clicked[indices]
                item_ids = pages.item_ids.take(indices)
                yield events._replace(item_ids=item_ids, action_masks=action_masks)
            else:
                yield events if is_valid.all() else _take_rows(events, np.flatnonzero(is_valid))

    def _parse_times(self, batch: RowBatch, column: str) -> Ints:
        micros = self.time_parser.parse_times(batch, column, is_required=True)
        times: Ints = micros.fill_null(0).to_numpy()
        if batch.table.export:
            return times
        # Local times read as UTC are hours ahead. Later times are outliers, which are counted.
        is_ahead = (times > get_current_time() + MAX_FUTURE_MICROS) & (
            times < get_current_time() + DAY
        )
        error = AmbiguousValueError(
            "is more than an hour in the future", "if it is a local time, give --time-zone"
        )
        batch.reject(np.flatnonzero(is_ahead), column, error)
        return times


def get_header_id_names(source: LogSource) -> list[list[str]]:
    """Return the accepted names of each column that identifies an event file's header."""
    item_names = [source.shown_column] if source.shown_column else get_item_column_names(source)
    return [get_user_column_names(source), item_names]


def _inspect_files(tables: Sequence[SqlTable], source: LogSource) -> list[EventFile]:
    if source.clicked_column and not source.shown_column:
        raise UserError("--clicked-column needs --shown-column")
    if source.shown_column and source.item_features:
        raise UserError("--item-features needs one item per row, so it excludes --shown-column")
    all_roles = [_find_roles(table, source) for table in tables]
    for table, roles in zip(tables, all_roles, strict=True):
        for name in source.context:
            if name not in roles.context:
                table.require_column([name], "--context names it")
        table.check_last_line()
    if source.shown_column:
        return [
            EventFile(table, roles, _find_page_actions(table, roles, source), has_pages=True)
            for table, roles in zip(tables, all_roles, strict=True)
        ]
    reserved = [*source.ignore, *source.item_features]
    reserved += [column for roles in all_roles for column in roles.event_columns]
    all_actions = log_actions.find_actions(tables, source, set(map(normalize_name, reserved)))
    return list(map(EventFile, tables, all_roles, all_actions))


def _find_page_actions(table: SqlTable, roles: ColumnRoles, source: LogSource) -> FileActions:
    """Return the actions on the clicked items. A row with one item id may name its action."""
    column = None
    if source.action_column:
        column = table.require_column([source.action_column], "--action-column names it")
    elif roles.clicked and roles.clicked == table.find_column(*get_item_column_names(source)):
        column = table.find_column(*log_actions.ACTION_COLUMN_NAMES)
    if column:
        actions = log_actions.read_named_actions(table, column)
    else:
        actions = FileActions([log_actions.CLICK_ACTION], constant_action=log_actions.CLICK_ACTION)
    actions.has_impressions = True
    return actions


def _find_roles(table: SqlTable, source: LogSource) -> ColumnRoles:
    def require(names: Sequence[str], role: str) -> str:
        hint = f"name it with --{role}-column"
        if isinstance(table.text_file, CsvFile):
            hint += ", or give --delimiter, or --columns for a file without a header"
        return table.require_column(names, hint)

    def find_optional(name: str) -> str | None:
        is_ignored = normalize_name(name) in map(normalize_name, source.ignore)
        return None if is_ignored else table.find_column(name)

    context = {
        name.removeprefix(CONTEXT_PREFIX): name
        for name, column in table.columns.items()
        if name.startswith(CONTEXT_PREFIX) and not column.is_nested
    }
    for name in source.context:
        if name not in context and (column := table.find_column(CONTEXT_PREFIX + name, name)):
            context[name] = column
    user_names, item_names = get_header_id_names(source)
    user, item = (
        require(user_names, "user"),
        require(item_names, "shown" if source.shown_column else "item"),
    )
    clicked = None
    if source.clicked_column:
        clicked = require([source.clicked_column], "clicked")
    elif source.shown_column:
        clicked = table.find_column(*get_item_column_names(source))
    request = source.request_column
    return ColumnRoles(
        user=user,
        item=item,
        time=require([source.time_column] if source.time_column else TIME_COLUMN_NAMES, "time"),
        request=require([request], "request") if request else find_optional("request_id"),
        value=find_optional("value") if table.find_column(ACTION_LIST_COLUMN) else None,
        clicked=clicked,
        context=context,
        item_features={
            name: table.require_column([name], "--item-features names it")
            for name in source.item_features
            if not table.export
        },
    )


def _take_rows(events: EventColumns, indices: Ints) -> EventColumns:
    context = {name: column.take(indices) for name, column in events.context.items()}
    return EventColumns._make([*(column.take(indices) for column in events[:-1]), context])
