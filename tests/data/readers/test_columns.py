"""Ids, times and numbers in files follow the rules that the API applies."""

import csv
import io
import random
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ccformer.common.errors import UserError
from ccformer.common.time_utils import DAY, HOUR, SECOND, format_time, get_current_time
from ccformer.features.values import parse_id, parse_number, parse_timestamp
from support.logs import get_records_by_id, list_rows, prepare_files, prepare_items, prepare_text

HEADER = ("user_id", "item_id", "timestamp")
TIME_FORMATS = (
    *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f", "%Y-%m-%d %H:%M:%S,%f", "%Y-%m-%d %H:%M"),
    *("%Y-%m-%dT%H:%M:%S.%f123+05:30", "%Y-%m-%d %H:%M:%S -0500", "%Y-%m-%d %H:%M:%S +0000 UTC"),
    *("%Y-%m-%d %I:%M:%S %p", "%a, %d %b %Y %H:%M:%S GMT", "%d/%b/%Y:%H:%M:%S +0100", "%Y-%m-%d"),
    *("%Y-%m-%dT%H:%M:%S+01:00[Europe/Paris]", "%Y/%m/%d %H:%M:%S America/New_York", "%c"),
)


def format_csv(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def read_times(directory, cells, **options):
    rows = [("u", f"{index:04}", cell) for index, cell in enumerate(cells)]
    return [
        row[2] for row in list_rows(prepare_text(directory, format_csv([HEADER, *rows]), **options))
    ]


def filter_valid(parse, cells):
    """Return `parse(cell)` by index, for the cells that it accepts."""
    results = {}
    for index, cell in enumerate(cells):
        try:
            results[index] = parse(cell)
        except ValueError:
            continue
    return results


def mutate_text(rng, text):
    index = rng.randrange(len(text))
    return (text[:index] + rng.choice(["", *"0159:.,-+e "]) + text[index + 1 :]).strip() or "x"


@pytest.mark.parametrize("zone", ["UTC", "America/New_York"])
def test_mixed_time_column_matches_api_rule(tmp_path, zone):
    rng, cells = random.Random(0), []
    for _ in range(40):
        seconds = rng.uniform(1e9, 1.7e9)
        cells += [f"{datetime.fromtimestamp(seconds, UTC):{spec}}" for spec in TIME_FORMATS]
        cells += [str(int(seconds * 1000**power)) for power in range(4)]
        cells += [repr(seconds), repr(seconds * 1000), f"{seconds:.9e}"]
    cells += [mutate_text(rng, cell) for cell in cells]
    expected = filter_valid(lambda cell: parse_timestamp(cell, zone=ZoneInfo(zone)), cells)
    assert len(cells) / 2 < len(expected) < len(cells)
    actual = read_times(tmp_path, cells, skip_invalid_rows=True, time_zone=zone)
    assert actual == list(expected.values())


@pytest.mark.parametrize("spec", TIME_FORMATS[:2])
def test_iso_time_column_matches_api_rule(tmp_path, spec):
    rng = random.Random(0)
    cells = [f"{datetime.fromtimestamp(rng.uniform(1e9, 1.7e9), UTC):{spec}}" for _ in range(50)]
    assert read_times(tmp_path, cells) == list(map(parse_timestamp, cells))


def test_number_and_id_columns_match_api_rules(tmp_path):
    rng = random.Random(0)
    cells = [f"{rng.uniform(-1e4, 1e4):{spec}}" for spec in (".0f", ".1f", ",.2f", "E") * 60]
    cells += [*(mutate_text(rng, cell) for cell in cells), "NA", "null", "é" * 257]
    content = format_csv([("item_id", "price"), *enumerate(cells)])
    items = prepare_items(tmp_path, content, kinds=("price=number",), skip_invalid_rows=True).items
    actual = {int(i): parse_number(r.get("price")) for i, r in get_records_by_id(items).items()}
    assert actual == filter_valid(parse_number, cells)
    content = format_csv([("item_id",), *zip(cells, strict=True)])
    items = prepare_items(tmp_path, content, skip_invalid_rows=True).items
    assert set(items.get_ids()) == set(filter_valid(parse_id, cells).values())


def test_day_and_month_order_comes_from_column_or_option(tmp_path):
    assert read_times(tmp_path, ["01/02/1970", "13.01.1970"]) == [31 * DAY, 12 * DAY]
    assert read_times(tmp_path, ["01/02/70 1:00 AM", "01/13/70"]) == [DAY + HOUR, 12 * DAY]
    assert read_times(tmp_path, ["01/02/1970"], time_format="%d/%m/%Y") == [31 * DAY]
    options = {"time_format": "%Y%m%d%H%M", "time_zone": "+02:00"}
    assert read_times(tmp_path, ["197001020200"], **options) == [DAY]
    assert read_times(tmp_path, ["45244"], time_format="%s") == [45244 * SECOND]


def test_relative_times_may_coincide_with_day_numbers(tmp_path):
    seconds = [0, 20_000, 45_000, 90_000]
    assert read_times(tmp_path, seconds) == [second * SECOND for second in seconds]


def test_time_zone_option_resolves_abbreviation(tmp_path):
    actual = read_times(tmp_path, ["2025-07-01 10:00:00 BST"], time_zone="Europe/London")
    assert actual == [parse_timestamp("2025-07-01T09:00:00Z")]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1700000000", ""], "an empty cell is not a time"),
        (["1700000000", "1.7E+12"], "rounded"),
        (["2023-02-28", "2023-02-30"], "is not a time"),
        (["1700000000", "20231114"], "%Y%m%d"),
        (["1700000000", "202601311000"], "%Y%m%d"),
        (["1700000000", "45244.5"], "spreadsheet"),
        (["1700000000", "01/02/2020"], "day/month or month/day.*--time-format"),
        (["1700000000", "26-05-01"], "year/month/day.*--time-format"),
        (["1700000000", "2025-07-01 10:00:00 BST"], "ambiguous time zone.*--time-zone"),
    ],
)
def test_invalid_or_ambiguous_time_is_rejected(tmp_path, cells, message):
    with pytest.raises(UserError, match=f"line 3, column timestamp: .*{message}"):
        read_times(tmp_path, cells)


def test_local_time_ahead_of_utc_is_rejected(tmp_path):
    cell = format_time(get_current_time() + 9 * HOUR).removesuffix("Z")
    with pytest.raises(UserError, match=r"in the future.*--time-zone"):
        read_times(tmp_path, [cell])
    assert read_times(tmp_path, [cell], time_zone="Asia/Tokyo") == [
        parse_timestamp(cell) - 9 * HOUR
    ]


@pytest.mark.parametrize(
    ("cells", "expected"), [(["7.0", "80.0"], ["7", "80"]), (["7.0", "7"], ["7", "7.0"])]
)
def test_column_of_float_ids_is_read_as_integers(tmp_path, cells, expected):
    log = prepare_text(tmp_path, format_csv([HEADER, *(("u", cell, 1) for cell in cells)]))
    assert sorted(log.items.get_ids()) == expected


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        ("item_id", pa.array([7.0, 663713001.0], pa.float32()), "row 2.*rounded"),
        ("item_id", [7.0, 2.0**53], "row 2.*rounded"),
        ("item_id", [[1, 2], [3]], "row 1.*a list, not an id"),
        ("user_id", ["u", "\\N"], "row 2.*placeholder"),
        ("timestamp", [[1, 2], [3]], "row 1.*is not a time"),
    ],
)
def test_invalid_parquet_column_is_rejected(tmp_path, column, cells, message):
    columns = {"user_id": ["u", "u"], "item_id": ["a", "b"], "timestamp": [1, 2], column: cells}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=message):
        prepare_files(tmp_path, tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("request_ids", "event_times"),
    [
        (["NULL", "NULL", "\\N", "\\N"], [1, 2, 3, 4]),
        (["undefined", "undefined", "-1", "-1"], [1, 2, 3, 4]),
        (["0", "0", "81", "81"], [1, 2, 3, 3]),
        (["0", "0", "1", "1"], [1, 1, 3, 3]),
    ],
)
def test_placeholder_request_id_does_not_merge_rows(tmp_path, request_ids, event_times):
    rows = [("u", "a", time, request_id) for time, request_id in enumerate(request_ids, 1)]
    log = prepare_text(tmp_path, format_csv([(*HEADER, "request_id"), *rows]))
    assert (log.rows["event_time"] // SECOND).tolist() == event_times
