from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from ccformer.common.errors import UserError
from ccformer.features.ids import hash_id, hash_ids
from ccformer.store import Event, MergeConflictError, Ranking, merging, open_store


class SimulatedCrash(Exception):
    pass


def list_item_ids(store, user_id):
    return sorted(event.item_id for event in store.list_user_events(user_id, limit=1000)[0])


def list_stored_user_ids(store):
    return sorted(user_id for page in store.scan_user_ids() for user_id in page)


def crash_after_commits(store, commit_count, call):
    """Run `call`, and abort it before a commit. Return whether it was aborted."""
    write, commits = store.backend.write, count()

    def write_until_crash(*arguments):
        if next(commits) >= commit_count:
            raise SimulatedCrash
        return write(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store.backend, "write", write_until_crash)
        try:
            call()
        except SimulatedCrash:
            return True
    return False


def test_the_source_id_refers_to_the_target_in_reads_and_writes(store):
    store.add_events([Event("visitor", "a", 1), Event("member", "b", 2)])
    store.put_users([("visitor", {"city": "Oslo", "age": 20, "plan": "free"})])
    store.put_users([("member", {"age": 30, "plan": None})])
    store.log_rankings([Ranking(user, user, 1, "m", "v", [], []) for user in ("visitor", "member")])
    for _ in range(2):
        assert store.merge_users("visitor", "member")
    assert store.add_events([Event("visitor", "c", 3)]) == 1
    store.put_users([("visitor", {"device": "phone"})])

    for user_id in ("visitor", "member"):
        state = store.read_user(user_id)
        assert state.user_hash == hash_id("member")
        assert state.features == {"age": 30, "city": "Oslo", "device": "phone"}
        assert list_item_ids(store, user_id) == ["a", "b", "c"]
        assert len(store.list_user_rankings(user_id)[0]) == 2
    assert store.resolve_user_ids(["visitor", "other"]) == ["member", "other"]
    assert [batch.user_ids for batch in store.scan_events(["visitor", "member"])] == [
        ["member"] * 3
    ]
    assert list_stored_user_ids(store) == ["member"]


def test_merges_are_transitive_and_never_join_two_targets(store, monkeypatch):
    store.add_events([Event(user, user, 1) for user in "abcdx"])
    for source, target in ["ab", "bc", "da", "ca", "cc"]:
        assert store.merge_users(source, target)
    with pytest.raises(MergeConflictError):
        store.merge_users("a", "x")
    monkeypatch.setattr(merging, "MAX_MERGED_IDS", 3)
    with pytest.raises(UserError, match="at most 3 ids"):
        store.merge_users("x", "c")
    assert store.resolve_user_ids("abcdx") == list("ccccx")
    assert (list_item_ids(store, "a"), list_item_ids(store, "x")) == (list("abcd"), ["x"])


@pytest.mark.parametrize("erased_id", ["visitor", "member"])
def test_erasing_either_id_erases_all_merged_ids(store, erased_id):
    user_ids = ["visitor", "tablet", "member"]
    store.add_events([Event(user, "a", 1) for user in (*user_ids, "other")])
    store.log_rankings([Ranking("r", user, 1, "m", "v", [], []) for user in user_ids])
    for source in user_ids[:2]:
        store.merge_users(source, "member")
    for _ in range(2):
        assert store.erase_user(erased_id).tolist() == sorted(hash_ids(user_ids))
    assert store.add_events([Event(user, "b", 2) for user in user_ids]) == 0
    store.put_users((user, {"age": 1}) for user in user_ids)
    assert not store.merge_users("visitor", "other")
    assert not store.merge_users("other", "member")
    assert all(store.read_user(user).erased for user in user_ids)
    assert (list_stored_user_ids(store), list(store.scan_rankings())) == (["other"], [])


@pytest.mark.parametrize(
    ("url", "recovery"),
    [("sqlite", "retry"), ("sqlite", "erasure"), ("cluster", "maintenance")],
    indirect=["url"],
)
def test_a_merge_that_crashes_at_any_commit_loses_nothing(store, tiny_pages, recovery):
    for commit_count in count(1):
        source, target = f"source{commit_count}", f"target{commit_count}"
        store.add_events([*(Event(source, f"i{n}", n) for n in range(8)), Event(target, "t", 1)])
        store.put_users([(source, {"age": 1})])
        if not crash_after_commits(store, commit_count, lambda: store.merge_users(source, target)):  # noqa: B023
            break
        store.add_events([Event(source, "late", 99)])
        assert {"i0", "i7", "late"} <= set(list_item_ids(store, source))
        if recovery == "erasure":
            assert set(store.erase_user(source)) == set(hash_ids([source, target]))
            assert {source, target}.isdisjoint(list_stored_user_ids(store))
        else:
            store.merge_users(source, target) if recovery == "retry" else store.run_maintenance()
            assert len(list_item_ids(store, target)) == 10
            assert store.read_user(target).features == {"age": 1}
            assert source not in list_stored_user_ids(store)
        assert merging.read_pending_merge(store.backend) is None
    assert commit_count > 6


def test_opposite_merges_and_writes_from_concurrent_clients_lose_nothing(store, tmp_path, url):
    def run_client(own_prefix, other_prefix):
        with open_store(tmp_path, url) as client_store:
            for n in range(8):
                client_store.add_events([Event(f"{own_prefix}{n}", f"{own_prefix}-before", 1)])
                client_store.merge_users(f"{own_prefix}{n}", f"{other_prefix}{n}")
                client_store.add_events([Event(f"{own_prefix}{n}", f"{own_prefix}-after", 2)])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_client, "ab", "ba"))
    assert len(list_stored_user_ids(store)) == 8
    for n in range(8):
        assert list_item_ids(store, f"a{n}") == ["a-after", "a-before", "b-after", "b-before"]
