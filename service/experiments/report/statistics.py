"""Two-sample tests for ratio metrics. Only the report process imports this module and SciPy."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from ccformer.features.arrays import Array

ALPHA = 0.05
MIN_USERS = 100
MIN_NON_MEDIAN_USERS = 30


class Sample(NamedTuple):
    """One numerator and denominator per user. The metric is the ratio of their sums."""

    numerators: Array
    denominators: Array
    """0 for a user to whom the metric does not apply."""

    @property
    def value(self) -> float | None:
        total = self.denominators.sum()
        return float(self.numerators.sum() / total) if total else None

    @property
    def variance(self) -> float:
        """The variance of `value`, by the delta method."""
        residuals = self.numerators - self.value * self.denominators
        return float(residuals.var(ddof=1) / len(residuals) / self.denominators.mean() ** 2)


class Comparison(NamedTuple):
    p_value: float
    lift: float | None = None
    """treatment / control - 1. None if the control does not differ significantly from zero."""
    low: float | None = None
    high: float | None = None


def get_skip_reason(control: Sample, treatment: Sample) -> str | None:
    """Return why a t-test is unreliable on these samples, or None."""
    rates = [n[d > 0] / d[d > 0] for n, d in (control, treatment)]
    min_user_count = min(map(len, rates))
    if min_user_count < MIN_USERS:
        return "too little data"
    # Pooled, so that a variant in which no user acts is still tested.
    pooled = np.concatenate(rates)
    non_median_fraction = np.mean(pooled != np.quantile(pooled, 0.5, method="lower"))
    if not non_median_fraction:
        return "same for every user"
    is_sparse = non_median_fraction * min_user_count < MIN_NON_MEDIAN_USERS
    return "too little data" if is_sparse else None


def compare_samples(control: Sample, treatment: Sample) -> Comparison:
    """Welch's t-test, and Fieller's interval for the lift, which agrees with it on significance."""
    control_mean, treatment_mean = control.value or 0.0, treatment.value or 0.0
    control_variance, treatment_variance = control.variance, treatment.variance
    if variance := control_variance + treatment_variance:
        degrees_of_freedom = variance**2 / (
            control_variance**2 / (len(control.numerators) - 1)
            + treatment_variance**2 / (len(treatment.numerators) - 1)
        )
        t_statistic = abs(treatment_mean - control_mean) / math.sqrt(variance)
        p_value = float(2 * stats.t.sf(t_statistic, degrees_of_freedom))
        critical_value = float(stats.t.isf(ALPHA / 2, degrees_of_freedom))
    else:
        p_value, critical_value = float(control_mean == treatment_mean), 0.0

    # The interval contains each ratio r for which treatment - r * control is not significant.
    denominator = control_mean**2 - critical_value**2 * control_variance
    if control_mean <= 0 or denominator <= 0:
        return Comparison(p_value)
    center = control_mean * treatment_mean
    half_width = critical_value * math.sqrt(
        treatment_mean**2 * control_variance + denominator * treatment_variance
    )
    low, high = ((center + sign * half_width) / denominator - 1 for sign in (-1, 1))
    return Comparison(p_value, treatment_mean / control_mean - 1, low, high)


def compute_sample_ratio_p_value(
    control_count: int, treatment_count: int, traffic_fraction: float
) -> float:
    """Test the variants' user counts for a sample ratio mismatch."""
    user_count = control_count + treatment_count
    if not user_count:
        return 1.0
    return float(stats.binomtest(treatment_count, user_count, traffic_fraction).pvalue)
