"""Plots a study, with one row of charts for each task."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ccformer.training.study.report import Summary


def plot_study(path: Path, summaries: Sequence[Summary]) -> None:
    tasks = list(summaries[0]["tasks"])
    swept = list(dict.fromkeys(entry["swept"] for entry in summaries if entry["swept"]))
    columns = 2 + len(swept)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((5 * columns, 4 * len(tasks)), layout="constrained")
        for task, row in zip(
            tasks, figure.subplots(len(tasks), columns, squeeze=False), strict=True
        ):
            evaluated = [entry for entry in summaries if entry["tasks"][task]["auc"] is not None]
            _plot_auc_deltas(row[0], evaluated, task)
            _plot_auc_by_cost(row[1], evaluated, task)
            for axes, setting in zip(row[2:], swept, strict=True):
                _plot_sweep(
                    axes, [entry for entry in evaluated if entry["swept"] == setting], task, setting
                )
            for axes in row:
                axes.set_title(task)
                axes.grid(alpha=0.3)
        figure.savefig(path, dpi=120)


def _plot_auc_deltas(axes: Axes, summaries: Sequence[Summary], task: str) -> None:
    for entry in reversed(summaries[1:]):
        delta, *bounds = (100 * entry["tasks"][task][x] for x in ("lead", "lead_low", "lead_high"))
        axes.plot(bounds, [entry["name"]] * 2, "C0-", [delta], [entry["name"]], "C0o")
    axes.axvline(0, color="gray")
    axes.set_xlabel("AUC points behind the first model, with the 95% interval")


def _plot_auc_by_cost(axes: Axes, summaries: Sequence[Summary], task: str) -> None:
    cost = "cold ms" if any("cold ms" in entry["costs"] for entry in summaries) else "GFLOP"
    for entry in summaries:
        if cost in entry["costs"]:
            point = entry["costs"][cost], 100 * entry["tasks"][task]["auc"]
            axes.plot(*point, "C0o")
            axes.annotate(entry["name"], point, (4, 4), textcoords="offset points", fontsize=7)
    axes.set(xlabel=f"{cost} for a request", ylabel="AUC %", xmargin=0.15)


def _plot_sweep(axes: Axes, summaries: Sequence[Summary], task: str, setting: str) -> None:
    for model in dict.fromkeys(entry["model"] for entry in summaries):
        entries = [entry for entry in summaries if entry["model"] == model]
        values = [str(entry["changes"][setting]) for entry in entries]
        aucs = [100 * entry["tasks"][task]["auc"] for entry in entries]
        deviations = [100 * (entry["tasks"][task]["auc_std"] or 0) for entry in entries]
        axes.errorbar(values, aucs, deviations, marker="o", capsize=3, label=model)
        axes.legend()
    axes.set(xlabel=setting, ylabel="AUC %")
