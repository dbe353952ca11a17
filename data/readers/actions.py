"""Determines a log's actions, and from them its shape and its tasks."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from unicodedata import normalize

import numpy as np
import orjson
import pyarrow as pa

from ccformer.common.errors import UserError
from ccformer.data.readers.action_names import is_engagement, is_non_engagement
from ccformer.data.readers.columns import is_data_frame_index
from ccformer.data.readers.conditions import Condition, check_compatible
from ccformer.data.readers.flag_columns import (
    MAX_FLAG_VALUES,
    FlagCounts,
    ValueCounts,
    check_default_task,
    count_values,
    select_flags,
)
from ccformer.data.readers.sql_table import RowBatch, SqlTable, normalize_name, to_mask
from ccformer.data.source import LogSource
from ccformer.features import values
from ccformer.features.arrays import Ints
from ccformer.features.events import MAX_ACTIONS

DEFAULT_ACTION = "interaction"
"""The action of a log that names none."""
CLICK_ACTION = "click"
ACTION_LIST_COLUMN = "actions"
"""Lists each row's actions, as the API does. An empty list is an impression."""
ACTION_COLUMN_NAMES = (ACTION_LIST_COLUMN, "action", "event_type")

_WEAK_ACTION_COLUMN_NAMES = ("event", "event_name", "action_type", "behavior", "behavior_type")
"""These count only if their values look like actions."""
_MAX_ACTION_VALUES = 100_000
_MAX_IMPRESSION_FRACTION = 0.05
"""Posted impressions up to this fraction do not change the shape of an exported action log."""


@dataclass
class FileActions:
    """Where the actions of one file are."""

    names: list[str] = field(default_factory=list)
    name_column: str | None = None
    flag_columns: dict[str, str] = field(default_factory=dict)
    conditions: dict[Condition, str] = field(default_factory=dict)
    constant_action: str | None = None
    has_impressions: bool = False
    misspellings: dict[str, str] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        columns = self.name_column, *self.flag_columns.values(), *self.conditions.values()
        return list(filter(None, columns))

    def parse_masks(self, batch: RowBatch, all_names: Sequence[str]) -> Ints:
        """Return each row's action mask, in which bit i stands for `all_names[i]`."""
        bits = {name: 1 << index for index, name in enumerate(all_names)}
        masks = np.full(batch.row_count, bits.get(self.constant_action or "", 0), np.int64)
        if self.name_column:
            name_column = self.name_column

            def parse_mask(cell: str | None) -> int:
                names = _parse_names(batch.table, name_column, cell)
                for name in filter(self.misspellings.__contains__, names):
                    raise ValueError(f"is spelled {self.misspellings[name]!r} on other rows")
                return sum(bits[name] for name in set(names))

            cells = batch.get_text(name_column)
            parsed = batch.parse_cells(name_column, cells, parse_mask, pa.int64())
            masks |= parsed.fill_null(0).to_numpy()
        for name, column in self.flag_columns.items():
            hint = (
                f'correct it, --ignore the column, or give a condition: --tasks "{name}={column}>0"'
            )
            cells = batch.get_text(column)
            flags = batch.parse_cells(column, cells, values.parse_flag, pa.bool_(), hint=hint)
            masks |= to_mask(flags) * bits[name]
        for condition, column in self.conditions.items():
            masks |= condition.evaluate_rows(batch, column) * bits[condition.name]
        return masks


def find_actions(
    tables: Sequence[SqlTable], source: LogSource, reserved_keys: set[str]
) -> list[FileActions]:
    """`reserved_keys` has the normalized names of the columns that cannot be actions."""
    conditions = _select_conditions(tables, source, reserved_keys)
    condition_keys = {normalize_name(condition.name) for condition in conditions}
    operand_keys = {normalize_name(condition.column) for condition in conditions}
    task_keys = set(map(normalize_name, source.tasks)) - condition_keys
    stored_keys = set(map(normalize_name, source.stored_actions))
    for option, names in {"context": source.context, "item-features": source.item_features}.items():
        for name in names:
            if normalize_name(name) in task_keys | operand_keys:
                raise UserError(f"--{option}: a task uses {name!r}, so it would leak the label")
    # A condition's column is also an action, if it is a task or the store has it as one.
    excluded_keys = reserved_keys | condition_keys | (operand_keys - task_keys - stored_keys)

    profiles = [_profile_table(table, source, excluded_keys, task_keys) for table in tables]
    flag_profiles = [counts for name_column, counts in profiles if not name_column]
    flags = select_flags(flag_profiles, task_keys, stored_keys)
    if flags and not (source.tasks or conditions):
        check_default_task(list(flags), stored_keys)
    all_actions = []
    for table, (name_column, counts) in zip(tables, profiles, strict=True):
        if name_column:
            actions = read_named_actions(table, name_column, counts.get(name_column))
        elif flags or conditions:
            hint = "the other files have it. Add it, or use --ignore"
            columns = {name: table.require_column([name], hint) for name in flags}
            has_negatives = any(total.zeros + total.missing for total in flags.values())
            actions = FileActions(list(flags), None, columns)
            actions.has_impressions = has_negatives or bool(conditions)
        else:
            actions = FileActions([DEFAULT_ACTION], constant_action=DEFAULT_ACTION)
        for condition in conditions:
            if not (table.export and condition.name in table.export.conditions):
                hint = f"the task {condition.name!r} needs it"
                actions.conditions[condition] = table.require_column([condition.column], hint)
                actions.names.append(condition.name)
        all_actions.append(actions)
    _mark_misspellings(tables, all_actions)
    return all_actions


def read_named_actions(
    table: SqlTable, column: str, counts: ValueCounts | None = None
) -> FileActions:
    """Return the actions of a file that has their names in one column, most frequent first."""
    if counts is None:
        counts = count_values(table, {column: _MAX_ACTION_VALUES})[column]
    name_counts, impression_count = Counter[str](), 0
    for cell, count in counts.items():
        with suppress(ValueError):  # The row is rejected when it is read.
            names = _parse_names(table, column, cell)
            name_counts.update(dict.fromkeys(names, count))
            impression_count += 0 if names else count
    names = sorted(name_counts, key=lambda name: (-name_counts[name], name))
    has_impressions = impression_count > 0
    if export := table.export:
        names = list(dict.fromkeys([*filter(name_counts.__contains__, export.actions), *names]))
        if export.shape == "actions":
            has_impressions = impression_count > _MAX_IMPRESSION_FRACTION * counts.total()
        has_impressions |= export.shape == "impressions"
    return FileActions(names, column, has_impressions=has_impressions)


def choose_tasks(
    all_actions: Sequence[FileActions], source: LogSource
) -> tuple[list[str], list[str]]:
    """Return the tasks, and all actions with the tasks first."""
    names = list(dict.fromkeys(name for actions in all_actions for name in actions.names))
    if len(names) > MAX_ACTIONS:
        raise UserError(
            f"the log has more than {MAX_ACTIONS} actions ({', '.join(names[:5])}, ...):"
            " exclude columns with --ignore"
        )
    spellings = {normalize_name(name): name for name in names} | {name: name for name in names}
    tasks = []
    for task in source.tasks:
        name = condition.name if (condition := Condition.parse(task)) else task
        if spelling := spellings.get(name) or spellings.get(normalize_name(name)):
            tasks.append(spelling)
        elif source.requires_all_tasks:
            raise UserError(f"--tasks: the log has no action {name!r}, only {', '.join(names)}")
    if not tasks:  # The first task is the default score.
        flags = {name for actions in all_actions for name in actions.flag_columns}
        tasks = sorted(
            names, key=lambda n: (is_non_engagement(n), n in flags and not is_engagement(n))
        )
    tasks = list(dict.fromkeys(tasks))
    return tasks, tasks + sorted(set(names) - set(tasks))


def _select_conditions(
    tables: Sequence[SqlTable], source: LogSource, reserved_keys: set[str]
) -> list[Condition]:
    """Return those of --tasks, and those of the store for which the files have only the column."""
    requested = Condition.parse_all(source.tasks)
    if len({condition.name for condition in requested}) < len(set(requested)):
        raise UserError("--tasks: two conditions have the same name")
    exported = [c for table in tables if table.export for c in table.export.conditions.values()]
    check_compatible([*Condition.parse_all(exported), *requested], ())

    def is_applicable(condition: Condition, table: SqlTable) -> bool:
        column = table.find_column(condition.column)
        is_available = column is not None and normalize_name(column) not in reserved_keys
        return is_available and table.find_column(condition.name) in (None, column)

    stored = Condition.parse_all(source.stored_conditions)
    return requested + [c for c in stored if all(is_applicable(c, table) for table in tables)]


def _profile_table(
    table: SqlTable, source: LogSource, excluded_keys: set[str], task_keys: set[str]
) -> tuple[str | None, dict[str, ValueCounts]]:
    """Return the column of action names, if any, and the value counts of the candidate columns."""
    if source.action_column:
        return table.require_column([source.action_column], "--action-column names it"), {}
    ignored_keys = set(map(normalize_name, (*source.ignore, *source.context)))
    names = [name for name in ACTION_COLUMN_NAMES if normalize_name(name) not in ignored_keys]
    weak_names = [n for n in _WEAK_ACTION_COLUMN_NAMES if normalize_name(n) not in excluded_keys]
    name_column = table.find_column(*names)
    if name_column and _is_list_column(name_column):
        return name_column, {}
    is_weak = not name_column
    name_column = name_column or table.find_column(*weak_names)

    def is_label(name: str) -> bool:
        return is_engagement(name) or normalize_name(name) in task_keys

    limits = {
        name: MAX_FLAG_VALUES
        for name, column in table.columns.items()
        if normalize_name(name) not in excluded_keys
        and (is_weak or is_label(name))
        and not is_data_frame_index(name)
        and (normalize_name(name) in task_keys or not (column.is_nested or column.has_containers))
    }
    counts = count_values(table, limits | ({name_column: MAX_FLAG_VALUES} if name_column else {}))
    if not name_column:
        return None, counts
    labels = [
        name
        for name in limits
        if name != name_column and is_label(name) and FlagCounts().add_counts(counts[name]).is_flag
    ]
    cells = list(filter(None, counts[name_column]))
    has_actions = any(map(is_label, cells))
    if not (labels and has_actions):
        return name_column if has_actions or not (labels or is_weak) else None, counts
    expected_keys = task_keys or set(map(normalize_name, source.stored_actions))
    if expected_keys.intersection(map(normalize_name, labels)) or is_weak:
        return None, counts
    if expected_keys.intersection(map(normalize_name, cells)):
        return name_column, counts
    raise UserError(
        f"{table.path}: both the column {name_column} and the 0/1 column {labels[0]} could give the"
        f" actions: choose --tasks from {', '.join([*labels, *cells[:10]])}"
    )


def _is_list_column(column: str) -> bool:
    return normalize_name(column) == ACTION_LIST_COLUMN


def _parse_names(table: SqlTable, column: str, cell: str | None) -> list[str]:
    if _is_list_column(column) or table.columns[column].has_containers:
        if table.export and cell:
            return list(orjson.loads(cell))
        names = values.parse_list(cell, "|" if "|" in (cell or "") else ",")
    elif cell is None or cell in values.NULL_MARKERS:
        raise ValueError("is not the name of an action")
    else:
        names = [cell]
    if any(values.LIST_SEPARATOR in name for name in names):
        raise ValueError(f"contains '|': name a column of lists {ACTION_LIST_COLUMN!r}")
    return names


def _mark_misspellings(tables: Sequence[SqlTable], all_actions: Sequence[FileActions]) -> None:
    """Names are stored as written, because API calls must match them: "View" is not "view"."""
    spellings: dict[str, str] = {}
    for table, actions in zip(tables, all_actions, strict=True):
        for name in actions.names:
            printable = "".join(filter(str.isprintable, normalize("NFKC", name)))
            first = spellings.setdefault(normalize_name(printable), name)
            if name != first and actions.name_column and not table.export:
                actions.misspellings[name] = first
        actions.names = [name for name in actions.names if name not in actions.misspellings]
