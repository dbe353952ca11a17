import pytest
from typer.testing import CliRunner

from ccformer.cli.main import build_app
from ccformer.common.errors import UserError
from ccformer.common.time_utils import HOUR, SECOND, format_time, get_current_time
from ccformer.data.preparation.pipeline import prepare_log
from ccformer.data.source import LogSource
from ccformer.features.values import format_value
from ccformer.store import Event, open_store
from support.logs import get_records_by_id, list_rows, prepare_files, write_file

APP = build_app()
START = 1_700_000_000 * SECOND
CLICK_HEADER = "user_id,item_id,timestamp,click\n"
POSTED_EVENTS = [
    Event("007", " =1+1", START + 1, (), "r1", {"tab": "home"}),
    Event("007", " =1+1", START + 60 * SECOND, ("addToCart", "Buy"), "r1", None, 12.5),
    Event("NA", "b", START, ("Buy",)),
]


def run_command(home, *arguments):
    arguments = [*map(str, arguments), "--home", str(home)]
    result = CliRunner().invoke(APP, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def import_text(home, content, *options):
    return run_command(home, "import", write_file(home / "log.csv", content), *options)


def import_directory(home, directory):
    features = ["--items", directory / "items.parquet", "--users", directory / "users.parquet"]
    run_command(home, "import", directory / "events.parquet", *features)


def read_events(home):
    with open_store(home) as store:
        events = (event for batch in store.scan_events() for event in batch.to_events())
        return sorted(event._replace(actions=sorted(event.actions)) for event in events)


def read_features(home):
    with open_store(home) as store:
        return dict(
            record for page in (*store.scan_items(), *store.scan_users()) for record in page
        )


def read_store(home):
    return read_events(home), read_features(home)


@pytest.fixture
def home(tmp_path):
    with open_store(tmp_path / "home") as store:
        store.add_actions(["addToCart", "Buy"])
        store.add_events(POSTED_EVENTS)
        store.put_items([("b", {"Color": "red", "tags": "x|y"}), ("c", {"price": "2.5"})])
        store.put_items([("c", {"embedding": [0.1, 0.25, -3.0, 4.0]})])
        store.put_users([("007", {"city": "Oslo"})])
    return tmp_path / "home"


def test_export_round_trips(home, tmp_path):
    expected = read_store(home)
    assert len(expected[0]) == len(POSTED_EVENTS)
    run_command(home, "data", "export", tmp_path / "out")
    for target in (home, tmp_path / "new"):
        import_directory(target, tmp_path / "out")
        assert read_store(target) == expected
    output = run_command(home, "data", "check", tmp_path / "out/events.parquet", "--context", "tab")
    assert "impressions" in output
    assert "tab (category)" in output
    with pytest.raises(UserError, match=r"events\.parquet exists"):
        run_command(home, "data", "export", tmp_path / "out")


def test_export_preserves_values_that_files_would_reject(tmp_path):
    unusual = {"price": "ask", "on": "01/02/2020", "sale": "TRUE", "size": "9.0", "item_id": "x"}
    usual = {"price": 2.5, "on": "2020-03-04", "sale": True, "Size": ["s", 1], "size": "NA"}
    items = {"null": unusual, "a": usual, "b": usual | {"price": 3.5}}
    with open_store(tmp_path / "home") as store:
        store.add_actions(["a,b", "Like", "like"])
        store.add_events([Event("undefined", "a", START, ("a,b", "Like", "like"), "NULL", unusual)])
        store.put_items(items.items())
    expected = read_store(tmp_path / "home")
    run_command(tmp_path / "home", "data", "export", tmp_path / "out")
    for target in ("home", "new"):
        import_directory(tmp_path / target, tmp_path / "out")
    assert read_store(tmp_path / "home") == expected
    assert read_events(tmp_path / "new") == expected[0]
    assert read_features(tmp_path / "new") == {
        item_id: {name: format_value(value) for name, value in record.items()}
        for item_id, record in items.items()
    }


def test_empty_store_round_trips(tmp_path):
    open_store(tmp_path / "home").close()
    run_command(tmp_path / "home", "data", "export", tmp_path / "out")
    import_directory(tmp_path / "home", tmp_path / "out")
    assert read_store(tmp_path / "home") == ([], {})


def test_read_only_commands_do_not_create_a_home(tmp_path):
    with pytest.raises(UserError, match="typo"):
        run_command(tmp_path / "typo", "data", "export", tmp_path / "out")
    events = write_file(tmp_path / "log.csv", CLICK_HEADER + "u,a,1,1\n")
    assert "No store exists" in run_command(tmp_path / "typo", "data", "check", events)
    assert list(tmp_path.iterdir()) == [events]


@pytest.mark.parametrize(
    ("column", "first_cell", "shape"),
    [("actions", "", "impressions"), ("action", "buy", "actions")],
)
def test_export_keeps_shape_and_task_order(tmp_path, column, first_cell, shape):
    rows = "".join(f"u,a,{n},{'buy' if n < 9 else 'view'}\n" for n in range(1, 100))
    content = f"user_id,item_id,timestamp,{column}\nu,a,0,{first_cell}\n{rows}"
    import_text(tmp_path, content, "--tasks", "buy")
    with open_store(tmp_path) as store:
        store.add_events([Event("v", "a", SECOND)])
    run_command(tmp_path, "data", "export", tmp_path / "out")
    info = prepare_files(tmp_path, tmp_path / "out/events.parquet").info
    assert (info.shape, info.tasks) == (shape, ("buy", "view"))


def test_export_keeps_conditions(tmp_path):
    content = "user_id,item_id,timestamp,rating\nu,a,{},4\n"
    import_text(tmp_path / "a", content.format(1), "--tasks", "liked=rating>=4")
    run_command(tmp_path / "a", "data", "export", tmp_path / "out")
    exported = tmp_path / "out/events.parquet"
    assert prepare_files(tmp_path, exported, tasks=("liked=rating>=4",)).info.tasks == ("liked",)
    run_command(tmp_path / "b", "import", exported)
    import_text(tmp_path / "b", content.format(2))
    assert [event.actions for event in read_events(tmp_path / "b")] == [["liked"]] * 2
    import_text(tmp_path / "c", content.format(1), "--tasks", "liked=rating>=3")
    with pytest.raises(UserError, match="have liked=rating>=3, and would be mixed"):
        run_command(tmp_path / "c", "import", exported)


def test_import_reports_future_rows(tmp_path):
    output = import_text(tmp_path, CLICK_HEADER + "u,a,1700000000,1\nu,b,2099-01-01,1\n")
    assert "Left out 1 rows whose times are in the future" in output
    assert read_events(tmp_path) == [Event("u", "a", START, ["click"])]


def test_conflicts_are_counted_and_replace_overwrites_them(tmp_path):
    import_text(tmp_path, CLICK_HEADER + "u,a,1,1\nu,a,2,1\nu,b,3,0\nu,x,3,1\nv,a,3,1\n")
    corrected = CLICK_HEADER + "u,a,2,0\nu,b,3,0\nu,c,4,1\n"
    assert "rows: 1 added, 1 unchanged, 1 conflicting" in import_text(tmp_path, corrected)
    assert "Deleted 4 stored rows" in import_text(tmp_path, corrected, "--replace")
    assert [
        (*event[:2], event.time // SECOND, *event.actions) for event in read_events(tmp_path)
    ] == [
        ("u", "a", 1, "click"),
        ("u", "a", 2),
        ("u", "b", 3),
        ("u", "c", 4, "click"),
        ("v", "a", 3, "click"),
    ]


def test_replace_after_time_zone_correction_removes_shifted_rows(tmp_path):
    content = CLICK_HEADER + "u,a,2023-11-14 23:13:20,1\nu,b,2023-11-15 00:13:20,0\n"
    import_text(tmp_path, content)
    with pytest.raises(UserError, match=r"shifted by \+1 h") as error:
        import_text(tmp_path, content, "--time-zone", "Europe/Paris", "--replace")
    assert str(error.value) in import_text(tmp_path, content, "--time-zone", "Europe/Paris")
    import_text(tmp_path, content, "--time-zone", "Europe/Paris", *str(error.value).split()[-4:])
    assert [event.time for event in read_events(tmp_path)] == [START, START + HOUR]


def test_api_features_are_kept_unless_replaced(home, tmp_path):
    items = write_file(tmp_path / "items.csv", "item_id,Color,title\nb,blue,A hat\n")
    assert "1 conflicting" in run_command(home, "import", "--items", items)
    assert read_features(home)["b"] == {"Color": "red", "tags": "x|y", "title": "A hat"}
    run_command(home, "import", "--items", items, "--replace")
    assert read_features(home)["b"]["Color"] == "blue"


def test_as_of_overwrites_only_older_api_features(home, tmp_path):
    snapshot_time = format_time(get_current_time())
    with open_store(home) as store:
        store.put_items([("b", {"tags": "newer"})])
    items = write_file(tmp_path / "items.csv", "item_id,Color,tags\nb,blue,z\n")
    run_command(home, "import", "--items", items, "--as-of", snapshot_time)
    assert read_features(home)["b"] == {"Color": "blue", "tags": "newer"}


def test_repeated_options_accumulate(tmp_path):
    options = [
        *("--items", write_file(tmp_path / "a.csv", "id,brand,x\na,Acme,1\n")),
        *("--items", write_file(tmp_path / "b.csv", "id,year,y\na,1999,1\n")),
        *("--tasks", "like", "--tasks", "click", "--ignore", "x", "--ignore", "y"),
        *("--context", "tab", "--context", "os", "--delimiter", "space", "--quote", "none"),
    ]
    content = 'user_id item_id timestamp click like tab os\nu a 1 1 0 "home ios\n'
    assert "like 0.00%, click 100.00%" in import_text(tmp_path, content, *options)
    assert read_features(tmp_path) == {"a": {"brand": "Acme", "year": "1999"}}
    assert read_events(tmp_path)[0].context == {"tab": '"home', "os": "ios"}


def test_store_remembers_declared_lists(tmp_path):
    for item_id, options in {"a": ["--kinds", "tags=list"], "b": []}.items():
        items = write_file(tmp_path / "items.csv", f'item_id,tags\n{item_id},"red, wool"\n')
        run_command(tmp_path, "import", "--items", items, *options)
        assert read_features(tmp_path)[item_id] == {"tags": "red|wool"}


def test_files_are_merged_with_stored_history(home, tmp_path):
    rows = "user_id,item_id,timestamp,click,tab\nNA,b,1700000000,1,a\nNA,c,1700000005,0,b\n"
    source = LogSource(
        events=(write_file(tmp_path / "new.csv", rows),),
        items=write_file(tmp_path / "items.csv", "item_id,Color\nb,blue\n"),
        context=("tab",),
    )
    with open_store(home) as store:
        log = prepare_log(source, home, history=store)
        assert prepare_log(source, home, history=store).directory.name == log.directory.name
        store.add_events([Event("w", "b", START)])
        assert prepare_log(source, home, history=store).directory.name != log.directory.name
    assert list_rows(log) == [
        ("007", " =1+1", START + 1, ()),
        ("007", " =1+1", START + 60 * SECOND, ("Buy", "addToCart")),
        ("NA", "b", START, ("Buy", "click")),
        ("NA", "c", START + 5 * SECOND, ()),
    ]
    assert get_records_by_id(log.items)["b"] == {"Color": "blue", "tags": "x|y"}
    assert get_records_by_id(log.users)["007"] == {"city": "Oslo"}
    assert {"tab": "home"} in log.contexts.get_records()


def test_condition_keeps_its_meaning_in_a_store(tmp_path):
    def import_rating(time, *options):
        import_text(tmp_path, f"user_id,item_id,timestamp,rating\nu,a,{time},4\n", *options)

    import_rating(1, "--tasks", "liked=rating>=4")
    import_rating(2)
    assert "liked 100.00%" in run_command(tmp_path, "data", "check", tmp_path / "log.csv")
    import_rating(3, "--tasks", "liked = Rating >= 4.0")
    import_rating(4, "--tasks", "loved=rating>=5")
    with pytest.raises(UserError, match="have liked=rating>=4, and would be mixed"):
        import_rating(5, "--tasks", "liked=rating>=5")
    assert [event.actions for event in read_events(tmp_path)] == [["liked"]] * 4


@pytest.mark.parametrize(
    ("first_tasks", "later_tasks", "count"),
    [("click,skip=click==0", "", 1), ("click=click>0", "", 3), ("click=click>0", "click", 3)],
)
def test_stored_condition_does_not_hide_its_column(tmp_path, first_tasks, later_tasks, count):
    for time, tasks in enumerate((first_tasks, later_tasks)):
        import_text(tmp_path, f"{CLICK_HEADER}u,a,{time},{count}\nv,a,{time},0\n", "--tasks", tasks)
    assert [event.actions for event in read_events(tmp_path)[:2]] == [["click"]] * 2
