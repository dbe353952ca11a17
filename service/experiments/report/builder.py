"""An experiment's report, with the user as the unit of analysis."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from ccformer.common.time_utils import DAY, format_time, get_current_time
from ccformer.features.arrays import Array
from ccformer.service.experiments.config import VARIANTS, Experiment, Variant
from ccformer.service.experiments.report.aggregation import (
    ACTIVITY_WINDOW_DAYS,
    ExperimentAggregator,
)
from ccformer.service.experiments.report.statistics import (
    ALPHA,
    Sample,
    compare_samples,
    compute_sample_ratio_p_value,
    get_skip_reason,
)
from ccformer.store import Store

_SAMPLE_RATIO_ALPHA = 0.001

Unit = Literal["share", "number"]
Outcome = Literal["better", "worse", "unclear", "too little data", "invalid"]


# The field names of the models below are those of `experiment report --json`.
class Metric(BaseModel):
    name: str
    unit: Unit
    control: float | None
    treatment: float | None
    result: str
    """higher, lower, no clear difference, or the reason why the test was skipped."""
    p_value: float | None = None
    lift: float | None = None
    low: float | None = None
    high: float | None = None


class VariantSummary(BaseModel):
    model: str
    versions: list[str]
    """The versions that appear in the ranking log."""
    users: int


class Report(BaseModel):
    name: str
    simulated: bool
    since: str
    stopped: str | None
    as_of: str
    """When the data was read."""
    share: float
    control: VariantSummary
    treatment: VariantSummary
    sample_ratio_p_value: float
    sample_ratio_passed: bool
    outcome: Outcome
    verdict: str
    metrics: list[Metric]
    """The first is the goal's rate, which determines `outcome`."""
    notes: list[str]


def build_report(store: Store, experiment: Experiment) -> Report:
    read_time = get_current_time()
    aggregator, end_time = ExperimentAggregator(store, experiment), experiment.stopped or read_time
    users = aggregator.users.values()
    is_treated = np.array([user.variant == "treatment" for user in users], np.bool_)
    columns = _list_metric_columns(aggregator, store.list_actions(), experiment.goal, end_time)
    metrics = [
        _build_metric(name, unit, *(Sample(n[mask], d[mask]) for mask in (~is_treated, is_treated)))
        for name, unit, n, d in columns
    ]

    def summarize_variant(variant: Variant) -> VariantSummary:
        return VariantSummary(
            model=str(experiment.get_target(variant)),
            versions=sorted(aggregator.versions[variant]),
            users=sum(user.variant == variant for user in users),
        )

    control, treatment = map(summarize_variant, VARIANTS)
    ratio_p_value = compute_sample_ratio_p_value(control.users, treatment.users, experiment.share)
    sample_ratio_passed = ratio_p_value >= _SAMPLE_RATIO_ALPHA
    outcome, verdict = _decide_outcome(experiment, metrics[0], sample_ratio_passed)
    return Report(
        name=experiment.name,
        simulated=experiment.simulated,
        since=format_time(aggregator.start_time),
        stopped=format_time(end_time) if experiment.stopped else None,
        as_of=format_time(read_time),
        share=experiment.share,
        control=control,
        treatment=treatment,
        sample_ratio_p_value=ratio_p_value,
        sample_ratio_passed=sample_ratio_passed,
        outcome=outcome,
        verdict=verdict,
        metrics=metrics,
        notes=list(_list_notes(experiment, aggregator)),
    )


def _list_metric_columns(
    aggregator: ExperimentAggregator, actions: Sequence[str], goal: str, end_time: int
) -> Iterator[tuple[str, Unit, Array, Array]]:
    """Yield each metric's name and unit, and every user's numerator and denominator."""
    users = aggregator.users.values()
    ones = np.ones(len(users))
    views = np.array([user.event_counts.total() for user in users], float)
    if not aggregator.has_impressions:
        views = np.maximum(views, [user.returned_item_count for user in users])
    for action in dict.fromkeys((goal, *actions)):
        bit = 1 << actions.index(action) if action in actions else 0
        counts = np.array(
            [sum(n for mask, n in user.event_counts.items() if mask & bit) for user in users], float
        )
        yield f"{action} rate", "share", counts, views
        yield f"users who {action}", "share", np.sign(counts), ones
    yield "views per user", "number", views, ones
    yield "unique viewers", "share", np.sign(views), ones
    window_ends = np.array([user.first_seen_time for user in users]) + ACTIVITY_WINDOW_DAYS * DAY
    is_complete = (window_ends <= end_time).astype(float)
    day_counts = np.array([len(user.active_days) for user in users])
    yield f"{ACTIVITY_WINDOW_DAYS}-day activeness", "number", day_counts * is_complete, is_complete
    if aggregator.has_values:
        yield "revenue per user", "number", np.array([user.revenue for user in users]), ones


def _build_metric(name: str, unit: Unit, control: Sample, treatment: Sample) -> Metric:
    fields = {"name": name, "unit": unit, "control": control.value, "treatment": treatment.value}
    if skip_reason := get_skip_reason(control, treatment):
        return Metric.model_validate(fields | {"result": skip_reason})
    comparison, result = compare_samples(control, treatment), "no clear difference"
    if comparison.p_value < ALPHA:
        result = "higher" if (treatment.value or 0) > (control.value or 0) else "lower"
    return Metric.model_validate(fields | {"result": result} | comparison._asdict())


def _decide_outcome(
    experiment: Experiment, goal: Metric, sample_ratio_passed: bool
) -> tuple[Outcome, str]:
    treatment, control = experiment.treatment, experiment.control
    if not sample_ratio_passed:
        return "invalid", (
            "Sample ratio mismatch: the variants' user counts do not match the share, so every"
            " metric is unreliable. Look for failed requests or lost events in one variant."
        )
    if goal.p_value is None:
        return "too little data", f"There is too little data to compare the {goal.name}."
    effect = ""
    if goal.lift is not None:
        effect = f": {goal.lift:+.1%} (95% interval {goal.low:+.1%} to {goal.high:+.1%})"
    if goal.p_value >= ALPHA:
        verdict = f"No clear difference in {goal.name} between {treatment} and {control}{effect}."
        return "unclear", verdict
    verdict = f"{treatment} has a {goal.result} {goal.name} than {control}{effect}."
    return "better" if goal.result == "higher" else "worse", verdict


def _list_notes(experiment: Experiment, aggregator: ExperimentAggregator) -> Iterator[str]:
    if experiment.since > experiment.started:
        yield "Metrics start when the share was last raised."
    if aggregator.includes_unlogged_requests:
        yield "Events older than the ranking log were assigned to variants by user and time."
    elif aggregator.start_time > experiment.since:
        yield (
            "The ranking log was trimmed past the experiment's start, so metrics start at its"
            " oldest entry. Post impressions, or raise `serve --ranking-log`."
        )
    if not aggregator.users:
        yield (
            "No ranking is logged yet. A request needs a user_id, and must go to /v1/rank or"
            " /v1/recommend."
        )
    elif not aggregator.has_impressions:
        yield "No event is an impression, so the top items of each response count as views."
    if aggregator.unjoined_event_count:
        yield (
            "Events excluded because their request_id is not from this experiment:"
            f" {aggregator.unjoined_event_count:,}."
        )
    if any(len(versions) > 1 for versions in aggregator.versions.values()):
        yield "A variant's version changed during the experiment."
    if not experiment.stopped:
        yield "Still running. Stopping at the first significant result inflates false positives."
