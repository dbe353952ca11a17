"""Words, vectors, item features over time, and features that leak the labels."""

from collections import Counter

import numpy as np
import pytest
import torch

from ccformer.common.time_utils import format_time
from ccformer.features.ids import hash_ids
from ccformer.features.spec import FeatureSpec
from ccformer.training.dataset.inputs import LogEncoder
from ccformer.training.dataset.statistics import EventStatistics, estimate_new_item_fraction
from ccformer.training.dataset.timeline import Period
from ccformer.training.trainable_model import TrainableModel
from support.logs_for_training import START, TINY, build_timeline, make_click_rows, to_timestamp
from support.news import DAY_SECONDS, simulate_news

ALL_TIME = Period(0, 2**62)


def initialize_model(timeline, period=ALL_TIME, **overrides):
    statistics = EventStatistics.from_period(timeline, period)
    return TrainableModel.initialize(timeline, period, statistics, TINY.apply_overrides(overrides))


def encode_new_items(trainable, records):
    group = trainable.encoder.item
    ids = hash_ids(f"new{index}" for index in range(len(records)))
    return group.get_embedding_indices(group.encode(ids, records), 0)


def embed_new_items(trainable, records):
    return trainable.table.values[torch.as_tensor(encode_new_items(trainable, records))].sum(1)


def test_new_item_is_described_by_the_words_that_training_items_share(tmp_path):
    series = ["Toy Story", "Saw", "千と千尋"]
    items = [{"item_id": f"i{n}", "title": f"The {series[n % 3]} part{n}"} for n in range(30)]
    trainable = initialize_model(build_timeline(tmp_path, make_click_rows(), items))
    titles = ["Toy Story 4", "the TOY story: part3", "Saw X", "千尋の冒険", "The Unseen"]
    toy, same_toy, saw, spirited, unseen, untitled = encode_new_items(
        trainable, [*({"title": title} for title in titles), {}]
    ).tolist()
    assert toy == same_toy
    assert unseen == untitled
    assert len({tuple(indices) for indices in (toy, saw, spirited, unseen)}) == 4


@pytest.mark.parametrize("length", [6, 4096])
def test_vector_similarity_survives_quantization(tmp_path, length):
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(4, length))
    vectors = (rng.normal(size=(240, 4)) @ basis).round(2)
    items = [{"item_id": f"i{n}", "embedding": "|".join(map(str, vectors[n]))} for n in range(200)]
    timeline = build_timeline(tmp_path, make_click_rows(items=200), items)
    trainable = initialize_model(timeline)

    embeddings = embed_new_items(trainable, [{"embedding": v.tolist()} for v in vectors[200:]])
    actual, expected = (torch.pdist(torch.as_tensor(x)) for x in (embeddings, vectors[200:]))
    assert np.corrcoef(actual, expected)[0, 1] > 0.95

    from_file = timeline.log.items.get_records(timeline.log.items.find_indices(hash_ids(["i0"])))
    values = [vectors[0].tolist(), items[0]["embedding"], [1.0, 2.0], "none", ["a"] * length, None]
    indices = encode_new_items(
        trainable, [*from_file, *({"embedding": v} for v in values)]
    ).tolist()
    assert indices[0] == indices[1] == indices[2] != indices[3]
    assert indices[3:] == [trainable.encoder.item.unknown_rows.tolist()] * 4
    spec = trainable.encoder.spec
    assert FeatureSpec.model_validate_json(spec.model_dump_json()) == spec


def test_item_features_are_those_at_the_time_of_the_request(tmp_path):
    changes = {0: "new", 500: "sale", 1900: "discontinued"}
    items = [
        {"item_id": f"i{n}", "timestamp": format_time(to_timestamp(60 * minute)), "label": label}
        for n in range(30)
        for minute, label in changes.items()
    ]
    timeline = build_timeline(tmp_path, make_click_rows(), items)
    trainable = initialize_model(timeline, Period(0, to_timestamp(60 * 1800)))
    records = [{"label": label} for label in (*changes.values(), "never used")]
    *label_rows, unknown_row = encode_new_items(trainable, records)[:, 1]
    assert label_rows[2] == unknown_row  # It first appears after the training period.
    assert len(set(label_rows)) == 3

    targets = timeline.all_targets
    batch = LogEncoder(timeline, trainable.encoder, 16).encode_requests(targets[:, None])
    change_times = [to_timestamp(60 * minute) for minute in changes]
    expected = np.take(label_rows, np.searchsorted(change_times, targets["cut"], "right") - 1)
    assert np.array_equal(batch.candidates_BCF[:, 0, 1], expected)
    is_event = batch.history.mask[:, 1:] > 0
    assert (batch.history.rows[:, 1:, 1] == expected[:, None])[is_event].all()


@pytest.fixture(scope="module", params=[0, 1.5], ids=["random-clicks", "quality"])
def leaky_log(request):
    """Columns computed from the log, and legitimate columns that predict clicks as well."""
    rng = np.random.default_rng(0)
    true_rates = 1 / (1 + np.exp(1 - rng.normal(0, request.param, 400)))
    shown = (rng.random(8000) ** 2 * 400).astype(int)
    clicks = rng.random(len(shown)) < true_rates[shown]
    rows = [
        {
            "user_id": f"u{n % 97}",
            "item_id": f"i{item}",
            "timestamp": START + n,
            "click": int(click),
        }
        for n, (item, click) in enumerate(zip(shown, clicks, strict=True))
    ]
    totals, positives = Counter(shown), Counter(shown[clicks])
    items = [
        {
            "item_id": f"i{n}",
            "a": round(positives[n] / totals[n], 2),
            "b": positives[n],
            "c": -np.log((positives[n] + 1) / (totals[n] + 4)),
            "true_rate": true_rates[n],
            "previous_month_rate": rng.binomial(20, true_rates[n]) / 20,
            "tier": f"t{int(true_rates[n] * 5)}",
            "price": rng.lognormal(),
        }
        for n in sorted(totals)
    ]
    return rows, items


def test_features_computed_from_the_labels_are_left_out(tmp_path, leaky_log):
    timeline = build_timeline(tmp_path, *leaky_log)
    assert [leak.name for leak in timeline.feature_leaks] == ["a", "b", "c"]
    assert "--kinds a=number" in str(timeline.feature_leaks[0])
    names = {feature.name for feature in initialize_model(timeline).encoder.spec.item.features}
    assert names == {"true_rate", "previous_month_rate", "tier", "price"}


def test_explicit_kind_overrides_the_leak_check(tmp_path, leaky_log):
    timeline = build_timeline(tmp_path, *leaky_log, kinds=("a=number",))
    assert [leak.name for leak in timeline.feature_leaks] == ["b", "c"]


def test_count_in_an_action_log_is_a_leak(tmp_path, leaky_log):
    rows, items = leaky_log
    chosen = [{name: row[name] for name in list(row)[:3]} for row in rows if row["click"]]
    names = {leak.name for leak in build_timeline(tmp_path, chosen, items).feature_leaks}
    assert "b" in names
    assert names <= {"a", "b", "c"}


def test_point_in_time_rate_is_not_a_leak(tmp_path, leaky_log):
    rows, items = leaky_log
    first, last = (format_time(to_timestamp(seconds)) for seconds in (0, len(rows)))
    versions = [item | {"timestamp": first, "a": 0.5} for item in items]
    versions += [item | {"timestamp": last} for item in items]
    assert [leak.name for leak in build_timeline(tmp_path, rows, versions).feature_leaks] == [
        "b",
        "c",
    ]


def test_paper_exact_model_has_no_counters(tmp_path):
    timeline = build_timeline(tmp_path, make_click_rows(200))
    assert initialize_model(timeline).model.config.counter_count > 0
    assert initialize_model(timeline, paper_exact=True).model.config.counter_count == 0


@pytest.mark.parametrize("content", ["words", "vector"])
def test_new_items_of_one_topic_share_their_topic_rows(tmp_path, content):
    news = simulate_news(content, event_count=3000, item_count=700, topic_count=6)
    timeline = build_timeline(tmp_path, news.events, news.items)
    trainable = initialize_model(timeline, Period(0, to_timestamp(10 * DAY_SECONDS)))
    coarse_rows = encode_new_items(trainable, news.items[-100:])[:, 1]
    topics = news.topics[-100:]
    is_same_row, is_same_topic = (x[:, None] == x for x in (coarse_rows, topics))
    assert is_same_row[is_same_topic].mean() > 0.8
    assert is_same_row[~is_same_topic].mean() < 0.1
    spec = trainable.encoder.spec
    assert FeatureSpec.model_validate_json(spec.model_dump_json()) == spec


def test_new_item_fraction_separates_news_from_a_stable_catalog(tmp_path):
    news = build_timeline(tmp_path, simulate_news("none", event_count=3000, item_count=300).events)
    assert estimate_new_item_fraction(news, ALL_TIME) > 0.5
    assert estimate_new_item_fraction(build_timeline(tmp_path, make_click_rows()), ALL_TIME) == 0
