"""A simulated news log, from files to the ranker: every test item is new."""

import csv
from types import SimpleNamespace

import numpy as np
import pytest

from ccformer.common.time_utils import SECOND, format_time, parse_time
from ccformer.runtime.engines import EngineOptions
from ccformer.service.ranker import Ranker
from ccformer.service.schemas import RankRequest
from ccformer.training.evaluation.metrics import compute_auc
from support.logs_for_training import TINY_CHANGES, to_timestamp, write_csv
from support.news import DAY_COUNT, DAY_SECONDS, simulate_news
from support.server import invoke_cli


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("news")
    sizes = {"event_count": 8000, "user_count": 40, "item_count": 300, "topic_count": 4}
    news, with_vectors = (simulate_news(content, **sizes) for content in ("words", "vector"))
    items = [a | b for a, b in zip(news.items, with_vectors.items, strict=True)]
    valid_from, test_from = (
        format_time(to_timestamp((DAY_COUNT - days) * DAY_SECONDS)) for days in (2, 1)
    )
    invoke_cli(
        *("train", write_csv(directory / "events.csv", news.events)),
        *("--items", write_csv(directory / "items.csv", items), "--home", directory / "home"),
        *("--valid-from", valid_from, "--test-from", test_from),
        *("--predictions", directory / "scores.csv"),
        *(f"--set={name}={value}" for name, value in (TINY_CHANGES | {"history": 64}).items()),
    )
    with (directory / "scores.csv").open(newline="") as file:
        predictions = list(csv.DictReader(file))
    with Ranker.open(directory / "home", options=EngineOptions(precision="fp32")) as ranker:
        yield SimpleNamespace(news=news, items=items, predictions=predictions, ranker=ranker)


def test_new_items_are_ranked_well(trained):
    clicks = {row["timestamp"] * SECOND: row["click"] for row in trained.news.events}
    labels = np.array([clicks[parse_time(row["timestamp"])] for row in trained.predictions], bool)
    scores = np.array([row["score_click"] for row in trained.predictions], np.float32)
    assert compute_auc(labels, scores) > 0.65


def test_served_scores_equal_evaluated_scores(trained):
    for row in trained.predictions[::10]:
        request = RankRequest(
            user_id=row["user_id"], candidates=[row["item_id"]], at=row["timestamp"]
        )
        result = trained.ranker.rank(request)
        assert not result.known.any()
        assert result.score[0] == pytest.approx(float(row["score_click"]), abs=1e-4)


@pytest.mark.parametrize("name", ["title", "embedding"])
def test_item_written_after_training_is_scored_by_its_content(trained, name):
    first, other = (trained.items[list(trained.news.topics).index(topic)][name] for topic in (0, 1))
    as_json = [*map(float, first.split("|"))] if name == "embedding" else first.upper()
    values = {f"{name}-{index}": value for index, value in enumerate([first, as_json, other])}
    trained.ranker.store.put_items([(item_id, {name: value}) for item_id, value in values.items()])
    candidates = [*values, "no-content"]
    result = trained.ranker.rank(RankRequest(user_id="u0", candidates=candidates))
    scores = dict(zip(result.item_ids, result.score.tolist(), strict=True))
    assert scores[candidates[0]] == scores[candidates[1]]
    assert len(set(scores.values())) == 3
