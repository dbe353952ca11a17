"""An erased user leaves every cache of every process."""

import pytest

from ccformer.features.ids import hash_ids
from ccformer.runtime.engines import EngineOptions
from ccformer.service.ranker import Ranker
from ccformer.service.ranking.request_state import RequestState
from ccformer.service.schemas import RankRequest


@pytest.fixture(scope="module")
def replicas(new_home):
    home, options = new_home(), EngineOptions("onnxruntime")
    with Ranker.open(home, options=options) as first, Ranker.open(home, options=options) as second:
        yield first, second


@pytest.fixture(autouse=True)
def clear_caches(replicas):
    for ranker in replicas:
        ranker.clear_caches()


def rank(ranker, user_id):
    return ranker.rank(RankRequest(user_id=user_id, candidates=["i1"]))


def count_cached_users(ranker):
    return len(ranker.history_cache), len(ranker.models.default.user_features)


def test_erasure_reaches_the_caches_of_another_replica(replicas):
    for ranker in replicas:
        rank(ranker, "u1"), rank(ranker, "u2")
        assert count_cached_users(ranker) == (2, 2)
    replicas[0].erase_user("u1")
    replicas[1].evict_erased_users()
    assert [count_cached_users(ranker) for ranker in replicas] == [(1, 1), (1, 1)]


def test_request_in_flight_does_not_cache_an_erased_user(replicas, monkeypatch):
    ranker = replicas[0]
    read_user = ranker.store.read_user

    def read_then_erase(user_id, *arguments, **options):
        state = read_user(user_id, *arguments, **options)
        ranker.erase_user(user_id)
        return state

    monkeypatch.setattr(ranker.store, "read_user", read_then_erase)
    rank(ranker, "u3")
    assert count_cached_users(ranker) == (0, 0)


def test_backfill_does_not_cache_a_user_who_was_erased_during_the_request(replicas):
    ranker = replicas[0]
    state = RequestState("r", lambda: RankRequest(user_id="u5", candidates=["i1"]))
    ranker.pipeline.process_batch([state])
    ranker.erase_user("u5")
    inputs = state.inputs.replace_candidates(hash_ids(["i2", "i1"]))
    assert count_cached_users(ranker) == (0, 0)
    scores = inputs.compute_task_scores(inputs.encode_history())
    assert scores[1] == pytest.approx(state.task_scores[0], abs=1e-5)


def test_merged_id_shares_the_scores_and_the_erasure_of_its_target(replicas):
    ranker = replicas[0]
    ranker.store.merge_users("visitor", "u4")
    assert rank(ranker, "visitor").scores == pytest.approx(rank(ranker, "u4").scores, abs=1e-6)
    assert count_cached_users(ranker) == (1, 1)
    ranker.erase_user("visitor")
    assert count_cached_users(ranker) == (0, 0)
