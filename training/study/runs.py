"""Trains and evaluates one variant. A finished run is cached on disk."""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import xxhash
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ccformer.features.arrays import Array, Bools, Floats
from ccformer.features.encoder import get_padded_length
from ccformer.model.base import Events, Query, RankingModel
from ccformer.model.registry import MODELS
from ccformer.training.checkpoint import load_checkpoint, save_checkpoint
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.split import Split
from ccformer.training.dataset.timeline import Timeline
from ccformer.training.evaluation.metrics import Predictions
from ccformer.training.evaluation.predict import predict_targets, select_evaluation_targets
from ccformer.training.study.lightgbm_baseline import predict_with_lightgbm
from ccformer.training.study.variants import LIGHTGBM, Variant
from ccformer.training.trainable_model import TrainableModel
from ccformer.training.trainer import train_model

CANDIDATE_COUNT = 200
"""FLOPs and latency are those of a request with a full history and this many candidates."""

PeriodName = Literal["valid", "test"]
Costs = dict[str, Any]
LatencyTimer = Callable[[TrainableModel, int], Costs]
"""Times a ranker as served, on a number of candidates."""


class RunResult(NamedTuple):
    predictions: Predictions
    """`history_lengths` and `known` are empty, because a study does not read them."""
    costs: Costs


@dataclass(frozen=True)
class VariantRunner:
    timeline: Timeline
    split: Split
    config: TrainingConfig
    cache_directory: Path

    def build_config(self, variant: Variant) -> TrainingConfig:
        if variant.model == LIGHTGBM:
            return self.config
        return self.config.apply_overrides({**variant.overrides, "model": variant.model})

    def run_variant(
        self, variant: Variant, period_name: PeriodName, overrides: Mapping[str, Any]
    ) -> RunResult:
        config = self.build_config(variant).apply_overrides(overrides)
        targets, is_negative = select_evaluation_targets(
            self.timeline, getattr(self.split, period_name), config.evaluation_rows
        )
        path = self._get_cache_path(variant, config, period_name)
        if not path.exists():
            details = (f"{name}={x}" for name, x in {**variant.overrides, **overrides}.items())
            print("training", variant.model, *details, file=sys.stderr, flush=True)
            checkpoint = path.with_suffix(".unfinished")
            scores, costs = self._train_variant(variant, config, checkpoint, targets, is_negative)
            save_checkpoint(path, {"scores": torch.from_numpy(scores), "costs": costs})
            checkpoint.unlink(missing_ok=True)
        cached = load_checkpoint(path)
        predictions = Predictions(
            users=targets["user"],
            items=targets["item"],
            times=targets["time"],
            cutoff_times=targets["cut"],
            labels=self.timeline.get_labels(targets),
            scores=cached["scores"].numpy(),
            history_lengths=np.zeros(0, np.int64),
            known=np.zeros(0, np.bool_),
            is_sampled_negative=is_negative,
        )
        return RunResult(predictions, cached["costs"])

    def measure_latency(self, variant: Variant, timer: LatencyTimer) -> Costs:
        """Latency does not depend on the weights, so one training step is enough."""
        if variant.model == LIGHTGBM or not MODELS[variant.model].exportable:
            return {}
        config = self.build_config(variant).apply_overrides({"max_steps": 1})
        return timer(train_model(self.timeline, self.split.train, config).ranker, CANDIDATE_COUNT)

    def _train_variant(
        self,
        variant: Variant,
        config: TrainingConfig,
        checkpoint: Path,
        targets: Array,
        is_negative: Bools,
    ) -> tuple[Floats, Costs]:
        timeline, split = self.timeline, self.split
        if variant.model == LIGHTGBM:
            return predict_with_lightgbm(timeline, split, config, variant.overrides, targets), {}
        # Validation only selects among weights from after the first epoch.
        valid = None if config.epochs == 1 else split.valid
        fit = train_model(timeline, split.train, config, valid=valid, checkpoint=checkpoint)
        predictions = predict_targets(fit.ranker, fit.inputs, targets, is_negative, is_exact=True)
        return predictions.scores, {
            "GFLOP": count_request_flops(fit.ranker.model.cpu(), CANDIDATE_COUNT) / 1e9,
            "training samples/s": fit.statistics["samples_per_second"],
        }

    def _get_cache_path(self, variant: Variant, config: TrainingConfig, period_name: str) -> Path:
        """The key covers all that determines the result, so that studies share equal runs."""
        log = self.timeline.log
        key = [
            version("ccformer"),
            [log.directory.name, log.info.kinds, self.timeline.tasks, self.split, period_name],
            asdict(config.build_model_config()),
            config.model_dump(exclude={"preset", "architecture", "checkpoint_seconds", "device"}),
            variant.overrides if variant.model == LIGHTGBM else None,
        ]
        digest = xxhash.xxh3_64_hexdigest(json.dumps(key, default=int).encode())
        return self.cache_directory / f"{variant.model}-{digest}.pt"


@torch.no_grad()
def count_request_flops(model: RankingModel, candidate_count: int) -> int:
    """Return twice the multiply-adds of all matrix products, masked or not."""
    config = model.config
    width, length = config.width, get_padded_length(config.history - 1, model.alignment)
    ones_BL = torch.ones(1, length)
    items, actions = torch.ones(1, length, width), torch.ones(1, length, config.actions)
    query = Query(
        torch.ones(1, config.user_slots, width),
        torch.ones(1, candidate_count, config.item_slots, width),
        torch.ones(1, 1, config.context_slots, width),
        ones_BL,
        ones_BL,
        torch.ones(1, candidate_count, config.counter_count),
    )
    # FlopCounterMode does not count the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(Events(items, actions, ones_BL, ones_BL, ones_BL), query)
    return int(counter.get_total_flops())
