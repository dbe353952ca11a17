"""`ccformer bench`: saturated throughput, p99 against load, and where the time goes."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import uvloop

from ccformer.loadtest.baselines.environments import BASELINE_SERVERS, TUNED
from ccformer.loadtest.harness.load_generator import LoadResult, run_closed_loop, run_open_loop
from ccformer.loadtest.harness.report import Report, Row, plot_latency, print_progress
from ccformer.loadtest.harness.requests import ACTIVE_USERS
from ccformer.loadtest.harness.servers import measure_sequential_cost
from ccformer.loadtest.harness.workspace import MODELS, PLAIN_MODEL, Workspace
from ccformer.loadtest.suites import targets
from ccformer.loadtest.suites.peak import compare_with_peak
from ccformer.loadtest.suites.targets import BenchmarkTarget, check_scores

BOUND_MS = 60
CALLERS = 8

_FIRST_LOAD = 0.25


@dataclass
class _Measurements:
    target: BenchmarkTarget
    rounds: list[LoadResult] = field(default_factory=list)
    cpu_seconds: float = 0.0
    curve: list[Row] = field(default_factory=list)
    error: float = 0.0

    @property
    def rate(self) -> float:
        return statistics.median(result.rate for result in self.rounds)

    def list_offered_rates(self, within_bound: bool) -> list[float]:
        return [point["offered"] for point in self.curve if point["in bound"] == within_bound]


def run_suite(
    workspace: Workspace,
    report: Report,
    names: Sequence[str],
    seconds: float,
    rounds: int,
    loads: int,
) -> None:
    all_measurements = [
        *map(
            _Measurements,
            targets.start_targets(workspace, names or targets.list_available_targets()),
        )
    ]
    steps = [_warm_up, *[_measure_saturation] * rounds, *[_measure_open_loop] * loads]
    for number, step in enumerate(steps):
        print_progress(f"pass {number + 1} of {len(steps)}")
        for measurements in all_measurements[:: -1 if number % 2 else 1]:
            with measurements.target.server.resumed():
                step(measurements, seconds)
                if number in (0, len(steps) - 1):
                    measurements.error = max(
                        measurements.error, check_scores(workspace, measurements.target)
                    )

    report.add_table("throughput", [*map(_summarize_throughput, all_measurements)])
    report.save("rounds", [{m.target.name: [o.rate for o in m.rounds] for m in all_measurements}])
    report.add_table("ratios", _compute_ratios({m.target.name: m for m in all_measurements}))
    if loads:
        curves = {m.target.name: m.curve for m in all_measurements}
        report.save("open loop", [point for curve in curves.values() for point in curve])
        plot_latency(report.path.with_suffix(".png"), curves, BOUND_MS)

    costs, peaks = [], []
    for target in (m.target for m in all_measurements if m.target.is_own):
        with target.server.resumed():
            cost = measure_sequential_cost(target.server, target.traffic, seconds / 2)
        costs.append({"target": target.name, **cost})
        if target.name == "cold" and target.engine == "fused":
            peak = compare_with_peak(workspace, target.precision, cost["engine ms"])
            peaks.append({"target": target.name, **peak})
    report.add_table("one caller", costs)
    report.add_table("fraction of the core's peak", peaks)


def _warm_up(measurements: _Measurements, seconds: float) -> None:
    """Until each active user has been ranked, which fills the cache and compiles every shape."""
    target, sent = measurements.target, 0
    while sent < ACTIVE_USERS:
        result = uvloop.run(run_closed_loop(target.server.port, target.traffic, 0.2, CALLERS))
        sent += len(result.latencies) + result.failure_count


def _measure_saturation(measurements: _Measurements, seconds: float) -> None:
    server, traffic = measurements.target.server, measurements.target.traffic
    uvloop.run(run_closed_loop(server.port, traffic, seconds / 20, CALLERS))
    before = server.read_cpu_seconds()
    measurements.rounds.append(uvloop.run(run_closed_loop(server.port, traffic, seconds, CALLERS)))
    measurements.cpu_seconds += server.read_cpu_seconds() - before


def _measure_open_loop(measurements: _Measurements, seconds: float) -> None:
    """A light load first, then a bisection for the highest rate within the bound."""
    target = measurements.target
    rate = light = _FIRST_LOAD * measurements.rate
    if measurements.curve:
        low = max([light, *measurements.list_offered_rates(within_bound=True)])
        high = min(
            [
                measurements.rate,
                *(r for r in measurements.list_offered_rates(within_bound=False) if r > low),
            ]
        )
        rate = (low + high) / 2
    uvloop.run(run_closed_loop(target.server.port, target.traffic, seconds / 20, 1))
    result = uvloop.run(run_open_loop(target.server.port, target.traffic, seconds, rate))
    measurements.curve.append(
        {
            "target": target.name,
            "offered": rate,
            "completed": len(result.latencies),
            "failed": result.failure_count,
            "p50 ms": result.get_percentile_ms(50),
            "p99 ms": result.get_percentile_ms(99),
            "in bound": result.get_percentile_ms(99) <= BOUND_MS and not result.failure_count,
        }
    )


def _summarize_throughput(measurements: _Measurements) -> Row:
    target, rates = measurements.target, [result.rate for result in measurements.rounds]
    row = {
        "target": target.name,
        "engine": f"{target.engine} {target.precision}",
        "requests/s": measurements.rate,
        "min": min(rates),
        "max": max(rates),
        "core busy %": 100 * measurements.cpu_seconds / sum(o.seconds for o in measurements.rounds),
        "failed": sum(result.failure_count for result in measurements.rounds),
        "largest error": measurements.error,
    }
    if measurements.curve:
        row[f"requests/s at p99 <= {BOUND_MS} ms"] = max(
            measurements.list_offered_rates(within_bound=True), default=None
        )
        row["p99 ms at a quarter load"] = measurements.curve[0]["p99 ms"]
    return row


def _compute_ratios(measurements: dict[str, _Measurements]) -> list[Row]:
    """The median of the rounds' ratios, with their range."""
    untuned = [name for name in measurements if name in BASELINE_SERVERS and name != TUNED]
    fastest = max(untuned, key=lambda name: measurements[name].rate, default=None)
    rows = []
    for name, own in measurements.items():
        if own.target.is_own and own.target.model == "ccformer":
            models = (*MODELS[1:], PLAIN_MODEL) if name in ("cold", "cold-bf16") else ()
            others = [fastest, TUNED, *models]
            for other in (measurements[other] for other in others if other in measurements):
                pairs = zip(own.rounds, other.rounds, strict=True)
                if ratios := [a.rate / b.rate for a, b in pairs if b.rate]:
                    spread = {"min": min(ratios), "max": max(ratios)}
                    names = {"target": name, "against": other.target.name}
                    rows.append({**names, "ratio": statistics.median(ratios), **spread})
    return rows
