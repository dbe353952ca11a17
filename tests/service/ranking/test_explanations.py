import numpy as np
import pytest

from ccformer.common.time_utils import SECOND, format_time
from ccformer.runtime.engines import EngineOptions
from ccformer.service.ranker import Ranker
from ccformer.service.ranking.explanations import MAX_HISTORY_PASSES, select_spans
from ccformer.service.schemas import RankRequest, RecommendRequest
from ccformer.store import Event
from support.logs_for_training import TINY_CHANGES, write_csv
from support.rankings import ITEM_IDS, REQUEST_TIME, START_TIME, make_history
from support.server import invoke_cli
from support.versions import make_item_features


def get_score(ranker, item_id, **fields):
    return ranker.rank(RankRequest(candidates=[item_id], **fields)).score[0]


def test_event_contributions_are_the_largest_effects_of_removal(ranker):
    history, weights = make_history(12), {"click": 1, "like": 2}
    request = RankRequest(candidates=ITEM_IDS[:3], history=history, weights=weights, explain=True)
    result = ranker.rank(request)
    for item_id, score, explanation in zip(
        result.item_ids, result.score, result.explanations, strict=True
    ):
        effects = [
            score
            - get_score(ranker, item_id, history=history[:n] + history[n + 1 :], weights=weights)
            for n in range(12)
        ]
        positions = np.argsort(-np.abs(effects))[:5]
        assert [event.model_dump() for event in explanation.events] == [
            history[n]
            | {"timestamp": format_time(history[n]["timestamp"] * SECOND)}
            | {"contribution": pytest.approx(effects[n], abs=1e-5)}
            for n in positions
        ]
        assert explanation.sources == []


def test_feature_contributions_are_the_effects_of_removal(ranker):
    fields = {"user_id": "u1", "context": {"tab": "1"}}
    result = ranker.rank(RankRequest(candidates=["i5"], explain=True, **fields))
    expected = {("context", "tab", "1"): get_score(ranker, "i5", user_id="u1")}
    for group, put, owner_id, features in (
        ("item", ranker.store.put_items, "i5", make_item_features(5)),
        ("user", ranker.store.put_users, "u1", {"country": "k1"}),
    ):
        for name, value in features.items():
            put([(owner_id, {name: None})])
            expected[group, name, value] = get_score(ranker, "i5", **fields)
            put([(owner_id, {name: value})])
    actual = {(f.group, f.name, f.value): f.contribution for f in result.explanations[0].features}
    assert actual == pytest.approx({k: result.score[0] - v for k, v in expected.items()}, abs=1e-5)


def test_recommendation_is_explained_by_the_event_that_retrieved_it(ranker):
    ranker.store.add_events(
        [
            Event("u2", item_id, (START_TIME + 60 * index) * SECOND, ["click"])
            for index, item_id in enumerate(["i60", "i150"])
        ]
    )
    result = ranker.recommend(RecommendRequest(user_id="u2", explain=True))
    explanations = dict(zip(result.item_ids, result.explanations, strict=True))
    for item_id, expected_cause in (("i61", "i60"), ("i151", "i150")):
        causes = [x.item_id for x in explanations[item_id].events if x.contribution > 0]
        assert causes == [expected_cause]
        assert "co_occurrence" in explanations[item_id].sources


def test_explain_changes_no_score_and_adds_no_pass_unless_requested(ranker, monkeypatch):
    request = RankRequest(
        at=REQUEST_TIME, user_id="u3", candidates=ITEM_IDS, history=make_history(20)
    )
    explained = ranker.rank(request.model_copy(update={"explain": True}))
    executor, calls = ranker.models.default.executor, []
    score_candidates = executor.score_candidates
    monkeypatch.setattr(
        executor, "score_candidates", lambda *batch: calls.append(batch) or score_candidates(*batch)
    )
    result = ranker.rank(request)
    assert (len(calls), result.explanations) == (1, ())
    assert result.scores == pytest.approx(explained.scores, abs=1e-5)


@pytest.mark.parametrize("event_count", [257, 1023, 4095])
def test_search_finds_each_items_cause_in_a_long_history(event_count):
    rng, item_count = np.random.default_rng(event_count), 10
    causes = rng.choice(event_count, item_count)
    event_effects = rng.normal(0, 0.002, (event_count, item_count))
    event_effects[causes, range(item_count)] = rng.choice([-0.3, 0.3], item_count)
    effects = {}
    for start, stop in select_spans(event_count, item_count, effects):
        assert (start, stop) not in effects
        effects[start, stop] = event_effects[start:stop].sum(0)
    assert len(effects) <= MAX_HISTORY_PASSES
    assert all((cause, cause + 1) in effects for cause in causes)


def test_planted_cause_comes_first_for_a_trained_model(tmp_path):
    """Simulated users click "stove" if and only if they clicked "tent" earlier."""
    rng, rows = np.random.default_rng(0), []
    for user in range(1200):
        events = [(f"i{n}", rng.integers(2)) for n in rng.choice(12, 4, replace=False)]
        if has_cause := user % 2:
            events[rng.integers(4)] = ("tent", 1)
        for index, (item_id, click) in enumerate([*events, ("stove", has_cause)]):
            timestamp = START_TIME + 3600 * user + 60 * index
            rows.append(
                {"user_id": user, "item_id": item_id, "timestamp": timestamp, "click": click}
            )
    options = [f"--set={name}={value}" for name, value in TINY_CHANGES.items()]
    home, log = tmp_path / "home", write_csv(tmp_path / "log.csv", rows)
    invoke_cli("train", log, "--home", home, *options)

    with Ranker.open(home, options=EngineOptions("onnxruntime")) as ranker:
        for position in range(4):
            item_ids = ["i1", "i2", "i3"]
            item_ids.insert(position, "tent")
            time = (START_TIME + 3600 * 1200) * SECOND
            ranker.store.add_events(
                [
                    Event(f"new{position}", item_id, time + 60 * index * SECOND, ["click"])
                    for index, item_id in enumerate(item_ids)
                ]
            )
            fields = {"user_id": f"new{position}", "at": time // SECOND + 240, "explain": True}
            result = ranker.rank(RankRequest(candidates=["stove"], **fields))
            first, second = result.explanations[0].events[:2]
            assert first.item_id == "tent"
            assert first.contribution > 2 * abs(second.contribution)
