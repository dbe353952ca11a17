import numpy as np
import pytest

from ccformer.common.time_utils import DAY, HOUR, SECOND, get_current_time
from ccformer.service.experiments.config import Experiment, Target
from ccformer.service.experiments.report.builder import build_report
from ccformer.service.experiments.report.formatting import format_report
from ccformer.store import Event, Ranking, open_store

START_TIME = get_current_time() - 10 * DAY
EXPERIMENT = Experiment(
    name="test",
    control=Target("old"),
    treatment=Target("new"),
    share=0.5,
    goal="click",
    started=START_TIME,
    since=START_TIME,
)
USERS = [f"u{n}" for n in range(600)]
ITEMS = list("abcd")
TREATED = [user for user in USERS if EXPERIMENT.assign_variant(user) == "treatment"]


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as opened_store:
        opened_store.add_actions(["buy", "click"])
        yield opened_store


def make_ranking(user, request_id, time=START_TIME + HOUR, **changes):
    variant = EXPERIMENT.assign_variant(user)
    model = EXPERIMENT.get_target(variant).name
    logged = Ranking(request_id, user, time, model, "v1", ITEMS, [0] * 4, "test", variant)
    return logged._replace(**changes)


def simulate_browsing(store, users=USERS, rates=(0.2, 0.4), impressions=True, max_rankings=10_000):
    """Show each user one page. Return each variant's true click rate."""
    rng, events, clicks = np.random.default_rng(0), [], ([], [])
    rankings = [
        make_ranking(user, f"r-{user}", START_TIME + n * SECOND) for n, user in enumerate(users)
    ]
    for logged in rankings:
        variant = logged.variant == "treatment"
        for item in ITEMS:
            clicks[variant].append(clicked := rng.random() < rates[variant])
            if clicked or impressions:
                actions = ["click"] * clicked
                events.append(Event(logged.user_id, item, logged.time, actions, logged.request_id))
    store.log_rankings(rankings, max_rankings)
    store.add_events(events)
    return [np.mean(variant) for variant in clicks]


def get_metrics_by_name(report):
    return {metric.name: metric for metric in report.metrics}


def test_each_metric_of_a_worked_example(store):
    (busy, idle, late), t = TREATED[:3], START_TIME + HOUR
    store.log_rankings(
        [
            make_ranking(busy, "early", START_TIME - 1),
            make_ranking(busy, "r1"),
            make_ranking(idle, "r2"),
            make_ranking(busy, "r3", t + 2 * DAY),
            make_ranking(busy, "named", experiment=None, variant=None),
            make_ranking(busy, "stale", variant="control"),
            make_ranking(late, "r4", get_current_time() - HOUR),
        ]
    )
    store.add_events(
        [
            Event(busy, "a", t, [], "r1"),
            Event(busy, "a", t + 1, ["click"], "r1"),
            Event(busy, "a", t + 2, ["buy"], "r1", value=30),
            Event(busy, "a", t + 3, ["buy"], "r1", value=30),  # A retry.
            Event(busy, "b", t, [], "r1"),
            Event(busy, "a", t + 2 * DAY, ["click"], "r3"),
            Event(late, "a", get_current_time(), [], "r4"),
            Event(busy, "c", START_TIME - 1, ["click"], "early"),
            Event(busy, "c", t, ["click"], "named"),
            Event(busy, "d", t, ["click"], "stale"),
            Event(idle, "a", t, ["click"], "r1"),  # Another user's request.
        ]
    )
    report = build_report(store, EXPERIMENT)
    assert {
        name: metric.treatment for name, metric in get_metrics_by_name(report).items()
    } == pytest.approx(
        {
            "click rate": 2 / 4,
            "users who click": 1 / 3,
            "buy rate": 1 / 4,
            "users who buy": 1 / 3,
            "views per user": 4 / 3,
            "unique viewers": 2 / 3,
            "3-day activeness": 2 / 2,
            "revenue per user": 30 / 3,
        }
    )
    assert (report.control.users, report.treatment.users) == (0, 3)
    assert report.outcome == "too little data"
    assert all(metric.p_value is None for metric in report.metrics)
    assert "not from this experiment: 3." in format_report(report)


@pytest.mark.parametrize("impressions", [True, False])
@pytest.mark.parametrize(
    ("rates", "outcome"), [((0.2, 0.4), "better"), ((0.4, 0.2), "worse"), ((0.3, 0.3), "unclear")]
)
def test_the_outcome_follows_the_goal_with_or_without_impressions(
    store, impressions, rates, outcome
):
    expected = simulate_browsing(store, rates=rates, impressions=impressions)
    report = build_report(store, EXPERIMENT)
    goal = report.metrics[0]
    assert [goal.control, goal.treatment] == pytest.approx(expected)
    assert goal.low < rates[1] / rates[0] - 1 < goal.high
    assert report.outcome == outcome
    assert f"{goal.lift:+.1%}" in format_report(report)


def test_lost_users_make_the_report_invalid(store):
    simulate_browsing(store, [user for user in USERS if user not in TREATED[:150]])
    report = build_report(store, EXPERIMENT)
    assert (report.outcome, report.sample_ratio_passed) == ("invalid", False)


def test_impressions_compensate_for_a_trimmed_log(store):
    expected = simulate_browsing(store, max_rankings=64)
    assert sum(map(len, store.scan_rankings())) < 200
    report = build_report(store, EXPERIMENT)
    assert report.control.users + report.treatment.users == len(USERS)
    assert [report.metrics[0].control, report.metrics[0].treatment] == pytest.approx(expected)


def test_clicks_alone_do_not_compensate_for_a_trimmed_log(store):
    simulate_browsing(store, impressions=False, max_rankings=64)
    report = build_report(store, EXPERIMENT)
    assert report.control.users + report.treatment.users == sum(map(len, store.scan_rankings()))
    assert "trimmed past the experiment's start" in format_report(report)


def test_an_erased_user_is_excluded_from_the_report(store):
    simulate_browsing(store)
    store.erase_user(TREATED[0])
    assert build_report(store, EXPERIMENT).treatment.users == len(TREATED) - 1


def test_a_merged_visitors_events_stay_in_the_variant_that_served_them(store):
    expected = simulate_browsing(store)
    control_users = [user for user in USERS if user not in TREATED]
    for visitor, user in zip(TREATED[:20], [*control_users[:10], *"abcdefghij"], strict=True):
        store.merge_users(visitor, user)
    report = build_report(store, EXPERIMENT)
    assert [report.metrics[0].control, report.metrics[0].treatment] == pytest.approx(expected)
    assert (report.control.users, report.treatment.users) == (len(control_users), len(TREATED))


def test_an_experiment_without_traffic_has_a_note(store):
    text = format_report(build_report(store, EXPERIMENT))
    assert "too little data" in text
    assert "No ranking is logged yet" in text
