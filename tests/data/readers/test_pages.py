import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ccformer.common.errors import UserError
from ccformer.common.time_utils import SECOND
from support.logs import list_rows, parse_summary, prepare_files, prepare_text

EXPECTED_ROWS = [
    ("u", "1", SECOND, ()),
    ("u", "2", SECOND, ("click",)),
    ("v", "2", 2 * SECOND, ()),
    ("v", "3", 2 * SECOND, ()),
]
HEADER = "user_id,timestamp,shown,clicked\n"
OPTIONS = {"shown_column": "shown", "clicked_column": "clicked"}


@pytest.mark.parametrize(
    "rows",
    ["u,1,1|2,2.0\nv,2,2|3,\n", 'u,1,"1,2",2\nv,2,"2,3",\n', "u,1,[1 2],[2]\nv,2,[2 3],[]\n"],
)
def test_shown_and_clicked_lists(tmp_path, rows):
    log = prepare_text(tmp_path, HEADER + rows, **OPTIONS)
    assert (list_rows(log), log.info.shape) == (EXPECTED_ROWS, "impressions")


def test_mind_layout(tmp_path):
    content = "7\tu\t1\t8 9\t1-0 2-1\n8\tv\t2\t\t2-0 3-0\n"
    columns = ("request_id", "user_id", "timestamp", "history", "impressions")
    log = prepare_text(tmp_path, content, columns=columns, shown_column="impressions")
    assert list_rows(log) == EXPECTED_ROWS
    with pytest.raises(UserError, match=r"line 1, column history.*--clicked-column"):
        prepare_text(tmp_path, content, columns=columns, shown_column="history")


def test_ebnerd_layout(tmp_path):
    columns = {"user_id": ["u", "v", "w"], "timestamp": [1, 2, 3], "is_subscriber": [1, 0, 0]}
    columns |= {"shown": [[1, 2], [2, 3], []], "clicked": [[2], [], None]}
    pq.write_table(pa.table(columns), tmp_path / "behaviors.parquet")
    log = prepare_files(tmp_path, tmp_path / "behaviors.parquet", **OPTIONS)
    assert (list_rows(log), log.info.ignored) == (EXPECTED_ROWS, ("is_subscriber",))
    assert parse_summary(log)["pages"] == "3 read, 1 empty"


def test_amazon_personalize_layout(tmp_path):
    content = "USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE,IMPRESSION\nu,b,1,watch,a|b\nu,c,2,buy,\n"
    log = prepare_text(tmp_path, content, shown_column="IMPRESSION")
    assert [row[1::2] for row in list_rows(log)] == [("a", ()), ("b", ("watch",)), ("c", ("buy",))]


def test_invalid_page_is_skipped_entirely(tmp_path):
    rows = "w,1,1|1.23457E+15,1\nu,1,1|2,2\n,1,4|5,4\nv,2,2|3,\n"
    log = prepare_text(tmp_path, HEADER + rows, skip_invalid_rows=True, **OPTIONS)
    assert (list_rows(log), parse_summary(log)["pages"]) == (EXPECTED_ROWS, "4 read, 2 invalid")
