"""A report as text for the terminal, as JSON, and as one self-contained HTML page."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from ccformer.common.errors import UserError
from ccformer.data.readers.files import list_files
from ccformer.data.source import LogSource
from ccformer.training.dataset.timeline import Timeline
from ccformer.training.evaluation.metrics import Predictions
from ccformer.training.evaluation.predictions_file import write_predictions
from ccformer.training.evaluation.top_k import build_top_k_rows, list_top_k_notes

Report = dict[str, Any]

_COLUMNS = {"auc": "AUC", "gauc": "GAUC", "logloss": "log loss", "calibration": "calibration"}
_CHART_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}


@dataclass(frozen=True)
class OutputPaths:
    """The files that the user asked for."""

    report: Path | None = None
    predictions: Path | None = None
    html: Path | None = None

    def check_paths(self, source: LogSource) -> None:
        """Fail before training rather than after it."""
        input_paths = [path.resolve() for path in list_files(list(source.paths))]
        for path in filter(None, vars(self).values()):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir() or path.resolve() in input_paths:
                raise UserError(f"cannot write to {path}: it is a directory or an input file")

    def write_files(
        self, title: str, report: Report, timeline: Timeline, predictions: Predictions
    ) -> None:
        if self.report:
            with _remove_on_error(self.report):
                self.report.write_text(json.dumps(report, indent=1), encoding="utf-8")
        if self.predictions:
            with _remove_on_error(self.predictions):
                write_predictions(self.predictions, timeline, predictions)
        if self.html:
            with _remove_on_error(self.html):
                self.html.parent.mkdir(parents=True, exist_ok=True)
                self.html.write_text(render_html(title, report), encoding="utf-8")


@contextmanager
def _remove_on_error(path: Path) -> Iterator[None]:
    """Leave no truncated file. An atomic rename would not work for a path such as /dev/stdout."""
    try:
        yield
    except OSError as error:
        if path.is_file() and not path.is_symlink() and not isinstance(error, PermissionError):
            path.unlink()
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error


def format_report(report: Report) -> str:
    lines = []
    for rows in _build_tables(report.get("before_refit", report)):
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines.append("")
    return "\n".join([*lines, *_list_notes(report)]).rstrip()


def render_html(title: str, report: Report) -> str:
    evaluated = report.get("before_refit", report)
    with matplotlib.rc_context(_CHART_STYLE):
        curves = _plot_learning_curves(evaluated["curve"]) if "curve" in evaluated else None
        charts = {task: _plot_details(details) for task, details in evaluated["details"].items()}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ccformer.training.evaluation", "."), autoescape=True
    )
    return templates.get_template("report.html").render(
        title=title,
        notes=_list_notes(report),
        tables=_build_tables(evaluated),
        curves=curves,
        charts=charts,
        run={**report["split"], **report.get("settings", {}), **evaluated.get("training", {})},
    )


def _build_tables(report: Report) -> list[list[list[str]]]:
    tables = [_build_metric_rows(report)]
    return [*tables, build_top_k_rows(report["top_k"])] if report.get("top_k") else tables


def _build_metric_rows(report: Report) -> list[list[str]]:
    rows = [["task", "part", "rows", "positives", *_COLUMNS.values(), "popularity AUC"]]
    for period in ("valid", "test"):
        for task, metrics in report.get(period, {}).items():
            values = [metrics[name] for name in _COLUMNS]
            values.append(report["details"][task]["popularity_auc"] if period == "test" else None)
            counts = [f"{metrics[name]:,}" for name in ("rows", "positives")]
            rows.append(
                [task, period, *counts, *("-" if x is None else f"{x:.4f}" for x in values)]
            )
    return rows


def _list_notes(report: Report) -> list[str]:
    notes = list(report["notes"])
    if top_k := report.get("before_refit", report).get("top_k"):
        notes += list_top_k_notes(top_k)
    if comparison := report.get("comparison"):
        for task, result in comparison["tasks"].items():
            verdict = ": clearly worse" if task in comparison["clearly_worse"] else ""
            notes.append(
                f"{task}: AUC {result['new_auc']:.4f}, against {result['old_auc']:.4f} for version"
                f" {comparison['against']} (difference {result['low']:+.4f} to"
                f" {result['high']:+.4f} at 95%){verdict}."
            )
    return notes


def _plot_learning_curves(curve: list[dict[str, Any]]) -> str:
    figure = Figure((10, 3), layout="constrained")
    losses, aucs = figure.subplots(1, 2)
    steps = [point["step"] for point in curve]
    for key, label in (("train_loss", "training"), ("valid_loss", "validation")):
        losses.plot(steps, [point[key] for point in curve], "o-", label=label)
    losses.set(title="Loss", xlabel="step")
    losses.legend()
    tasks = list(curve[0]["valid_auc"])
    lines = [aucs.plot(steps, [point["valid_auc"][t] for point in curve], "o-")[0] for t in tasks]
    aucs.set(title="Validation AUC", xlabel="step")
    aucs.legend(lines, tasks)
    return _render_svg(figure)


def _plot_details(details: dict[str, Any]) -> str:
    figure = Figure((10, 3), layout="constrained")
    lengths, items, calibration = figure.subplots(1, 3, width_ratios=(3, 2, 2))
    for axes, title, slices in (
        (lengths, "AUC by history length", details["by_history_length"]),
        (items, "AUC of known and new items", details["by_item"]),
    ):
        names = [f"{name}\nn={metrics['rows']:,}" for name, metrics in slices.items()]
        for key, label in (("auc", "model"), ("popularity_auc", "popularity")):
            axes.plot(names, [metrics[key] for metrics in slices.values()], "o", label=label)
        axes.set(title=title, xlim=(-0.5, len(names) - 0.5), xticks=range(len(names)))
        axes.legend()
    bins = details["calibration"]
    calibration.axline((0, 0), slope=1, color="lightgray")
    calibration.plot([b["predicted"] for b in bins], [b["observed"] for b in bins], "o-")
    calibration.set(title="Calibration", xlabel="predicted", ylabel="observed", visible=bool(bins))
    return _render_svg(figure)


def _render_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]
