"""Training batches against the serving encoder, and counters against their literal definition."""

import math

import numpy as np
import pytest

from ccformer.common.time_utils import DAY, HOUR, MINUTE, SECOND
from ccformer.features import counters
from ccformer.features.history import HistoryRule
from ccformer.training.dataset import item_counts
from ccformer.training.dataset.histories import HistoryIndex
from ccformer.training.dataset.inputs import LogEncoder
from ccformer.training.dataset.kernels import END, START
from ccformer.training.dataset.statistics import EventStatistics
from ccformer.training.dataset.timeline import Period
from ccformer.training.trainable_model import TrainableModel
from ccformer.training.trainer import train_model
from support import logs_for_training as logs
from support.logs_for_training import TINY, build_timeline, make_click_rows, to_timestamp

ALL_TIME = Period(0, 2**62)


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    """Histories around each window boundary, with ties, shared requests and late feedback."""
    rng, rows = np.random.default_rng(0), []
    for count in (1, 7, 8, 9, 15, 16, 17, 48, 200):
        times = logs.START + np.cumsum(
            rng.choice([0, 10, 200, 90_000], count, p=[0.2, 0.5, 0.27, 0.03])
        )
        for index, time in enumerate(times):
            row = {"user_id": f"u{count}", "item_id": f"i{rng.integers(40)}", "timestamp": time}
            row["request_id"] = f"r{index // 3}"
            rows.append(row | {"click": int(rng.random() < 0.4), "like": 0})
            if rng.random() < 0.3:
                rows.append(row | {"timestamp": time + rng.integers(1, 900), "click": 0, "like": 1})
    items = [
        {"item_id": f"i{n}", "tags": "|".join("abcd"[: n % 5]), "added": f"2023-11-{10 + n % 9}"}
        for n in range(40)
    ]
    return build_timeline(tmp_path_factory.mktemp("log"), rows, items, tasks=("click", "like"))


@pytest.fixture(scope="module")
def log_encoder(timeline):
    statistics = EventStatistics.from_period(timeline, ALL_TIME)
    config = TINY.apply_overrides({"history": 32})
    return LogEncoder(
        timeline, TrainableModel.initialize(timeline, ALL_TIME, statistics, config).encoder, 8
    )


@pytest.mark.parametrize("length", [16, 64])
@pytest.mark.parametrize(
    ("actions", "sees_ignored"), [(("click", "like"), True), (("like",), False)]
)
def test_index_gives_the_history_of_all_rows(timeline, length, actions, sees_ignored):
    log, rule = timeline.log, HistoryRule(length, actions, sees_ignored)
    index = HistoryIndex(log, rule)
    for user in range(len(log.users)):
        rows = log.get_user_rows(user)
        cutoffs = np.append(rows["time"], rows["time"].max() + 1)
        lengths = index.get_lengths(np.full(len(cutoffs), user), cutoffs)
        for cutoff, actual_length in zip(cutoffs.tolist(), lengths, strict=True):
            expected = rule.build_history(rows, log.info.actions, cutoff)
            assert all(map(np.array_equal, index.get_history(user, cutoff), expected))
            assert actual_length == len(expected.times)


def test_index_reads_only_the_newest_rows(tmp_path):
    log = build_timeline(tmp_path, make_click_rows(5000, users=1)).log
    cutoffs = np.array([to_timestamp(10**6)])
    index = HistoryIndex(log, HistoryRule(16, ("click",), True))
    bounds = index.find_ranges(np.zeros(1), cutoffs, cutoffs)[0]
    assert bounds[END] - bounds[START] == 15


def test_request_rows_share_the_earliest_cutoff_and_late_feedback_is_a_label(tmp_path):
    row = {"user_id": "u", "request_id": "r", "like": 0}
    rows = [
        row | {"item_id": "a", "timestamp": logs.START},
        row | {"item_id": "b", "timestamp": logs.START + 5},
        row | {"item_id": "c", "timestamp": logs.START + 3, "request_id": ""},
        row | {"item_id": "a", "timestamp": logs.START + 1800, "like": 1},
    ]
    timeline = build_timeline(tmp_path, rows)
    targets = timeline.select_targets(ALL_TIME)
    assert timeline.log.items.get_ids(targets["item"]) == ["a", "b", "c"]
    assert targets["cut"].tolist() == [to_timestamp(seconds) for seconds in (0, 0, 3)]
    assert timeline.get_labels(targets)[:, 0].tolist() == [True, False, False]


def test_batch_equals_the_serving_encoder_at_each_targets_cutoff(timeline, log_encoder):
    log, encoder, ids = timeline.log, log_encoder.encoder, log_encoder.item_feature_ids
    requests = [timeline.all_targets[first : first + 7] for first in range(0, 300, 5)]
    # Repeated, as sampled negatives are, so that cutoffs do not ascend.
    targets = np.tile([row for row in requests if len(row) == 7 and len({*row["user"]}) == 1], 2)
    batch = log_encoder.encode_requests(targets)
    for (request, candidate), target in np.ndenumerate(targets):
        cutoff, items = int(target["cut"]), [target["item"]]
        rows = log.get_user_rows(target["user"])
        history = encoder.spec.history.build_history(rows, log.info.actions, cutoff)
        history_ids = ids[log.items.find_indices(history.items)]
        expected = encoder.counters.compute_counters(
            log_encoder.item_counts,
            history,
            history_ids,
            log.items.hashes[items],
            ids[items],
            cutoff,
        )
        assert batch.counters_BCN[request, candidate].tolist() == expected[0].tolist()
        indices = encoder.item.get_embedding_indices(ids[items], cutoff)
        assert batch.candidates_BCF[request, candidate].tolist() == indices[0].tolist()
        if candidate == 0:
            encoded = encoder.encode_history(history, history_ids, batch.history.mask.shape[1])
            assert all(map(np.array_equal, (field[request] for field in batch.history), encoded))


def compute_literal_counters(log_encoder, target):
    log, spec = log_encoder.timeline.log, log_encoder.encoder.spec
    time, item = int(target["cut"]), log.items.hashes[target["item"]]
    rates = np.array(spec.counters.rates)
    stds = np.sqrt(rates * (1 - rates))
    limit = (time - MINUTE) // (5 * MINUTE)

    def sum_item(item, half_life):
        """Each event, and each action's first row, counts from the end of its 5-minute period."""
        first_times = {}
        for user in range(len(log.users)):
            rows = log.get_user_rows(user)
            for event_time, _, row_time, _, bits in rows[rows["item"] == item].tolist():
                for column, is_set in enumerate([True, bits & 1, bits & 2]):
                    if is_set:
                        first_times.setdefault((user, event_time, column), row_time)
        sums = np.zeros(3)
        for (_, _, column), row_time in first_times.items():
            if (age := limit - 1 - row_time // (5 * MINUTE)) >= 0:
                sums[column] += 0.5 ** (age * 5 * MINUTE / half_life)
        return sums[0], sums[1:]

    def shrink(total, count, prior_count):
        return np.clip(2 * total / stds / (count + prior_count), -5, 5).tolist()

    history = spec.history.build_history(log.get_user_rows(target["user"]), log.info.actions, time)
    totals = [sum_item(other, math.inf) for other in history.items]
    item_rates = np.reshape([(k + 10 * rates) / (n + 10) for n, k in totals], (-1, 2))
    centered, residuals = history.actions - rates, history.actions - item_rates
    depths, ages = np.arange(len(history.times))[::-1], time - history.times
    values = [math.exp(-ages[-1] / scale) if len(ages) else 0 for scale in counters.IDLE_SCALES]
    by_depth = [0.5 ** (depths / half_life) for half_life in (3, 15, 100)]
    by_age = [0.5 ** (ages / half_life) for half_life in (600 * SECOND, DAY)]
    for weights in by_depth + by_age:
        count = weights.sum()
        values += [math.log1p(count) / 4, *shrink(weights @ centered, count, 3)]
        values += shrink(weights @ residuals, count, 3)
    for half_life in (HOUR, DAY, 30 * DAY, math.inf):
        count, positives = sum_item(item, half_life)
        values += [math.log1p(count) / 4, *shrink(positives - rates * count, count, 10)]

    def get_tags(item):
        record = log.items.get_records(log.items.find_indices(np.array([item])))[0]
        return set(filter(None, record.get("tags", "").split("|")))

    tags = get_tags(item)
    overlaps = [len(tags & get_tags(other)) / max(1, len(tags)) for other in history.items]
    for matches in (history.items == item, np.array(overlaps)):
        for weights in (by_depth[-1] * matches, by_age[-1] * matches):
            values += [weights.sum() ** 0.5 / 3, *shrink(weights @ residuals, weights.sum(), 3)]
    return values


def test_counters_equal_their_literal_definition(timeline, log_encoder):
    assert log_encoder.encoder.spec.counters.cross_features == ("tags",)
    targets = timeline.all_targets[::13]
    actual = log_encoder.encode_requests(targets[:, None]).counters_BCN[:, 0]
    expected = [compute_literal_counters(log_encoder, target) for target in targets]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert actual.any(0).all()


def test_partitioned_item_counts_are_identical(timeline, log_encoder, monkeypatch):
    monkeypatch.setattr(item_counts, "PARTITION_ROWS", 10)
    partitioned = item_counts.build_item_counts(timeline.log)
    assert all(map(np.array_equal, partitioned.arrays, log_encoder.item_counts.arrays))


def test_exactly_the_time_decayed_counters_vanish_after_a_long_pause(tmp_path):
    items = [{"item_id": f"i{n}", "kind": f"k{n % 3}"} for n in range(30)]
    timeline = build_timeline(tmp_path, make_click_rows(600, users=2), items)
    log_encoder = train_model(
        timeline, ALL_TIME, TINY.apply_overrides({"max_steps": 1, "history": 256})
    ).inputs
    targets = timeline.all_targets[None, -1:].copy()
    magnitudes = []
    for pause in (HOUR, 10_000 * DAY):
        targets["cut"] += pause
        magnitudes.append(np.abs(log_encoder.encode_requests(targets).counters_BCN[0, 0]))
    decays = log_encoder.encoder.counters.decays_with_time
    assert magnitudes[0][decays].max() > 0.1
    assert ((magnitudes[1] < 1e-6) == decays).all()
