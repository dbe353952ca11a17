"""Each variant's accuracy and cost, and its AUC difference from the first variant."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ccformer.training.evaluation.metrics import bootstrap_auc_difference, summarize_predictions
from ccformer.training.study.search import VariantResult

Summary = dict[str, Any]


def summarize_results(results: Sequence[VariantResult], tasks: Sequence[str]) -> list[Summary]:
    """Return one summary for each variant, with metrics averaged over seeds."""
    summaries: list[Summary] = [
        {
            "name": variant.name,
            "model": variant.model,
            "changes": variant.overrides,
            "swept": variant.swept_setting,
            "costs": runs[0].costs,
            "tasks": _average_seeds([summarize_predictions(x.predictions, tasks) for x in runs]),
        }
        for variant, runs in results
    ]
    for summary, result in zip(summaries[1:], results[1:], strict=True):
        for column, task in enumerate(tasks):
            reference, metrics = summaries[0]["tasks"][task], summary["tasks"][task]
            if metrics["auc"] is not None:
                delta = _compute_auc_delta(results[0], result, column)
                metrics["lead"], metrics["lead_low"], metrics["lead_high"] = delta
                metrics["relaimpr"] = compute_relative_improvement(reference["auc"], metrics["auc"])
    return summaries


def compute_relative_improvement(auc: float, base_auc: float) -> float | None:
    """RelaImpr: the gain as a fraction of the base's margin over 0.5, if it has one."""
    return (auc - 0.5) / (base_auc - 0.5) - 1 if base_auc > 0.5 else None


def format_tables(summaries: Sequence[Summary]) -> str:
    """Return Markdown: one table for each task, and one of costs."""
    tables = {}
    for task, reference in summaries[0]["tasks"].items():
        title = f"{task}: {reference['rows']:,} rows, {reference['positives']:,} positive"
        tables[title] = [_format_metrics(x["name"], x["tasks"][task]) for x in summaries]
    tables["costs"] = [
        {"model": summary["name"]} | {name: _format_cost(x) for name, x in summary["costs"].items()}
        for summary in summaries
    ]
    return "\n".join(f"### {title}\n\n{_format_table(rows)}" for title, rows in tables.items())


def _average_seeds(seeds: Sequence[Summary]) -> Summary:
    tasks = {}
    for task, first_seed in seeds[0].items():
        metrics = tasks[task] = dict(first_seed)
        for name in ("auc", "gauc", "logloss", "calibration"):
            if metrics[name] is not None:
                metrics[name] = float(np.mean([seed[task][name] for seed in seeds]))
        aucs = metrics["auc_by_seed"] = [seed[task]["auc"] for seed in seeds]
        has_deviation = len(aucs) > 1 and metrics["auc"] is not None
        metrics["auc_std"] = float(np.std(aucs, ddof=1)) if has_deviation else None
    return tasks


def _compute_auc_delta(reference: VariantResult, other: VariantResult, column: int) -> list[float]:
    """Average each seed's difference and interval, which gives a conservative interval."""
    runs = zip(reference.runs, other.runs, strict=True)
    intervals = [
        bootstrap_auc_difference(
            a.labels[:, column], a.scores[:, column], b.scores[:, column], a.users
        )
        for (a, _), (b, _) in runs
    ]
    return list(np.mean(intervals, axis=0).tolist())


def _format_metrics(name: str, metrics: Summary) -> dict[str, str]:
    def format_value(key: str, pattern: str, factor: int = 100) -> str:
        return "" if metrics.get(key) is None else pattern.format(factor * metrics[key])

    return {
        "model": name,
        "AUC %": format_value("auc", "{:.2f}") + format_value("auc_std", " ± {:.2f}"),
        "GAUC %": format_value("gauc", "{:.2f}"),
        "log loss": format_value("logloss", "{:.4f}", 1),
        "calibration": format_value("calibration", "{:.3f}", 1),
        "first row's lead (95%)": format_value("lead", "{:+.2f}")
        + format_value("lead_low", " ({:+.2f}")
        + format_value("lead_high", " to {:+.2f})"),
        "RelaImpr": format_value("relaimpr", "{:+.1f}%"),
    }


def _format_cost(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_table(rows: Sequence[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(x, "") for x in columns] for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
