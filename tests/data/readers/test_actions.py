import pytest

from ccformer.common.errors import UserError
from support.logs import list_rows, prepare_files, prepare_text, write_file

RATED = (
    "user_id,item_id,timestamp,rating,click,autoplay,tab\n"
    "u,a,1,4.5,1,0,home\nu,b,2,3,0,1,Search\nu,c,3,NULL,1,1,\n"
)


def list_actions(log):
    return [actions for *_, actions in list_rows(log)]


def prepare_columns(directory, header, rows, **options):
    """Read a log with the given columns after the ids and the time."""
    lines = "".join(f"u,i,{time},{row}\n" for time, row in enumerate(rows))
    return prepare_text(directory, f"user_id,item_id,timestamp,{header}\n{lines}", **options)


def test_flag_columns_are_actions_and_other_columns_are_ignored(tmp_path):
    log = prepare_text(tmp_path, RATED, tasks=("CLICK",))
    assert (log.info.tasks, log.info.actions) == (("click",), ("click", "autoplay"))
    assert log.info.ignored == ("rating", "tab")


@pytest.mark.parametrize("option", ["ignore", "context", "item_features"])
def test_option_excludes_flag_column_from_actions(tmp_path, option):
    assert prepare_text(tmp_path, RATED, **{option: ("autoplay",)}).info.actions == ("click",)


def test_condition_is_an_action(tmp_path):
    tasks = ("liked=rating>=4", "searched=tab==search")
    log = prepare_text(tmp_path, RATED, tasks=tasks, ignore=("click", "autoplay"))
    assert (log.info.shape, log.info.tasks) == ("impressions", ("liked", "searched"))
    assert list_actions(log) == [("liked",), ("searched",), ()]


def test_each_row_has_its_context(tmp_path):
    log = prepare_text(tmp_path, RATED, context=("tab", "rating"))
    assert log.contexts.kinds == {"rating": "number", "tab": "category"}
    assert log.contexts.get_records(log.row_contexts) == [
        {"rating": "4.5", "tab": "home"},
        {"rating": "3", "tab": "Search"},
        {},
    ]


def test_amazon_personalize_action_log(tmp_path):
    content = "USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE\nu,a,1,Buy\nu,b,2,view\nu,b,2,Buy\nu,c,3,view\n"
    log = prepare_text(tmp_path, content + "u,d,4,view\n")
    assert (log.info.shape, log.info.tasks) == ("actions", ("view", "Buy"))
    assert list_actions(log) == [("Buy",), ("Buy", "view"), ("view",), ("view",)]
    with pytest.raises(UserError, match="line 6, column EVENT_TYPE: 'buy' is spelled 'Buy'"):
        prepare_text(tmp_path, content + "u,d,4,buy\n")


@pytest.mark.parametrize(
    ("both", "neither"),
    [("a|b", ""), ("a | b", "NULL"), ("\"['a', 'b']\"", "[]"), ('"{a,b}"', "{}"), ('"a,b"', "")],
)
def test_empty_action_list_is_an_impression(tmp_path, both, neither):
    log = prepare_columns(tmp_path, "actions", [neither, *[both] * 99])
    assert (log.info.shape, list_actions(log)[:2]) == ("impressions", [(), ("a", "b")])


@pytest.mark.parametrize(
    ("header", "rows", "shape", "tasks"),
    [
        ("is_mobile,click", ["1,0", "0,1"], "impressions", ("click", "is_mobile")),
        ("is_hate,ad_clicked", ["1,0", "0,1"], "impressions", ("ad_clicked", "is_hate")),
        ("event_type,click", ["feed,0", "feed,1"], "impressions", ("click",)),
        ("event,click", ["view,0", "view,1"], "impressions", ("click",)),
        ("action,is_gift", ["buy,0", "buy,1"], "actions", ("buy",)),
        ("action", ["shown", "shown", "click"], "actions", ("click", "shown")),
        ("event_type", ["impression", "impression", "👍"], "actions", ("👍", "impression")),
        ("action", ["👍", "👎"], "actions", ("👍", "👎")),
        ("event,quantity", ["view,1", "buy,1", "view,1"], "actions", ("view", "buy")),
        ("event,quantity", ["e1,1", "e2,1"], "actions", ("interaction",)),
        ("quantity", "1111112", "actions", ("interaction",)),
        ("Unnamed: 0", "01", "actions", ("interaction",)),
        ("click", "111", "actions", ("click",)),
        ("click", ["1", ""], "impressions", ("click",)),
    ],
)
def test_default_shape_and_tasks(tmp_path, header, rows, shape, tasks):
    log = prepare_columns(tmp_path, header, rows)
    assert (log.info.shape, log.info.tasks) == (shape, tasks)


@pytest.mark.parametrize(
    ("header", "rows", "choices"),
    [("is_gift", "01", ["is_gift"]), ("event_type,click", ["view,0", "view,1"], ["click", "view"])],
)
def test_ambiguous_default_task_lists_choices(tmp_path, header, rows, choices):
    with pytest.raises(UserError, match=f"choose --tasks from {', '.join(choices)}"):
        prepare_columns(tmp_path, header, rows)
    for task in choices:
        assert prepare_columns(tmp_path, header, rows, tasks=(task,)).info.actions == (task,)


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("click", "0100102"),
        ("click,is_mobile", [f"{click},{index % 2}" for index, click in enumerate("0100102")]),
        ("click,like", [f"{2 if n == 6 else n % 2},{n % 3 // 2}" for n in range(200)]),
    ],
    ids=["alone", "beside another flag", "beside another task"],
)
def test_invalid_label_does_not_drop_its_column(tmp_path, header, rows):
    with pytest.raises(UserError, match="line 8, column click: '2' is not 0/1"):
        prepare_columns(tmp_path, header, rows)


def test_partial_log_may_lack_a_task(tmp_path):
    rows = [f"{n % 2},{2 if n == 7 else n % 2}" for n in range(200)]
    options = {"tasks": ("click", "skip=click==0", "buy"), "requires_all_tasks": False}
    log = prepare_columns(tmp_path, "click,comments", rows, **options)
    assert log.info.actions == ("click", "skip")


def test_late_feedback_joins_its_event_and_keeps_its_time(tmp_path):
    content = "user_id,item_id,timestamp,request_id,like\nu,a,9,r,1\nu,a,2,r,0\nu,a,5,,0\n"
    rows = prepare_text(tmp_path, content).rows[["event_time", "time", "actions"]]
    assert rows.tolist() == [(2e6, 2e6, 0), (2e6, 9e6, 1), (5e6, 5e6, 0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": ("clik",)}, "no action 'clik', only click, autoplay"),
        ({"tasks": ("rating",)}, "line 2, column rating: '4.5' is not 0/1.*rating=rating>0"),
        ({"tasks": ("rating>=4",)}, "NAME=CONDITION"),
        ({"tasks": ("liked=stars>=4",)}, "no column 'stars'"),
        ({"tasks": ("liked=tab>=4",)}, "line 2, column tab: 'home' is not a plain number"),
        ({"tasks": ("a=rating>3", "a=rating<2")}, "same name"),
        ({"context": ("page",)}, "no column 'page'"),
        ({"tasks": ("click",), "context": ("click",)}, "--context.*would leak"),
        ({"tasks": ("liked=rating>=4",), "item_features": ("rating",)}, "--item-features.*leak"),
        ({"ignore": ("autopaly",)}, "--ignore: .*'autopaly'"),
        ({"time_zone": "Mars/Base"}, "--time-zone"),
        ({"time_format": "%Q"}, "--time-format"),
        ({"clicked_column": "click"}, "needs --shown-column"),
    ],
)
def test_invalid_option_is_rejected(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        prepare_text(tmp_path, RATED, **options)


def test_action_missing_from_one_file_is_not_read_as_zeros(tmp_path):
    write_file(tmp_path / "day1.csv", "user_id,item_id,timestamp,click\nu,a,1,1\n")
    write_file(tmp_path / "day2.csv", "user_id,item_id,timestamp,click,like\nu,a,2,1,1\n")
    with pytest.raises(UserError, match=r"day1\.csv has no column 'like'"):
        prepare_files(tmp_path, tmp_path / "day*.csv")
