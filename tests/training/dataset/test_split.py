import pytest

from ccformer.common.errors import UserError
from ccformer.common.time_utils import HOUR
from ccformer.training.dataset import split as splitting
from ccformer.training.dataset.split import split_by_time
from support.logs_for_training import START, build_timeline, make_click_rows, to_timestamp


def count_events(timeline, split):
    return [len(timeline.select_targets(period)) for period in split[:3]]


def test_the_newest_tenth_is_held_out_up_to_a_limit(tmp_path, monkeypatch):
    timeline = build_timeline(tmp_path, make_click_rows())
    assert count_events(timeline, split_by_time(timeline)) == [1800, 100, 100]
    assert count_events(timeline, split_by_time(timeline, valid_from=to_timestamp(60 * 1000))) == [
        1000,
        500,
        500,
    ]
    assert count_events(timeline, split_by_time(timeline, test_from=to_timestamp(60 * 1000))) == [
        950,
        50,
        1000,
    ]
    monkeypatch.setattr(splitting, "MAX_HELD_OUT_EVENTS", 60)
    assert count_events(timeline, split_by_time(timeline)) == [1940, 30, 30]


def test_outlier_times_do_not_move_the_split(tmp_path):
    outliers = [
        row | {"timestamp": time}
        for row in make_click_rows(150)
        for time in (86_400, 2_140_000_000)
    ]
    clean, with_outliers = (
        build_timeline(tmp_path, make_click_rows()),
        build_timeline(tmp_path, make_click_rows() + outliers),
    )
    assert split_by_time(with_outliers) == split_by_time(clean)


def test_a_bot_dominates_neither_the_split_nor_the_test_rows(tmp_path):
    bot = [row | {"user_id": "bot"} for row in make_click_rows(20_000, start=1000)]
    timeline = build_timeline(tmp_path, make_click_rows() + bot)
    users = timeline.select_targets(
        split_by_time(timeline, to_timestamp(60 * 1500), to_timestamp(60 * 1600)).test
    )["user"]
    assert timeline.log.users.get_ids(users).count("bot") < 0.2 * len(users)


def test_a_bot_that_outlasts_everyone_is_not_all_that_is_tested(tmp_path):
    bot = [row | {"user_id": "bot"} for row in make_click_rows(20_000, start=2000)]
    timeline = build_timeline(tmp_path, make_click_rows() + bot)
    users = timeline.select_targets(split_by_time(timeline).test)["user"]
    assert timeline.log.users.get_ids(users).count("bot") < 0.5 * len(users)


def test_a_sample_is_of_whole_users_and_always_the_same(tmp_path):
    timeline = build_timeline(tmp_path, make_click_rows())
    period = split_by_time(timeline).train
    sample = timeline.select_targets(period, 300)
    assert len(sample) == 300
    assert len(set(sample["user"])) < 10
    assert (sample == timeline.select_targets(period, 300)).all()


def test_recent_events_wait_for_their_feedback(tmp_path):
    shown = [row | {"request_id": f"r{n}", "click": 0} for n, row in enumerate(make_click_rows())]
    late = [row | {"timestamp": row["timestamp"] + 3600, "click": 1} for row in shown[:1900:3]]
    timeline = build_timeline(tmp_path, shown + late)
    end = to_timestamp(60 * 1999) + 1
    assert split_by_time(timeline).rest.end == end - HOUR
    assert split_by_time(timeline, since=to_timestamp(60 * 1000)).test.end == end - HOUR
    assert (
        split_by_time(timeline, since=to_timestamp(0), feedback_delay=2 * HOUR).test.end
        == end - 2 * HOUR
    )


def test_a_buy_soon_after_a_view_is_a_label_of_that_view(tmp_path):
    steps = [(0, "a", "view"), (5, "b", "view"), (9, "b", "view"), (60, "a", "cart")]
    steps += [(90, "a", "buy"), (86_400, "b", "buy")]
    rows = [
        {"user_id": "u", "item_id": item, "timestamp": START + seconds, "action": action}
        for seconds, item, action in steps
    ]
    rows.append(rows[4] | {"user_id": "other"})
    timeline = build_timeline(tmp_path, rows, tasks=("view", "cart", "buy"))
    users = timeline.log.users.get_ids(timeline.all_targets["user"])
    labels = timeline.get_labels(timeline.all_targets).tolist()
    assert sorted(zip(timeline.all_targets["cut"].tolist(), users, labels, strict=True)) == [
        (to_timestamp(0), "u", [1, 1, 1]),
        (to_timestamp(5), "u", [1, 0, 0]),
        (to_timestamp(9), "u", [1, 0, 0]),
        (to_timestamp(90), "other", [0, 0, 1]),
        (to_timestamp(86_400), "u", [0, 0, 1]),
    ]
    assert splitting.estimate_feedback_delay(timeline.log) == HOUR


@pytest.mark.parametrize(
    ("options", "period_name"),
    [
        ({"valid_from": to_timestamp(-5)}, "training"),
        ({"valid_from": to_timestamp(600), "test_from": to_timestamp(300)}, "validation"),
        ({"test_from": to_timestamp(10**7)}, "test"),
        ({"since": to_timestamp(10**7)}, "new"),
    ],
)
def test_an_empty_period_is_named(tmp_path, options, period_name):
    with pytest.raises(UserError, match=f"no {period_name} events"):
        split_by_time(build_timeline(tmp_path, make_click_rows(200)), **options)


def test_a_log_of_one_moment_cannot_be_split(tmp_path):
    timeline = build_timeline(
        tmp_path, [row | {"timestamp": START} for row in make_click_rows(200)]
    )
    with pytest.raises(UserError, match="three or more times"):
        split_by_time(timeline)
