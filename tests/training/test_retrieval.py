import numpy as np
import pytest

from ccformer.features.ids import hash_ids
from ccformer.retrieval.combiner import Combiner
from ccformer.training.dataset.split import split_by_time
from ccformer.training.dataset.timeline import Period
from ccformer.training.evaluation.top_k import (
    OUR_METHOD,
    compute_top_k_metrics,
    evaluate_top_k,
    list_top_k_notes,
)
from ccformer.training.retrieval.builder import RetrievalBuilder
from ccformer.training.retrieval.combiner_trainer import fit_combiner
from ccformer.training.trainer import train_model
from support.logs_for_training import TINY, build_timeline, to_timestamp
from support.retrieval import SEQUENCE_ITEM_COUNT, make_sequence_rows


def create_builder(directory, rows):
    timeline = build_timeline(directory, rows)
    split = split_by_time(timeline, to_timestamp(1_200 * 340), to_timestamp(1_200 * 380))
    fit = train_model(timeline, split.train, TINY.apply_overrides({"max_steps": 2}))
    return RetrievalBuilder(fit.ranker, fit.inputs), split


@pytest.fixture(scope="module", params=["impressions", "actions"])
def trained(request, tmp_path_factory):
    """An earlier session's items mislead any fixed mix of recent events."""
    rows = make_sequence_rows(request.param, session_length=10)
    builder, split = create_builder(tmp_path_factory.mktemp("log"), rows)
    return builder, split, fit_combiner(builder, split.valid)


def test_the_fitted_combiner_beats_the_prior_and_every_baseline(trained):
    builder, split, combiner = trained
    fitted, prior = (
        evaluate_top_k(builder, weights, split.test, k=5)
        for weights in (combiner, Combiner.create_prior(1))
    )
    recalls = {name: metrics["recall"] for name, metrics in fitted["methods"].items()}
    assert max(recalls, key=recalls.get) == OUR_METHOD
    assert recalls[OUR_METHOD] > prior["methods"][OUR_METHOD]["recall"] + 0.05 > 0.6
    assert not list_top_k_notes(fitted)


def test_a_period_with_too_few_requests_keeps_the_parents_combiner(trained):
    builder, split, combiner = trained
    period = Period(split.test.start, split.test.start + 1)
    assert fit_combiner(builder, period, combiner) is combiner


def test_a_replayed_request_is_unaffected_by_later_events(tmp_path):
    rows = make_sequence_rows("impressions")
    cutoff_row = 20 * 380 + 10
    changed = [row | {"item_id": "i8", "like": 1} for row in rows[cutoff_row:]]
    features = []
    for name, log_rows in (("original", rows), ("changed", rows[:cutoff_row] + changed)):
        builder, split = create_builder(tmp_path / name, log_rows)
        index = builder.build_index(split.test.start)
        request = builder.replay_requests(list, index, split.test, 10_000)[2]
        assert request.target["cut"] < rows[cutoff_row]["timestamp"] * 1_000_000
        features.append(
            request.query.compute_features(hash_ids(f"i{n}" for n in range(SEQUENCE_ITEM_COUNT)))
        )
    np.testing.assert_allclose(*features, atol=1e-6)


def test_metrics_of_a_worked_example():
    rankings = [np.array([1, 2, 3]), np.array([3, 4, 5])]
    metrics = compute_top_k_metrics(rankings, [np.array([2, 9]), np.array([3])], 3, item_count=10)
    first_ndcg = (1 / np.log2(3)) / (1 + 1 / np.log2(3))
    assert metrics == pytest.approx({"recall": 0.75, "ndcg": (first_ndcg + 1) / 2, "coverage": 0.5})


def test_a_note_names_the_baseline_that_wins():
    methods = {OUR_METHOD: {"recall": 0.2, "ndcg": 0.3}, "EASE": {"recall": 0.25, "ndcg": 0.1}}
    assert list_top_k_notes({"k": 20, "methods": methods}) == [
        "The EASE baseline beats /v1/recommend on recall@20: 0.250 against 0.200."
    ]
