import json
import random
from datetime import UTC, datetime, timedelta, timezone
from email.utils import format_datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from ccformer.common.time_utils import HOUR, SECOND, from_datetime
from ccformer.features.timestamps import AmbiguousValueError
from ccformer.features.values import (
    InvalidFeatureError,
    format_value,
    parse_category,
    parse_date,
    parse_flag,
    parse_id,
    parse_list,
    parse_number,
    parse_request_id,
    parse_timestamp,
    parse_vector,
    validate_features,
)

TEN_O_CLOCK = 1_769_853_600 * SECOND  # 2026-01-31T10:00:00Z


def generate_members(rng, alphabet="ab é李'\",\\:[]{}"):
    members = (
        f"x{''.join(rng.choices(alphabet, k=rng.randrange(5)))}{index}"
        for index in range(rng.randrange(6))
    )
    return list(members)


def format_postgres_array(members):
    def quote(member):
        escaped = member.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped}"' if set(member) & set(' ",\\{}') else member

    return "{" + ",".join(map(quote, members)) + "}"


@pytest.mark.parametrize(
    "serialize",
    [
        list,
        repr,
        json.dumps,
        "|".join,
        format_postgres_array,
        lambda members: repr(tuple(members)),
        lambda members: str(np.array(members)),
    ],
    ids=["array", "python", "json", "bars", "postgres", "tuple", "numpy"],
)
def test_parse_list_inverts_serialization(serialize):
    rng = random.Random(0)
    for _ in range(300):
        members = generate_members(rng)
        assert parse_list(serialize(members)) == members


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{Men's,Shoes,Women's}", ["Men's", "Shoes", "Women's"]),
        ("{'tis,NULL,a}", ["'tis", "a"]),
        ("[1 2 3]", ["1", "2", "3"]),
        ("[Science fiction, Drama]", ["Science fiction", "Drama"]),
        ("['a', None, 'a']", ["a"]),
        ("[a]|[b]", ["[a]", "[b]"]),
        ("(no genres listed)", ["(no genres listed)"]),
        ("\\N", []),
    ],
)
def test_parse_list_examples(text, expected):
    assert parse_list(text) == expected


@pytest.mark.parametrize("text", ["['a', 'b]", "[[1], [2]]", '{"a": 1}', "[1 2 ... 9]"])
def test_parse_list_rejects_malformed_text(text):
    with pytest.raises(ValueError, match="list"):
        parse_list(text)


def test_parse_timestamp_inverts_formatting():
    rng = random.Random(0)
    for _ in range(200):
        zone = timezone(timedelta(minutes=rng.randrange(-48, 56) * 15))
        seconds = rng.randrange(700_000_000, 1_780_000_000)
        local, utc = datetime.fromtimestamp(seconds, zone), datetime.fromtimestamp(seconds, UTC)
        values = [
            *(seconds * 1000**power for power in range(4)),
            *(local, float(seconds), f"{seconds:.9e}", local.isoformat(), format_datetime(local)),
            *(utc.ctime(), format_datetime(utc, usegmt=True), f"{utc:%Y%m%dT%H%M%SZ}"),
            f"{local:%d/%b/%Y:%H:%M:%S %z}",
            f"{local:%a %b %d %H:%M:%S %z %Y}",
            f"{local:%a %b %d %Y %H:%M:%S GMT%z} (Some Time)",
            f"{local:%Y-%m-%d %H:%M:%S %z} XYZ",
            f"{local.isoformat()}[Europe/Paris]",
            f"{utc:%Y/%m/%d %I:%M:%S %p}",
            f"{utc:%B %d, %Y at %H:%M:%S} UTC",
            f"{utc.astimezone(ZoneInfo('Asia/Tokyo')):%Y-%m-%d %H:%M:%S} Asia/Tokyo",
        ]
        assert [parse_timestamp(value) for value in values] == [seconds * SECOND] * len(values)
        assert parse_timestamp(f"{utc:%d.%m.%Y %H:%M:%S}", day_first=True) == seconds * SECOND
        assert parse_timestamp(f"{utc:%m/%d/%y %H:%M:%S}", day_first=False) == seconds * SECOND


@pytest.mark.parametrize(
    ("value", "offset"),
    [
        ("2026-01-31 10:00:00,123", 123_000),
        ("31 Jan 2026 10:00:00.1234567", 123_456),
        ("1.7698536e+09", 0),
        (1769853600.00025, 250),
        ("2026-01-31 01:00:00 PM", 3 * HOUR),
        ("2026-01-31 12:00 am", -10 * HOUR),
        ("2026-01-31T10:00:00Z[UTC]", 0),
    ],
)
def test_parse_timestamp_examples(value, offset):
    assert parse_timestamp(value) == TEN_O_CLOCK + offset


@pytest.mark.parametrize(
    "value",
    [
        *(20270105, "20270105", 202601311000, 20260131100000, "2026013110", 46053.4),
        *("01/02/2026", "26-05-01", "2026-07-01 10:00:00 BST"),
    ],
)
def test_ambiguous_timestamp_is_rejected(value):
    with pytest.raises(AmbiguousValueError):
        parse_timestamp(value)


@pytest.mark.parametrize(
    "value",
    [
        *("", "10:00", "2026-02-30", "2026-01-31 25:00", "2026-01-31 13:00 PM", "2026-01-31+02:00"),
        *("1.7E+12", "2026-01-31 10:00 Mars/Base", 10**19, float("nan"), True, None, [1]),
    ],
)
def test_invalid_timestamp_is_rejected(value):
    with pytest.raises(ValueError, match="time"):
        parse_timestamp(value)


def test_zone_resolves_abbreviations_and_naive_times():
    def parse(text):
        return parse_timestamp(text, zone=ZoneInfo("Europe/London"))

    nine = from_datetime(datetime(2026, 7, 1, 9))
    assert parse("2026-07-01 10:00:00 BST") == parse("2026-07-01 10:00") == nine
    assert parse("2026-10-25 01:30 GMT") - parse("2026-10-25 01:30 BST") == HOUR


def test_parse_number_inverts_formatting():
    rng = random.Random(0)
    for _ in range(300):
        number = round(rng.uniform(-1, 1) * 10 ** rng.randrange(10), 2)
        assert parse_number(format_value(number)) == parse_number(f"{number:.17e}") == number
        assert parse_number(f"{number:,.2f}", ".") == number
        assert parse_number(f"{number:,.2f}".translate(str.maketrans(".,", ",.")), ",") == number


@pytest.mark.parametrize("value", ["1,200", "1.200,5", "$5", "-", "1_000", "inf", "1e999", [1]])
def test_invalid_number_is_rejected(value):
    with pytest.raises(ValueError, match="number"):
        parse_number(value)


def test_missing_markers():
    for marker in (None, "", "NULL", "\\N", "nan", "<NA>"):
        for parse in (parse_number, parse_date, parse_flag, parse_category, parse_vector):
            assert parse(marker) is None
    assert parse_date("0000-00-00 00:00:00") is parse_number("NA") is None
    assert [parse_category(value) for value in ("NA", "TRUE", "9.0")] == ["NA", "true", "9"]


def test_ids_are_exact_text():
    assert [parse_id(value) for value in ("007", "NA", 0, "1e5")] == ["007", "NA", "0", "1e5"]
    for value in ("", "undefined", "\\N", "1.23457E+15", "é" * 257, 1.5, True, {"$oid": "a"}):
        with pytest.raises(ValueError, match="is not an id"):
            parse_id(value)
    for value in ("undefined", "null", "N/A", -1, "-", ""):
        assert parse_request_id(value) is None
    assert parse_request_id(0) == "0"


def test_parse_vector():
    for value in ([0.5, -1], "0.5|-1", "[0.5, -1.0]", "[ 5e-1\n -1. ]", "{0.5,-1}"):
        assert parse_vector(value) == [0.5, -1]
    for value in ([0.5, None], "[0.5, nan]", "[1e39]", "a|b", [0.0] * 4097):
        with pytest.raises(ValueError, match="vector"):
            parse_vector(value)


def test_parsers_raise_only_value_error_on_random_text():
    rng = random.Random(0)
    parts = [*"0123456789-/:., TZ+e[]{}()'\"\\|\n", "2026-01-31", "10:00", "PM", "Jan", "²"]
    accepted_count = 0
    for _ in range(3000):
        text = "".join(rng.choices(parts, k=rng.randrange(8)))
        for parse in (parse_timestamp, parse_number, parse_list, parse_vector, parse_flag):
            try:
                parse(text)
            except ValueError:
                continue
            accepted_count += 1
    assert 3000 < accepted_count < 15_000


def test_validate_features_names_the_invalid_feature():
    kinds = {"price": "number", "brand": "category"}
    validate_features({"price": None, "brand": "1,200", "other": "x"}, kinds)
    with pytest.raises(InvalidFeatureError, match="'price' is not a plain number") as error:
        validate_features({"price": "1,200"}, kinds)
    assert error.value.name == "price"
