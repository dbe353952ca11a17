"""The rules for ids, numbers, dates, lists and missing values, shared by files and the API.

Each `parse_*` function takes a JSON value or the text of a cell. It returns None or an empty list
for a missing value, and raises ValueError with a message that completes "<value> ...".
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

import orjson

from ccformer.features.timestamps import MAX_FUTURE_MICROS as MAX_FUTURE_MICROS
from ccformer.features.timestamps import AmbiguousValueError
from ccformer.features.timestamps import parse_timestamp as parse_timestamp

DecimalMark = Literal[".", ","]

MAX_ID_BYTES = 512
MAX_VECTOR_LENGTH = 4096
MAX_FLOAT32 = 3.4028234e38
LIST_SEPARATOR = "|"

NULL_MARKERS = frozenset(("\\N", "NULL", "null", "NaN", "nan", "<NA>", "#N/A", "undefined"))
"""Missing in every kind of column. Case-sensitive, because "Nan" is a name."""
MISSING_MARKERS = frozenset({"", "na", "n/a", "none", "nat", *map(str.lower, NULL_MARKERS)})
"""Lowercase. Missing wherever text is not a valid value: as a category, "NA" is Namibia."""
PLACEHOLDER_IDS = NULL_MARKERS | {"None", "[object Object]"}
PLACEHOLDER_REQUEST_IDS = MISSING_MARKERS | {
    *("-", "--", "?", "-1", "-1.0", "nil", "unknown", "(none)", "(null)", "(not set)"),
    *("[object object]", "00000000-0000-0000-0000-000000000000"),
}
"""Lowercase. As an id, one of these would merge all of a user's events for an item."""
ROUNDED_ID_PATTERN = r"^-?(\d([.,]\d+)?[eE]\+\d\d|\d\.\d+[eE]\d\d|\d{17,}\.0)$"
ZERO_DATE_PATTERN = r"^0000-00-00([T ]00:00(:00(\.0+)?)?Z?)?$"

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(
    ("false", "f", "no", "n"), False
)
_ROUNDED_ID = re.compile(ROUNDED_ID_PATTERN)
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED_NUMBERS = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{group}' \xa0\u202f]\d{{3}})+(\{mark}\d*)?")
    for mark, group in (".,", ",.")
}
_LIST_MEMBER = re.compile(
    r"""\s*(?:(?P<quoted>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')(?:\s*,|\s+(?=["'])|\s*\Z)"""
    r"""|(?P<bare>[^,]*)(?:,|\Z))""",
    re.DOTALL,
)


class InvalidFeatureError(ValueError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


def format_value(value: object) -> str:
    """Return the canonical text of a value, which is the same for a cell and for JSON."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list):
        return LIST_SEPARATOR.join(map(format_value, value))
    return "" if value is None else str(value)


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in MISSING_MARKERS)


def is_placeholder_id(text: str) -> bool:
    return text in PLACEHOLDER_IDS


def parse_id(value: object) -> str:
    text = str(value) if type(value) is int else value
    if not isinstance(text, str) or not 0 < len(text.encode()) <= MAX_ID_BYTES:
        raise ValueError(f"is not an id: expected text of 1 to {MAX_ID_BYTES} bytes, or an integer")
    if text in PLACEHOLDER_IDS:
        raise ValueError("is not an id: it is a placeholder for a missing value")
    if _ROUNDED_ID.match(text):
        raise ValueError("is not an id: it is a rounded number, which several ids share")
    return text


def parse_request_id(value: object) -> str | None:
    if value is None or str(value).strip().lower() in PLACEHOLDER_REQUEST_IDS:
        return None
    return parse_id(value)


def parse_flag(value: object) -> bool | None:
    if is_missing(value):
        return None
    text = format_value(value).strip().lower()
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if re.fullmatch(r"[01]([.,]0+)?(e[+-]?0+)?", text):
        return text[0] == "1"
    raise ValueError("is not 0/1 or true/false")


def parse_number(value: object, decimal_mark: DecimalMark | None = None) -> float | None:
    """Digit grouping, as in 1,200, is accepted only if `decimal_mark` is given."""
    if is_missing(value):
        return None
    if isinstance(value, str):
        value = normalize_number(value, decimal_mark)
    if isinstance(value, str | int | float):
        with suppress(OverflowError):
            if math.isfinite(number := float(value)):
                return number
    raise ValueError("is not a finite number")


def normalize_number(text: str, decimal_mark: DecimalMark | None = None) -> str:
    """Return the number with a decimal point and no grouping, keeping all its digits."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if decimal_mark and _GROUPED_NUMBERS[decimal_mark].fullmatch(text):
        text = re.sub(rf"[^\d+\-{decimal_mark}]", "", text)
    if decimal_mark == ",":
        text = text.replace(",", ".")
    if _NUMBER.fullmatch(text):
        return text.removesuffix(".0") or "0"
    if not decimal_mark and re.fullmatch(r"[+-]?\d[\d.,' \xa0\u202f]*", text):
        raise AmbiguousValueError("is not a plain number", 'give --decimal-mark "." or ","')
    raise ValueError("is not a plain number")


def is_missing_date(value: object) -> bool:
    """MySQL writes a missing date as 0000-00-00."""
    return is_missing(value) or (
        isinstance(value, str) and bool(re.match(ZERO_DATE_PATTERN, value))
    )


def parse_date(value: object) -> int | None:
    """Return a date feature in epoch microseconds."""
    return None if is_missing_date(value) else parse_timestamp(value)


def parse_category(value: object) -> str | None:
    text = format_value(value)
    if not text or text in NULL_MARKERS:
        return None
    if text.lower() in ("true", "false"):
        return text.lower()
    return text[:-2] if text.endswith(".0") and text[:-2].removeprefix("-").isdigit() else text


def parse_list(value: object, separator: str = LIST_SEPARATOR) -> list[str]:
    """Return the distinct members in order. `separator` applies to text without brackets."""
    return list(
        dict.fromkeys(m for m in split_list(value, separator) if m and m not in NULL_MARKERS)
    )


def split_list(value: object, separator: str = LIST_SEPARATOR) -> list[str]:
    """Return every member of an array, of a|b, or of a list as Python, NumPy or SQL prints it."""
    if isinstance(value, list):
        return [member.strip() for member in format_value(value).split(LIST_SEPARATOR)]
    text = format_value(value).strip()
    if not is_bracketed(text):
        return [member.strip() for member in text.split(separator)]
    with suppress(orjson.JSONDecodeError):
        members = orjson.loads(text)
        if isinstance(members, list) and not any(isinstance(m, list | dict) for m in members):
            return [format_value(member).strip() for member in members]
    return list(_split_bracketed(text))


def is_bracketed(text: str) -> bool:
    """Whether `text` is one bracketed list, unlike "[a]|[b]" or "(unknown)"."""
    if text[:1] + text[-1:] == "()":
        return text[1] in "'\")"
    return text[:1] + text[-1:] in ("[]", "{}") and not re.search(r"[\]}]\s*\|\s*[\[{]", text)


def _split_bracketed(text: str) -> Iterator[str]:
    body = text[1:-1].strip()
    words = body.split()
    if "..." in (word.rstrip(",") for word in words):
        raise ValueError("is a truncated list: export the column with all its members")
    if all(map(_NUMBER.fullmatch, words)):  # NumPy separates numbers with spaces.
        yield from words
        return
    for match in _LIST_MEMBER.finditer(body):
        if quoted := match["quoted"]:
            yield re.sub(r"\\(['\"\\])", r"\1", quoted[1:-1]).strip()
        # PostgreSQL quotes with " only, so an apostrophe can start a member in braces.
        elif match["bare"].startswith(('"', "[", "{", "'" if text[0] != "{" else '"')):
            raise ValueError("is not a flat list: it is nested, or a quote is not closed")
        elif (member := match["bare"].strip()) and (member, text[0]) != ("None", "["):
            yield member


def parse_vector(value: object) -> list[float] | None:
    if is_missing(value):
        return None
    members = value if isinstance(value, list) else _split_numbers(format_value(value))
    if len(members) > MAX_VECTOR_LENGTH:
        raise ValueError(f"is a vector of {len(members)} numbers, above {MAX_VECTOR_LENGTH}")
    with suppress(ValueError, TypeError, OverflowError):
        vector = list(map(float, members))
        if math.isfinite(sum(vector)) and max(map(abs, vector), default=0) <= MAX_FLOAT32:
            return vector or None
    raise ValueError("is not a vector of finite float32 numbers")


def _split_numbers(text: str) -> list[Any]:
    text = text.strip("[]{}() ")
    with suppress(orjson.JSONDecodeError):  # Several times faster than splitting.
        return list(orjson.loads(f"[{text.replace(LIST_SEPARATOR, ',')}]"))
    return [*filter(None, re.split(r"[\s,;|]+", text))]


_VALIDATORS: dict[str, Callable[[object], object]] = {
    "number": parse_number,
    "date": parse_date,
    "list": parse_list,
    "vector": parse_vector,
}


def validate_features(record: Mapping[str, object], kinds: Mapping[str, str]) -> None:
    """Raise InvalidFeatureError for the first value that is invalid for its feature's kind."""
    for name, value in record.items():
        if validate := _VALIDATORS.get(kinds.get(name, "")):
            try:
                validate(value)
            except ValueError as error:
                message = f"The value of the {kinds[name]} feature {name!r} {error}"
                raise InvalidFeatureError(name, message) from None
