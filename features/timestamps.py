"""The rules for timestamps, shared by files and the API. Results are epoch microseconds."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import lru_cache
from zoneinfo import ZoneInfo

from ccformer.common.time_utils import DAY, HOUR, from_datetime, get_current_time

MAX_FUTURE_MICROS = HOUR
"""The clock skew allowed for an event's timestamp."""
MIN_TIMESTAMP = from_datetime(datetime.min)
MAX_TIMESTAMP = from_datetime(datetime.max)
YEAR_1980 = 3652 * DAY
EPOCH_UNITS = ((2 * 10**10, 10**9), (2 * 10**13, 10**6), (2 * 10**16, 10**3), (2**63 - 1, 1))
"""(largest magnitude, nanoseconds per unit) of epoch s, ms, µs and ns. 2e10 s is the year 2603."""
DAY_MONTH_PATTERN = r"^(\d\d?)[/.-](\d\d?)[/.-](\d\d(?:\d\d)?)(?:$|[T ,])"
COMPACT_DATE_PATTERN = (
    r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([0-2]\d([0-5]\d([0-5]\d(\d{3})?)?)?)?$"
)
DAY_NUMBER_RANGE = (40179, 51136)
"""A spreadsheet's serial numbers for the years 2010 to 2039."""

_INVALID = "is not a time: use ISO 8601, or epoch seconds, ms, µs or ns"
_MIN_EXPONENT_DIGITS = 8  # Spreadsheets round to 6 significant digits, and R to 7.
_EPOCH = re.compile(r"-?\d{1,20}(\.\d*)?([eE]\+?\d\d?)?", re.ASCII)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +", re.IGNORECASE)
_DATE_AND_CLOCK = re.compile(
    r"(?P<date>[^:]+?)(?:T|,? +(?:at )?|[:_])(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<meridiem>[AP]M\b)?"
    r"\s*(?P<zone>.*?)(?P<year>(?: |(?<= ))\d{4})?",
    re.IGNORECASE,
)
_UTC_OFFSET = re.compile(
    r"(?:UTC|GMT)? ?([+-])(\d\d?):?([0-5]\d)?(?: [A-Z]+| ?\[.+\]| \(.+\))?", re.IGNORECASE
)
_DATE_FORMATS = (
    "%Y %m %d",
    *(
        template.replace("%b", month)
        for template in ("%d %b %y", "%d %b %Y", "%b %d %Y", "%Y %b %d")
        for month in ("%b", "%B")
    ),
)


class AmbiguousValueError(ValueError):
    """The value has two interpretations. `hint` names the file option that selects one."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


def parse_timestamp(value: object, day_first: bool | None = None, zone: tzinfo = UTC) -> int:
    """Parse a datetime, an epoch number or a textual date.

    `day_first` gives the field order of dates such as 01/02/2026, which are rejected if it is
    None. `zone` applies to values without a UTC offset.
    """
    if isinstance(value, datetime):
        return from_datetime(value if value.tzinfo else value.replace(tzinfo=zone))
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(_INVALID)
    text = str(value).strip()
    if _EPOCH.fullmatch(text):
        micros = parse_epoch(text)
        if not YEAR_1980 <= micros <= get_max_plausible_epoch():
            check_not_date_number(text)
        return micros
    if len(text) > 100:
        raise ValueError(_INVALID)
    return _check_range(from_datetime(_parse_datetime(text, day_first, zone)))


def parse_epoch(text: str) -> int:
    """Parse an epoch number whose unit follows from its magnitude."""
    if not _EPOCH.fullmatch(text):
        raise ValueError(_INVALID)
    number = Decimal(text)
    if "e" in text.lower() and len(number.as_tuple().digits) < _MIN_EXPONENT_DIGITS:
        raise ValueError("is a rounded number, not a time: export the column with all its digits")
    integer, fraction = int(number), float(number - int(number))
    for max_magnitude, nanos_per_unit in EPOCH_UNITS:
        if abs(integer) <= max_magnitude:
            micros = integer * nanos_per_unit // 1000 + round(fraction * (nanos_per_unit // 1000))
            return _check_range(micros)
    raise ValueError(_INVALID)


def get_max_plausible_epoch() -> int:
    return get_current_time() + 365 * DAY


def check_not_date_number(text: str) -> None:
    """Reject a number that encodes a calendar date, such as 20260131 or 46053.4."""
    if re.match(COMPACT_DATE_PATTERN, text.removesuffix(".0")):
        raise AmbiguousValueError(
            "could be a date or an epoch time",
            "give --time-format, such as %Y%m%d or %Y%m%d%H%M%S, or %s for epoch times",
        )
    if DAY_NUMBER_RANGE[0] <= float(text) <= DAY_NUMBER_RANGE[1]:
        raise AmbiguousValueError(
            "could be a spreadsheet's day number or an epoch time",
            "format the column as dates, or give --time-format %s for epoch times",
        )


def load_time_zone(name: str) -> tzinfo:
    """Return the zone for UTC, an offset such as +02:00, or an IANA name such as Europe/Paris."""
    if name.upper() in ("Z", "UT", "UTC", "GMT"):
        return UTC
    with suppress(ValueError, LookupError, OSError):
        if match := _UTC_OFFSET.fullmatch(name):
            sign, hours, minutes = match.groups("0")
            return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))
        if "/" in name:
            return ZoneInfo(name.strip("[]"))
    raise ValueError("has an unknown time zone: use an offset such as +02:00, or Europe/Paris")


def _check_range(micros: int) -> int:
    if not MIN_TIMESTAMP <= micros <= MAX_TIMESTAMP:
        raise ValueError("is not a time in the years 1 to 9999")
    return micros


def _parse_datetime(text: str, day_first: bool | None, zone: tzinfo) -> datetime:
    if re.match(r"\d{4}-?\d\d-?\d\d[T ]\d", text):
        with suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return moment if moment.tzinfo else moment.replace(tzinfo=zone)
    text = _WEEKDAY.sub("", text)
    if not (match := _DATE_AND_CLOCK.fullmatch(text)):
        return datetime.combine(_parse_date(text, day_first), time(), zone)
    day = _parse_date(f"{match['date']} {match['year'] or ''}".strip(), day_first)
    hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
    if hour > (12 if match["meridiem"] else 23) or max(minute, second) > 59:
        raise ValueError(_INVALID)
    if match["meridiem"]:
        hour = hour % 12 + 12 * (match["meridiem"].upper() == "PM")
    micros = int((match["fraction"] or "")[:6].ljust(6, "0"))
    moment = datetime.combine(day, time(hour, minute, second, micros), zone)
    return _apply_zone(moment, match["zone"]) if match["zone"] else moment


def _apply_zone(moment: datetime, name: str) -> datetime:
    """An abbreviation is valid only if the default zone uses it: BST is UTC+1, +6 or +11."""
    for candidate in (moment, moment.replace(fold=1)):
        if candidate.tzname() == name:
            return candidate
    if name.isalpha() and name.upper() not in ("Z", "UT", "UTC", "GMT"):
        raise AmbiguousValueError(
            "has an ambiguous time zone abbreviation",
            "give the --time-zone that uses it, such as Europe/London",
        )
    return moment.replace(tzinfo=load_time_zone(re.sub(r"^Z(?=\[)(.*)", "UTC", name)))


@lru_cache(maxsize=4096)
def _parse_date(text: str, day_first: bool | None) -> date:
    formats = _DATE_FORMATS
    if match := re.match(DAY_MONTH_PATTERN, text):
        # 31/01/26 could also be year/month/day, whereas 01/31/26 could not.
        has_short_year = len(match[3]) == 2
        if day_first is None or (has_short_year and day_first):
            orders = "day/month or month/day" + " or year/month/day" * has_short_year
            hint = 'give --time-format, such as "%d/%m/%Y %H:%M"'
            raise AmbiguousValueError(f"could be {orders}", hint)
        formats = ("%d %m %Y",) if day_first else ("%m %d %y", "%m %d %Y")
    for date_format in formats:
        with suppress(ValueError):
            return datetime.strptime(re.sub(r"[-/., ]+", " ", text), date_format).date()
    raise ValueError(_INVALID)
