"""Item and user features, item deletion, and the item change feed."""

import random

import pytest

from ccformer.common.errors import UserError
from ccformer.common.time_utils import get_current_time
from ccformer.features.ids import hash_id, hash_ids
from ccformer.store import FeatureRecord, ImportCounts, item_changes


def test_a_write_merges_features_and_none_removes_one(store):
    store.put_items([("a", {"price": 5, "tags": ["x", "y"]}), ("a", {"brand": "b"})])
    store.put_items([("a", {"price": None})])
    expected = FeatureRecord("a", {"tags": ["x", "y"], "brand": "b"})
    assert store.get_items(hash_ids(["missing", "a"])) == [None, expected]
    store.put_users([("a", {"age": 30, "city": "Oslo"}), ("a", {"city": None})])
    assert store.read_user("a").features == {"age": 30}
    assert list(store.scan_users()) == [[FeatureRecord("a", {"age": 30})]]


@pytest.mark.parametrize("value", [10**30, "\ud800", "x" * 2**20], ids=["huge", "invalid", "long"])
def test_a_feature_that_cannot_be_stored_rejects_the_whole_write(store, value):
    with pytest.raises(UserError) as error:
        store.put_items([("a", {"price": 1}), ("b", {"price": value})])
    assert error.value.field == "items.1.features"
    assert list(store.scan_items()) == []


def test_an_import_reports_a_conflict_with_newer_live_features(store):
    original = {"price": "1", "brand": "b", "size": "s", "color": "red"}
    assert store.import_items([("a", original)]) == ImportCounts(added=1)
    export_time = get_current_time() - 1
    store.put_items([("a", {"price": 2, "brand": None})])
    updates = [("a", {"price": "3", "brand": "b", "size": "m", "color": ""})]
    for as_of in (0, export_time):
        assert store.import_items(updates, as_of) == ImportCounts(conflicting=1)
        assert store.get_item("a").features == {"price": 2, "size": "m", "color": "red"}
    assert store.import_items(updates, as_of=get_current_time()) == ImportCounts(added=1)
    assert store.get_item("a").features == {"price": "3", "brand": "b", "size": "m", "color": "red"}


def test_importing_the_same_features_as_text_changes_nothing(store):
    store.put_items([("a", {"price": 2.0, "tags": ["x", "y"], "new": True})])
    expected = store.get_revision(), list(store.scan_items())
    for as_of in (0, get_current_time()):
        counts = store.import_items([("a", {"price": "2", "tags": "x|y", "new": "true"})], as_of)
        assert counts == ImportCounts(unchanged=1)
    assert (store.get_revision(), list(store.scan_items())) == expected


def test_scanning_and_listing_give_every_item_once(store):
    item_ids = [f"i{n}" for n in range(2500)]
    store.import_items((item_id, {"name": item_id}) for item_id in item_ids)
    scanned = [item for page in store.scan_items() for item in page]
    assert sorted(item.id for item in scanned) == sorted(item_ids)
    pages, cursor = [], None
    for _ in range(5):
        page, cursor = store.list_items(cursor, 500)
        pages += page
    assert (pages, cursor) == (scanned, None)


def test_a_deleted_item_returns_only_by_a_newer_write(store):
    store.put_items([("a", {"price": 1, "brand": "b"})])
    assert store.delete_items(["a", "a", "without-record"]) == 1
    revision = store.get_revision()
    assert (store.delete_items(["a"]), store.get_revision()) == (0, revision)
    assert store.import_items([("a", {"price": "1"})]) == ImportCounts(conflicting=1)
    assert (store.get_item("a"), store.list_items()) == (None, ([], None))
    assert store.list_deleted_items().tolist() == sorted(hash_ids(["a", "without-record"]))

    store.put_items([("a", {"price": 2})])
    assert store.get_item("a").features == {"price": 2}
    assert store.find_deleted_items(hash_ids(["a", "without-record"])).tolist() == [False, True]
    store.import_items([("without-record", {"price": "3"})], as_of=get_current_time())
    assert len(store.list_deleted_items()) == 0


def test_changed_items_are_listed_or_reported_as_unknown(store, monkeypatch):
    monkeypatch.setattr(item_changes, "RETAINED_REVISIONS", 3)
    monkeypatch.setattr(item_changes, "MAX_CHANGED_ITEMS", 5)
    for item_id, value in [("a", 1), ("b", 1), ("b", 1), ("b", True), ("c", 1)]:
        store.put_items([(item_id, {"x": value})])
    revision, changed_items = store.list_changed_items(1)
    assert revision == store.get_revision() == store.read_user("u").revision == 4
    assert changed_items.tolist() == sorted(hash_ids("bc"))
    assert len(store.list_changed_items(4)[1]) == 0
    assert store.list_changed_items(0) == store.list_changed_items(9) == (4, None)
    store.put_items((item_id, {}) for item_id in "uvwxyz")
    assert store.list_changed_items(4) == (5, None)


def test_the_change_feed_keeps_a_copy_of_the_catalog_current(store, monkeypatch):
    monkeypatch.setattr(item_changes, "RETAINED_REVISIONS", 3)
    rng, expected, actual, revision, snapshot_flags = random.Random(0), {}, {}, None, set()
    for _ in range(30):
        for _ in range(rng.randrange(6)):
            item_id, features = rng.choice("abcde"), rng.choice([None, {"x": rng.random()}])
            store.put_items([(item_id, features)]) if features else store.delete_items([item_id])
            expected[hash_id(item_id)] = features
        revision, is_snapshot, pages, deleted = store.read_item_changes(revision)
        snapshot_flags.add(is_snapshot)
        actual = {} if is_snapshot else actual
        actual |= {hash_id(item.id): item.features for page in pages for item in page}
        actual |= dict.fromkeys(deleted.tolist())
        assert actual == expected
    assert snapshot_flags == {False, True}


def test_newest_items_are_those_created_live(store, monkeypatch):
    monkeypatch.setattr(item_changes, "MAX_NEWEST_ITEMS", 3)
    start_time = get_current_time()
    store.import_items([("imported", {"x": "1"})])
    for item_ids in (["a", "b"], ["c", "d"], ["b", "imported"]):
        store.put_items((item_id, {"x": len(item_ids[1])}) for item_id in item_ids)
    newest_items = store.list_newest_items(10)
    assert [item_id for item_id, _ in newest_items] == ["d", "c", "b"]
    assert all(start_time <= time <= get_current_time() for _, time in newest_items)
    assert store.list_newest_items(1) == newest_items[:1]
