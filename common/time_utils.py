"""Times are integer microseconds since the Unix epoch."""

import time
from datetime import UTC, datetime, timedelta

from pydantic import TypeAdapter

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_DATETIME = TypeAdapter(datetime)


def get_current_time() -> int:
    return time.time_ns() // 1_000


def from_datetime(value: datetime) -> int:
    """A time without a zone is UTC."""
    return ((value if value.tzinfo else value.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND


def parse_time(value: object) -> int:
    """Read ISO 8601, or epoch seconds or milliseconds. Raises ValueError."""
    return from_datetime(_DATETIME.validate_python(value))


def format_time(micros: int) -> str:
    return (_EPOCH + micros * _MICROSECOND).isoformat().replace("+00:00", "Z")
