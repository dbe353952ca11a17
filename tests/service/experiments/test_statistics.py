import numpy as np
import pytest
from scipy import stats

from ccformer.service.experiments.report.statistics import (
    Sample,
    compare_samples,
    compute_sample_ratio_p_value,
    get_skip_reason,
)


def make_mean_sample(values):
    return Sample(np.asarray(values, float), np.ones(len(values)))


def simulate_clicks(rng, users, lift=0.0):
    """Users differ widely in both views and rate, so impressions are far from independent."""
    views = 1 + rng.negative_binomial(1, 0.03, users)
    return Sample(rng.binomial(views, 0.5 * (1 + lift) * rng.beta(1, 4, users)), views)


def test_plain_means_get_scipys_welch_p_value():
    rng = np.random.default_rng(0)
    control, treatment = rng.normal(10, 1, 300), rng.normal(10.5, 4, 40)
    expected = stats.ttest_ind(treatment, control, equal_var=False)
    assert compare_samples(
        make_mean_sample(control), make_mean_sample(treatment)
    ).p_value == pytest.approx(expected.pvalue)


def test_against_a_constant_control_the_interval_is_scipys():
    treatment = np.random.default_rng(0).normal(2.2, 1, 150)
    low, high = stats.ttest_1samp(treatment, 0).confidence_interval()
    comparison = compare_samples(make_mean_sample([2] * 200), make_mean_sample(treatment))
    assert (comparison.low, comparison.high) == pytest.approx((low / 2 - 1, high / 2 - 1))


def test_a_ratios_variance_matches_scipys_bootstrap():
    rng = np.random.default_rng(0)
    sample = simulate_clicks(rng, 1000)

    def compute_ratio(clicks, views, axis):
        return clicks.sum(axis) / views.sum(axis)

    resampled = stats.bootstrap(
        sample, compute_ratio, paired=True, n_resamples=2000, method="basic"
    )
    assert sample.variance**0.5 == pytest.approx(resampled.standard_error, rel=0.08)


@pytest.mark.parametrize(("lift", "sizes"), [(0, (500, 500)), (0, (1800, 200)), (0.2, (500, 500))])
def test_intervals_have_95_percent_coverage(lift, sizes):
    rng = np.random.default_rng(1)
    runs = [
        compare_samples(simulate_clicks(rng, sizes[0]), simulate_clicks(rng, sizes[1], lift))
        for _ in range(1000)
    ]
    assert 0.93 < np.mean([run.low < lift < run.high for run in runs]) < 0.97
    assert all((run.p_value < 0.05) != (run.low < 0 < run.high) for run in runs)
    if not lift:
        assert 0.03 < np.mean([run.p_value < 0.05 for run in runs]) < 0.07


def test_a_control_at_zero_has_a_p_value_but_no_lift():
    control, treatment = make_mean_sample([0] * 200), make_mean_sample([0, 1] * 100)
    assert get_skip_reason(control, treatment) is None
    comparison = compare_samples(control, treatment)
    assert comparison.p_value < 1e-9
    assert comparison.lift is None


@pytest.mark.parametrize(
    ("control", "treatment", "reason"),
    [
        ([], [], "too little data"),
        ([0, 1] * 49, [0, 1] * 5000, "too little data"),
        ([0] * 997 + [1] * 3, [0] * 990 + [1] * 10, "too little data"),
        ([1] * 997 + [0] * 3, [1] * 1000, "too little data"),
        ([1] * 200, [1] * 200, "same for every user"),
    ],
)
def test_samples_that_violate_the_t_tests_assumptions_are_skipped(control, treatment, reason):
    assert get_skip_reason(make_mean_sample(control), make_mean_sample(treatment)) == reason


def test_the_sample_ratio_is_tested_against_the_traffic_fraction():
    assert compute_sample_ratio_p_value(9000, 1000, 0.1) == pytest.approx(1, abs=0.02)
    assert compute_sample_ratio_p_value(5200, 4800, 0.5) < 0.001
