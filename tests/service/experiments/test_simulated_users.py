from collections import defaultdict

import numpy as np
import pytest

from ccformer.data.simulator import World, write_simulated_log
from ccformer.loadtest.simulated_users import PAGE_SIZE, simulate_experiment
from ccformer.service.experiments.config import read_experiment_config
from ccformer.service.experiments.report.formatting import format_report
from ccformer.store import open_store


def test_the_report_matches_what_simulated_users_did_over_http(new_home):
    home = new_home(with_dlrm=True)
    write_simulated_log(home / "simulated", World(users=300, items=40), events_per_user=(1, 1))
    report = simulate_experiment(home, None, max_pages=2, seed=0)

    with open_store(home) as store:
        assert read_experiment_config(store).running_experiment is None
        models = {r.request_id: r.model for page in store.scan_rankings() for r in page}
        events = [event for batch in store.scan_events() for event in batch.to_events()]
    assert len(events) == PAGE_SIZE * len(models)
    counts = {
        "dlrm": defaultdict(lambda: np.zeros(2)),
        "ccformer": defaultdict(lambda: np.zeros(2)),
    }
    for event in events:
        counts[models[event.request_id]][event.user_id] += "click" in event.actions, 1
    control, treatment = (np.array([*by_user.values()]) for by_user in counts.values())

    def compute_rate(rows):
        clicks, views = np.moveaxis(rows.sum(axis=-2), -1, 0)
        return clicks / views

    goal = report.metrics[0]
    expected_rates = compute_rate(control), compute_rate(treatment)
    assert (goal.control, goal.treatment) == pytest.approx(expected_rates)
    assert goal.lift == pytest.approx(expected_rates[1] / expected_rates[0] - 1)
    # An independent interval: a bootstrap over users, from the stored events.
    rng = np.random.default_rng(0)
    rates = [compute_rate(rng.choice(rows, (4_000, len(rows)))) for rows in (control, treatment)]
    low, high = np.quantile(rates[1] / rates[0] - 1, [0.025, 0.975])
    assert (goal.low, goal.high) == pytest.approx((low, high), abs=0.06 * (high - low))
    assert report.control.users + report.treatment.users == 300
    assert report.metrics[-1].name == "revenue per user"
    assert "SIMULATED" in format_report(report)
