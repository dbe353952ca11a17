import numpy as np
import pytest

from ccformer.training.dataset.batch_sampler import schedule_epoch
from ccformer.training.dataset.batches import EpochDataset
from ccformer.training.dataset.timeline import Period
from ccformer.training.trainer import train_model
from support.logs_for_training import TINY, build_timeline, make_click_rows, to_timestamp

ALL_TIME = Period(0, 2**62)


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    rows = make_click_rows(300, users=30) + make_click_rows(700, users=4, start=300)
    items = [{"item_id": f"i{n}", "tags": "|".join("abcd"[: n % 5])} for n in range(30)]
    return build_timeline(tmp_path_factory.mktemp("log"), rows, items)


@pytest.mark.parametrize(("request_targets", "request_scale"), [(1, 1), (16, 1), (16, 4)])
def test_epoch_schedules_each_event_once_and_never_before_its_cutoff(
    timeline, request_targets, request_scale
):
    period = Period(to_timestamp(60 * 20), to_timestamp(60 * 900))
    config = TINY.apply_overrides(
        {"request_targets": request_targets, "request_scale": request_scale}
    )
    for epoch in range(3):
        schedule, actual = schedule_epoch(timeline, timeline.find_spans(period), config, epoch), []
        for index in range(len(schedule.batches)):
            targets, is_real = schedule.get_batch(timeline.all_targets, index)
            assert targets.shape[1] <= request_targets * request_scale
            assert is_real.sum() == schedule.count_targets(index)
            assert (targets["user"] == targets["user"][:, :1]).all()
            assert (targets["cut"] >= targets["cut"][:, :1]).all()
            actual += targets[is_real].tolist()
        assert sorted(actual) == sorted(timeline.select_targets(period).tolist())


def test_bot_is_subsampled(tmp_path):
    bot_rows = [row | {"user_id": "bot"} for row in make_click_rows(20_000)]
    timeline = build_timeline(tmp_path, make_click_rows() + bot_rows)
    schedule = schedule_epoch(timeline, timeline.find_spans(ALL_TIME), TINY, 0)
    assert 2000 < schedule.sizes.sum() < 2700


def test_dropout_trains_every_unknown_row(timeline):
    log_encoder = train_model(timeline, ALL_TIME, TINY.apply_overrides({"max_steps": 1})).inputs
    schedule = schedule_epoch(timeline, timeline.find_spans(ALL_TIME), TINY, 0)
    dataset = EpochDataset(
        log_encoder, schedule, 0, TINY.apply_overrides({"item_dropout": 0.05}), None
    )
    batches = [dataset.load_batch(index).requests for index in range(len(dataset))]
    rows = np.concatenate([x.ravel() for batch in batches for x in batch[1:3]])
    encoder = log_encoder.encoder
    assert {*encoder.item.unknown_rows, *encoder.user.unknown_rows} <= {0, *rows}
