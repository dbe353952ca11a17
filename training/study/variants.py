"""The variants of each study. The first is the reference that the others are compared with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ccformer.common.errors import UserError
from ccformer.model.registry import MODELS
from ccformer.training.config import TrainingConfig

LIGHTGBM = "lightgbm"
PAPER_BASELINES = ("hstu", "onetrans", "stca", "din", "deepfm", "sasrec", "mimn")


class Variant(NamedTuple):
    name: str
    model: str
    overrides: dict[str, Any]
    swept_setting: str | None = None
    """The x axis of its plot."""


_REFERENCE = Variant("ccformer", "ccformer", {})


def list_comparison_variants(models: Sequence[str]) -> list[Variant]:
    for model in models:
        if model not in (choices := [*MODELS, LIGHTGBM]):
            raise UserError(f"--models: {model!r} is not one of {', '.join(choices)}")
    models = models or ("ccformer", *PAPER_BASELINES, "dlrm", LIGHTGBM)
    return [Variant(model, model, {}) for model in dict.fromkeys(models)]


def list_ablation_variants() -> list[Variant]:
    """The paper's four ablations, each of our two additions removed, and both."""
    ablations: dict[str, dict[str, Any]] = {
        "without temporal-positional encoding": {"temporal_encoding": False},
        "without token mixing": {"mixing": "none"},
        "self-attention in place of mixing": {"mixing": "attention"},
        "without compression": {"compression": False},
        "without recency bias": {"recency_bias": False},
        "without live counters": {"live_counters": False},
        "the paper's model": {"paper_exact": True},
    }
    return [_REFERENCE, *(Variant(name, "ccformer", x) for name, x in ablations.items())]


def list_scaling_variants(
    config: TrainingConfig, lengths: Sequence[int], widths: Sequence[int]
) -> list[Variant]:
    model_config = config.build_model_config()
    lengths = lengths or [model_config.history // divisor for divisor in (4, 2, 1)]
    widths = widths or [model_config.width // 2, model_config.width, model_config.width * 2]
    variants = [_REFERENCE]
    for model in ("ccformer", "hstu", "onetrans", "stca"):
        variants += _sweep_setting(model, "history", lengths)
    return variants + _sweep_setting("ccformer", "width", widths)


def list_sensitivity_variants(config: TrainingConfig) -> list[Variant]:
    """The paper's k, m and n, at the values that the width and stride allow."""
    model_config = config.build_model_config()
    kernels = [k for k in (2, 3, 5, 7) if k >= model_config.stride]
    group_channels = [n for n in (8, 16, 32) if model_config.width % n == 0]
    return [
        _REFERENCE,
        *_sweep_setting("ccformer", "kernel", kernels),
        *_sweep_setting("ccformer", "group_events", [4, 8, 16]),
        *_sweep_setting("ccformer", "group_channels", group_channels),
    ]


def _sweep_setting(model: str, name: str, values: Sequence[int]) -> list[Variant]:
    return [Variant(f"{model} {name}={x}", model, {name: x}, name) for x in sorted(set(values))]
