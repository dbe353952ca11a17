"""HOME/runs/KEY/ contains the checkpoints of an unfinished run. KEY identifies the command."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from ccformer.common.errors import UserError
from ccformer.common.time_utils import DAY, SECOND, get_current_time
from ccformer.features.arrays import Ints
from ccformer.runtime.artifacts.manifest import Manifest
from ccformer.training.checkpoint import load_checkpoint, save_checkpoint
from ccformer.training.config import PER_RUN_SETTINGS, TrainingConfig
from ccformer.training.dataset.split import Split
from ccformer.training.dataset.timeline import Timeline
from ccformer.training.erasure import find_user_keys
from ccformer.training.schedule import count_epochs
from ccformer.training.trainable_model import TrainableModel

FIT_CHECKPOINT, REFIT_CHECKPOINT = "fit.pt", "refit.pt"
_RETENTION = 14 * DAY

_FORMAT_1_DEFAULTS: dict[str, Any] = {
    "model": "ccformer",
    "preset": "small",
    "architecture": {},
    "epochs": None,
    "max_steps": None,
    "seed": 0,
    "batch_targets": 1024,
    "request_targets": 16,
    "negatives": 3,
    "learning_rate": 2e-3,
    "weight_decay": 0.01,
    "table_learning_rate": 0.03,
    "item_dropout": 0.05,
    "user_dropout": 0.5,
    "feature_dropout": 0.03,
    "table": "fp32",
    "hash_above": 1_000_000,
    "device": "cpu",
    "precision": "auto",
    "evaluation_rows": 200_000,
    "checkpoint_seconds": 30,
}
"""In the order in which format 1 hashed them."""
_FORMAT_1_TARGET_EVENT_COUNT = 3_000_000
_FORMAT_1_BEHAVIOR = {"recent_fraction": 0, "request_scale": 1, "optimizer": "adamw"}
"""The later settings, at the values that continue a format 1 run."""


def get_run_directory(
    home: Path, timeline: Timeline, split: Split, config: TrainingConfig, *names: str | None
) -> Path:
    """`names` are the model's name and its parent's version."""
    log = timeline.log
    key = [log.directory.name, log.info.kinds, timeline.tasks, split, config.model_dump(), names]
    return home / "runs" / xxhash.xxh3_64_hexdigest(json.dumps(key, default=int).encode())


def remove_runs(finished_directory: Path, erased_users: Ints) -> None:
    """Remove a finished run, expired ones, and any with an erased user, which cannot resume."""
    shutil.rmtree(finished_directory, ignore_errors=True)
    for directory in finished_directory.parent.glob("*/"):
        with suppress(OSError, UserError):  # Another process may be writing or removing it.
            is_expired = directory.stat().st_mtime * SECOND < get_current_time() - _RETENTION
            if is_expired or _contains_users(directory / FIT_CHECKPOINT, erased_users):
                shutil.rmtree(directory)


def migrate_format_1_run(
    run_directory: Path,
    timeline: Timeline,
    split: Split,
    overrides: Mapping[str, Any],
    name: str,
    parent: Manifest | None,
) -> None:
    """If the same command left a format 1 run, move it to `run_directory` with its own config."""
    inherited = parent.report["settings"] if parent else {}
    inherited = {key: value for key, value in inherited.items() if key not in PER_RUN_SETTINGS}
    fields = {**_FORMAT_1_BEHAVIOR, **_FORMAT_1_DEFAULTS, **inherited}
    config = TrainingConfig(**fields).apply_overrides(overrides)
    if any(getattr(config, name) != value for name, value in _FORMAT_1_BEHAVIOR.items()):
        return  # Format 1 had no such command.
    settings = ", ".join(f"{key}={getattr(config, key)!r}" for key in _FORMAT_1_DEFAULTS)
    key = (
        f"({timeline.log.directory.name!r}, {timeline.tasks!r}, {split!r}, Settings({settings}),"
        f" {name!r}, {parent and parent.version!r})"
    )
    old_directory = run_directory.with_name(xxhash.xxh3_64_hexdigest(key.encode()))
    if not (old_directory / FIT_CHECKPOINT).exists():
        return
    event_count = int(timeline.find_spans(split.train).get_capped_counts().sum())
    epochs = config.epochs or count_epochs(event_count, _FORMAT_1_TARGET_EVENT_COUNT)
    configs = {
        FIT_CHECKPOINT: config.derive_fine_tuning_config()
        if parent
        else config.apply_overrides({"epochs": epochs}),
        REFIT_CHECKPOINT: config.derive_fine_tuning_config().apply_overrides({"epochs": 1}),
    }
    for file_name, config in configs.items():
        if (path := old_directory / file_name).exists():
            _convert_checkpoint(path, run_directory / file_name, config)
    shutil.rmtree(old_directory)


def _convert_checkpoint(source: Path, destination: Path, config: TrainingConfig) -> None:
    saved = load_checkpoint(source)
    state = saved["place"]
    state["progress"], state["event_count"] = state.pop("done"), state.pop("events")
    state["data_seconds"] = state.pop("wait_seconds")
    state["seconds"] = state.pop("step_seconds") + state["data_seconds"]
    converted = {"ranker": saved["ranker"], "optimizer": saved["optimiser"]["state"], "momenta": []}
    save_checkpoint(destination, {**converted, "state": state, "config": config.model_dump()})


def _contains_users(checkpoint: Path, users: Ints) -> bool:
    if len(users) == 0:
        return False
    encoder = TrainableModel.from_state_dict(load_checkpoint(checkpoint)["ranker"]).encoder
    return bool(find_user_keys(encoder, users).any())
