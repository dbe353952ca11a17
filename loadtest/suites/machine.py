"""`ccformer bench machine`: throughput over HTTP on all cores, or on a GPU."""

import multiprocessing
import os
import statistics
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice

import uvloop

from ccformer.common.time_utils import get_current_time
from ccformer.loadtest.baselines.environments import BATCHING
from ccformer.loadtest.baselines.model import make_baseline_body
from ccformer.loadtest.baselines.unoptimized_graph import UnoptimizedGraph
from ccformer.loadtest.harness import requests
from ccformer.loadtest.harness.load_generator import LoadResult, run_closed_loop
from ccformer.loadtest.harness.preparation import load_trained_model, prepare_workspace
from ccformer.loadtest.harness.report import Report, Row
from ccformer.loadtest.harness.workspace import Workspace
from ccformer.loadtest.suites.targets import BenchmarkTarget, check_scores
from ccformer.store import open_store

_BODY_COUNT = 500
_CALLERS_PER_CORE = 8
_CORES_PER_GENERATOR = 8


def run_suite(
    workspace: Workspace, report: Report, seconds: float, rounds: int, device: str
) -> None:
    """With two cores the load generator shares them, which understates the scaling."""
    prepare_workspace(workspace)
    generator_cores = workspace.cores[-max(1, len(workspace.cores) // _CORES_PER_GENERATOR) :]
    cores = workspace.cores[: max(2, len(workspace.cores) - len(generator_cores))]
    if device == "cuda":
        reference = _start_batching_baseline(workspace, cores)
    else:
        reference = _start_own_target(workspace, cores[:1], device)
    targets = [reference, _start_own_target(workspace, cores, device)]

    results: list[list[LoadResult]] = [[] for _ in targets]
    for _ in range(1 + rounds):  # The first round only warms up.
        for target, own_results in zip(targets, results, strict=True):
            with target.server.resumed():
                callers = _CALLERS_PER_CORE * (
                    len(cores) if target is not reference or device == "cuda" else 1
                )
                own_results.append(_generate_load(target, generator_cores, callers, seconds))
    rows: list[Row] = []
    for target, (_, *measured) in zip(targets, results, strict=True):
        with target.server.resumed():
            error = check_scores(workspace, target)
        ratios = [
            own.rate / other.rate for own, other in zip(measured, results[0][1:], strict=True)
        ]
        rows.append(
            {
                "target": target.name,
                "engine": f"{target.engine} {target.precision}",
                "requests/s": statistics.median(result.rate for result in measured),
                "against the first": statistics.median(ratios),
                "p99 ms": max(result.get_percentile_ms(99) for result in measured),
                "failed": sum(result.failure_count for result in measured),
                "largest error": error,
            }
        )
    report.add_table("whole machine", rows)


def _start_own_target(workspace: Workspace, cores: Sequence[int], device: str) -> BenchmarkTarget:
    options = "--cache-mb", "0", "--deadline-ms", "30000", "--device", device
    server = workspace.start_server(["ccformer"], *options, cores=cores)
    info, bodies = (
        server.get_model_info(),
        requests.make_rank_bodies(workspace.workload, _BODY_COUNT),
    )
    server.pause()
    name, traffic = f"cold, {device}, {len(cores)} cores", requests.cycle_posts("/v1/rank", bodies)
    return BenchmarkTarget(
        name, "ccformer", server, info["engine"], info["precision"], traffic, bodies
    )


def _start_batching_baseline(workspace: Workspace, cores: Sequence[int]) -> BenchmarkTarget:
    graph = workspace.scratch / "batched.onnx"
    UnoptimizedGraph(load_trained_model(workspace), is_batched=True).write_onnx(graph)
    server = workspace.start_baseline_server(BATCHING, "fp32", graph, cores)
    server.pause()
    bodies = requests.make_rank_bodies(workspace.workload, _BODY_COUNT)
    with open_store(workspace.data / "home") as store:
        encoded = requests.encode_requests(
            workspace.open_version(), store, bodies, get_current_time()
        )
    traffic = requests.cycle_posts("/rank", [*map(make_baseline_body, encoded)])
    # ONNX Runtime's default on CUDA is TF32, so it is held to the lower-precision tolerance.
    return BenchmarkTarget(BATCHING, "ccformer", server, "onnxruntime", "tf32", traffic, bodies)


def _generate_load(
    target: BenchmarkTarget, cores: Sequence[int], callers: int, seconds: float
) -> LoadResult:
    exchanges = list(islice(target.traffic, _BODY_COUNT))
    arguments = target.server.port, exchanges, seconds, -(-callers // len(cores))
    with ProcessPoolExecutor(len(cores), multiprocessing.get_context("fork")) as pool:
        results = [x.result() for x in [pool.submit(_run_generator, n, *arguments) for n in cores]]
    return LoadResult(
        max(result.seconds for result in results),
        [latency for result in results for latency in result.latencies],
        sum((result.failures for result in results), Counter()),
    )


def _run_generator(
    core: int, port: int, exchanges: list[Sequence[bytes]], seconds: float, callers: int
) -> LoadResult:
    os.sched_setaffinity(0, {core})
    return uvloop.run(run_closed_loop(port, cycle(exchanges), seconds, callers))
