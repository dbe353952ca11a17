"""Fills a workspace through the product itself: simulate, import, train a little, export."""

import shutil
from collections.abc import Iterable
from dataclasses import replace

from ccformer.common.files import stage_directory
from ccformer.data.preparation.pipeline import prepare_log
from ccformer.data.preparation.prepared_log import PreparedLog
from ccformer.data.simulator import TASKS, World, write_simulated_log
from ccformer.data.source import make_directory_source
from ccformer.data.store_import import import_log
from ccformer.export.publishing.versions import (
    PublishedVersion,
    build_parity_sample,
    publish_version,
)
from ccformer.loadtest.baselines.model import get_int8_graph_path
from ccformer.loadtest.baselines.unoptimized_graph import UnoptimizedGraph, write_int8_graph
from ccformer.loadtest.harness.report import print_progress
from ccformer.loadtest.harness.workspace import PLAIN_MODEL, Workspace
from ccformer.runtime.engines.openvino.engine import has_bf16
from ccformer.store import open_store
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.timeline import Period, Timeline
from ccformer.training.trainable_model import TrainableModel
from ccformer.training.trainer import train_model

_TRAINING = {"max_steps": 60, "batch_targets": 256}


def prepare_workspace(workspace: Workspace, models: Iterable[str] = ("ccformer",)) -> None:
    """Create the home and those of `models` that are missing."""
    if not (workspace.data / "home").exists():
        _simulate_home(workspace)
    for model in models:
        if not workspace.get_unoptimized_graph_path(model).exists():
            _train_and_export(workspace, model)


def load_trained_model(workspace: Workspace) -> TrainableModel:
    """Return the CCFormer of the newest version."""
    with open_store(workspace.data / "home") as store:
        return PublishedVersion.find(workspace.versions, store, "ccformer", None).ranker


def _prepare_log(workspace: Workspace, ignore: tuple[str, ...] = ()) -> PreparedLog:
    source = make_directory_source(workspace.data / "log", TASKS, context=("tab",))
    return prepare_log(replace(source, ignore=ignore), workspace.data)


def _simulate_home(workspace: Workspace) -> None:
    workload = workspace.workload
    print_progress(
        f"simulating and importing {workload.users:,} users and {workload.items:,} items"
    )
    shutil.rmtree(workspace.data, ignore_errors=True)
    write_simulated_log(
        workspace.data / "log", World(workload.users, workload.items), workload.events
    )
    with stage_directory(workspace.data / "home") as home, open_store(home) as store:
        import_log(_prepare_log(workspace), store)


def _train_and_export(workspace: Workspace, model: str) -> None:
    preset = workspace.workload.preset
    print_progress(f"training and exporting {model} at preset {preset}")
    is_plain = model == PLAIN_MODEL
    timeline = Timeline(_prepare_log(workspace, ("title",) if is_plain else ()))
    overrides = {"live_counters": False} if is_plain else {"model": model}
    first, last = timeline.log.info.valid_time_range
    config = TrainingConfig().apply_overrides({**overrides, "preset": preset, **_TRAINING})
    period = Period(first, last + 1)
    fitted = train_model(timeline, period, config)
    ranker = fitted.ranker
    sample = build_parity_sample(ranker, fitted.inputs, period)
    # The baselines must have the weights of every version in the workspace.
    shutil.rmtree(workspace.versions.root / model, ignore_errors=True)
    metadata = {"tasks": TASKS, "trained_through": 0, "report": {}, "held_out": sample}
    publish_version(workspace.versions, model, ranker, {}, **metadata)
    graph, staged = workspace.get_unoptimized_graph_path(model), workspace.scratch / "graph.onnx"
    UnoptimizedGraph(ranker).write_onnx(staged)
    if has_bf16():
        write_int8_graph(staged, sample.requests, get_int8_graph_path(graph))
    staged.replace(graph)
