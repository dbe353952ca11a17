from dataclasses import replace

import numpy as np
import pytest
import torch

from ccformer.common.errors import UserError
from ccformer.common.time_utils import DAY
from ccformer.data.preparation.pipeline import prepare_log
from ccformer.data.simulator import World, write_simulated_log
from ccformer.features.ids import hash_ids
from ccformer.model.counter_network import CounterNetwork
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.feature_spec import HASHING_DIVISOR
from ccformer.training.dataset.split import split_by_time
from ccformer.training.dataset.timeline import Period, Timeline
from ccformer.training.evaluation.evaluator import compare_predictions
from ccformer.training.evaluation.metrics import summarize_predictions
from ccformer.training.evaluation.predict import predict_period
from ccformer.training.evaluation.scorers import score_requests
from ccformer.training.step import ShardedStepper
from ccformer.training.trainer import train_model
from support.logs_for_training import (
    START,
    TINY,
    build_timeline,
    flatten_weights,
    make_click_rows,
    to_timestamp,
)

SHORT_RUN = TINY.apply_overrides({"max_steps": 4})


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    return build_timeline(tmp_path_factory.mktemp("log"), make_click_rows(3000))


@pytest.fixture(scope="module")
def split(timeline):
    return split_by_time(timeline, to_timestamp(60 * 2400), to_timestamp(60 * 2500))


@pytest.mark.parametrize(
    "overrides", [{}, {"model": "dlrm"}, {"precision": "bf16", "table": "int8", "hash_above": 10}]
)
def test_model_learns_and_padding_row_stays_zero(timeline, split, overrides):
    ranker = train_model(timeline, split.train, TINY.apply_overrides(overrides)).ranker
    metrics = summarize_predictions(predict_period(ranker, timeline, split.test), timeline.tasks)[
        "click"
    ]
    assert metrics["auc"] > (0.7 if "hash_above" in overrides else 0.8)
    assert not ranker.table.values[0].any()


def test_rare_action_is_initialized_with_a_larger_vector(tmp_path):
    rows = [row | {"like": int(n % 100 == 0)} for n, row in enumerate(make_click_rows(1000))]
    timeline, config = (
        build_timeline(tmp_path, rows),
        TINY.apply_overrides({"width": 128, "max_steps": 1}),
    )
    ranker = train_model(timeline, Period(to_timestamp(0), to_timestamp(60 * 1000)), config).ranker
    sizes = ranker.model.event_tokens.shift.weight.std(0).tolist()
    by_action = dict(zip(ranker.encoder.spec.history.actions, sizes, strict=True))
    assert by_action == pytest.approx({"click": 0.5, "like": 1.5}, rel=0.2)


def test_preferences_are_learned_from_histories_on_a_small_log(tmp_path):
    source = write_simulated_log(tmp_path / "log", World(users=300, items=320), (100, 200))
    timeline = Timeline(prepare_log(source, tmp_path))
    split = split_by_time(timeline)
    config = TrainingConfig().apply_overrides({"blocks": 1, "user_tokens": 1, "epochs": 1})
    metrics = predict_period(
        train_model(timeline, split.train, config).ranker, timeline, split.test
    )
    # All that items, prices and users' overall rates can give is about 0.64.
    assert summarize_predictions(metrics, timeline.tasks)["click"]["auc"] > 0.68


def test_held_out_events_do_not_affect_the_weights(tmp_path):
    def train_with_later_rows(later_rows):
        rows = [row | {"tab": n % 3, "share": 0} for n, row in enumerate(make_click_rows(300))]
        items = [{"item_id": f"i{n}", "price": n**2 / 7, "kind": f"k{n // 5}"} for n in range(60)]
        timeline = build_timeline(
            tmp_path, rows + later_rows, items, context=("tab",), tasks=("click",)
        )
        return train_model(timeline, Period(0, to_timestamp(60 * 300)), SHORT_RUN).ranker

    later_rows = make_click_rows(300, users=80, items=60, seed=1, start=300)
    plain, with_future = (
        train_with_later_rows([]),
        train_with_later_rows([row | {"tab": 9, "share": 1} for row in later_rows]),
    )
    assert plain.encoder.spec == with_future.encoder.spec
    assert np.array_equal(plain.encoder.vocabulary.keys, with_future.encoder.vocabulary.keys)
    assert torch.equal(flatten_weights(plain), flatten_weights(with_future))


def test_score_is_independent_of_its_label_and_later_events(tmp_path):
    rows = make_click_rows(400, users=5)
    timeline = build_timeline(tmp_path, rows)
    ranker = train_model(timeline, Period(0, to_timestamp(60 * 300)), SHORT_RUN).ranker
    flipped = rows[:350] + [row | {"click": 1 - row["click"]} for row in rows[350:]]
    first, second = (
        predict_period(ranker, log, Period(to_timestamp(60 * 300), to_timestamp(10**6)))
        for log in (timeline, build_timeline(tmp_path, flipped))
    )
    differs = np.abs(first.scores - second.scores)[:, 0] > 1e-6
    assert not differs[first.times <= to_timestamp(60 * 350)].any()
    assert differs.any()


@pytest.mark.parametrize("table", ["fp32", "int8"])
def test_interrupted_run_resumes_to_the_same_weights(timeline, split, tmp_path, monkeypatch, table):
    config = TINY.apply_overrides(
        {"table": table, "epochs": 3, "checkpoint_seconds": 0, "device": "cpu"}
    )
    period, valid = (
        Period(0, to_timestamp(60 * 200)),
        Period(to_timestamp(60 * 200), to_timestamp(60 * 220)),
    )
    uninterrupted = train_model(timeline, period, config, valid=valid)
    run_step, stop = ShardedStepper.run_step, uninterrupted.statistics["steps"] // 2 + 1

    def interrupt_step(self, dataset, index, step, rate_scale):
        if step == stop:
            raise KeyboardInterrupt
        return run_step(self, dataset, index, step, rate_scale)

    with monkeypatch.context() as patch:
        patch.setattr(ShardedStepper, "run_step", interrupt_step)
        with pytest.raises(KeyboardInterrupt):
            train_model(timeline, period, config, valid=valid, checkpoint=tmp_path / "fit.pt")
    resumed = train_model(timeline, period, config, valid=valid, checkpoint=tmp_path / "fit.pt")
    assert resumed.statistics["resumed_at_step"] == stop - 1
    assert torch.equal(flatten_weights(resumed.ranker), flatten_weights(uninterrupted.ranker))
    assert resumed.curve == uninterrupted.curve


def test_fine_tuning_only_extends_the_vocabulary(tmp_path):
    items = [{"item_id": f"i{n}", "price": n / 2} for n in range(60)]
    timeline = build_timeline(
        tmp_path, make_click_rows(300) + make_click_rows(300, items=60, start=300), items
    )
    old = train_model(timeline, Period(0, to_timestamp(60 * 300)), SHORT_RUN).ranker
    before = flatten_weights(old)
    new = train_model(
        timeline, Period(to_timestamp(60 * 300), to_timestamp(10**6)), SHORT_RUN, start=old
    ).ranker
    keys, rows = old.encoder.vocabulary.keys, old.encoder.vocabulary.rows
    assert new.encoder.spec == old.encoder.spec
    assert np.array_equal(new.encoder.vocabulary.lookup_rows(keys), rows)
    assert len(new.encoder.vocabulary.keys) > len(keys)
    assert torch.equal(flatten_weights(old), before)


def test_only_rare_ids_of_a_large_set_are_hashed(tmp_path):
    timeline = build_timeline(
        tmp_path, make_click_rows(1000, items=5) + make_click_rows(1000, items=500, start=1000)
    )
    encoder = train_model(
        timeline, Period(0, 2**62), SHORT_RUN.apply_overrides({"hash_above": 100})
    ).ranker.encoder
    log = timeline.log
    feature_ids = encoder.item.encode(log.items.hashes, [])
    is_pooled = dict(zip(log.items.get_ids(), feature_ids[:, 1] != 0, strict=True))
    assert not any(is_pooled[f"i{n}"] for n in range(5))
    assert np.mean([*is_pooled.values()]) == pytest.approx(1 - 1 / HASHING_DIVISOR, abs=0.01)
    assert encoder.item.is_known(feature_ids).all()
    assert not encoder.item.is_known(encoder.item.encode(hash_ids(["new"]), []))[0]
    assert encoder.spec.user.pool_rows == 0


@pytest.mark.parametrize("idle_days", [0, 1000])
def test_logit_correction_preserves_popularity_in_an_action_log(tmp_path, idle_days):
    rng, probabilities = np.random.default_rng(0), 1 / np.arange(1, 41) ** 1.2
    item_indices = rng.choice(40, 3000, p=probabilities / probabilities.sum())
    rows = [
        {"user_id": f"u{n % 1000}", "item_id": f"i{item}", "timestamp": START + n}
        for n, item in enumerate(item_indices)
    ]
    new_user_row = {"user_id": "new", "item_id": "i0", "timestamp": START + 3000}
    timeline = build_timeline(tmp_path, [*rows, new_user_row])
    split = split_by_time(timeline)
    config = TINY.apply_overrides({"learning_rate": 0.01})
    ranker, inputs, *_ = train_model(timeline, split.train, config)
    targets = np.repeat(timeline.all_targets[timeline.all_targets["cut"].argmax()], 40)[None]
    targets["cut"] += idle_days * DAY
    targets["item"] = timeline.log.items.find_indices(hash_ids(f"i{n}" for n in range(40)))
    requests = inputs.encode_requests(targets)._replace(
        user_BF=ranker.encoder.user.unknown_rows[None]
    )
    logits = torch.logit(torch.from_numpy(score_requests(ranker, requests, served=True)))[0, :, 0]
    # The most popular item is chosen 58 times as often as the last twenty: a logit gap of 4.
    # Without the correction for sampling, the gap would be 1.7.
    assert logits[0] - logits[20:].mean() == pytest.approx(4, abs=1)
    metrics = summarize_predictions(predict_period(ranker, timeline, split.test), timeline.tasks)[
        "interaction"
    ]
    assert metrics["calibration"] is None


def test_comparison_flags_only_significant_regressions(timeline, split):
    good, bad = (
        predict_period(train_model(timeline, split.train, config).ranker, timeline, split.test)
        for config in (TINY, TINY.apply_overrides({"max_steps": 1, "live_counters": False}))
    )
    assert compare_predictions(good, bad, timeline.tasks)["clearly_worse"] == ["click"]
    assert compare_predictions(bad, good, timeline.tasks)["clearly_worse"] == []
    assert compare_predictions(good, good, timeline.tasks)["clearly_worse"] == []
    best = np.argsort(good.scores[:, 0] - bad.scores[:, 0])[-3:]
    rare = np.isin(np.arange(len(good.labels)), best)[:, None]
    on_three = compare_predictions(
        replace(good, labels=rare), replace(bad, labels=rare), timeline.tasks
    )
    assert (on_three["tasks"]["click"]["high"] < 0, on_three["clearly_worse"]) == (True, [])


@pytest.mark.parametrize("value", [0, 1])
def test_task_with_one_class_is_rejected(tmp_path, value):
    timeline = build_timeline(
        tmp_path, [row | {"buy": value} for row in make_click_rows(100)], tasks=("click", "buy")
    )
    with pytest.raises(UserError, match=f"'buy' is {value} in all 100 training events"):
        train_model(timeline, Period(0, 2**62), SHORT_RUN)


def test_new_model_starts_at_the_logistic_regression_on_its_counters(timeline, split):
    """Item rates alone separate this log's classes, and such a learning rate changes nothing."""
    rates = dict.fromkeys(("learning_rate", "table_learning_rate"), 1e-12)
    ranker = train_model(timeline, split.train, TINY.apply_overrides(rates)).ranker
    predictions = predict_period(ranker, timeline, split.test)
    assert summarize_predictions(predictions, timeline.tasks)["click"]["auc"] > 0.8


def test_counter_network_can_start_as_a_linear_function():
    network = CounterNetwork(TINY.build_model_config(tasks=3, counter_count=5))
    slopes, biases, counters = torch.randn(3, 5), torch.randn(3), torch.randn(2, 4, 5)
    network.init_linear_logits(slopes, biases)
    torch.testing.assert_close(network(counters)[1], counters @ slopes.T + biases)
