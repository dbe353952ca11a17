from contextlib import closing
from typing import get_args

import pytest
from typer.testing import CliRunner

from ccformer.cli.commands.store import app
from ccformer.common.errors import UserError
from ccformer.features.history import HistoryRule
from ccformer.store import Event, Ranking, StoreNotFoundError, migration, open_store
from ccformer.store.backends.base import GlobalTableName, NestedTableName, UserTableName
from ccformer.store.store import open_backend
from support.stores import RedisServer

pytestmark = pytest.mark.usefixtures("tiny_pages")


def populate_store(store):
    store.add_actions(["click"])
    store.add_events([Event(f"u{n % 7}", f"i{n}", n, [], f"r{n}") for n in range(300)])
    store.add_events([Event("short", "a", 1)])
    store.put_items((f"i{n}", {"price": n}) for n in range(300))
    store.delete_items(["i0"])
    store.put_users((f"u{n}", {"age": n}) for n in range(7))
    store.log_rankings([Ranking(f"r{n}", f"u{n % 7}", n, "m", "v", [], []) for n in range(100)])
    store.merge_users("u5", "u6")
    store.erase_user("u4")
    store.promote_version("ccformer", "v1")


def dump_records(home, url=None):
    with closing(open_backend(home, url, create=False)) as backend:
        tables = get_args(UserTableName) + get_args(GlobalTableName)
        records = {t: [r for chunk in backend.scan(t, 1000) for r in chunk] for t in tables}
        for table in get_args(NestedTableName):
            for user, _ in records["heads"]:
                chunks = backend.scan_nested(table, user)
                records[table, user] = {key: chunk[key] for chunk in chunks for key in chunk}
    return records


def run_migrate(home, source_url, target):
    arguments = ["--home", home, "--to", target, *(["--store", source_url] if source_url else [])]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_migration_copies_every_record_between_all_backends(tmp_path, redis_url, cluster_url):
    with open_store(home := tmp_path / "home") as store:
        populate_store(store)
    expected = dump_records(home)
    assert "events of 6 users, and the features of 299 items" in run_migrate(home, None, redis_url)
    run_migrate(home, redis_url, cluster_url)
    run_migrate(home, cluster_url, tmp_path / "new")
    for location in ((home, redis_url), (home, cluster_url), (tmp_path / "new", None)):
        assert dump_records(*location) == expected
    with open_store(home, cluster_url, create=False) as store:
        store.add_events([Event("u5", "i5", 1000, ["click"], "r5")])
        history = store.read_user("u6", HistoryRule(8, ("click",), sees_ignored=False)).history
        assert history.times.tolist() == [5]
    with pytest.raises(UserError, match="not empty"):
        run_migrate(home, None, redis_url)


def test_migration_needs_an_existing_source_and_a_durable_target(tmp_path, redis_url):
    for source_url in (None, redis_url):
        with pytest.raises(StoreNotFoundError):
            run_migrate(tmp_path / "missing", source_url, redis_url)
    with RedisServer(tmp_path / "redis", appendonly="no") as volatile:
        with open_store(tmp_path, f"{volatile.url}?allow_volatile=true") as store:
            store.put_items([("a", {})])
        assert "1 items" in run_migrate(tmp_path, volatile.url, tmp_path)
        with pytest.raises(UserError, match="appendonly yes"):
            run_migrate(tmp_path, None, volatile.url)


def run_before_table(monkeypatch, table, call):
    """Make the next copy call `call` after it has copied the events."""
    copy_table, calls = migration._Copier._copy_table, [call]

    def call_and_copy_table(copier, next_table):
        if next_table == table and calls:
            calls.pop()()
        copy_table(copier, next_table)

    monkeypatch.setattr(migration._Copier, "_copy_table", call_and_copy_table)


@pytest.mark.parametrize("url", ["sqlite", "redis"], indirect=True)
def test_a_write_during_migration_fails_it_and_a_rerun_starts_over(
    store, url, tmp_path, monkeypatch
):
    populate_store(store)
    run_before_table(monkeypatch, "items", lambda: store.erase_user("u0"))
    with pytest.raises(UserError, match="written during the copy"):
        run_migrate(tmp_path, url, tmp_path / "new")
    with pytest.raises(UserError, match="incomplete copy"):
        open_store(tmp_path / "new")
    store.delete_expired(100)
    run_migrate(tmp_path, url, tmp_path / "new")
    assert dump_records(tmp_path / "new") == dump_records(tmp_path, url)


def test_a_backup_equals_the_store_despite_a_concurrent_merge_and_erasure(
    store, url, tmp_path, monkeypatch
):
    populate_store(store)
    run_before_table(
        monkeypatch, "items", lambda: (store.merge_users("u1", "u2"), store.erase_user("u3"))
    )
    (tmp_path / "copy").mkdir()
    store.create_backup(tmp_path / "copy/store.db")
    assert dump_records(tmp_path / "copy") == dump_records(tmp_path, url)
    with pytest.raises(UserError, match="exists"):
        store.create_backup(tmp_path / "copy/store.db")
