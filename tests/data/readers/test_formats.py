import gzip
import json
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ccformer.common.errors import UserError
from ccformer.common.time_utils import SECOND
from support.logs import (
    get_records_by_id,
    list_rows,
    parse_summary,
    prepare_files,
    prepare_items,
    prepare_text,
    write_file,
)

HEADER = "user_id,item_id,timestamp,click,like\n"
NAMES = tuple(HEADER.strip().split(","))
BODY = "007,café,1700000000,1,0\nNA,a/b,1700000060,0,0\n9007199254740993,0,1700000120,1,1\n"
LINES = BODY.splitlines(keepends=True)
CLEAN = HEADER + BODY
START = 1_700_000_000 * SECOND
ROWS = [
    ("007", "café", START, ("click",)),
    ("9007199254740993", "0", START + 120 * SECOND, ("click", "like")),
    ("NA", "a/b", START + 60 * SECOND, ()),
]
JSON_LINE = '{"user_id": "u", "item_id": "i", "timestamp": 1700000000}\n'

EQUIVALENT_FILES = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "double colons": CLEAN.replace(",", "::"),
    "spaces": CLEAN.replace(",", ", "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": HEADER + BODY.replace("\n", "\r\n", 2),
    "no final newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,,,\n"),
    "quoted header": '"user_id";"item_id";"timestamp";"click";"like"\n' + BODY.replace(",", ";"),
    "nulls": CLEAN.replace(",0\n", ",NULL\n").replace(",0,NULL", ",\\N,NA"),
    "header case": "USER_ID,Item Id,TIMESTAMP,CLICK,Like\n" + BODY,
    "words": CLEAN.replace(",1,0\n", ",TRUE,false\n").replace(",0,0\n", ",0.0,\n"),
    "exponents": CLEAN.replace(",1,0\n", ",1.000e+00,0.0E+00\n"),
    "unsorted duplicates": HEADER + "".join(LINES[::-1]) + BODY,
    "title": 'Weekly "user, item export,,,,\n\n' + CLEAN,
    "comments": "# columns: a,user_id,item_id\n# more\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "repeated header": HEADER + LINES[0] + "\ufeff" + HEADER + "".join(LINES[1:]),
}


@pytest.mark.parametrize("content", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_csv_variant_reads_like_clean_file(tmp_path, content):
    log = prepare_text(tmp_path, content)
    assert list_rows(log) == ROWS
    assert (log.info.shape, log.info.tasks) == ("impressions", ("click", "like"))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encoding_requires_option(tmp_path, encoding):
    with pytest.raises(UserError, match=r"line [12]: not utf-8 text.*--encoding"):
        prepare_text(tmp_path, CLEAN.encode(encoding))
    assert list_rows(prepare_text(tmp_path, CLEAN.encode(encoding), encoding=encoding)) == ROWS


def test_quoted_delimiters_and_newlines_stay_in_cell(tmp_path):
    log = prepare_text(tmp_path, HEADER + 'u,"a, ""b""\nc" ,1700000000,1,0\n')
    assert list_rows(log) == [("u", 'a, "b"\nc', START, ("click",))]


def test_line_above_size_limit_is_rejected(tmp_path):
    with pytest.raises(UserError, match="line 2: the line is longer than 2,097,152 bytes"):
        prepare_items(tmp_path, f"id,title\na,{'x' * 3_000_000}\n")


def test_backslash_escapes_quote_only_if_doubling_fails(tmp_path):
    for cell, expected in {r'"27\" wide, black"': '27" wide, black', r'"C:\"': "C:\\"}.items():
        items = prepare_items(tmp_path, f"item_id,title,brand\na,{cell},Acme\nb,Lamp,Lumo\n").items
        assert get_records_by_id(items)["a"] == {"title": expected, "brand": "Acme"}


def test_quote_that_spans_complete_rows_is_ambiguous(tmp_path):
    content = 'item_id\ttitle\na\t"We will\nb\tSoup\nc\tScreen of 27"\nd\tRain\n'
    with pytest.raises(UserError, match=r"line 2: a quoted cell spans 3 lines.*--quote none"):
        prepare_items(tmp_path, content)
    assert len(prepare_items(tmp_path, content, quote="").items) == 4
    assert len(prepare_items(tmp_path, content, quote='"').items) == 2


def test_id_column_determines_delimiter_and_header(tmp_path):
    items = prepare_items(tmp_path, "item_id;price, usd\na;12,5\n").items
    assert get_records_by_id(items) == {"a": {"price, usd": "12.5"}}
    with pytest.raises(UserError, match="has no column 'item_id', only 'sku, language'"):
        prepare_items(tmp_path, "sku,language\na,id\nb,en\n")


def test_column_and_dialect_options(tmp_path):
    assert list_rows(prepare_text(tmp_path, BODY.replace(",", "::"), columns=NAMES)) == ROWS
    with pytest.raises(UserError, match="gives 5 cells: give --delimiter"):
        prepare_text(tmp_path, BODY.replace(",", "~"), columns=NAMES)
    content = BODY.replace(",", "~").replace("a/b", "'a/b'")
    assert (
        list_rows(prepare_text(tmp_path, content, columns=NAMES, delimiter="~", quote="'")) == ROWS
    )
    names = {"user_column": "who", "item_column": "what", "time_column": "when"}
    assert list_rows(prepare_text(tmp_path, "who,what,when,click,like\n" + BODY, **names)) == ROWS
    items = prepare_items(tmp_path, "a\tnews\n", item_file_columns=("id", "topic")).items
    assert get_records_by_id(items) == {"a": {"topic": "news"}}


def test_directory_may_mix_formats_and_column_orders(tmp_path):
    directory = tmp_path / "it's [1]"
    write_file(directory / "a.csv.2.gz", gzip.compress((HEADER + LINES[0]).encode()))
    record = {"like": True, "click": 1, "timestamp": 1700000120, "item_id": 0, "user_id": 2**53 + 1}
    write_file(directory / "deep/part-0", json.dumps(record))
    time = pa.array([datetime.fromtimestamp(1700000060, UTC)], pa.timestamp("ns", "Asia/Tokyo"))
    columns = {"user_id": ["NA"], "item_id": ["a/b"], "timestamp": time}
    columns |= {"click": [0.0], "like": [False], "raw": [b"\xff"]}
    pq.write_table(pa.table(columns), directory / "000000_0")
    for name in ("_SUCCESS", "README.md", "a.csv.bak"):
        write_file(directory / name, "not a log")
    write_file(directory / "part-1.csv", "")
    log = prepare_files(tmp_path, directory)
    assert list_rows(log) == ROWS
    assert parse_summary(log)["files"] == "7 found, 3 read"
    assert sorted(log.report.skipped_files.values()) == ["empty", "hidden", "not data", "temporary"]
    write_file(directory / "b.avro", "Obj")
    with pytest.raises(UserError, match=r"b\.avro: unpack it or save it as CSV"):
        prepare_files(tmp_path, directory)


@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/a", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_table_format_is_rejected_by_name(tmp_path, marker, name):
    write_file(tmp_path / "lake/table" / marker, "{}")
    data_file = write_file(tmp_path / "lake/table/data/a.csv", CLEAN)
    for path in (tmp_path / "lake", data_file):
        with pytest.raises(UserError, match=f"table is a table in the {name}"):
            prepare_files(tmp_path, path)


def test_partition_directories_add_columns_to_events_only(tmp_path):
    write_file(tmp_path / "log/action=view/part.csv", "user_id,item_id,timestamp\nu,a,1700000000\n")
    write_file(tmp_path / "log/action=add%20to%20cart/part.jsonl", JSON_LINE)
    items = write_file(tmp_path / "log/action=buy/_items.csv", "item_id\ni\n")
    row = {"user_id": ["u"], "item_id": ["b"], "timestamp": [1700000000]}
    pq.write_table(pa.table(row), items.with_name("part.parquet"))
    log = prepare_files(tmp_path, tmp_path / "log", items=items)
    assert [row[3] for row in list_rows(log)] == [("view",), ("buy",), ("add to cart",)]
    assert log.items.columns == {}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
def test_nested_keys_are_columns(tmp_path, name):
    row = {"userId": "u", "timestamp": 1700000000, "context": {"ip": "192.0.2.1", "os": "ios"}}
    row["properties"] = {"product_id": 7, "is_sale": False}
    path = write_file(tmp_path / name, json.dumps([row] if name == "a.json" else row))
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist([row]), path)
    log = prepare_files(tmp_path, path, item_column="properties.product_id", context=("os",))
    assert list_rows(log) == [("u", "7", START, ("interaction",))]
    assert log.contexts.get_records() == [{"os": "ios"}]
    with pytest.raises(UserError, match=r"is an object .*such as properties\.product_id"):
        prepare_files(tmp_path, path, item_column="properties")


INVALID_FILES = {
    "truncated line": (CLEAN + "u,i,17000", "line 5, column click: the line ends"),
    "truncated cell": (CLEAN + "u,i,1700000000,1,", "line 5, column like: the last line looks tr"),
    "open quote": (CLEAN + 'u,i,1700000000,1,"0\n' + BODY, "line 5: a quote is not closed"),
    "extra cells": (CLEAN + "u,a,b,1700000000,1,0\n" * 9, "line 5: 6 of 5 cells"),
    "dash": (CLEAN + '\n"u\nv",i,1,1,0\nu,i,1700000000,-,0\n', "line 8, column click: '-' is not"),
    "no id": ("Title\n" + CLEAN + ",i,1,1,0\n", "line 6, column user_id: an empty.*--skip-invalid"),
    "no header": (BODY, "has no column 'user_id'.*--columns"),
    "repeated column": ("user_id,item_id,timestamp,a,a\n" + BODY, "two columns are named 'a'"),
    "no rows": (HEADER, "has no rows"),
    "empty": ("", "is empty"),
    "only blanks": ("\n\n", "is empty"),
}


@pytest.mark.parametrize(("content", "message"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_error_names_file_line_and_column(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"events\.csv.*{message}"):
        prepare_text(tmp_path, content)
    assert not list((tmp_path / "home/prepared").glob("*/*"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSON_LINE + '\n{"user_id": "u", "item', "line 3, column 23"),
        ("a.jsonl", JSON_LINE + '\n{"user_id": "u", "timestamp": 1}', "line 3, column item_id"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "[Tt]runcated"),
        ("a.parquet", CLEAN, "reading failed"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
    ids=["truncated json", "missing key", "gzip", "parquet", "xlsx"],
)
def test_errors_in_other_formats(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        prepare_text(tmp_path, content, name)


def read_invalid_rows(directory):
    return list(map(json.loads, (directory / "_invalid_rows.jsonl").read_text().splitlines()))


def test_skip_invalid_rows_counts_and_writes_them(tmp_path, monkeypatch):
    monkeypatch.setattr("ccformer.data.readers.sql_table.MAX_BATCH_ROWS", 2)
    invalid_lines = ['u,"open,1,1,0\n', ",i,never,1,0\n", "u,i\n", "u,i,1700000000,maybe,0\n"]
    lines = [
        invalid_lines[0],
        LINES[0],
        *invalid_lines[1:3],
        *LINES[1:],
        invalid_lines[3],
        LINES[0],
    ]
    log = prepare_text(tmp_path, HEADER + "".join(lines), skip_invalid_rows=True)
    assert list_rows(log) == ROWS
    assert parse_summary(log)["rows"] == "8 read, 4 invalid, 1 merged, 3 kept, which make 3 events"
    actual = sorted((row["line"], row["text"] + "\n") for row in read_invalid_rows(tmp_path))
    assert actual == list(zip((2, 4, 5, 8), invalid_lines, strict=True))


@pytest.mark.parametrize("last_line", ["u,i,1700000000,1,", "u,i,17"])
def test_skip_invalid_rows_skips_truncated_last_line(tmp_path, last_line):
    assert list_rows(prepare_text(tmp_path, CLEAN + last_line, skip_invalid_rows=True)) == ROWS
    assert [row["text"] for row in read_invalid_rows(tmp_path)] == [last_line]


def test_skip_invalid_rows_in_json_and_parquet(tmp_path):
    rows = {"user_id": ["v", None], "item_id": ["i", "j"], "timestamp": [1700000000] * 2}
    pq.write_table(pa.table(rows), tmp_path / "a.parquet")
    write_file(tmp_path / "a.jsonl", '{"user\n' + JSON_LINE + '{"user_id": "w"}\n')
    log = prepare_files(tmp_path, tmp_path / "a.*", skip_invalid_rows=True)
    assert [row[0] for row in list_rows(log)] == ["u", "v"]
    *json_rows, parquet_row = read_invalid_rows(tmp_path)
    assert [row["line"] for row in json_rows] == [1, 3]
    assert (parquet_row["row"], parquet_row["cells"]["item_id"]) == (2, "j")


def test_skip_invalid_rows_fails_if_no_row_is_valid(tmp_path):
    with pytest.raises(UserError, match=r"every row is invalid.*line 2.*--time-format"):
        prepare_text(tmp_path, HEADER + "u,i,01/02/2020,1,0\n", skip_invalid_rows=True)
