"""Infers the kind of each feature column from its name and values."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, cast, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ccformer.common.errors import UserError
from ccformer.data.preparation.prepared_log import ColumnKind
from ccformer.data.readers.feature_parser import FeatureParser
from ccformer.data.readers.sql_table import (
    TEXT,
    RowBatch,
    SqlTable,
    match_pattern,
    normalize_name,
    to_mask,
)
from ccformer.data.source import LogSource
from ccformer.features.timestamps import COMPACT_DATE_PATTERN, DAY_MONTH_PATTERN
from ccformer.features.values import MISSING_MARKERS, parse_vector

FeatureGroupName = Literal["items", "users", "context"]

MAX_CODE_VALUES = 32
"""An integer column with at most this many distinct values is a category."""

_MIN_VECTOR_LENGTH = 4
_VECTOR_SAMPLE_SIZE = 100
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_PROSE_NAME = re.compile(r"(^|_)(title|description|caption|headline|abstract|summary)$|^name$")
_URL_NAME = re.compile(r"(^|_)url$")
_CODE_NAME = re.compile(r"(^|_)(id|code|zip|category|sku)$")
_TIME_NAME = re.compile(r"(^|_)(timestamp|date|time|at|ts|dt)$")
_DATE_NAME = re.compile(
    r"(^|_)date(_|$)|(^|_)(at|on|dt|day|since|released?|published|created|updated|modified|added"
    r"|listed|launched|uploaded|joined|registered|expires|born|birthday|dob)$"
)
_PATTERNS = {
    # Includes text that was meant as a number, such as 1,200 or $5.
    "numeric": (
        r"^[$€£]? ?[+\x{2212}-]?[$€£]?[\d.,][\d.,'\x{a0}\x{202f} ]*([eE][+-]?\d+)? ?[%$€£]?$"
        r"|^[+-]?(inf|Inf|Infinity)$"
    ),
    "integer": r"^-?\d+([.,]0+)?$",
    "zero_padded": r"^0\d+$",
    "epoch": r"^[1-9]\d{8,}(\.\d*)?$",
    "date_number": rf"^[1-5]\d{{4}}([.,]\d+)?$|{COMPACT_DATE_PATTERN}",
    "date": (
        rf"(?i){DAY_MONTH_PATTERN}|^(\d{{4}}[-/.]\d\d?[-/.]\d\d?|([a-z]{{3,9}},? )?"
        rf"(\d\d?[ -]{_MONTH}|{_MONTH} \d\d?,?)[ -]\d\d(\d\d)?)($|[T ,])"
    ),
    "bracketed": r"""^(\[[^\[\]{}]*\]|\{[^\[\]{}:]*\}|\(['"].*\))$""",
    "|": r"\|",
    " ": " ",
    ",": r"^[^\[{(].*,",
    ";": ";",
}


@dataclass
class ColumnProfile:
    value_count: int = 0
    """Cells that are not missing."""
    distinct_count: int = 0
    """Summed over batches, so an upper bound."""
    first_values: set[str] = field(default_factory=set)
    matches: Counter[str] = field(default_factory=Counter)
    """Cell counts by key of `_PATTERNS`, and for "vector"."""
    has_containers: bool = False

    def add_batch(self, batch: RowBatch, column: str) -> None:
        self.has_containers |= batch.table.columns[column].has_containers
        if _has_vectors(batch, column):
            self.value_count += batch.row_count
            self.matches["vector"] += batch.row_count
            return
        cells, counts = pc.value_counts(batch.get_text(column).drop_null()).flatten()
        markers = pa.array(list(MISSING_MARKERS), TEXT)
        is_present = ~to_mask(pc.is_in(pc.ascii_lower(cells), markers))
        cells, counts = cells.filter(is_present), counts.to_numpy()[is_present]
        self.value_count += int(counts.sum())
        self.distinct_count += len(cells)
        self.first_values.update(cells[: MAX_CODE_VALUES + 1].to_pylist())
        for name, pattern in _PATTERNS.items():
            self.matches[name] += int(counts[match_pattern(cells, pattern)].sum())

    def is_mostly(self, pattern_name: str) -> bool:
        return self.matches[pattern_name] > self.value_count / 2


def infer_parsers(
    columns: Sequence[tuple[SqlTable, Mapping[str, str]]],
    source: LogSource,
    group: FeatureGroupName,
) -> dict[str, FeatureParser]:
    """`columns` maps, for each table, feature names to its column names."""
    names = sorted({name for _, features in columns for name in features})
    profiles = {name: ColumnProfile() for name in names}
    for table, features in columns:
        for batch in table.iter_batches(features.values()) if features else ():
            for name, column in features.items():
                profiles[name].add_batch(batch, column)
    overrides = parse_kind_overrides(source.kinds)
    parsers = {}
    for name, profile in profiles.items():
        kind = overrides.get(normalize_name(name)) or _infer_kind(name, profile, group)
        if (kind, group) == ("vector", "context"):
            raise UserError(f"--kinds: {name} is context; only items and users can have vectors")
        own_columns = [(table, features[name]) for table, features in columns if name in features]
        separator = next((separator for separator in "|,;" if profile.matches[separator]), "|")
        parsers[name] = FeatureParser(kind, own_columns, source, separator)
    return parsers


def parse_kind_overrides(options: Sequence[str]) -> dict[str, ColumnKind]:
    """Return the kinds of --kinds by normalized name."""
    kinds = {}
    for option in options:
        name, _, kind = map(str.strip, option.rpartition("="))
        if not name or kind not in get_args(ColumnKind):
            choices = ", ".join(get_args(ColumnKind))
            raise UserError(f"--kinds: write {option!r} as NAME=KIND, with one of {choices}")
        kinds[normalize_name(name)] = cast(ColumnKind, kind)
    return kinds


def _infer_kind(name: str, profile: ColumnProfile, group: FeatureGroupName) -> ColumnKind:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[ .-]", "_", name).lower()
    text_kind: ColumnKind = "category" if group == "context" else "text"
    # A user's free text, such as their name, is personal data: the model needs --kinds to read it.
    prose_kind: ColumnKind = "words" if group == "items" else text_kind
    if _URL_NAME.search(name) or not profile.value_count:
        return text_kind
    if profile.is_mostly("vector"):
        return "list" if group == "context" else "vector"
    if _PROSE_NAME.search(name):
        return prose_kind
    if (
        profile.is_mostly("date")
        or (profile.is_mostly("epoch") and (_TIME_NAME.search(name) or _DATE_NAME.search(name)))
        or (profile.is_mostly("date_number") and _DATE_NAME.search(name))
    ):
        return "date"
    if profile.is_mostly("bracketed") or (profile.has_containers and profile.matches["bracketed"]):
        return "list"
    if profile.is_mostly("numeric") and not profile.matches["|"]:
        has_few_values = len(profile.first_values) <= min(MAX_CODE_VALUES, profile.value_count / 2)
        is_code = has_few_values and profile.matches["integer"] == profile.value_count
        is_code |= bool(profile.matches["zero_padded"] or _CODE_NAME.search(name))
        return "category" if is_code else "number"
    is_unique = profile.distinct_count > 0.9 * profile.value_count and profile.value_count >= 20
    if is_unique and profile.is_mostly(" ") and not profile.is_mostly("|"):
        return prose_kind
    return "list" if profile.matches["|"] else "category"


def _has_vectors(batch: RowBatch, column: str) -> bool:
    """Whether a sample of the cells are lists of one length with non-integer numbers."""
    cells: Any = batch.arrays[column]
    indices = np.flatnonzero(to_mask(cells.is_valid()))
    sample = cells.take(indices[:: 1 + len(indices) // _VECTOR_SAMPLE_SIZE]).to_pylist()
    with suppress(ValueError):
        vectors = list(filter(None, map(parse_vector, sample)))
        lengths = set(map(len, vectors))
        if batch.table.export and vectors:  # No exported value may be lost, so check them all.
            counts = pc.unique(pc.count_substring(batch.get_text(column).drop_null(), "|"))
            lengths.update(count + 1 for count in counts.to_pylist())
        has_fractions = any(number % 1 for vector in vectors for number in vector)
        return len(lengths) == 1 and min(lengths) >= _MIN_VECTOR_LENGTH and has_fractions
    return False
