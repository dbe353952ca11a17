from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from ccformer.common.errors import UserError
from ccformer.common.time_utils import get_current_time
from ccformer.retrieval.artifacts import RetrievalArtifacts
from ccformer.service.models.candidate_source import CandidateSource
from ccformer.service.models.registry import DefaultModelSelector
from ccformer.service.ranker import Ranker
from ccformer.service.schemas import RankRequest, RankResponse, RecommendRequest
from ccformer.store import Event
from support.rankings import REQUEST_TIME, get_item_ids, make_events

CATALOG_SIZE = 50_000
RARE_IDS = {f"p{n}" for n in range(0, CATALOG_SIZE, 10_000)}


@pytest.fixture(scope="module", autouse=True)
def store_catalog(ranker):
    """Items that the version does not know. 1 in 10,000 is rare, and has a brand of its own."""
    ranker.store.import_items((f"i{n}", {"brand": "common"}) for n in range(200))
    ranker.store.import_items(
        (
            item_id,
            {"is_rare": True, "brand": item_id} if item_id in RARE_IDS else {"brand": "common"},
        )
        for item_id in map("p{}".format, range(CATALOG_SIZE))
    )


def recommend(ranker, **fields):
    return ranker.recommend(RecommendRequest(**fields))


def add_click(ranker, user_id, item_id):
    ranker.store.add_events([Event(user_id, item_id, get_current_time(), ["click"])])


def test_anonymous_user_gets_20_items_with_the_task_scores_of_rank(ranker):
    result = recommend(ranker)
    assert len(set(result.item_ids)) == 20
    assert (np.diff(result.score) <= 0).all()
    ranked = ranker.rank(RankRequest(candidates=result.item_ids, weights={"click": 0}))
    assert result.scores == pytest.approx(ranked.scores, abs=1e-5)


def test_new_event_changes_the_next_feed_and_its_item_is_excluded(ranker):
    assert "i151" not in recommend(ranker, user_id="u1").item_ids
    add_click(ranker, "u1", "i150")
    assert "i151" in recommend(ranker, user_id="u1").item_ids
    conditions = {"price": 30, "category": "c3"}  # Only i150.
    assert recommend(ranker, user_id="u1", filter=conditions).item_ids == []
    result = recommend(ranker, user_id="u1", filter=conditions, exclude={"seen": False})
    assert result.item_ids == ["i150"]


def test_related_items_are_neighbors_and_never_the_seeds(ranker):
    assert "i121" in recommend(ranker, related_to=["i120"], top_k=10).item_ids
    item_ids = recommend(ranker, related_to=["i120", "i121", "unknown"], top_k=500).item_ids
    assert len(set(item_ids)) == 500
    assert not {"i120", "i121", "unknown"} & set(item_ids)


def test_filter_finds_items_that_are_1_in_10000(ranker):
    assert set(recommend(ranker, filter={"is_rare": True}).item_ids) == RARE_IDS
    assert len(recommend(ranker, filter={"is_rare": True}, top_k=4).item_ids) == 4
    result = recommend(ranker, filter={"is_rare": True}, exclude={"item_ids": ["p0"]})
    assert set(result.item_ids) == RARE_IDS - {"p0"}


@pytest.mark.parametrize(("top_k", "expected_count"), [(6, 6), (20, 7)])
def test_max_per_is_backfilled_from_groups_that_retrieval_missed(ranker, top_k, expected_count):
    result = recommend(ranker, max_per={"brand": 2}, top_k=top_k)
    assert len(set(result.item_ids)) == expected_count
    assert len(set(result.item_ids) - RARE_IDS) == 2
    assert (np.diff(result.score) <= 0).all()
    ranked = ranker.rank(RankRequest(candidates=result.item_ids, weights={"click": 0}))
    assert result.scores == pytest.approx(ranked.scores, abs=1e-5)


def test_filter_and_several_limits_hold_together(ranker):
    rules = {"filter": {"price": {"lt": 30}}, "max_per": {"category": 2, "price": 1}}
    numbers = [int(item_id[1:]) for item_id in recommend(ranker, **rules).item_ids]
    assert Counter(n % 7 for n in numbers) == dict.fromkeys(range(7), 2)
    assert len({n % 40 for n in numbers if n % 40 < 30}) == 14


def test_top_k_above_one_pass_is_filled(ranker):
    assert len(set(recommend(ranker, user_id="u2", top_k=2500).item_ids)) == 2500


def test_deleted_item_is_not_recommended_until_it_is_written_again(ranker):
    for fields in ({}, {"related_to": ["i30"]}, {"filter": {"brand": {"not_in": ["x"]}}}):
        best_id = recommend(ranker, **fields).item_ids[0]
        features = ranker.store.get_item(best_id).features
        ranker.store.delete_items([best_id])
        assert best_id not in recommend(ranker, **fields, top_k=300).item_ids
        ranker.store.put_items([(best_id, features)])
        assert recommend(ranker, **fields).item_ids[0] == best_id


def test_version_without_an_index_is_an_error_and_is_never_selected(ranker, monkeypatch):
    model = ranker.models.live["dlrm"]
    monkeypatch.setattr(RetrievalArtifacts, "load", lambda directory: None)
    version = SimpleNamespace(directory=None, manifest=model.manifest)
    monkeypatch.setattr(model, "candidate_source", CandidateSource(version, ranker.store))
    with pytest.raises(UserError, match="has no retrieval index"):
        ranker.recommend(RecommendRequest(), model="dlrm")
    monkeypatch.setattr(DefaultModelSelector, "select_model", lambda *_: model)
    assert ranker.rank(RankRequest(candidates=["i1"])).model == "dlrm"
    assert recommend(ranker).model == "ccformer"


def test_catalog_is_listed_until_a_model_is_live(tmp_path):
    with Ranker.open(tmp_path) as ranker:
        assert recommend(ranker).item_ids == []
        ranker.store.add_actions(["click"])
        ranker.store.put_items((f"p{n}", {"group": n % 3}) for n in range(9))
        ranker.store.delete_items(["p0"])
        add_click(ranker, "u1", "p3")
        result = recommend(ranker, user_id="u1", filter={"group": {"lt": 2}}, explain=True)
        assert (result.model, sorted(result.item_ids)) == (None, ["p1", "p4", "p6", "p7"])
        assert len(recommend(ranker, max_per={"group": 2}).item_ids) == 6


def test_routes_return_the_rank_response(serve, new_home):
    with serve(new_home()) as server:
        server.post_events(make_events("u1", 6))
        server.client.delete("/v1/items/i8").raise_for_status()
        body = {"user_id": "u1", "top_k": 200, "at": REQUEST_TIME, "explain": True}
        default, named = (
            server.client.post(path, json=body).json()
            for path in ("/v1/recommend", "/v1/models/ccformer/recommend")
        )
        assert get_item_ids(default) == get_item_ids(named)
        excluded_ids = {f"i{n}" for n in range(200)} - set(get_item_ids(default))
        assert excluded_ids == {"i7", "i14", "i28", "i35", "i8"}
        items = RankResponse.model_validate(default).items
        assert [item.explanation is not None for item in items] == [True] * 20 + [False] * 175
        assert all(item.explanation.sources for item in items[:20])

        response = server.client.post("/v1/recommend", json={"filter": {"colour": "red"}})
        assert (response.status_code, response.json()["error"]["field"]) == (422, "filter.colour")
        assert server.client.post("/v1/models/other/recommend", json={}).status_code == 404
        assert server.get_metric("ccformer_stage_seconds_count", stage="retrieve") == 2
