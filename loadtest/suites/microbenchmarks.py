"""`ccformer bench parts`: single design choices, timed without HTTP."""

import os
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from time import perf_counter

import numpy as np
import uvloop

from ccformer.export.reference import make_synthetic_request
from ccformer.features.encoder import EncodedRequest
from ccformer.loadtest.baselines.model import (
    get_graph_inputs,
    load_onnxruntime_graph,
    load_openvino_graph,
)
from ccformer.loadtest.harness.load_generator import run_closed_loop
from ccformer.loadtest.harness.preparation import prepare_workspace
from ccformer.loadtest.harness.report import Report, Row
from ccformer.loadtest.harness.requests import cycle_posts, make_rank_bodies
from ccformer.loadtest.harness.workspace import MODELS, Workspace
from ccformer.loadtest.suites.targets import select_tuned_precision
from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.engines import EngineOptions
from ccformer.runtime.executor import Executor

Task = Callable[[], object]

_ROUNDS = 5
_EXTRA_THREADS = 4


def run_suite(workspace: Workspace, report: Report, seconds: float) -> None:
    prepare_workspace(workspace, MODELS)
    version = workspace.open_version()
    request = _make_full_request(version, workspace.workload.candidates)
    executor = Executor(version, EngineOptions())
    report.add_table("one request", _time_request(workspace, executor, request, seconds))
    report.add_table("embedding lookup", _time_lookup(version, request, seconds))
    report.add_table("inference threads", _time_threads(workspace, executor, request, seconds))
    report.add_table("memory", [{"MB a further thread": _measure_thread_mb(workspace)}])


def _make_full_request(version: Version, candidate_count: int) -> EncodedRequest:
    event_count, alignment = (
        version.manifest.spec.history.length - 1,
        version.manifest.graphs.alignment,
    )
    return make_synthetic_request(version.encoder, event_count, candidate_count, alignment)


def _score_cold(executor: Executor, *requests: EncodedRequest) -> None:
    """Encode the first request's history once, and score every request against it."""
    states = executor.encode_histories([requests[0].history], [None])
    for request in requests:
        executor.score_candidates(states, [request])


def _time_request(
    workspace: Workspace, executor: Executor, request: EncodedRequest, seconds: float
) -> list[Row]:
    states = executor.encode_histories([request.history], [None])
    singles = [request.select_candidates(slice(n, n + 1)) for n in range(len(request.candidates))]
    graph, inputs = workspace.get_unoptimized_graph_path("ccformer"), get_graph_inputs(request)
    precision = select_tuned_precision(workspace)
    tasks: dict[str, Task] = {
        f"packed, {executor.engine} {executor.precision}": partial(_score_cold, executor, request),
        "its history half": partial(executor.encode_histories, [request.history], [None]),
        "its scoring half": partial(executor.score_candidates, states, [request]),
        "one complete pass per candidate": lambda: [*map(partial(_score_cold, executor), singles)],
        "one scoring pass per candidate": partial(_score_cold, executor, *singles),
    }
    for options in (EngineOptions(engine="openvino"), EngineOptions(engine="onnxruntime")):
        other = Executor(workspace.open_version(), options)
        tasks[f"packed, {other.engine} {other.precision}"] = partial(_score_cold, other, request)
    tasks["unoptimized graph, onnxruntime fp32"] = partial(load_onnxruntime_graph(graph), inputs)
    tasks[f"unoptimized graph, openvino {precision}"] = partial(
        load_openvino_graph(graph, precision), inputs
    )
    for model in MODELS[1:]:
        version = workspace.open_version(model)
        own_request = _make_full_request(version, len(request.candidates))
        tasks[model] = partial(_score_cold, Executor(version, EngineOptions()), own_request)
    times = _measure_median_ms(tasks, seconds)
    packed = next(iter(times.values()))
    return [{"method": name, "ms": ms, "against packed": ms / packed} for name, ms in times.items()]


def _time_lookup(version: Version, request: EncodedRequest, seconds: float) -> list[Row]:
    """Gather as many random rows as a request reads, and different ones each time."""
    table = version.table
    fp32 = table.dequantize_rows(np.arange(len(table.scales), dtype=np.int32))
    count = request.history.rows.size + request.candidates.size
    rows = cycle(np.random.default_rng(0).integers(len(fp32), size=(500, count), dtype=np.int32))
    sizes = {"fp32": fp32.nbytes, "INT8": table.values.nbytes + table.scales.nbytes}
    tasks: dict[str, Task] = {
        "fp32": lambda: fp32.take(next(rows), axis=0),
        "INT8": lambda: table.gather_rows(next(rows)),
    }
    return [
        {"table": name, "MB": sizes[name] / 2**20, "bytes a row": sizes[name] // len(fp32)}
        | {"ms": ms, "rows read": count}
        for name, ms in _measure_median_ms(tasks, seconds / 4).items()
    ]


def _time_threads(
    workspace: Workspace, single: Executor, request: EncodedRequest, seconds: float
) -> list[Row]:
    """One thread is timed on each core in turn, because cores can differ."""
    double = Executor(workspace.open_version(), EngineOptions(threads=2))
    cores = [workspace.cores[0], workspace.cores[-1]]

    def measure_rate(executor: Executor, core: int) -> float:
        os.sched_setaffinity(0, {core})  # Of this thread alone.
        times = _repeat_task(partial(_score_cold, executor, request), seconds / _ROUNDS / 3)
        return 1000 / statistics.fmean(times)

    with ThreadPoolExecutor(2) as pool:
        rounds = [
            (
                statistics.fmean(pool.submit(measure_rate, single, n).result() for n in cores),
                sum(pool.map(measure_rate, [double] * 2, cores)),
            )
            for _ in range(_ROUNDS)
        ]
    rates = np.median(rounds, axis=0).tolist()
    return [
        {"threads": thread_count, "requests/s": rate, "against one": rate / rates[0]}
        for thread_count, rate in enumerate(rates, 1)
    ]


def _measure_thread_mb(workspace: Workspace) -> float:
    """Compare the resident memory of two saturated one-process servers."""
    bodies, sizes = make_rank_bodies(workspace.workload, 100), []
    for thread_count in (1, 1 + _EXTRA_THREADS):
        with workspace.servers:
            options = "--cache-mb", "0", "--workers", "1", "--threads", str(thread_count)
            server = workspace.start_server(["ccformer"], *options)
            uvloop.run(run_closed_loop(server.port, cycle_posts("/v1/rank", bodies), 1, 8))
            sizes.append(server.read_memory_mb())
    return (sizes[1] - sizes[0]) / _EXTRA_THREADS


def _measure_median_ms(tasks: Mapping[str, Task], seconds: float) -> dict[str, float]:
    """The tasks alternate, and split `seconds` evenly. The first round only warms up."""
    task_seconds = seconds / len(tasks) / _ROUNDS
    rounds = [
        [statistics.median(_repeat_task(task, task_seconds)) for task in tasks.values()]
        for _ in range(1 + _ROUNDS)
    ]
    return dict(zip(tasks, np.median(rounds[1:], axis=0).tolist(), strict=True))


def _repeat_task(task: Task, seconds: float) -> list[float]:
    """Return the milliseconds of each run."""
    times = [perf_counter()]
    while times[-1] <= times[0] + seconds:
        task()
        times.append(perf_counter())
    return [*(np.diff(times) * 1000)]
