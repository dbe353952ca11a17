"""Which items a request may return: `filter`, `exclude`, and deletions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ccformer.common.errors import UserError
from ccformer.features.arrays import Bools, Ints
from ccformer.features.ids import hash_ids
from ccformer.features.values import format_value
from ccformer.service.models.hash_table import MISSING, HashIndex, RowNumbers
from ccformer.service.ranking.feature_column import FeatureColumn, ValueSet, to_comparable_number
from ccformer.service.ranking.item_catalog import CatalogView

_MAX_EXACT_INTEGER = 2**53


class _Clause(NamedTuple):
    column: FeatureColumn
    values: ValueSet
    is_negated: bool


class ItemFilter:
    """An item is eligible if it meets every condition and is not excluded."""

    def __init__(
        self,
        conditions: Mapping[str, Any],
        excluded_items: Ints,
        catalog: CatalogView | None,
        exclude_deleted: bool,
    ) -> None:
        """`catalog` may be None only with no `conditions` and without `exclude_deleted`."""
        self._excluded_items = HashIndex()
        self._excluded_items.add_keys(excluded_items)
        self._catalog, self._exclude_deleted = catalog, exclude_deleted
        self._clauses = [
            _Clause(catalog.columns[name], values, is_negated)
            for name, condition in conditions.items()
            for values, is_negated in _compile_condition(name, condition)
            if catalog
        ]

    @property
    def has_conditions(self) -> bool:
        return bool(self._clauses)

    @property
    def requires_features(self) -> bool:
        """Whether an item with no features is ineligible."""
        return not all(clause.is_negated for clause in self._clauses)

    def is_eligible(self, item_hashes: Ints) -> Bools:
        is_eligible: Bools = self._excluded_items.find_rows(item_hashes) == MISSING
        if self._catalog:
            table = self._catalog.table
            with table.lock:
                self.filter_rows(table.index.find_rows(item_hashes), is_eligible)
        return is_eligible

    def filter_rows(self, rows: RowNumbers, is_eligible: Bools) -> None:
        """Clear `is_eligible` for catalog rows that fail a condition. Hold the table's lock."""
        if self._exclude_deleted and self._catalog:
            is_eligible &= ~self._catalog.table.mark_deleted(rows)
        for column, values, is_negated in self._clauses:
            column.filter_rows(rows, values, is_negated, is_eligible)


def _compile_condition(name: str, condition: Any) -> Iterator[tuple[ValueSet, bool]]:
    """Yield each value set of a `Condition` or scalar, and whether it is negated."""
    operands: dict[str, Any] = condition if isinstance(condition, dict) else {"in": [condition]}
    for key in operands.keys() & {"in", "not_in"}:
        yield _compile_membership(operands[key]), key == "not_in"
    if bounds := {key: operands[key] for key in operands.keys() - {"in", "not_in"}}:
        yield _compile_range(name, bounds), False


def _compile_membership(operands: Sequence[str | float]) -> ValueSet:
    """Text matches text exactly. A number or a boolean matches any spelling of itself."""
    texts, numbers = [], []
    for operand in operands:
        if isinstance(operand, str) or abs(operand) >= _MAX_EXACT_INTEGER:
            texts.append(format_value(operand))
        else:
            numbers.append(float(operand))
    return ValueSet(np.sort(hash_ids(texts)), np.array(sorted(numbers), np.float64))


def _compile_range(name: str, bounds: Mapping[str, str | float]) -> ValueSet:
    low, high = -math.inf, math.inf
    for key, operand in bounds.items():
        bound = to_comparable_number(format_value(operand))
        if math.isnan(bound):
            raise UserError("A bound is a number or an ISO 8601 time", f"filter.{name}.{key}")
        if key in ("gt", "gte"):
            low = max(low, math.nextafter(bound, math.inf) if key == "gt" else bound)
        else:
            high = min(high, math.nextafter(bound, -math.inf) if key == "lt" else bound)
    return ValueSet(low=low, high=high)
