"""The training loop: passes over the data, validation and checkpoints."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ccformer.common.allocator import retain_freed_memory
from ccformer.common.errors import UserError
from ccformer.model.counter_network import CounterNetwork
from ccformer.training.checkpoint import load_checkpoint, save_checkpoint
from ccformer.training.config import TrainingConfig
from ccformer.training.counter_regression import fit_counter_regression
from ccformer.training.cuda_graph_step import CudaGraphStepper
from ccformer.training.dataset.batch_sampler import schedule_epoch
from ccformer.training.dataset.batches import EpochDataset
from ccformer.training.dataset.inputs import LogEncoder
from ccformer.training.dataset.negatives import NegativeSampler
from ccformer.training.dataset.statistics import EventStatistics
from ccformer.training.dataset.timeline import Period, Timeline
from ccformer.training.devices import WorkerPool, resolve_device
from ccformer.training.distributed import ProcessGroup
from ccformer.training.evaluation.metrics import compute_auc, compute_log_loss
from ccformer.training.evaluation.predict import predict_targets, select_evaluation_targets
from ccformer.training.progress import create_progress_bar
from ccformer.training.schedule import TrainingPlan, get_rate_scale
from ccformer.training.step import ShardedStepper, Stepper
from ccformer.training.trainable_model import TrainableModel

_VALIDATION_COUNT = 6
_VALIDATION_EVENT_RANGE = (2_000, 10_000)
_TRAINING_EVENTS_PER_VALIDATION_EVENT = 500
_BEST_ERROR_RATIO = 0.99
"""Earlier weights replace the final ones only if their validation error is below this ratio."""


class DivergenceError(UserError):
    """The gradients are not finite."""


class FitResult(NamedTuple):
    ranker: TrainableModel
    inputs: LogEncoder
    event_statistics: EventStatistics
    curve: list[dict[str, Any]]
    """At each validation: the step, the training loss since the last one, and the metrics."""
    statistics: dict[str, Any]


@dataclass
class TrainingState:
    """The position of a run. The field names are checkpoint keys."""

    epoch: int = 0
    batch: int = 0
    step: int = 0
    progress: float = 0.0
    event_count: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    curve: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, Any] | None = None
    """The point of `curve` with the lowest validation error, and the ranker at that step."""


def train_model(
    timeline: Timeline,
    period: Period,
    config: TrainingConfig,
    *,
    valid: Period | None = None,
    start: TrainableModel | None = None,
    checkpoint: Path | None = None,
    progress: bool = False,
) -> FitResult:
    """Train a new model on `period`, or a copy of `start`. Resumes if `checkpoint` exists."""
    device = resolve_device(config.device)
    event_statistics = EventStatistics.from_period(timeline, period)
    if saved := load_checkpoint(checkpoint) if checkpoint and checkpoint.exists() else None:
        config, ranker = (
            TrainingConfig(**saved["config"]),
            TrainableModel.from_state_dict(saved["ranker"]),
        )
    else:
        config = config.derive_fine_tuning_config() if start else config
        ranker = TrainableModel.initialize(timeline, period, event_statistics, config, start)
        if start is None:
            ranker.add_item_factors(timeline, period)

    with WorkerPool() as pool, create_progress_bar(progress) as bar:
        trainer = Trainer(
            timeline, period, valid, event_statistics, ranker.to(device), config, pool
        )
        if saved:
            trainer.load_state_dict(saved)
        elif start is None and not trainer.plan.is_large:
            trainer.init_counter_logits()
        resumed_at_step = trainer.state.step
        title = f"resuming at step {resumed_at_step}" if saved else "training"
        task = bar.add_task(title, total=1, note="")
        trainer.run_passes(
            checkpoint, lambda done, loss: bar.update(task, completed=done, note=f"loss {loss:.4f}")
        )

    state, (ranker, selected_step) = trainer.state, trainer.select_weights()
    statistics = {
        "epochs": trainer.plan.epochs,
        "steps": state.step,
        "kept_step": selected_step,
        "resumed_at_step": resumed_at_step,
        "device": device,
        "precision": "bf16" if trainer.stepper.uses_bf16 else "fp32",
        "seconds": state.seconds,
        "samples_per_second": state.event_count / state.seconds,
        "batch_wait_share": state.data_seconds / state.seconds,
    }
    ranker.model.eval()
    return FitResult(ranker, trainer.log_encoder, event_statistics, state.curve, statistics)


class Trainer:
    def __init__(
        self,
        timeline: Timeline,
        period: Period,
        valid: Period | None,
        event_statistics: EventStatistics,
        ranker: TrainableModel,
        config: TrainingConfig,
        pool: WorkerPool,
    ) -> None:
        retain_freed_memory(2**30)
        self.timeline, self.ranker, self.config, self.pool = timeline, ranker, config, pool
        self.state = TrainingState()
        self.plan = TrainingPlan(timeline, period, config)
        self.log_encoder = LogEncoder(timeline, ranker.encoder, ranker.model.alignment)
        self._process_group = ProcessGroup.get_current()
        is_single_gpu = ranker.device.type == "cuda" and self._process_group.size == 1
        uses_graphs = config.cuda_graphs and is_single_gpu
        stepper_class = CudaGraphStepper if uses_graphs else ShardedStepper
        self.stepper: Stepper = stepper_class(ranker, config, pool)
        self._negative_sampler = (
            NegativeSampler(event_statistics.item_counts) if timeline.needs_negatives else None
        )
        planned = min(self.plan.event_count, (config.max_steps or math.inf) * config.batch_targets)
        limit = np.clip(planned // _TRAINING_EVENTS_PER_VALIDATION_EVENT, *_VALIDATION_EVENT_RANGE)
        self._validation_targets = valid and select_evaluation_targets(timeline, valid, int(limit))

    def init_counter_logits(self) -> None:
        for layer in self.ranker.model.modules():
            if isinstance(layer, CounterNetwork):
                fit = partial(
                    fit_counter_regression, self._create_dataset(0), self.config.max_steps
                )
                layer.init_linear_logits(*self._process_group.run_on_rank_zero(fit))

    def run_passes(self, checkpoint: Path | None, on_step: Callable[[float, float], None]) -> None:
        """`on_step` gets the progress, from 0 to 1, and the step's loss."""
        state, interval = self.state, self.config.checkpoint_seconds
        next_save_time = time.monotonic() + interval
        while state.progress < 1:
            dataset = self._create_dataset(state.epoch)
            while state.progress < 1 and state.epoch == dataset.epoch:
                validation_count = int(state.progress * _VALIDATION_COUNT)
                self._run_step(dataset)
                on_step(state.progress, state.losses[-1])
                if int(state.progress * _VALIDATION_COUNT) > validation_count:
                    self._validate_model()
                if state.progress == 1 or time.monotonic() >= next_save_time:
                    save_time = time.monotonic()
                    if checkpoint and self._process_group.rank == 0:
                        save_checkpoint(checkpoint, self.state_dict())
                    # A save that takes n > 1 seconds multiplies the interval by n.
                    now = time.monotonic()
                    next_save_time = now + interval * max(1.0, now - save_time)

    def select_weights(self) -> tuple[TrainableModel, int]:
        """Return the final ranker unless an earlier one validated clearly better, and its step."""
        best, final = self.state.best, self.state.curve[-1]
        if best and self._get_error(best) < _BEST_ERROR_RATIO * self._get_error(final):
            ranker = TrainableModel.from_state_dict(best["ranker"])
            return ranker.to(str(self.ranker.device)), best["step"]
        return self.ranker, self.state.step

    def state_dict(self) -> dict[str, Any]:
        return {
            "config": self.config.model_dump(),
            "ranker": self.ranker.state_dict(),
            "optimizer": self.stepper.optimizer.state_dict()["state"],
            "momenta": [muon.momentum for muon in self.stepper.muon_optimizers],
            "state": vars(self.state),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.state = TrainingState(**saved["state"])
        optimizer = self.stepper.optimizer
        optimizer.load_state_dict({**optimizer.state_dict(), "state": saved["optimizer"]})
        for muon, momentum in zip(self.stepper.muon_optimizers, saved["momenta"], strict=True):
            muon.momentum.copy_(momentum)

    def _create_dataset(self, epoch: int) -> EpochDataset:
        config = self.plan.config
        schedule = schedule_epoch(self.timeline, self.plan.passes[epoch], config, epoch)
        return EpochDataset(self.log_encoder, schedule, epoch, config, self._negative_sampler)

    def _run_step(self, dataset: EpochDataset) -> None:
        state, start_time = self.state, time.perf_counter()
        state.step += 1
        progress = max(
            self.plan.get_progress(state.epoch, (state.batch + 1) / len(dataset)),
            state.step / (self.config.max_steps or math.inf),
        )
        rate_scale = get_rate_scale((state.progress + progress) / 2)
        loss = self.stepper.run_step(dataset, state.batch, state.step, rate_scale)
        if math.isnan(loss):
            raise DivergenceError(
                f"training diverged at step {state.step}: --set a lower learning_rate"
            )
        state.losses.append(loss / len(self.timeline.tasks))
        state.event_count += dataset.schedule.count_targets(state.batch)
        state.progress, state.batch = progress, state.batch + 1
        if state.batch == len(dataset):
            state.epoch, state.batch = state.epoch + 1, 0
        state.seconds += time.perf_counter() - start_time
        state.data_seconds += self.stepper.data_seconds

    def _validate_model(self) -> None:
        state = self.state
        point: dict[str, Any] = {"step": state.step, "train_loss": float(np.mean(state.losses))}
        state.curve.append(point)
        state.losses = []
        if not self._validation_targets:
            return
        predictions = predict_targets(
            self.ranker, self.log_encoder, *self._validation_targets, pool=self.pool
        )
        aucs = map(compute_auc, predictions.labels.T, predictions.scores.T)
        point["valid_auc"] = dict(zip(self.timeline.tasks, aucs, strict=True))
        point["valid_loss"] = compute_log_loss(predictions.labels, predictions.scores)
        # Until the first epoch ends some ids are untrained, so those weights are never selected.
        is_candidate = state.epoch > 0 and state.progress < 1
        if is_candidate and (
            not state.best or self._get_error(point) < self._get_error(state.best)
        ):
            state.best = {**point, "ranker": copy.deepcopy(self.ranker.state_dict())}

    def _get_error(self, point: dict[str, Any]) -> float:
        """Log loss, or 1 - AUC for an action log, whose scores are not probabilities."""
        aucs = [auc for auc in point["valid_auc"].values() if auc is not None]
        if self.timeline.needs_negatives and aucs:
            return 1 - float(np.mean(aucs))
        return float(point["valid_loss"])
