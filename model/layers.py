"""Layers that several models share."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import wrap_torch_function

from ccformer.model.base import Events, Query
from ccformer.model.config import ModelConfig
from ccformer.runtime.plan.operators import RMS_EPSILON

_COMMON_ACTION_RATE, _MAX_RARE_ACTION_SCALE = 0.15, 3
_IDENTITY_SCALE = 1.3
"""At width 64. Wider models use a smaller scale, to keep attention logits equally large."""

GAIN = 5.0
"""Table rows are small. Without a gain, the first residual updates would dominate the item."""

MASKED_LOGIT = -1e4
"""Added to a padded position's attention logit. Finite in fp16, with an exponential of 0."""


Function = TypeVar("Function", bound=Callable[..., Tensor])


def primitive(function: Function) -> Function:
    """Let export lower `function` as one operator, in place of tracing through it."""

    def list_tensors(first: Any, *rest: Any) -> Sequence[Any]:
        return first if isinstance(first, list) else [first]

    return cast(Function, wrap_torch_function(list_tensors)(function))


@primitive
def rms_norm(x: Tensor) -> Tensor:
    """RMSNorm without a gain: a learned projection always follows and absorbs it."""
    if x.requires_grad:
        return cast(Tensor, _TrainingRmsNorm.apply(x))  # type: ignore[no-untyped-call]
    return x * (1 / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + RMS_EPSILON))


class _TrainingRmsNorm(torch.autograd.Function):
    """RMSNorm with an explicit gradient: autograd's takes several more passes over x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        length = length.to(torch.promote_types(x.dtype, torch.float32))
        scale = (length.square() / x.shape[-1] + RMS_EPSILON).rsqrt().to(x.dtype)
        normed: Tensor = x * scale
        ctx.save_for_backward(normed, scale)
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        normed, scale = ctx.saved_tensors
        projection = (grad * normed).mean(-1, keepdim=True)
        return torch.addcmul(grad, normed, projection, value=-1).mul_(scale)


def split_heads(x_BLD: Tensor, heads: int, head_width: int) -> Tensor:
    return x_BLD.reshape(x_BLD.shape[0], -1, heads, head_width).transpose(1, 2)


def merge_heads(x_BHLD: Tensor, width: int) -> Tensor:
    return x_BHLD.transpose(1, 2).reshape(x_BHLD.shape[0], -1, width)


@primitive
def concatenate_columns(parts_BCD: list[Tensor]) -> Tensor:
    """Concatenate on the last axis. A part with one row is repeated for each row of the last."""
    rows = parts_BCD[-1].shape[1]
    return torch.cat([part.expand(-1, rows, -1) for part in parts_BCD], -1)


@primitive
def masked_mean(x_BLD: Tensor, mask_BL: Tensor) -> Tensor:
    """[B, 1, D]"""
    return (mask_BL / mask_BL.sum(1, keepdim=True))[:, None] @ x_BLD


def build_mlp(*widths: int) -> nn.Sequential:
    """Linear layers with ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def count_later_events(mask_BL: Tensor) -> Tensor:
    """Return how many events follow each position, as integers: bf16 cannot count past 256."""
    is_valid_BL = mask_BL.int()
    return is_valid_BL.sum(1, keepdim=True) - is_valid_BL.cumsum(1)


@primitive
def build_padding_bias(mask_BL: Tensor) -> Tensor:
    """[B, 1, 1, L], to add to attention logits."""
    return ((1 - mask_BL) * MASKED_LOGIT)[:, None, None]


def build_candidate_tokens(query: Query) -> Tensor:
    return (query.candidates_BCFD.sum(2) + query.context_BCFD.sum(2)) * GAIN


def init_scaled_identity(*projections: Tensor) -> None:
    """Initialize query and key matrices so that a candidate attends to similar events.

    From random matrices, a model must learn the similarity and its use jointly, which does not
    converge on a log of a few hundred thousand events.
    """
    for weight in projections:
        nn.init.eye_(weight.data).mul_(_IDENTITY_SCALE * (64 / max(64, weight.shape[1])) ** 0.25)


def attention(config: ModelConfig, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Fused multi-head softmax attention. Without a bias it is causal."""
    if torch.is_autocast_enabled("cpu"):  # There the fused call trains twice as fast in fp32.
        with torch.autocast("cpu", enabled=False):
            return attention(config, q.float(), k.float(), v.float(), bias)
    q, k, v = (split_heads(x, config.heads, config.width // config.heads) for x in (q, k, v))
    output = functional.scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None)
    return merge_heads(output, config.width)


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.value = nn.Linear(width, hidden, bias=False)
        self.out = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.out(functional.silu(self.gate(x)) * self.value(x))
        return out


class EventTokens(nn.Module):
    """An event's token: its item, scaled by a gate per action, plus a vector per action."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(config.actions, config.width)
        self.shift = nn.Linear(config.actions, config.width)
        nn.init.normal_(self.gate.weight, std=0.5)
        nn.init.ones_(self.gate.bias)
        nn.init.normal_(self.shift.weight, std=0.05)
        nn.init.normal_(self.shift.bias, std=0.05)

    def init_near_identity(self, gain: float) -> None:
        """Initialize the token to about `gain` times the item embedding."""
        nn.init.constant_(self.gate.bias, gain)
        nn.init.normal_(self.gate.weight, std=0.2 * gain)
        nn.init.normal_(self.shift.weight, std=0.1 * gain)
        nn.init.zeros_(self.shift.bias)

    def scale_rare_action_weights(self, rates_A: Tensor) -> None:
        """Scale up the vectors of rare actions, which receive few gradient updates."""
        self.shift.weight.data *= (
            (_COMMON_ACTION_RATE / rates_A).sqrt().clamp(1, _MAX_RARE_ACTION_SCALE)
        )

    def forward(self, events: Events) -> Tensor:
        gate, shift = self.gate(events.actions_BLA), self.shift(events.actions_BLA)
        tokens_BLD: Tensor = events.items_BLD.type_as(gate) * gate + shift
        return tokens_BLD
