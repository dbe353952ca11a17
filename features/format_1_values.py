"""How format 1 versions read feature values. Their vocabularies and bins depend on it."""

import math
from collections.abc import Callable
from typing import Any

from ccformer.common.time_utils import parse_time
from ccformer.features.values import LIST_SEPARATOR, format_value


def _parse_list(value: object) -> list[str]:
    members = (member.strip() for member in format_value(value).split(LIST_SEPARATOR))
    return list(dict.fromkeys(filter(None, members)))


def _parse_number(value: object) -> float | None:
    if isinstance(value, str | int | float) and math.isfinite(number := float(value)):
        return number
    return None


FORMAT_1_PARSERS: dict[str, Callable[[object], Any]] = {
    "category": format_value,
    "list": _parse_list,
    "number": _parse_number,
    "date": parse_time,
}
