import subprocess

import numpy as np
import pytest

from ccformer.common.errors import UserError
from ccformer.common.time_utils import SECOND
from ccformer.data.preparation import writer
from ccformer.data.preparation.pipeline import prepare_log
from ccformer.data.readers import sql_table
from ccformer.data.source import LogSource
from ccformer.features.events import make_rows, merge_rows
from ccformer.features.ids import NO_ID, hash_id
from support.logs import get_records_by_id, list_rows, parse_summary, prepare_text, write_file
from support.server import CCFORMER, build_environment

HEADER = "user_id,item_id,timestamp,click\n"


def test_batched_merge_equals_single_merge(tmp_path, monkeypatch):
    monkeypatch.setattr(sql_table, "MAX_BATCH_ROWS", 300)
    monkeypatch.setattr(writer, "MERGE_ROWS", 100)
    rows = np.random.default_rng(0).integers([40, 4, 30, 5, 2, 3], size=(2000, 6)).tolist()
    header = "user_id,item_id,timestamp,request_id,click,tab\n"
    lines = [f"{u},{i},{t},{r or ''},{c},t{tab}\n" for u, i, t, r, c, tab in rows]
    log = prepare_text(tmp_path, header + "".join(lines), context=("tab",))
    for user, user_id in enumerate(log.users.get_ids()):
        user_rows = [
            (hash_id(str(i)), t * SECOND, hash_id(str(r)) if r else NO_ID, c)
            for u, i, t, r, c, _ in rows
            if str(u) == user_id
        ]
        expected = merge_rows(make_rows(*zip(*user_rows, strict=True))).rows
        assert log.get_user_rows(user).tolist() == expected.tolist()
    spans = [span for span, _ in log.iter_chunks(64)]
    assert [0] + [span.stop for span in spans] == [span.start for span in spans] + [len(log.rows)]

    reversed_log = prepare_text(tmp_path, header + "".join(lines[::-1]), context=("tab",))
    assert reversed_log.row_contexts.tolist() == log.row_contexts.tolist()


def test_fingerprint_depends_only_on_contents(tmp_path):
    def get_fingerprint(*rows, **options):
        return prepare_text(tmp_path, HEADER + "".join(rows), **options).directory.name

    rows = ["u,a,1,1\n", "v,b,2,0\n"]
    fingerprint = get_fingerprint(*rows)
    assert fingerprint == get_fingerprint(*rows[::-1], name="other.csv")
    assert fingerprint != get_fingerprint(rows[0], "v,b,2,1\n")
    assert fingerprint != get_fingerprint(*rows, ignore=("click",))


def test_command_removes_prepared_logs_and_escapes_unencodable_ids(tmp_path):
    log_in_use = prepare_text(tmp_path, HEADER + "李,a,1,1\n")
    root = tmp_path / "home/prepared"
    expected_paths = set(root.iterdir())
    write_file(root / "killed.lock", "")
    write_file(root / "killed/rows.bin", "")
    command = [CCFORMER, "import", tmp_path / "events.csv", "--home", tmp_path / "home"]
    output = subprocess.check_output(command, env=build_environment({"PYTHONIOENCODING": "cp1252"}))
    assert rb"\u674e (1, 100.0%)" in output
    assert set(root.iterdir()) == expected_paths
    assert (log_in_use.directory / "rows.bin").exists()
    assert root.stat().st_mode & 0o077 == 0


def test_erased_users_are_excluded_and_counted(tmp_path):
    source = LogSource(
        events=(write_file(tmp_path / "events.csv", HEADER + "erased,a,1,1\nu,b,2,0\n"),),
        users=write_file(tmp_path / "users.csv", "user_id,city\nerased,Oslo\nu,Lima\n"),
    )
    log = prepare_log(source, tmp_path, erased=[hash_id("erased")])
    assert list_rows(log) == [("u", "b", 2 * SECOND, ())]
    assert get_records_by_id(log.users) == {"u": {"city": "Lima"}}
    assert parse_summary(log)["rows"].startswith("2 read, 1 of erased users, 1 kept")


def test_summary_accounts_for_input(tmp_path):
    rows = [
        "bot,a,0,1,5",
        "bot,a,4000000000,0,5",
        "bot,b,1700000000,1,7",
        "\x1b[2J,b,1700000060,0,9",
    ]
    items = write_file(tmp_path / "items.csv", "item_id,price\na,1.5\nzo\xeb,2.5\nzoe\u0308,\n")
    content = "\n".join(["Title", "user_id,item_id,timestamp,click,watched", *rows, rows[0]])
    log = prepare_text(tmp_path, content, items=items)
    assert log.info.valid_time_range == (1_700_000_000 * SECOND, 1_700_000_060 * SECOND)
    assert parse_summary(log) == {
        "files": "2 found, 2 read",
        "lines skipped": "1 titles, comments or repeated headers",
        "shape": "impressions: the items that were shown and ignored are the negatives",
        "rows": "5 read, 1 merged, 4 kept, which make 4 events",
        "users": "2",
        "items": "2, of which 1 have features",
        "time": "2023-11-14T22:13:20Z to 2023-11-14T22:14:20Z",
        "outlier times": "1 rows before 1980, 1 rows in the future",
        "tasks": "click 50.00%",
        "events per user": "median 3, 99th percentile 3, max 3",
        "top users": r"bot (3, 75.0%), \x1b[2J (1, 25.0%)",
        "item rows": "3 read; 2 items have features",
        "item features": "price (number)",
        "item ids": "2 differ from another id only in Unicode form",
        "columns ignored": "watched",
    }


def test_log_entirely_in_future_is_rejected(tmp_path):
    with pytest.raises(UserError, match="in the future: 2096"):
        prepare_text(tmp_path, HEADER + "u,a,4000000000,1\n")
