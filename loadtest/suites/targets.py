"""The benchmark's targets: each a running server, its traffic, and a check of its scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle

import numpy as np
import orjson

from ccformer.common.errors import UserError
from ccformer.common.time_utils import format_time, get_current_time
from ccformer.features.arrays import Array
from ccformer.features.encoder import EncodedRequest
from ccformer.loadtest.baselines.environments import BASELINE_SERVERS, BATCHING, TRITON, TUNED
from ccformer.loadtest.baselines.model import (
    get_graph_inputs,
    load_onnxruntime_graph,
    make_baseline_body,
)
from ccformer.loadtest.baselines.triton_requests import fetch_triton_scores, format_triton_request
from ccformer.loadtest.harness import requests
from ccformer.loadtest.harness.load_generator import Traffic
from ccformer.loadtest.harness.preparation import prepare_workspace
from ccformer.loadtest.harness.report import print_progress
from ccformer.loadtest.harness.requests import Body
from ccformer.loadtest.harness.servers import Server
from ccformer.loadtest.harness.workspace import MODELS, PLAIN_MODEL, Workspace
from ccformer.runtime.artifacts.reference import get_tolerance
from ccformer.runtime.engines import EngineOptions
from ccformer.runtime.engines.openvino.engine import has_bf16
from ccformer.runtime.executor import Executor
from ccformer.store import open_store

_CACHE_OFF, _ON_ONNXRUNTIME = ("--cache-mb", "0"), ("--engine", "onnxruntime")
OWN_TARGETS = {
    "cold": ("ccformer", _CACHE_OFF),
    "browsing": ("ccformer", ()),
    "cold-bf16": ("ccformer", (*_CACHE_OFF, "--precision", "bf16")),
    "cold-onnxruntime": ("ccformer", (*_CACHE_OFF, *_ON_ONNXRUNTIME)),
    "browsing-onnxruntime": ("ccformer", _ON_ONNXRUNTIME),
    **{model: (model, _CACHE_OFF) for model in (*MODELS[1:], PLAIN_MODEL)},
}
"""For each of our own targets, its model and the options of `ccformer serve`."""
NAMES = (*OWN_TARGETS, *BASELINE_SERVERS)

_MAX_BODIES = 2_000
_MAX_TOTAL_CANDIDATES = 1_000_000
_CHECKED_BODIES = 8


@dataclass
class BenchmarkTarget:
    name: str
    model: str
    server: Server
    engine: str
    precision: str
    traffic: Traffic
    samples: Sequence[Body]

    @property
    def is_own(self) -> bool:
        return self.name not in (*BASELINE_SERVERS, BATCHING)


def list_available_targets() -> list[str]:
    return [name for name in NAMES if name != "cold-bf16" or has_bf16()]


def select_tuned_precision(workspace: Workspace) -> str:
    """Return OpenVINO's fastest precision that passed the parity check."""
    return Executor(workspace.open_version(), EngineOptions(engine="openvino")).precision


def start_targets(workspace: Workspace, names: Sequence[str]) -> list[BenchmarkTarget]:
    """The servers are left paused."""
    if unknown := set(names).difference(NAMES):
        raise UserError(f"there is no target {min(unknown)!r}: choose from {', '.join(NAMES)}")
    workload = workspace.workload
    own_models = (OWN_TARGETS[name][0] for name in names if name in OWN_TARGETS)
    prepare_workspace(workspace, dict.fromkeys(["ccformer", *own_models]))
    count = min(_MAX_BODIES, _MAX_TOTAL_CANDIDATES // workload.candidates)
    bodies = requests.make_rank_bodies(workload, count)

    @cache
    def encode_bodies() -> list[EncodedRequest]:
        with open_store(workspace.data / "home") as store:
            return requests.encode_requests(
                workspace.open_version(), store, bodies, get_current_time()
            )

    def start_own_target(name: str) -> BenchmarkTarget:
        model, options = OWN_TARGETS[name]
        # It queues like the baselines: rejections that are retried would slow a large model.
        server = workspace.start_server([model], *options, "--deadline-ms", "30000")
        info = server.get_model_info(model)
        if name.startswith("browsing"):
            samples = requests.make_rank_bodies(
                workload, count, min(workload.users, requests.ACTIVE_USERS)
            )
            traffic = requests.generate_browsing(workload, samples)
        else:
            traffic, samples = requests.cycle_posts("/v1/rank", bodies), bodies
        return BenchmarkTarget(
            name, model, server, info["engine"], info["precision"], traffic, samples
        )

    def start_baseline_target(name: str) -> BenchmarkTarget:
        precision = select_tuned_precision(workspace) if name == TUNED else "fp32"
        server = workspace.start_baseline_server(name, precision)
        traffic: Traffic
        if name == TRITON:
            traffic = cycle([[format_triton_request(get_graph_inputs(x))] for x in encode_bodies()])
        else:
            traffic = requests.cycle_posts("/rank", [*map(make_baseline_body, encode_bodies())])
        engine = BASELINE_SERVERS[name].engine
        return BenchmarkTarget(name, "ccformer", server, engine, precision, traffic, bodies)

    targets = []
    for name in filter(names.__contains__, NAMES):
        print_progress(f"starting {name}")
        targets.append(
            start_own_target(name) if name in OWN_TARGETS else start_baseline_target(name)
        )
        targets[-1].server.pause()
    return targets


def check_scores(workspace: Workspace, target: BenchmarkTarget) -> float:
    """Return the largest difference from the unoptimized fp32 graph, on the current histories."""
    run_graph = load_onnxruntime_graph(workspace.get_unoptimized_graph_path(target.model))
    bodies, time = target.samples[:_CHECKED_BODIES], get_current_time()
    with open_store(target.server.directory if target.is_own else workspace.data / "home") as store:
        encoded = requests.encode_requests(
            workspace.open_version(target.model), store, bodies, time
        )
    errors = []
    for body, request in zip(bodies, encoded, strict=True):
        expected = 1 / (1 + np.exp(-run_graph(get_graph_inputs(request))))
        actual = _fetch_scores(target, body | {"at": format_time(time)}, request)
        errors.append(np.abs(actual - expected).max())
    if not (error := float(np.max(errors))) <= get_tolerance(target.precision):
        raise UserError(f"{target.name} differs from the unoptimized graph by {error:.1e}")
    return error


def _fetch_scores(target: BenchmarkTarget, body: Body, request: EncodedRequest) -> Array:
    server = target.server
    if target.name == TRITON:
        return fetch_triton_scores(server.port, get_graph_inputs(request))
    if not target.is_own:
        return np.array(
            orjson.loads(server.send_request("/rank", make_baseline_body(request)))["scores"]
        )
    items = orjson.loads(server.send_request("/v1/rank", body))["items"]
    by_id = {item["item_id"]: list(item["scores"].values()) for item in items}
    return np.array([by_id[item_id] for item_id in body["candidates"]])
