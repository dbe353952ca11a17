"""One item feature as flat arrays, so that a kernel can test a condition on many items."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccformer.common.time_utils import SECOND
from ccformer.features.arrays import Array, Bools, Ints
from ccformer.features.ids import hash_id
from ccformer.features.jit import BOOL, compile_kernel, declare_input, declare_output, inline_kernel
from ccformer.features.values import format_value, parse_date, parse_list, parse_number
from ccformer.service.models.hash_table import MISSING, RowNumbers, reserve_rows

Numbers = NDArray[np.float64]

_BOOLEANS = {"true": 1.0, "false": 0.0}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class ValueSet(NamedTuple):
    """The values that have one of `hashes` or `numbers` (both sorted), or lie in a closed range."""

    hashes: Ints = np.empty(0, np.int64)
    numbers: Numbers = np.empty(0, np.float64)
    low: float = math.inf
    high: float = -math.inf


class FeatureColumn:
    """A sparse-row layout: a scalar has one member, a list several, and a missing value none.

    A member is the hash of its text and its number (NaN if it has none), 16 bytes in all, so the
    size does not depend on the length of a text. Updates append, and garbage is compacted.
    """

    def __init__(self) -> None:
        self.member_count = 0
        """The number of members, without garbage."""
        self._starts = np.zeros(0, np.int32)
        self._lengths = np.zeros(0, np.int32)
        self._hashes = np.zeros(0, np.int64)
        self._numbers = np.zeros(0, np.float64)
        self._end = 0

    @property
    def nbytes(self) -> int:
        arrays = self._starts, self._lengths, self._hashes, self._numbers
        return sum(array.nbytes for array in arrays)

    def set_values(self, rows: RowNumbers, values: Sequence[object]) -> None:
        """Replace the values of distinct `rows`. None is a missing value."""
        row_count = int(rows.max(initial=-1)) + 1
        self._starts = reserve_rows(self._starts, row_count)
        self._lengths = reserve_rows(self._lengths, row_count)
        parsed = {text: _list_members(text) for text in {v for v in values if isinstance(v, str)}}
        member_lists = [parsed[v] if isinstance(v, str) else _list_members(v) for v in values]
        lengths = np.array([len(members) for members in member_lists], np.int32)
        texts = [text for members in member_lists for text in members]
        encoded = {text: (hash_id(text), to_comparable_number(text)) for text in set(texts)}
        added = slice(self._end, self._end + len(texts))
        self._hashes = reserve_rows(self._hashes, added.stop)
        self._numbers = reserve_rows(self._numbers, added.stop)
        self.member_count += len(texts) - int(self._lengths[rows].sum())
        self._hashes[added] = [encoded[text][0] for text in texts]
        self._numbers[added] = [encoded[text][1] for text in texts]
        self._starts[rows], self._lengths[rows] = added.start + lengths.cumsum() - lengths, lengths
        self._end = added.stop
        if self._end > 1.5 * self.member_count + 1024:
            self._compact()

    def filter_rows(
        self, rows: RowNumbers, values: ValueSet, is_negated: bool, is_eligible: Bools
    ) -> None:
        """Clear `is_eligible` for rows with no member in `values` or, if `is_negated`, with one."""
        if len(rows) != len(is_eligible):  # The kernel does not check bounds.
            raise ValueError(f"{len(rows)} rows do not match {len(is_eligible)} of is_eligible")
        members = self._starts, self._lengths, self._hashes, self._numbers
        bounds = np.array((values.low, values.high))
        _filter_rows(rows, *members, values.hashes, values.numbers, bounds, is_negated, is_eligible)

    def list_hashes(self, rows: RowNumbers) -> list[list[int]]:
        """Return the text hashes of each row's members."""
        positions, members = self._find_members(rows)
        hashes: list[list[int]] = [[] for _ in range(len(rows))]
        for position, value in zip(positions.tolist(), self._hashes[members].tolist(), strict=True):
            hashes[position].append(value)
        return hashes

    def _find_members(self, rows: RowNumbers) -> tuple[Ints, Ints]:
        """Return, for each member of `rows`, its row's position in `rows` and its own index."""
        positions = np.flatnonzero((rows != MISSING) & (rows < len(self._starts)))
        rows = rows[positions]
        lengths = self._lengths[rows]
        offsets = (self._starts[rows] - lengths.cumsum() + lengths).repeat(lengths)
        return positions.repeat(lengths), offsets + np.arange(len(offsets))

    def _compact(self) -> None:
        members = self._find_members(np.arange(len(self._starts), dtype=np.int32))[1]
        self._hashes, self._numbers = self._hashes[members], self._numbers[members]
        self._starts = self._lengths.cumsum(dtype=np.int32) - self._lengths
        self._end = len(members)


def to_comparable_number(text: str) -> float:
    """Return a number as itself, a boolean as 0 or 1, a date as epoch seconds, or else NaN."""
    with suppress(ValueError):
        if _ISO_DATE.match(text) and (microseconds := parse_date(text)) is not None:
            return microseconds / SECOND
        if (number := parse_number(text)) is not None:
            return number
    return _BOOLEANS.get(text.lower(), math.nan)


def _list_members(value: object) -> list[str]:
    """A text may be a list as a file spelled it, so it stands for itself and for its members."""
    if value is None or value == "":
        return []
    if isinstance(value, list):
        return list(dict.fromkeys(map(format_value, value)))
    if not isinstance(value, str):
        return [format_value(value)]
    with suppress(ValueError):
        return list(dict.fromkeys((value, *parse_list(value))))
    return [value]


@inline_kernel
def _contains(sorted_values: Array, value: float) -> bool:
    start, count = 0, len(sorted_values)
    while count > 1:
        half = count >> 1
        start += half if sorted_values[start + half] <= value else 0
        count -= half
    return bool(count and sorted_values[start] == value)


@compile_kernel(
    *[declare_input(np.int32)] * 3,
    *[declare_input(np.int64), declare_input(np.float64)] * 2,
    declare_input(np.float64),
    BOOL,
    declare_output(np.bool_),
)
def _filter_rows(
    rows: RowNumbers,
    starts: RowNumbers,
    lengths: RowNumbers,
    hashes: Ints,
    numbers: Numbers,
    accepted_hashes: Ints,
    accepted_numbers: Numbers,
    bounds: Numbers,
    is_negated: bool,
    is_eligible: Bools,
) -> None:
    # Only the arrays that the value set needs are read, since each read may miss the cache.
    reads_hashes = len(accepted_hashes) > 0
    reads_numbers = len(accepted_numbers) > 0 or bounds[0] <= bounds[1]
    for index in range(len(rows)):
        row, is_match = rows[index], False
        if 0 <= row < len(starts):
            for member in range(starts[row], starts[row] + lengths[row]):
                if reads_hashes:
                    is_match |= _contains(accepted_hashes, hashes[member])
                if reads_numbers:
                    number = numbers[member]
                    is_match |= (bounds[0] <= number) & (number <= bounds[1])
                    is_match |= _contains(accepted_numbers, number)
        is_eligible[index] &= is_match != is_negated
