"""The measurements of docs/training.md: python -m ccformer.loadtest.suites.training NAME [DIR]"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ccformer.data.preparation.pipeline import prepare_log
from ccformer.data.simulator import World, write_simulated_log
from ccformer.data.source import make_directory_source
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.batches import Batch
from ccformer.training.dataset.split import split_by_time
from ccformer.training.dataset.timeline import Timeline
from ccformer.training.devices import WorkerPool
from ccformer.training.evaluation.metrics import summarize_predictions
from ccformer.training.evaluation.predict import predict_period
from ccformer.training.step import ShardedStepper
from ccformer.training.trainable_model import TrainableModel
from ccformer.training.trainer import train_model


def measure_catalog_scaling(home: Path) -> None:
    """Step time by table size. Item ids are uniform, which is the worst case for caches."""
    config, rng = TrainingConfig(device="cpu"), np.random.default_rng(0)
    ranker, batch = _build_full_batch(home, config, request_count=64)
    for item_count in (100_000, 10_000_000):
        ranker.table, seconds = ranker.table.add_rows(item_count), []
        with WorkerPool() as pool:
            stepper = ShardedStepper(ranker, config, pool)
            for step in range(25):
                for rows in (batch.requests.history.rows, batch.requests.candidates_BCF):
                    rows[..., 0] = rng.integers(1, item_count, size=rows.shape[:2])
                start_time = time.perf_counter()
                gradients = stepper.compute_gradients(batch, seed=step)
                stepper.apply_gradients([gradients], step, batch.corrections_BC.size, 0.5)
                seconds.append(time.perf_counter() - start_time)
        print(f"{item_count:,} items: {np.median(seconds[5:]) * 1e3:.1f} ms per step")


def measure_activation_memory(home: Path) -> None:
    """The activations that a step saves for its backward pass."""
    config = TrainingConfig(preset="standard", device="cpu")
    ranker, batch = _build_full_batch(home, config, request_count=16)
    storage_bytes: dict[int, int] = {}

    def record_tensor(tensor: torch.Tensor) -> torch.Tensor:
        storage_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    for precision in ("fp32", "bf16"):
        storage_bytes.clear()
        with (
            WorkerPool() as pool,
            torch.autograd.graph.saved_tensors_hooks(record_tensor, _identity),
        ):
            stepper = ShardedStepper(ranker, config.apply_overrides({"precision": precision}), pool)
            stepper.compute_gradients(batch, seed=0)
        print(f"{precision}: {sum(storage_bytes.values()) / 1e6:.0f} MB for 16 requests")


def measure_table_compression(home: Path, log_directory: str) -> None:
    """Table size and validation AUC, on the output of `ccformer data get kuairand`."""
    tasks = ("click", "long_view")
    source = make_directory_source(Path(log_directory), tasks, context=("tab",))
    timeline = Timeline(prepare_log(source, home))
    split = split_by_time(timeline)
    base: dict[str, Any] = {"width": 128, "blocks": 1, "user_tokens": 1, "epochs": 1}
    int8, hashed = {"table": "int8"}, {"hash_above": "1000"}
    for overrides in ({}, int8, hashed, int8 | hashed):
        config = TrainingConfig().apply_overrides(base | overrides)
        ranker = train_model(timeline, split.train, config).ranker
        metrics = summarize_predictions(predict_period(ranker, timeline, split.valid), tasks)
        table, vocabulary = ranker.table, ranker.encoder.vocabulary
        arrays = (*vars(table).values(), vocabulary.keys, vocabulary.rows)
        megabytes = sum(array.nbytes for array in arrays if array is not None) / 1e6
        aucs = ", ".join(f"{task} {metrics[task]['auc']:.4f}" for task in tasks)
        print(f"{overrides}: {megabytes:.2f} MB, {len(table.values):,} rows, {aucs}", flush=True)


def _build_full_batch(
    home: Path, config: TrainingConfig, request_count: int
) -> tuple[TrainableModel, Batch]:
    """Return a ranker, and simulated requests of 16 targets whose histories fill the window."""
    source = write_simulated_log(home / "log", World(request_count, items=500), (1200, 1200))
    timeline = Timeline(prepare_log(source, home))
    one_step = config.apply_overrides({"max_steps": 1, "batch_targets": 16})
    ranker, log_encoder, *_ = train_model(timeline, split_by_time(timeline).train, one_step)
    targets = timeline.all_targets[timeline.offsets[1:, None] + np.arange(-16, 0)]
    ones_BCT = np.ones((*targets.shape, len(timeline.tasks)), np.float32)
    requests = log_encoder.encode_requests(targets)
    return ranker, Batch(requests, ones_BCT, ones_BCT, np.zeros(targets.shape, np.float32))


def _identity(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


_MEASUREMENTS: dict[str, Callable[..., None]] = {
    "catalog": measure_catalog_scaling,
    "memory": measure_activation_memory,
    "tables": measure_table_compression,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        _MEASUREMENTS[sys.argv[1]](Path(temporary_directory), *sys.argv[2:])
