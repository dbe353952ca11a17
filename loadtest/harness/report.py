"""Tables of measurements: printed as Markdown, and saved as JSON."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson
from rich.console import Console

Row = dict[str, Any]


def print_progress(progress: str) -> None:
    """Progress goes to stderr, so that stdout is only Markdown."""
    Console(stderr=True).print(progress, markup=False, highlight=False, soft_wrap=True)


def markdown(rows: Sequence[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([_format_cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


class Report:
    """Prints and saves each table at once, so that an interrupted run keeps its results."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.path = path
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        machine = {"cpu": (*names, platform.machine())[0], "cores": os.cpu_count()}
        self._content: dict[str, Any] = {"time": datetime.now(UTC)}
        self.add_table("settings", [{**settings, "data": "simulated", **machine}])

    def add_table(self, title: str, rows: Sequence[Row]) -> None:
        if rows:
            print(f"### {title.capitalize()}\n\n{markdown(rows)}\n", flush=True)
        self.save(title, rows)

    def save(self, title: str, rows: Sequence[Row]) -> None:
        self._content[title] = rows
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(orjson.dumps(self._content, option=orjson.OPT_INDENT_2))


def plot_latency(path: Path, curves: Mapping[str, Sequence[Row]], bound_ms: float) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log")
    for index, (name, points) in enumerate(curves.items()):
        rates, p99s = zip(*sorted((p["offered"], p["p99 ms"]) for p in points), strict=True)
        axes.plot(rates, p99s, marker="o", label=name, color=colormaps["tab20"](index))
    axes.axhline(bound_ms, color="gray", linestyle="--", label=f"{bound_ms:g} ms")
    axes.set(xlabel="offered requests/s, on one core", ylabel="p99 from due time, ms")
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_major_locator().set_params(subs=(1, 2, 5))  # type: ignore[call-arg]
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=120)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else str(value)
