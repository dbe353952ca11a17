import pytest

from ccformer.training import schedule
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.timeline import Period
from support.logs_for_training import build_timeline, make_click_rows

ALL_TIME = Period(0, 2**62)


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    """Half of the newest tenth of the events have a new item."""
    rows = make_click_rows(1000)
    rows[900::2] = [row | {"item_id": "new"} for row in rows[900::2]]
    return build_timeline(tmp_path_factory.mktemp("log"), rows)


def list_passes(timeline, config):
    plan = schedule.TrainingPlan(timeline, ALL_TIME, config)
    assert plan.get_progress(len(plan.passes) - 1, 1.0) == 1
    return [(spans.counts.sum(), plan.config.request_scale) for spans in plan.passes]


def test_epochs_are_followed_by_a_pass_over_the_newest_events(timeline, monkeypatch):
    config = TrainingConfig()
    assert list_passes(timeline, config) == [(1000, 1)] * 3 + [(100, 1)]
    assert list_passes(timeline, config.derive_fine_tuning_config()) == [(1000, 1)]
    assert [*map(schedule.count_epochs, (124_000, 125_000, 250_000))] == [3, 2, 1]
    monkeypatch.setattr(schedule, "_LARGE_EVENT_COUNT", 1000)
    assert list_passes(timeline, TrainingConfig(epochs=1)) == [(1000, 4), (100, 4)]


@pytest.mark.parametrize(("setting", "expected"), [(None, 0.5), (0, 0), (0.2, 0.2)])
def test_item_dropout_defaults_to_the_rate_of_new_items(timeline, setting, expected):
    plan = schedule.TrainingPlan(timeline, ALL_TIME, TrainingConfig(item_dropout=setting))
    assert plan.config.item_dropout == expected
