"""The parity check: compares each engine's scores with the trained model's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from ccformer.common.errors import UserError
from ccformer.export.reference import compute_torch_scores
from ccformer.features.arrays import Array
from ccformer.features.encoder import EncodedRequest
from ccformer.model.base import RankingModel
from ccformer.model.lowering.fusion import forbid_int8
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.artifacts.manifest import Manifest, ParityResult
from ccformer.runtime.artifacts.reference import Reference, get_tolerance
from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.engines import EngineOptions, get_engine_class, list_engine_configs
from ccformer.runtime.engines.base import EngineConfig, EngineUnavailableError
from ccformer.runtime.plan.graph import Plan
from ccformer.training.evaluation.metrics import bootstrap_auc_difference, compute_auc

MAX_AUC_LOSS = 0.001
_MIN_CLASS_SIZE = 100
_INT8_TOLERANCE_FRACTION = 0.75
"""A sample understates the largest error, and int8's is near the tolerance."""
_SPOT_CHECK_REQUESTS = 32

FUSED_INT8 = EngineConfig("fused", "int8", "cpu")


class HeldOutSample(NamedTuple):
    """A sample of real rows, held out from training where the run has any."""

    requests: Sequence[EncodedRequest]
    labels: Array
    """[all candidates of all requests, tasks]"""
    trained_scores: Array
    """The probabilities of the model as trained, before its table was quantized."""
    reference_scores: Array
    """PyTorch's, on the table that is served."""

    @classmethod
    def from_unlabeled_requests(
        cls, model: RankingModel, table: Int8Table, requests: Sequence[EncodedRequest]
    ) -> Self:
        scores = np.concatenate([compute_torch_scores(model, table, x) for x in requests])
        return cls(requests, np.zeros_like(scores), scores, scores)

    def compute_auc_loss(self, scores: Array) -> tuple[float | None, bool]:
        """Return the largest loss of any task, and whether any loss fails the check.

        Among near-equal scores, rounding alone moves a sample's AUC both ways by more than
        MAX_AUC_LOSS. So a loss fails only if its confidence interval is also above 0.
        """
        losses, failed = [], False
        for labels, trained, served in zip(
            self.labels.T > 0, self.trained_scores.T, scores.T, strict=True
        ):
            if min(labels.sum(), (~labels).sum()) >= _MIN_CLASS_SIZE:
                before, after = compute_auc(labels, trained), compute_auc(labels, served)
                losses.append((before or 0) - (after or 0))
                if losses[-1] > MAX_AUC_LOSS:
                    groups = np.arange(len(labels))
                    failed |= bootstrap_auc_difference(labels, trained, served, groups)[1] > 0
        return max(losses, default=None), failed


class ParityChecker(NamedTuple):
    synthetic: Reference
    real: Reference | None
    sample: HeldOutSample | None

    def check_engines(
        self, version: Version, earlier_results: Mapping[str, ParityResult]
    ) -> dict[str, ParityResult]:
        """Check every engine that runs on this machine. Raise UserError if fp32 fails."""
        results = dict(earlier_results)
        has_checked_fp32 = False
        for config in self._list_configs():
            is_fp32 = config.precision == "fp32"
            try:
                result = self.check_engine(version, config, is_fp32 and has_checked_fp32)
            except EngineUnavailableError:
                continue
            if config == FUSED_INT8 and not result.passed:
                _restrict_int8_to_history(version.directory)
                result = self.check_engine(version, config)
            if is_fp32 and not result.passed:
                raise UserError(f"export failed its parity check on {config}: {result}")
            has_checked_fp32 |= is_fp32
            if result.is_verified or not result.passed or str(config) not in results:
                results[str(config)] = result
        return results

    def _list_configs(self) -> list[EngineConfig]:
        """Skip what only tests use on a CPU, and int8 if there are no real rows to check it on."""
        configs = [
            config
            for config in list_engine_configs(EngineOptions())
            if config.precision != "fp16" and config.engine != "batched"
        ]
        if torch.cuda.is_available():
            configs += list_engine_configs(EngineOptions(device="cuda"))
        return [config for config in configs if self.real or config.precision != "int8"]

    def check_engine(
        self, version: Version, config: EngineConfig, is_spot_check: bool = False
    ) -> ParityResult:
        """A spot check runs few real requests, for an engine as precise as one already checked."""
        engine = get_engine_class(config)(version, config)
        result = ParityResult(error=self.synthetic.measure_error(engine.score_request))
        loses_auc = False
        if self.real and self.sample:
            requests = self.real.requests[: _SPOT_CHECK_REQUESTS if is_spot_check else None]
            scores = np.concatenate([*map(engine.score_request, requests)])
            result.error = max(result.error, self.real.compute_max_error(scores))
            result.real_row_count = len(scores)
            if not is_spot_check:
                result.auc_loss, loses_auc = self.sample.compute_auc_loss(scores)
        fraction = _INT8_TOLERANCE_FRACTION if config.precision == "int8" else 1
        result.passed = result.error <= fraction * get_tolerance(config.precision) and not loses_auc
        return result


def select_inherited_results(earlier: Manifest) -> dict[str, ParityResult]:
    """Return the results that also apply to a new version of the same weights.

    A pass of fused int8 does not, because the earlier plan may have had fewer int8 layers.
    """
    results = {} if earlier.refused_precisions else earlier.parity
    return {name: x for name, x in results.items() if name != str(FUSED_INT8) or not x.passed}


def _restrict_int8_to_history(directory: Path) -> None:
    """Attention averages the history's rounding errors, while scoring's reach the logits."""
    plan = Plan.load(directory)
    forbid_int8(plan, set(plan.graph.scoring).__contains__).save(directory)
