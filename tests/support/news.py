"""A simulated news log: each article is live for one day, so every test article is new.

A click depends on the user's taste for the article's topic, the article's quality and its age.
None of these is a column. The topic shows only in the title or the embedding.

`python -m support.news words|vector|none SEED [NAME=VALUE ...]`, run in tests/, trains a model
and prints the test AUC of the model and of the true probabilities.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ccformer.common.time_utils import SECOND
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.split import split_by_time
from ccformer.training.evaluation.metrics import compute_auc
from ccformer.training.evaluation.predict import predict_period
from ccformer.training.trainer import train_model
from support.logs_for_training import START, build_timeline, to_timestamp

DAY_SECONDS = 86_400
DAY_COUNT = 14


class NewsLog(NamedTuple):
    events: list[dict]
    items: list[dict] | None
    probabilities: dict[tuple[str, str, int], float]
    """By user id, item id and time."""
    topics: np.ndarray


def simulate_news(
    content, event_count=150_000, user_count=500, item_count=1500, topic_count=8, seed=0
):
    rng = np.random.default_rng(seed)
    published = np.sort(rng.integers(-DAY_SECONDS, DAY_COUNT * DAY_SECONDS, item_count))
    topics, quality = rng.integers(topic_count, size=item_count), rng.normal(0, 0.7, item_count)
    tastes = rng.normal(size=(user_count, topic_count)) + rng.normal(0, 0.4, (user_count, 1))

    seconds = np.sort(rng.choice(DAY_COUNT * DAY_SECONDS, event_count, replace=False))
    users = rng.integers(user_count, size=event_count)
    live_range = published.searchsorted([seconds - DAY_SECONDS, seconds], side="right")
    items = rng.integers(*live_range)
    age = (seconds - published[items]) / DAY_SECONDS
    probabilities = expit(tastes[users, topics[items]] + quality[items] - age - 1)
    clicks = rng.random(event_count) < probabilities
    keys = [(f"u{u}", f"i{i}", START + s) for u, i, s in zip(users, items, seconds, strict=True)]
    events = [
        {"user_id": user, "item_id": item, "timestamp": time, "click": int(click)}
        for (user, item, time), click in zip(keys, clicks, strict=True)
    ]

    centers = rng.normal(size=(topic_count, 128))

    def describe_item(topic):
        if content == "vector":
            vector = centers[topic] + rng.normal(size=128)
            return {"embedding": "|".join(f"{value:.3f}" for value in vector)}
        words = [f"topic{topic}word{word}" for word in rng.choice(30, 3, replace=False)]
        words += [f"common{word}" for word in rng.choice(200, 4, replace=False)]
        return {"title": " ".join(rng.permutation(words))}

    records = [{"item_id": f"i{item}", **describe_item(topic)} for item, topic in enumerate(topics)]
    true_scores = dict(zip(keys, probabilities, strict=True))
    return NewsLog(events, None if content == "none" else records, true_scores, topics)


def evaluate_on_news(directory, news, config):
    """Return the test AUC of a trained model, and that of the true probabilities."""
    timeline = build_timeline(directory, news.events, news.items)
    valid_from, test_from = (to_timestamp((DAY_COUNT - days) * DAY_SECONDS) for days in (2, 1))
    split = split_by_time(timeline, valid_from, test_from)
    trainable = train_model(timeline, split.train, config, valid=split.valid)[0]
    test = predict_period(trainable, timeline, split.test)
    assert not test.known.any()
    log, labels = timeline.log, test.labels[:, 0]
    ids = log.users.get_ids(test.users), log.items.get_ids(test.items), test.times // SECOND
    true_scores = np.array([news.probabilities[key] for key in zip(*ids, strict=True)])
    return compute_auc(labels, test.scores[:, 0]), compute_auc(labels, true_scores)


if __name__ == "__main__":
    content, seed, *overrides = sys.argv[1:]
    config = TrainingConfig().apply_overrides(dict(text.split("=") for text in overrides))
    with tempfile.TemporaryDirectory() as scratch:
        aucs = evaluate_on_news(Path(scratch), simulate_news(content, seed=int(seed)), config)
    print("model AUC {:.4f}, true probabilities {:.4f}".format(*aucs))
