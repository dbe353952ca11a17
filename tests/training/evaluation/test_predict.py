import csv

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from ccformer.runtime.engines.fused.instruction_sets import list_host_instruction_sets
from ccformer.training.dataset.timeline import Period
from ccformer.training.embedding import EmbeddingLookup
from ccformer.training.evaluation.predict import (
    iterate_request_batches,
    predict_period,
)
from ccformer.training.evaluation.predictions_file import write_predictions
from ccformer.training.evaluation.scorers import FusedScorer, create_fast_scorer, score_requests
from ccformer.training.evaluation.shared_prefixes import find_shared_prefixes
from ccformer.training.trainer import train_model
from support.logs_for_training import TINY, build_timeline, make_click_rows

ALL_TIME = Period(0, 2**62)


@pytest.mark.parametrize("architecture", [{"blocks": 3}, {"blocks": 4, "kernel": 5}])
def test_shared_prefixes_give_the_scores_of_whole_histories(tmp_path, architecture):
    """With a sliding window, and late clicks that modify events in the middle of a history."""
    rows = [row | {"request_id": f"r{n}"} for n, row in enumerate(make_click_rows(500, users=3))]
    late_rows = [row | {"click": 1, "timestamp": row["timestamp"] + 6000} for row in rows[::40]]
    timeline = build_timeline(tmp_path, rows + late_rows)
    config = TINY.apply_overrides({"history": 128, "max_steps": 3, **architecture})
    ranker, log_encoder, *_ = train_model(timeline, ALL_TIME, config)
    base_count = 0
    for _, requests in iterate_request_batches(log_encoder, timeline.all_targets):
        lookup = EmbeddingLookup.from_requests(requests)
        embeddings = lookup.forward.sum_vectors(ranker.table.values[lookup.rows])
        with torch.no_grad():
            expected = ranker.model(*lookup.build_model_inputs(embeddings)).sigmoid()
        actual = score_requests(ranker, requests, served=False)
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        prefixes = find_shared_prefixes(requests.history, log_encoder.alignment)
        base_count += len(prefixes.base_requests)
    assert base_count < len(rows) / 5


@pytest.mark.skipif(not list_host_instruction_sets(), reason="needs AVX2")
def test_fused_scorer_gives_the_scores_of_pytorch(tmp_path):
    timeline = build_timeline(tmp_path, make_click_rows(500, users=3))
    config = TINY.apply_overrides({"history": 64, "max_steps": 20, "device": "cpu"})
    ranker, log_encoder, *_ = train_model(timeline, ALL_TIME, config)
    scorer = create_fast_scorer(ranker, row_count=500)
    assert isinstance(scorer, FusedScorer)
    for _, requests in iterate_request_batches(log_encoder, timeline.all_targets):
        np.testing.assert_allclose(scorer(requests), score_requests(ranker, requests), atol=1e-3)


def test_model_without_a_plan_is_evaluated_in_pytorch(tmp_path):
    timeline = build_timeline(tmp_path, make_click_rows(500, users=3))
    config = TINY.apply_overrides({"model": "din", "max_steps": 1})
    predictions = predict_period(train_model(timeline, ALL_TIME, config).ranker, timeline, ALL_TIME)
    assert predictions.scores.shape == (500, 1)
    assert predictions.scores.std() > 0


def test_formula_ids_are_text_in_csv_and_exact_in_parquet(tmp_path):
    formulas, plain_ids = ["=1+1", "+A1", "-2+3", "@SUM(A1)"], ["-5", "a=b"]
    ids = formulas + plain_ids
    rows = [
        row | {"user_id": ids[n % 6], "item_id": ids[n // 6 % 6]}
        for n, row in enumerate(make_click_rows(100))
    ]
    timeline = build_timeline(tmp_path, rows)
    ranker = train_model(timeline, ALL_TIME, TINY.apply_overrides({"max_steps": 1})).ranker
    predictions = predict_period(ranker, timeline, ALL_TIME)
    for name in ("scores.csv", "scores.parquet"):
        write_predictions(tmp_path / name, timeline, predictions)
    with (tmp_path / "scores.csv").open(newline="") as file:
        csv_rows = list(csv.DictReader(file))
    table = pq.read_table(tmp_path / "scores.parquet")
    for column in ("user_id", "item_id"):
        assert {row[column] for row in csv_rows} == {*(f"'{x}" for x in formulas), *plain_ids}
        assert table[column].to_pylist() == [row[column] for row in rows]
    csv_scores = [float(row["score_click"]) for row in csv_rows]
    assert table["score_click"].to_pylist() == pytest.approx(csv_scores)
