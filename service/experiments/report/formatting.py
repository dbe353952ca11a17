"""Experiments, shadows and reports as plain text."""

from typing import TYPE_CHECKING

from ccformer.common.time_utils import format_time
from ccformer.service.experiments.config import Experiment
from ccformer.service.experiments.shadow_totals import OVERLAP_TOP_K, ShadowSummary

if TYPE_CHECKING:
    from ccformer.service.experiments.report.builder import Metric, Report


def format_experiment(experiment: Experiment) -> str:
    state = f"running since {_format_minute(format_time(experiment.started))}"
    if experiment.stopped:
        state = f"stopped at {_format_minute(format_time(experiment.stopped))}"
    label, percent = " (simulated)" * experiment.simulated, 100 * experiment.share
    return (
        f"Experiment {experiment.name}{label}, {state}\n"
        f"  control    {experiment.control}, {100 - percent:g}% of users\n"
        f"  treatment  {experiment.treatment}, {percent:g}% of users\n"
        f"  goal       {experiment.goal} rate"
    )


def format_shadow_summary(shadow: ShadowSummary) -> str:
    lines = [
        f"Shadow {shadow.model}, on {100 * shadow.share:g}% of users",
        f"  requests   {shadow.scored:,} scored, {shadow.dropped:,} dropped under load,"
        f" {shadow.failed:,} failed",
    ]
    if shadow.scored:
        pairs = "" if shadow.same_pairs is None else f", pairs in order {shadow.same_pairs:.0%}"
        lines += [
            f"  latency    p50 {shadow.p50_ms:.1f} ms, p99 {shadow.p99_ms:.1f} ms",
            f"  agreement  first item {shadow.same_first:.0%},"
            f" top {OVERLAP_TOP_K} {shadow.top_overlap:.0%}{pairs}",
        ]
    return "\n".join(lines)


def format_report(report: "Report") -> str:
    label = " (SIMULATED users)" * report.simulated
    end_time = _format_minute(report.stopped) if report.stopped else "now"
    rows = [("METRIC", "CONTROL", "TREATMENT", "LIFT", "95% INTERVAL", "P", "RESULT")]
    rows += map(_format_row, report.metrics)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), result])
        for name, *cells, result in rows
    ]
    lines = [
        f"Experiment {report.name}{label}, {_format_minute(report.since)} to {end_time}",
        f"  control    {report.control.model}, {report.control.users:,} users",
        f"  treatment  {report.treatment.model}, {report.treatment.users:,} users",
        f"  sample ratio against a share of {100 * report.share:g}%:"
        f" p = {report.sample_ratio_p_value:.2g}",
        *("", *table, ""),
        report.verdict,
        *report.notes,
    ]
    return "\n".join(lines)


def _format_row(metric: "Metric") -> tuple[str, str, str, str, str, str, str]:
    def format_value(value: float | None) -> str:
        return "-" if value is None else format(value, ".2%" if metric.unit == "share" else ",.2f")

    lift = interval = p_value = "-"
    if metric.lift is not None:
        lift, interval = f"{metric.lift:+.1%}", f"{metric.low:+.1%} to {metric.high:+.1%}"
    if metric.p_value is not None:
        p_value = "<0.001" if metric.p_value < 0.001 else f"{metric.p_value:.3f}"
    values = format_value(metric.control), format_value(metric.treatment)
    return metric.name, *values, lift, interval, p_value, metric.result


def _format_minute(time: str) -> str:
    return f"{time[:10]} {time[11:16]} UTC"
