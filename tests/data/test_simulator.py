import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from ccformer.data.preparation.pipeline import prepare_log
from ccformer.data.simulator import END_TIME, MOOD_DURATION, TASKS, World, write_simulated_log
from ccformer.features.events import find_event_starts


def test_log_has_requested_size_and_depends_only_on_seed(tmp_path):
    sources = [
        write_simulated_log(tmp_path / name, World(30, 8, seed), (41, 43))
        for name, seed in {"a": 1, "b": 1, "c": 2}.items()
    ]
    first, same, other = (pq.read_table(source.events[0]) for source in sources)
    assert first == same != other

    log = prepare_log(sources[0], tmp_path)
    assert {len(find_event_starts(log.get_user_rows(user))) for user in range(30)} == {41, 42, 43}
    assert (log.rows["time"] > log.rows["event_time"]).any()
    assert (log.info.tasks, log.contexts.kinds) == (TASKS, {"tab": "category"})
    assert log.items.columns == {"category": "category", "price": "number", "title": "words"}


def test_sampled_labels_match_probabilities():
    world, rng = World(500, 200), np.random.default_rng(0)
    users, times = np.arange(500), np.full(500, END_TIME)
    items = world.sample_impressions(users, times, 100, rng)
    labels = world.react(users, items, times, rng)
    expected = world.compute_probabilities(users, items, times).mean(axis=(0, 1))
    assert labels.mean(axis=(0, 1)) == pytest.approx(expected, abs=0.006)
    assert not (labels[..., 1:] & ~labels[..., :1]).any()


def test_old_history_beats_popularity_and_recent_history_beats_old():
    world, rng = World(300, 160), np.random.default_rng(0)
    users, items = np.arange(300), np.tile(np.arange(160), (300, 1))

    def sample_clicks(time):
        return world.react(users, items, np.full(300, time), rng)[..., 0]

    def average_by_category(labels):
        return np.tile(labels.reshape(300, 10, 16).mean(axis=1), 10)

    current = sample_clicks(END_TIME)
    popular = np.tile(sample_clicks(END_TIME - 5 * MOOD_DURATION).mean(axis=0), (300, 1))
    scores = (
        popular,
        average_by_category(sample_clicks(END_TIME - 9 * MOOD_DURATION)),
        average_by_category(sample_clicks(END_TIME - 1)),
    )
    popularity, old, recent = (roc_auc_score(current.ravel(), score.ravel()) for score in scores)
    assert popularity + 0.03 < old < recent - 0.03
