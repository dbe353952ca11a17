import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ccformer.common.errors import UserError
from ccformer.common.time_utils import SECOND
from ccformer.features.ids import hash_ids
from ccformer.features.spec import Feature
from support.logs import (
    get_records_by_id,
    parse_summary,
    prepare_files,
    prepare_items,
    prepare_text,
    write_file,
)


def read_records(directory, content, **options):
    return get_records_by_id(prepare_items(directory, content, **options).items)


def get_records_at(log, item_ids, seconds):
    indices = log.items.find_indices(hash_ids(item_ids))
    return log.item_versions.get_records(
        log.find_item_versions(indices, np.array(seconds) * SECOND)
    )


def test_kinds_are_inferred(tmp_path):
    columns = {
        "Unnamed: 0": ("", lambda n: n),
        "id": ("", lambda n: n),
        "country": ("category", lambda n: ["NA", "DE"][n % 2]),
        "agent": ("category", lambda n: f"{n:03}"),
        "size": ("category", lambda n: n % 3),
        "authorId": ("category", lambda n: 1000 + n),
        "genres": ("list", lambda n: ["Drama", "Drama", "Drama|Science fiction"][n % 3]),
        "sizes": ("list", lambda n: f"{n}|2|3|4"),
        "embedding": ("vector", lambda n: f"{n}|0.5|3|4"),
        "price": ("number", lambda n: n / 4 if n else "NA"),
        "year": ("number", lambda n: 1950 + n),
        "play_time": ("number", lambda n: 45_000 + n),
        "released": ("date", lambda n: f"{1950 + n}-03-04"),
        "seen": ("date", lambda n: f"{n % 28 + 1} Mar 2020"),
        "CREATION_TIMESTAMP": ("date", lambda n: 1_600_000_000 + n),
        "blurb": ("words", lambda n: f"Story number {n}"),
        "title": ("words", lambda n: "Heat"),
        "image_url": ("text", lambda n: f"/{n}.png"),
    }
    rows = [",".join(str(make_cell(n)) for _, make_cell in columns.values()) for n in range(40)]
    path = write_file(tmp_path / "features.csv", "\n".join([",".join(columns), *rows]))
    log = prepare_files(tmp_path, items=path, users=path, kinds=("blurb=words",))
    assert log.items.columns == {name: kind for name, (kind, _) in columns.items() if kind}
    assert log.users.columns == log.items.columns | {"title": "text"}
    assert "image_url" not in log.items.kinds
    record = get_records_by_id(log.items)["0"]
    assert (record["country"], record["agent"], "price" in record) == ("NA", "000", False)
    assert record["seen"] == "2020-03-01T00:00:00Z"
    assert prepare_files(tmp_path, items=path).items.columns["blurb"] == "words"


def test_file_and_api_values_give_same_tokens(tmp_path):
    values = {"tags": ["a", "b"], "genre_id": 9.0, "sale": True, "price": 2.5, "on": "2020-03-04"}
    pq.write_table(pa.Table.from_pylist([{"id": 7.0} | values]), tmp_path / "items.parquet")
    csv_text = "id;tags;genre_id;sale;price;on\n7;a|b;9.0;TRUE;2,5;2020/03/04"
    for path in (
        tmp_path / "items.parquet",
        write_file(tmp_path / "a.csv", csv_text),
        write_file(tmp_path / "a.jsonl", json.dumps({"id": 7} | values)),
    ):
        items = prepare_files(tmp_path, items=path).items
        assert items.kinds.keys() == values.keys()
        for name, kind in items.kinds.items():
            feature = Feature(name=name, kind=kind, slots=2, edges=(2.4, 2.6))
            tokens = feature.tokenize(get_records_by_id(items)["7"][name])
            assert tokens == feature.tokenize(values[name]) != []


@pytest.mark.parametrize("cell", ["-", '"1,200"', "$5", "Infinity"])
def test_invalid_number_is_rejected_unless_kind_is_set(tmp_path, cell):
    content = f"item_id,price\na,1.5\nb,\nc,{cell}\nd,7\n"
    with pytest.raises(UserError, match=r"items\.csv, line 4, column price.*--kinds"):
        prepare_items(tmp_path, content)
    log = prepare_items(tmp_path, content, kinds=("price=category",))
    assert (log.items.kinds, log.info.explicit_kinds) == ({"price": "category"}, ("price",))


def test_thousands_separator_requires_decimal_mark(tmp_path):
    content = "item_id;price;stock\na;12,5;1.500\n"
    with pytest.raises(UserError, match=r"line 2, column stock: '1\.500'.*--decimal-mark"):
        prepare_items(tmp_path, content)
    expected = {"a": {"price": "12.5", "stock": "1500"}}
    assert read_records(tmp_path, content, decimal_mark=",") == expected
    assert (
        read_records(tmp_path, "item_id;price;stock\na;12.5;1,500\n", decimal_mark=".") == expected
    )


@pytest.mark.parametrize("cell", ["45720", "30000", "20250304"])
def test_date_written_as_number_is_rejected(tmp_path, cell):
    with pytest.raises(UserError, match=r"line 2, column released: .*could be"):
        prepare_items(tmp_path, f"item_id,released\na,{cell}\n")


def test_totals_row_is_not_an_item(tmp_path):
    content = "item_id,price,brand\nTotal,1.5,Acme\nb,2.5,Lumo\n"
    assert set(read_records(tmp_path, content)) == {"Total", "b"}
    with pytest.raises(UserError, match="line 4, column item_id: 'Sum' labels a row of totals"):
        prepare_items(tmp_path, content + "Sum,4,\n")


def test_summary_counts_near_duplicate_categories(tmp_path):
    log = prepare_items(tmp_path, "item_id,color\na,Red\nb,red\nc,blue\n")
    assert "2 values differ from another only in case" in parse_summary(log)["item features"]


def test_missing_markers_in_every_kind(tmp_path):
    content = (
        "item_id,brand,tags,price,title,created_at\na,\\N,\\N,\\N,NULL,0000-00-00 00:00:00\n"
        "b,Acme,x|y,2.5,Hat,2025-01-02 10:00:00\n"
    )
    assert read_records(tmp_path, content)["a"] == {}


@pytest.mark.parametrize(
    "cells",
    [
        ('[""Men\'s"", \'b, c\']', "[]"),
        ('[""Men\'s"" \'b, c\']', "[]"),
        ('[\n  ""Men\'s"",\n  ""b, c""\n]', "[]"),
        ('{Men\'s,""b, c""}', "{}"),
    ],
    ids=["pandas", "numpy", "snowflake", "postgres"],
)
def test_serialized_lists(tmp_path, cells):
    items = prepare_items(tmp_path, 'item_id,tags\nx,"{}"\ny,"{}"\n'.format(*cells)).items
    assert items.columns == {"tags": "list"}
    assert get_records_by_id(items) == {"x": {"tags": "Men's|b, c"}, "y": {}}


def test_malformed_list_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"line 3, column tags: .*quote is not closed"):
        prepare_items(tmp_path, "item_id,tags\nx,['a']\ny,['a]\n")


def test_commas_separate_members_unless_column_has_bars(tmp_path):
    content, kinds = 'item_id,tags\na,"red, wool"\n', ("tags=list",)
    assert read_records(tmp_path, content, kinds=kinds)["a"] == {"tags": "red|wool"}
    assert read_records(tmp_path, content + "b,x|y\n", kinds=kinds)["a"] == {"tags": "red, wool"}


def test_values_do_not_depend_on_inferred_kind(tmp_path):
    rows = [f"{n},{1 + n % 2}.0\n" for n in range(40)]
    full, part = (prepare_items(tmp_path, "id,tier\n" + "".join(rows[:n])).items for n in (40, 2))
    assert (full.columns, part.columns) == ({"tier": "category"}, {"tier": "number"})
    assert get_records_by_id(part)["1"] == get_records_by_id(full)["1"] == {"tier": "2"}


def test_nested_keys_are_features(tmp_path):
    content = '# A comment\n{"id": "a", "seller": {"city": "Oslo"}, "debug": {"x": 1}}\n'
    records = read_records(tmp_path, content, name="a.jsonl", ignore=("debug",))
    assert records == {"a": {"seller.city": "Oslo"}}
    records = read_records(tmp_path, content + '{"id": "b", "seller": "Acme"}', name="a.jsonl")
    assert records["b"] == {"seller": "Acme"}


def test_vectors_in_every_format(tmp_path):
    rows = [{"id": "a", "embedding": [0.1, -2.0, 3e-7, 4.0] * 1024}, {"id": "b", "embedding": None}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in (
        tmp_path / "a.parquet",
        write_file(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows))),
        write_file(tmp_path / "a.csv", f'id,embedding\na,"{rows[0]["embedding"]}"\nb,\n'),
    ):
        items = prepare_files(tmp_path, items=path).items
        assert get_records_by_id(items) == {"a": {"embedding": rows[0]["embedding"]}, "b": {}}
        vectors = items.get_vectors("embedding", items.find_indices(hash_ids(["a", "b"])))
        assert np.array_equal(vectors, np.float32([rows[0]["embedding"], [0] * 4096]))


@pytest.mark.parametrize("vector", [[1.0], [1.0, float("nan")], [1.0, None], [1.0, 1e39]])
def test_invalid_vector_is_rejected(tmp_path, vector):
    columns = {"id": ["a", "b", "c", "d"], "v": [[0.5, 1.0], None, [2.0, 3.0], vector]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"row 4, column v: .* is not a vector of 2 finite numbers"):
        prepare_files(tmp_path, items=tmp_path / "a.parquet", kinds=("v=vector",))


def test_files_are_merged_by_id_unless_they_conflict(tmp_path):
    colors = write_file(tmp_path / "a.csv", "item_id,color\na,red\nb,\na,red\n")
    prices = write_file(tmp_path / "b.csv", "id,price\na,2.5\nc,1.5\n")
    expected = {"a": {"color": "red", "price": "2.5"}, "b": {}, "c": {"price": "1.5"}}
    assert get_records_by_id(prepare_files(tmp_path, items=(colors, prices)).items) == expected
    paths = colors, prices, write_file(tmp_path / "c.csv", "item_id,color\nb,\na,blue\n")
    with pytest.raises(UserError, match=r"c\.csv, line 3, column item_id: 'a' is listed before"):
        prepare_files(tmp_path, items=paths)
    log = prepare_files(tmp_path, items=paths, skip_invalid_rows=True)
    assert (get_records_by_id(log.items), log.report.invalid_row_counts) == (expected, {"items": 1})


def test_item_file_with_time_column_gives_versions(tmp_path):
    dated = "item_id,updated_at,price,badge\na,20,8.5,\na,10,9.5,sale\nb,30,1.5,\n"
    paths = write_file(tmp_path / "a.csv", dated), write_file(tmp_path / "b.csv", "id,brand\na,X\n")
    log = prepare_files(tmp_path, items=paths)
    old, new = {"brand": "X", "price": "9.5", "badge": "sale"}, {"brand": "X", "price": "8.5"}
    assert get_records_by_id(log.items) == {"a": new, "b": {"price": "1.5"}}
    assert get_records_at(log, "aaaab", [5, 19, 20, 99, 5]) == [
        old,
        old,
        new,
        new,
        {"price": "1.5"},
    ]


def test_partition_directory_dates_item_snapshots(tmp_path):
    for day, price in ((2, "1.5"), (3, "2.5")):
        write_file(tmp_path / f"items/dt=1970-01-0{day}/part.csv", f"id,price\na,{price}\n")
    log = prepare_files(tmp_path, items=tmp_path / "items", item_time_column="dt")
    assert get_records_at(log, "aa", [172_799, 172_800]) == [{"price": "1.5"}, {"price": "2.5"}]


def test_time_column_with_one_row_per_item_is_a_feature_unless_named(tmp_path):
    content = "item_id,updated_at\na,2025-01-02\nb,2025-01-03\n"
    assert prepare_items(tmp_path, content).items.columns == {"updated_at": "date"}
    assert prepare_items(tmp_path, content, item_time_column="updated_at").items.columns == {}


def test_item_features_in_log_are_point_in_time(tmp_path):
    rng = random.Random(0)
    rows = [(rng.choice("abcde"), time, rng.choice(["x", "x", "y", ""])) for time in range(200)]
    lines = [f"u,{item},{time},{tier}\n" for item, time, tier in rng.sample(rows, len(rows))]
    content = "user_id,item_id,timestamp,tier\n" + "".join(lines)
    log = prepare_text(tmp_path, content, item_features=("tier",))
    latest, expected = {item: tier for item, _, tier in reversed(rows) if tier}, []
    for item, _, tier in rows:
        latest[item] = tier or latest[item]
        expected.append({"tier": latest[item]})
    assert get_records_at(log, [row[0] for row in rows], range(200)) == expected
    assert get_records_by_id(log.items) == {item: {"tier": tier} for item, tier in latest.items()}
    assert log.info.ignored == ()
