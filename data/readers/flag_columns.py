"""Finds the 0/1 columns of a log, from the value counts of its columns."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow.compute as pc

from ccformer.common.errors import UserError
from ccformer.data.readers.action_names import is_engagement, is_non_engagement
from ccformer.data.readers.sql_table import SqlTable, normalize_name
from ccformer.features import values

MAX_FLAG_VALUES = 1000
"""A column with more distinct values is not a 0/1 column."""

ValueCounts = Counter[str | None]


@dataclass
class FlagCounts:
    zeros: int = 0
    ones: int = 0
    missing: int = 0
    others: int = 0
    numbers: int = 0
    """The `others` that are numbers."""

    def add_counts(self, counts: ValueCounts) -> "FlagCounts":
        for cell, count in counts.items():
            try:
                flag = values.parse_flag(cell)
            except ValueError:
                self.others += count
                with suppress(ValueError):
                    self.numbers += count * (values.parse_number(cell, ",") is not None)
            else:
                self.zeros += count * (flag is False)
                self.ones += count * (flag is True)
                self.missing += count * (flag is None)
        return self

    @property
    def is_flag(self) -> bool:
        """A few invalid words do not hide a 0/1 column: its rows are rejected when read."""
        flag_count = self.zeros + self.ones
        return flag_count > 0 and not self.numbers and self.others <= 1 + flag_count / 4


def count_values(table: SqlTable, limits: dict[str, int]) -> dict[str, ValueCounts]:
    """Count each column's values until it exceeds its limit of distinct values."""
    counts = {column: ValueCounts() for column in limits}
    for batch in table.iter_batches(limits) if limits else ():
        for column, limit in limits.items():
            if len(counts[column]) <= limit:
                cells, totals = pc.value_counts(batch.get_text(column))[: limit + 1].flatten()
                counts[column].update(dict(zip(cells.to_pylist(), totals.to_pylist(), strict=True)))
    return counts


def select_flags(
    profiles: Iterable[dict[str, ValueCounts]], task_keys: set[str], stored_keys: set[str]
) -> dict[str, FlagCounts]:
    """Return the 0/1 columns by action name.

    Without --tasks, a column with a few other numbers counts too, as does a column of mostly zeros
    if there is no other. Reading then rejects its rows, which is safer than ignoring a label.
    """
    names: dict[str, str] = {}
    totals: dict[str, FlagCounts] = {}
    for profile in profiles:
        for column, counts in profile.items():
            key = normalize_name(column)
            if len(counts) <= MAX_FLAG_VALUES or key in task_keys:
                names.setdefault(
                    key, column.lower() if column.isupper() or column.istitle() else column
                )
                totals.setdefault(key, FlagCounts()).add_counts(counts)
    certain, probable = {}, {}
    for key, total in totals.items():
        is_constant = not (total.zeros or total.missing)
        is_known = key in task_keys | stored_keys or is_engagement(key) or is_non_engagement(key)
        if is_constant and not is_known:  # Such as a quantity that is always 1.
            continue
        has_outliers = not task_keys and 0 < total.others < min(total.zeros, total.ones) / 50
        if key in task_keys or has_outliers or total.is_flag:
            certain[names[key]] = total
        elif total.others < total.zeros / 2 and not task_keys:
            probable[names[key]] = total
    labels = {name: total for name, total in probable.items() if is_engagement(name)}
    return certain if any(map(is_engagement, certain)) else certain | labels or probable


def check_default_task(flags: Sequence[str], stored_keys: set[str]) -> None:
    if not any(is_engagement(name) or normalize_name(name) in stored_keys for name in flags):
        raise UserError(
            f"no 0/1 column is named like an engagement: choose --tasks from {', '.join(flags)};"
            f" or, if every row is an action, give --ignore {','.join(flags)}"
        )
