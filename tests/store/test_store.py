"""Opening a store; actions, routing, documents and the ranking log, on every backend."""

import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ccformer.common.errors import UserError
from ccformer.store import Event, Ranking, Routing, StoreNotFoundError, open_store
from ccformer.store.documents import FORMAT_VERSION, update_document


def make_ranking(number, user_id="u"):
    return Ranking(f"r{number}", user_id, number, "ccformer", "v1", ["a\n", "b"], [0.5, 0.25])


def read_ranking_log(store):
    return [ranking for page in store.scan_rankings() for ranking in page]


def test_a_missing_store_is_created_only_on_request(tmp_path, url):
    home = tmp_path / "parent/home"
    with pytest.raises(StoreNotFoundError, match="there is no store"):
        open_store(home, url, create=False)
    assert not home.parent.exists()
    with open_store(home, url) as created, open_store(home, url, create=False) as reopened:
        assert (created.is_new, reopened.is_new) == (True, False)
        assert stat.S_IMODE(home.stat().st_mode) == 0o700


def test_the_sqlite_files_are_private_in_an_existing_directory(tmp_path):
    tmp_path.chmod(0o755)
    with open_store(tmp_path):
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {f"store.{end}": 0o600 for end in ("db", "db-wal", "db-shm", "reserve")}
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_a_newer_format_is_rejected(store, tmp_path, url):
    update_document(store.backend, "format", lambda _: FORMAT_VERSION + 1)
    with pytest.raises(UserError, match=rf"format version {FORMAT_VERSION + 1}.*upgrade"):
        open_store(tmp_path, url)


def test_the_action_list_only_grows_and_is_limited(store):
    assert store.add_actions(["buy", "like", "buy"]) == ("click", "like", "share", "buy")
    for names in ([f"a{n}" for n in range(60)], ["a|b"], [""]):
        with pytest.raises(UserError):
            store.add_actions(names)
    assert store.list_actions() == ("click", "like", "share", "buy")


def test_an_unregistered_action_rejects_the_whole_write(store):
    with pytest.raises(UserError, match=r"'buy'.*click, like, share") as error:
        store.add_events([Event("u", "a", 1, ["click"]), Event("u", "b", 2, ["buy"])])
    assert error.value.field == "events.1.actions"
    assert store.list_user_events("u") == ([], None)


def test_strings_round_trip(store):
    texts = ["007", "NA", "a/b", str(2**53 + 1), 'line\r\n"\\\u2028\x00', "é" * 256]
    events = [Event(text, text, -5, ["like"], text, {text: text}, 0.0) for text in texts]
    store.add_events(events)
    assert sorted(row for b in store.scan_events() for row in b.to_events()) == sorted(events)
    assert sorted(store.sample_user_ids(10)) == sorted(texts)


def test_context_values_are_stored_as_text(store):
    store.add_events([Event("u", "a", 1, context={"tab": 1, "new": True, "page": None})])
    assert store.list_user_events("u")[0][0].context == {"new": "true", "tab": "1"}


def test_scan_user_ids_lists_users_with_events_or_features_once(store):
    store.add_events([Event(user, "a", 1) for user in ("events", "both", "erased", "merged")])
    store.put_users((user, {"age": 1}) for user in ("features", "both", "erased", "merged"))
    store.erase_user("erased")
    store.merge_users("merged", "both")
    user_ids = [user_id for page in store.scan_user_ids() for user_id in page]
    assert sorted(user_ids) == ["both", "events", "features"]


def test_a_first_version_goes_live_and_later_ones_need_promotion(store):
    assert store.get_routing() == Routing({}, None)
    versions = [("ccformer", "v1"), ("dlrm", "v2"), ("ccformer", "v3")]
    assert [store.promote_if_unset(*version) for version in versions] == [True, True, False]
    assert store.get_routing() == Routing({"ccformer": "v1", "dlrm": "v2"}, "ccformer")
    store.promote_version("dlrm", "v4")
    assert store.get_routing() == Routing({"ccformer": "v1", "dlrm": "v4"}, "ccformer")
    store.promote_version("dlrm", "v2", default=True)
    with pytest.raises(UserError, match="--default"):
        store.retire_model("dlrm")
    store.retire_model("ccformer")
    assert store.get_routing() == Routing({"dlrm": "v2"}, "dlrm")


def test_updates_from_concurrent_clients_are_atomic(store, tmp_path, url):
    def run_client(number):
        with open_store(tmp_path, url) as client_store:
            for _ in range(20):
                client_store.update_document("count", lambda old: (old or 0) + 1)
            client_store.log_rankings([make_ranking(number * 50 + n) for n in range(50)])
            return client_store.promote_if_unset("ccformer", f"v{number}")

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(run_client, range(4))) == 1
    assert store.get_document("count") == 80
    assert sorted(ranking.time for ranking in read_ranking_log(store)) == list(range(200))


def test_an_update_that_raises_changes_nothing_and_none_deletes(store):
    store.update_document("format", lambda _: {"share": 0.5})
    with pytest.raises(KeyError):
        store.update_document("format", lambda old: old["missing"])
    assert store.get_document("format") == {"share": 0.5}
    store.update_document("format", lambda _: None)
    assert store.get_document("format") is None


def test_the_ranking_log_retains_the_newest_rankings(store):
    store.log_rankings([make_ranking(0, None)._replace(scores=np.float32([0.5, 0.25]))], 100)
    assert read_ranking_log(store) == [make_ranking(0, None)]
    assert not store.is_ranking_log_trimmed()
    for start in range(1, 500, 50):
        store.log_rankings([make_ranking(n) for n in range(start, start + 50)], 100)
        assert min(start + 50, 100) <= len(retained := read_ranking_log(store)) < 200
    assert retained == [make_ranking(n) for n in range(501 - len(retained), 501)]
    assert store.is_ranking_log_trimmed()


def test_retention_trims_the_ranking_log(store):
    store.log_rankings([make_ranking(n) for n in range(200)])
    store.delete_expired(0)
    assert not store.is_ranking_log_trimmed()
    store.delete_expired(150)
    assert read_ranking_log(store) == [make_ranking(n) for n in range(150, 200)]
    assert store.is_ranking_log_trimmed()


@pytest.mark.parametrize(("stride", "limit"), [(3, 7), (64, 1), (64, 5), (100, 2)])
def test_a_users_rankings_are_paginated(store, stride, limit):
    log = [make_ranking(n, "other" if n % stride else "u") for n in range(600)]
    store.log_rankings(log)
    rankings, cursor = store.list_user_rankings("u", limit=limit)
    while cursor:
        assert len(rankings) % limit == 0
        page, cursor = store.list_user_rankings("u", cursor, limit)
        rankings += page
    assert rankings == log[::stride][::-1]


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("cursor", ["x", "00", "é", "00" * 17])
def test_an_invalid_cursor_is_named(store, cursor):
    for list_page in (store.list_user_events, store.list_user_rankings):
        with pytest.raises(UserError) as error:
            list_page("u", cursor)
        assert error.value.field == "cursor"
    with pytest.raises(UserError, match="cursor"):
        store.list_items(cursor)
