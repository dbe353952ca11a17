"""`filter`, `exclude` and `max_per` on given candidates, and the catalog behind them."""

import random
from collections import Counter

import pytest

from ccformer.common.errors import UserError
from ccformer.common.time_utils import SECOND
from ccformer.features.ids import hash_ids
from ccformer.service.ranking import item_catalog
from ccformer.service.ranking.filters import ItemFilter
from ccformer.service.ranking.item_catalog import ItemCatalog
from ccformer.service.ranking.query import NO_ITEMS
from ccformer.service.schemas import RankRequest
from ccformer.store import Event, open_store
from support.rankings import ITEM_IDS, REQUEST_TIME, START_TIME

PRODUCTS = {
    "a": {"stock": True, "cost": 50, "genres": ["drama", "war"], "added": "2026-05-01"},
    "b": {"stock": "TRUE", "cost": "12.50", "genres": "comedy|drama", "added": "2026-04-30T23:00Z"},
    "c": {"stock": False, "cost": 50.01, "genres": "['war']", "code": "007", "seller": 2**60},
    "d": {"stock": 0, "cost": "free", "genres": [], "code": 7, "seller": 2**60 + 1},
    "e": {"stock": 1, "sizes": [36, 44]},
}


@pytest.fixture(scope="module", autouse=True)
def store_products(ranker):
    ranker.store.put_items(PRODUCTS.items())


def rank(ranker, candidates=(*PRODUCTS, "no-record"), **fields):
    fields.setdefault("at", REQUEST_TIME)
    return ranker.rank(RankRequest(candidates=list(candidates), **fields)).item_ids


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"stock": True}, "a b e"),
        ({"stock": False}, "c d"),
        ({"cost": 12.5}, "b"),
        ({"cost": "free"}, "d"),
        ({"cost": {"lte": 50}}, "a b"),
        ({"cost": {"lt": 50}}, "b"),
        ({"cost": {"gt": 12.5, "lt": "51"}}, "a c"),
        ({"genres": "drama"}, "a b"),
        ({"genres": {"in": ["war", "comedy"]}}, "a b c"),
        ({"genres": {"in": []}}, ""),
        ({"genres": {"not_in": ["war"]}}, "b d e no-record"),
        ({"genres": {"in": ["drama"], "not_in": ["war"]}}, "b"),
        ({"added": {"gte": "2026-05-01"}}, "a"),
        ({"added": {"lt": "2026-05-01T01:30:00+02:00"}}, "b"),
        ({"code": "007"}, "c"),
        ({"code": "7"}, "d"),
        ({"seller": 2**60 + 1}, "d"),
        ({"sizes": {"gte": 40}}, "e"),
        ({"sizes": {"gte": 38, "lte": 42}}, ""),
        ({"stock": True, "genres": "war"}, "a"),
    ],
)
def test_filter_operators(ranker, conditions, expected):
    assert sorted(rank(ranker, filter=conditions)) == expected.split()


@pytest.mark.parametrize(
    ("fields", "expected_field"),
    [
        ({"filter": {"colour": "red"}}, "filter.colour"),
        ({"max_per": {"colour": 1}}, "max_per.colour"),
        ({"filter": {"cost": {"lt": "cheap"}}}, "filter.cost.lt"),
        ({"exclude": {"actions": ["buy"]}}, "exclude.actions"),
    ],
)
def test_invalid_rule_is_an_error_that_names_its_field(ranker, fields, expected_field):
    with pytest.raises(UserError) as raised:
        rank(ranker, **fields)
    assert raised.value.field == expected_field


def test_filter_sees_the_latest_write(ranker):
    with pytest.raises(UserError, match="No item has this feature"):
        rank(ranker, filter={"on_sale": True})
    ranker.store.put_items([("a", {"on_sale": True})])
    assert rank(ranker, filter={"on_sale": True}) == ["a"]
    ranker.store.put_items([("a", {"on_sale": False}), ("b", {"on_sale": True})])
    assert rank(ranker, filter={"on_sale": True}) == ["b"]
    ranker.store.put_items([("a", {"on_sale": None}), ("b", {"on_sale": None})])
    with pytest.raises(UserError, match="No item has this feature"):
        rank(ranker, filter={"on_sale": True})


def test_filter_precedes_top_k_and_changes_no_score(ranker):
    unfiltered = ranker.rank(RankRequest(candidates=ITEM_IDS))
    filtered = ranker.rank(RankRequest(candidates=ITEM_IDS, filter={"price": {"gt": 9}}, top_k=5))
    scores = dict(zip(unfiltered.item_ids, unfiltered.score.tolist(), strict=True))
    assert filtered.item_ids == [i for i in unfiltered.item_ids if int(i[1:]) > 9][:5]
    assert filtered.score == pytest.approx([scores[i] for i in filtered.item_ids], abs=1e-5)


@pytest.mark.parametrize("is_inline", [False, True])
def test_exclude_covers_events_older_than_the_model_window(ranker, is_inline):
    events = [("i0", ["click"]), ("i1", []), ("i2", ["hide"]), *[("i3", ["like"])] * 300]
    history = [
        {"item_id": item_id, "timestamp": START_TIME + index, "actions": actions}
        for index, (item_id, actions) in enumerate(events)
    ]
    ranker.store.add_events(
        [Event("u1", e["item_id"], e["timestamp"] * SECOND, e["actions"]) for e in history]
    )
    source = {"history": history} if is_inline else {"user_id": "u1"}

    def list_excluded(**fields):
        return sorted(set(ITEM_IDS) - set(rank(ranker, ITEM_IDS, **source, **fields)))

    assert list_excluded() == []
    assert list_excluded(exclude={"seen": True}) == ["i0", "i2", "i3"]
    assert list_excluded(exclude={"seen": True}, at=START_TIME + 2) == ["i0"]
    assert list_excluded(exclude={"actions": ["hide"], "item_ids": ["i9"]}) == ["i2", "i9"]


def test_max_per_keeps_the_best_items_of_each_group(ranker):
    counts, expected = Counter(), []
    for item_id in rank(ranker, ITEM_IDS):
        counts[category := int(item_id[1:]) % 7] += 1
        expected += [item_id] * (counts[category] <= 2)
    assert rank(ranker, ITEM_IDS, max_per={"category": 2}) == expected
    assert rank(ranker, ITEM_IDS, max_per={"category": 2}, top_k=9) == expected[:9]


def test_max_per_counts_every_list_member_and_does_not_limit_missing_values(ranker):
    actual = rank(ranker, max_per={"genres": 1}, weights={"click": 0})
    assert actual == ["a", "d", "e", "no-record"]


def load_view(catalog, store, *names):
    while not (view := catalog.load_view(dict.fromkeys(names, "filter"), store.get_revision())):
        pass
    return view


def test_catalog_agrees_with_the_store_under_writes_during_its_scans(tmp_path, monkeypatch):
    monkeypatch.setattr(item_catalog, "TIME_SLICE_SECONDS", 1e-4)
    rng, item_ids = random.Random(0), [f"p{n}" for n in range(2500)]
    expected = {item_id: {"x": [rng.randrange(9)], "y": [1]} for item_id in item_ids}
    with open_store(tmp_path) as store:
        store.put_items(expected.items())
        catalog = ItemCatalog(store)
        for step in range(40):
            name = "x" if step < 20 else "y"
            catalog.load_view({name: "filter"}, store.get_revision())
            updates = {
                item_id: {"x": rng.sample(range(9), rng.randrange(3)), "y": [rng.randrange(9)]}
                for item_id in rng.sample(item_ids, 150)
            }
            store.put_items(updates.items())
            store.delete_items(deleted_ids := rng.sample(item_ids, 10))
            expected = {i: f for i, f in (expected | updates).items() if i not in deleted_ids}
            if step % 5 == 4:
                view = load_view(catalog, store, name)
                item_filter = ItemFilter({name: {"not_in": [1, 2]}}, NO_ITEMS, view, True)
                is_eligible = item_filter.is_eligible(hash_ids(item_ids))
                assert is_eligible.tolist() == [
                    i in expected and not {1, 2} & set(expected[i][name]) for i in item_ids
                ]
                item_filter = ItemFilter({name: 1}, NO_ITEMS, view, True)
                matches = item_filter.is_eligible(view.table.index.keys)
                matching_ids = (i for i in expected if 1 in expected[i][name])
                assert set(view.table.index.keys[matches]) == set(hash_ids(matching_ids))
        assert catalog.nbytes < 2 * 2 * 24 * len(item_ids)  # Garbage was compacted.


def test_catalog_memory_is_bounded(tmp_path):
    with open_store(tmp_path) as store:
        features = {"a": "text " * 400, "b": 1, "c": 2, "vector": list(range(20))}
        store.put_items((f"p{n}", features) for n in range(1000))
        catalog = ItemCatalog(store, max_bytes=100_000)
        for name in "abcabc":
            assert load_view(catalog, store, name).columns[name].member_count >= 1000
            assert catalog.nbytes <= 100_000
        with pytest.raises(UserError, match="Indexing vector would exceed"):
            load_view(catalog, store, "vector")
        assert set(load_view(catalog, store, "b", "c").columns) == {"b", "c"}
