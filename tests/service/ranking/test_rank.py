import json
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccformer.common.errors import UserError
from ccformer.runtime.engines import EngineName
from ccformer.service.ranker import Ranker
from ccformer.service.ranking.request_state import RequestState
from ccformer.service.schemas import RankRequest
from support.rankings import (
    ITEM_IDS,
    REQUEST_TIME,
    START_TIME,
    get_item_ids,
    get_scores,
    have_equal_scores,
    make_events,
    make_history,
)


def rank(server, model=None, **fields):
    return server.rank(model, **{"at": REQUEST_TIME} | fields)


def test_response_has_the_documented_shape(server, exported):
    server.post_events(make_events("u1", 5))
    http_response = server.client.post("/v1/rank", json={"user_id": "u1", "candidates": ITEM_IDS})
    response = http_response.json()
    items = response.pop("items")
    assert response == {
        "request_id": http_response.headers["x-request-id"],
        "model": "ccformer",
        "version": exported.first,
        "history_length": 5,
    }
    assert sorted(item["item_id"] for item in items) == sorted(ITEM_IDS)
    assert [item["score"] for item in items] == sorted((i["score"] for i in items), reverse=True)
    for item in items:
        assert list(item) == ["item_id", "score", "scores", "known"]
        assert list(item["scores"]) == ["click", "like", "share"]
        assert item["score"] == item["scores"]["click"]
        assert repr(item["score"]) == str(np.float32(item["score"]))
        assert item["known"] is True


def test_weights_and_top_k(server):
    weights = {"like": 3, "share": -0.5}
    response = rank(server, candidates=ITEM_IDS, weights=weights)
    for item in response["items"]:
        expected = sum(weight * item["scores"][task] for task, weight in weights.items())
        assert item["score"] == pytest.approx(expected, abs=1e-6)
    assert (
        rank(server, candidates=ITEM_IDS, weights=weights, top_k=3)["items"]
        == response["items"][:3]
    )


def test_ties_keep_request_order_and_duplicates_are_returned_once(server):
    assert get_item_ids(
        rank(server, candidates=["i3", "i1", "i3", "i2"], weights={"click": 0})
    ) == [
        "i3",
        "i1",
        "i2",
    ]
    assert rank(server, candidates=[])["items"] == []


def test_any_id_is_returned_unchanged(server):
    unusual_ids = [
        "007",
        "NA",
        "0",
        "a/b",
        'a","b',
        ",\n  ",
        "\\",
        "\0",
        "é" * 256,
        "😀",
        " ",
        "true",
    ]
    response = rank(server, candidates=[*unusual_ids, 2**53 + 1, -7, 0])
    assert get_item_ids(response) == [*unusual_ids, "9007199254740993", "-7"]
    assert not any(item["known"] for item in response["items"])


def test_known_follows_its_item(server):
    response = rank(server, candidates=["new", "i1", "newer", "i2"])
    assert {i["item_id"] for i in response["items"] if i["known"]} == {"i1", "i2"}


def test_model_is_selected_by_name(server, exported):
    response = rank(server, "dlrm", candidates=ITEM_IDS)
    assert (response["model"], response["version"]) == ("dlrm", exported.dlrm)
    assert server.client.post("/v1/models/missing/rank", json={"candidates": []}).status_code == 404
    models = {model["name"]: model for model in server.client.get("/v1/models").json()["models"]}
    assert [models[name]["default"] for name in ("ccformer", "dlrm")] == [True, False]
    assert models["ccformer"]["engine"] in get_args(EngineName)[1:]
    assert {"width", "blocks", "history"} <= set(models["ccformer"]["architecture"])


@pytest.mark.parametrize("length", [0, 1, 7, 8, 9, 63, 64, 192])
def test_inline_history_equals_stored_history(server, length):
    user = f"stored-{length}"
    hidden = {"item_id": "i1", "timestamp": START_TIME - 1, "actions": ["hide"]}
    server.post_events([*make_events(user, length), hidden | {"user_id": user}])
    stored = rank(server, user_id=user, candidates=ITEM_IDS)
    inline = rank(server, history=[*make_history(length)[::-1], hidden], candidates=ITEM_IDS)
    assert have_equal_scores(stored, inline)
    assert stored["history_length"] == inline["history_length"] == (length if length < 64 else 60)


def test_inline_history_replaces_the_stored_one(server):
    server.post_events(make_events("u2", 9))
    assert rank(server, user_id="u2", candidates=ITEM_IDS, history=[])["history_length"] == 0


def test_at_sees_only_earlier_events_and_actions(server):
    before = make_events("u3", 4)
    shown = {"user_id": "u3", "item_id": "i9", "request_id": "r", "actions": []}
    server.post_events([*before, shown | {"timestamp": START_TIME + 600}])
    expected = rank(server, user_id="u3", candidates=ITEM_IDS, at=START_TIME + 900)
    server.post_events([shown | {"timestamp": START_TIME + 900, "actions": ["like"]}])
    server.post_events(make_events("u3", 3, START_TIME + 900))
    later = rank(server, user_id="u3", candidates=ITEM_IDS, at=START_TIME + 901)
    assert (expected["history_length"], later["history_length"]) == (5, 6)
    for at in (START_TIME + 900, (START_TIME + 900) * 1000, "2023-11-14T23:28:20+01:00"):
        assert have_equal_scores(expected, rank(server, user_id="u3", candidates=ITEM_IDS, at=at))


def test_context_and_user_affect_scores(server):
    baseline = rank(server, candidates=ITEM_IDS)
    tab = rank(server, candidates=ITEM_IDS, context={"tab": "1"})
    assert not have_equal_scores(baseline, tab)
    assert have_equal_scores(
        tab, rank(server, candidates=ITEM_IDS, context={"tab": 1, "unread": "x"})
    )
    assert not have_equal_scores(baseline, rank(server, user_id="u49", candidates=ITEM_IDS))
    assert have_equal_scores(baseline, rank(server, user_id="never-seen", candidates=ITEM_IDS))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    model=st.sampled_from(["ccformer", "dlrm"]),
    length=st.sampled_from([0, 1, 7, 8, 9, 63, 64, 192]),
    numbers=st.lists(st.integers(0, 249), min_size=1, max_size=40),
)
def test_score_does_not_depend_on_its_neighbors(server, model, length, numbers):
    request = {"user_id": "u4", "history": make_history(length)}
    all_scores = get_scores(
        rank(server, model, candidates=[f"i{n}" for n in range(250)], **request)
    )
    subset_scores = get_scores(
        rank(server, model, candidates=[f"i{n}" for n in numbers], **request)
    )
    assert subset_scores == pytest.approx({key: all_scores[key] for key in subset_scores}, abs=1e-5)


def test_chunked_request_scores_like_a_small_one(server):
    candidates = [f"x{n}" for n in range(9800)]
    candidates[::50] = [f"i{n}" for n in range(196)]
    large = get_scores(rank(server, user_id="u5", candidates=candidates))
    small = get_scores(rank(server, user_id="u5", candidates=candidates[::25]))
    assert len(large) == 3 * 9800
    assert small == pytest.approx({key: large[key] for key in small}, abs=1e-5)


def test_ranker_and_route_return_the_same_result(server):
    server.post_events(make_events("u6", 30))
    request = {"user_id": "u6", "candidates": ITEM_IDS, "top_k": 5, "weights": {"like": 2}}
    request["at"] = REQUEST_TIME
    with Ranker.open(server.home) as ranker:
        result = ranker.rank(RankRequest(**request))
        assert ranker.rank(RankRequest(**request), model="dlrm").model == "dlrm"
        with pytest.raises(UserError, match="Unknown task"):
            ranker.rank(RankRequest(candidates=ITEM_IDS, weights={"buy": 1}))
    response = rank(server, **request)
    assert (result.item_ids, result.scores.shape) == (get_item_ids(response), (5, 3))
    assert have_equal_scores(json.loads(result.to_json()), response)


def test_metrics_count_one_request(server):
    def read_counts():
        model, item = {"model": "dlrm"}, {"model": "dlrm", "group": "item"}
        return np.array(
            [
                server.get_metric("ccformer_requests_total", route="rank", status="200", **model),
                server.get_metric("ccformer_request_seconds_count", **model),
                server.get_metric("ccformer_stage_seconds_count", **model),
                server.get_metric("ccformer_candidates_total", **model),
                server.get_metric("ccformer_history_length_bucket", le="0.0", **model),
                server.get_metric("ccformer_feature_values_total", feature="id", **item),
                server.get_metric(
                    "ccformer_feature_gaps_total", feature="id", kind="unseen", **item
                ),
                server.get_metric(
                    "ccformer_feature_gaps_total", feature="price", kind="missing", **item
                ),
                server.get_metric(
                    "ccformer_feature_gaps_total", feature="tab", kind="unseen", **model
                ),
            ]
        )

    before = read_counts()
    rank(server, "dlrm", candidates=["i1", "i2", "unseen-item"], context={"tab": "odd-tab"})
    assert list(read_counts() - before) == [1, 1, 7, 3, 1, 3, 1, 1, 1]
    for path in ("/v1/models/odd-name/rank", "/odd-path"):
        server.client.post(path, json={"candidates": []})
    assert "odd-" not in server.client.get("/metrics").text


def test_invalid_context_value_is_rejected(ranker, monkeypatch):
    monkeypatch.setitem(ranker.models.default.context_kinds, "budget", "number")
    assert ranker.rank(RankRequest(candidates=["i1"], context={"budget": "1200"})).item_ids
    with pytest.raises(UserError, match="not a plain number") as raised:
        ranker.rank(RankRequest(candidates=["i1"], context={"budget": "1,200"}))
    assert raised.value.field == "context.budget"


def test_batch_gives_the_scores_of_single_requests_and_isolates_failures(ranker):
    requests = [
        RankRequest(
            at=REQUEST_TIME,
            user_id="u7",
            history=make_history(length),
            candidates=candidates,
            **fields,
        )
        for length, candidates, fields in [
            (9, ITEM_IDS, {}),
            (40, ITEM_IDS, {"weights": {"buy": 1}}),
            (30, [], {}),
            (12, [f"i{n}" for n in range(2100)], {}),
            (70, ITEM_IDS[:3], {}),
        ]
    ]
    model_names = ["ccformer"] * 4 + ["dlrm"]
    batch = [
        RequestState("id", request.model_copy, model=ranker.models.live[name])
        for request, name in zip(requests, model_names, strict=True)
    ]
    ranker.pipeline.process_batch(batch)
    assert [state.is_finished for state in batch] == [True, True, True, False, True]
    for expected_count in (1024, 2048, 2100):
        ranker.pipeline.process_batch(batch)
        assert batch[3].scored_candidate_count == expected_count
    assert batch.pop(1).error.field == "weights.buy"
    for state in batch:
        expected = ranker.rank(state.request, state.model.name)
        assert have_equal_scores(json.loads(state.result.to_json()), json.loads(expected.to_json()))


def test_identical_unknown_items_tie_even_if_the_engine_rounds_them_apart(ranker, monkeypatch):
    executor = ranker.models.default.executor
    score_candidates = executor.score_candidates

    def add_rounding_errors(states, requests):
        batch = score_candidates(states, requests)
        return [scores + 1e-6 * np.arange(len(scores), dtype="f4")[:, None] for scores in batch]

    monkeypatch.setattr(executor, "score_candidates", add_rounding_errors)
    ranker.store.put_items([("priced", {"price": 35})])
    result = ranker.rank(RankRequest(candidates=["x1", "i1", "x2", "priced", "x3"]))
    assert [item_id for item_id in result.item_ids if item_id[0] == "x"] == ["x1", "x2", "x3"]
    assert len(set(result.score.tolist())) == 3
