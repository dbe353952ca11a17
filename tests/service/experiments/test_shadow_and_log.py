"""The shadow and the ranking log, under overload and during a store outage."""

import threading
from contextlib import closing
from dataclasses import replace

import pytest

from ccformer.runtime.engines import EngineOptions
from ccformer.service.context import ServiceContext
from ccformer.service.experiments import ranking_log
from ccformer.service.experiments.config import Shadow, Target
from ccformer.service.experiments.shadow import ShadowScorer
from ccformer.service.experiments.shadow_totals import measure_agreement
from ccformer.service.metrics import Metrics
from ccformer.service.ranking import scheduler
from ccformer.service.ranking.request_state import RequestState
from ccformer.service.schemas import RankRequest
from ccformer.service.settings import ServerSettings
from ccformer.store import StoreUnavailable
from support.server import wait_until

SHADOW = Shadow(target=Target("ccformer"), share=1, started=0)


@pytest.fixture
def context(new_home):
    service_context = ServiceContext(ServerSettings(home=new_home()), EngineOptions("onnxruntime"))
    with service_context.closing:
        yield service_context


def get_counter(context, name, **labels):
    return context.metrics.registry.get_sample_value(f"ccformer_{name}_total", labels) or 0


def count_shadow_results(context, result):
    return get_counter(context, "shadow", model="ccformer", result=result)


def test_agreement_of_a_worked_example():
    served = list("abcdefghijkl")
    totals = measure_agreement(served, list("zbacdefghijkl"), 0.001)
    assert (totals["same_first"], totals["top_overlap"]) == (0, 0.9)
    assert (totals["same_pairs"], totals["pairs"]) == (65, 66)


def test_served_items_that_the_shadow_did_not_retrieve_rank_last():
    totals = measure_agreement(list("axyb"), list("abcd"), 0.001)
    assert (totals["same_first"], totals["top_overlap"]) == (1, 0.5)
    assert (totals["same_pairs"], totals["pairs"]) == (3, 5)


def make_scorer(context):
    context.metrics = Metrics()
    scorer = ShadowScorer(context.store, context.metrics, context.scheduler)
    return context.closing.enter_context(closing(scorer))


def test_a_busy_server_drops_shadow_work(context):
    scorer, request = make_scorer(context), RankRequest(candidates=["i1", "i2"])
    served, unblocked = context.ranker.rank(request), threading.Event()
    context.scheduler.submit_low_priority(
        RequestState("id", lambda: request), lambda _: unblocked.wait()
    )
    try:
        for _ in range(200):
            scorer.submit_request(SHADOW, context.ranker.models.default, request, served)
        wait_until(lambda: count_shadow_results(context, "dropped") >= 180)
        assert count_shadow_results(context, "scored") == 0
    finally:
        unblocked.set()
    wait_until(
        lambda: (
            count_shadow_results(context, "dropped") + count_shadow_results(context, "scored")
            == 200
        )
    )


@pytest.mark.parametrize(("weights", "result"), [(None, "scored"), ({"sing": 1}, "failed")])
def test_a_large_request_is_shadowed_in_chunks_and_a_failure_is_counted(
    context, weights, result, monkeypatch
):
    monkeypatch.setattr(scheduler, "_MAX_LOW_PRIORITY_WAIT_SECONDS", 600)
    scorer, request = make_scorer(context), RankRequest(candidates=list(range(2100)))
    served, request.weights = context.ranker.rank(request), weights
    scorer.submit_request(SHADOW, context.ranker.models.default, request, served)
    wait_until(
        lambda: sum(count_shadow_results(context, name) for name in ("scored", "failed", "dropped"))
    )
    assert count_shadow_results(context, result) == 1


def test_the_log_buffers_a_bounded_count_during_an_outage(context, monkeypatch):
    def raise_unavailable(*_):
        raise StoreUnavailable("down")

    monkeypatch.setattr(ranking_log, "MAX_BUFFERED_RANKINGS", 600)
    context.metrics, result = Metrics(), context.ranker.rank(RankRequest(candidates=["a"]))
    with monkeypatch.context() as outage:
        outage.setattr(context.store, "log_rankings", raise_unavailable)
        log = ranking_log.RankingLog(context.store, context.metrics, 10_000)
        for number in range(700):
            log.add_ranking("u1", replace(result, request_id=f"r{number}"))
    log.close()
    assert get_counter(context, "ranking_log", result="written") == 600
    assert get_counter(context, "ranking_log", result="dropped") == 100
    request_ids = [ranking.request_id for page in context.store.scan_rankings() for ranking in page]
    assert request_ids == [f"r{number}" for number in range(600)]
