"""Tasks that are conditions on a column, such as "liked=rating>=4"."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Self

import pyarrow.compute as pc

from ccformer.common.errors import UserError
from ccformer.data.readers.columns import parse_numbers
from ccformer.data.readers.sql_table import RowBatch, normalize_name, to_mask
from ccformer.features.arrays import Bools
from ccformer.features.values import parse_number

_CONDITION = re.compile(r"([^=<>!]+)=([^=<>!]+)(>=|<=|!=|==|=|>|<)([^=<>]+)")
_ARROW_FUNCTIONS = {
    "=": "equal",
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}


class Condition(NamedTuple):
    name: str
    column: str
    operator: str
    value: str

    @classmethod
    def parse(cls, task: str) -> Self | None:
        """Return None for a plain action name."""
        if match := _CONDITION.fullmatch(task):
            condition = cls(*(part.strip() for part in match.groups()))
            if isinstance(condition.operand, str) and condition.operator not in ("=", "==", "!="):
                raise UserError(
                    f"--tasks: {condition.operator} needs a number, not {condition.value!r}"
                )
            return condition
        if re.search("[=<>]", task):
            raise UserError(f'--tasks: write {task!r} as NAME=CONDITION, like "liked=rating>=4"')
        return None

    @classmethod
    def parse_all(cls, tasks: Iterable[str]) -> list[Self]:
        return list(filter(None, map(cls.parse, tasks)))

    def __str__(self) -> str:
        return f"{self.name}={self.column}{self.operator}{self.value}"

    @property
    def operand(self) -> float | str:
        with suppress(ValueError):
            if (number := parse_number(self.value)) is not None:
                return number
        return self.value.strip("'\"").lower()

    def is_equivalent(self, other: "Condition") -> bool:
        first, second = (
            (normalize_name(each.column), _ARROW_FUNCTIONS[each.operator], each.operand)
            for each in (self, other)
        )
        return first == second

    def evaluate_rows(self, batch: RowBatch, column: str) -> Bools:
        """The condition is false for a missing value."""
        if isinstance(self.operand, str):
            cells = pc.utf8_lower(batch.get_text(column))
        else:
            cells = parse_numbers(batch, column)
        return to_mask(pc.call_function(_ARROW_FUNCTIONS[self.operator], [cells, self.operand]))


def check_compatible(conditions: Iterable[Condition], existing: Iterable[Condition]) -> None:
    """Raise if an action name would stand for two different conditions."""
    by_name = {condition.name: condition for condition in existing}
    for condition in conditions:
        if not condition.is_equivalent(other := by_name.setdefault(condition.name, condition)):
            raise UserError(
                f"the stored events have {other}, and would be mixed with {condition}: give the"
                " task a new name, or use another --home"
            )
