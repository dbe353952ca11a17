"""Layers swapped at export for forms that engines run faster. Weights and results are the same."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccformer.model.base import RankingModel
from ccformer.model.cross_field import CandidateUpdate, CrossFieldAttention
from ccformer.model.layers import SwiGLU
from ccformer.model.sequence import Compression, SubspaceMixing


def _apply_gate(minus_gate: Tensor, minus_value: Tensor) -> Tensor:
    """SiLU(gate) * value. OpenVINO's own SiLU is slower, and would replace exp(-x)."""
    return minus_gate * minus_value / (1 + minus_gate.exp())


class ExpandedSwiGLU(nn.Module):
    def __init__(self, swiglu: SwiGLU) -> None:
        super().__init__()
        self.minus_gate, self.minus_value = (
            nn.Parameter(-layer.weight.T) for layer in (swiglu.gate, swiglu.value)
        )
        self.out = swiglu.out

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.out(_apply_gate(x @ self.minus_gate, x @ self.minus_value))
        return out


class SplitMixing(nn.Module):
    """Reaches the subspaces by a split and a join, which copy far faster than two transposes."""

    def __init__(self, mixing: SubspaceMixing) -> None:
        super().__init__()
        self.m, self.n, self.subspaces = mixing.m, mixing.n, mixing.subspaces
        self.minus_gate, self.minus_value, self.w_out = map(
            nn.Parameter, (-mixing.w_gate, -mixing.w_value, mixing.w_out)
        )

    def forward(self, s_BLD: Tensor, mask_BL: Tensor) -> Tensor:
        x = torch.cat(s_BLD.split(self.n, -1)).reshape(self.subspaces, -1, self.m * self.n)
        z = _apply_gate(x @ self.minus_gate, x @ self.minus_value) @ self.w_out
        return torch.cat(z.reshape(self.subspaces, -1, self.n).split(1), -1)


class ProductCompression(nn.Module):
    """The convolution as one product over rows of k tokens, which needs no transposes."""

    def __init__(self, compression: Compression) -> None:
        super().__init__()
        conv = compression.conv
        self.own, self.shared = (
            n * conv.in_channels for n in (conv.stride[0], compression.overlap)
        )
        self.weight = nn.Parameter(conv.weight.detach().transpose(1, 2).flatten(1).clone())

    def forward(self, s_BLD: Tensor, before_BLD: Tensor) -> Tensor:
        own = s_BLD.reshape(1, -1, self.own)
        before = torch.cat([before_BLD.reshape(1, 1, self.shared), own[:, :-1, -self.shared :]], 1)
        return functional.linear(torch.cat([before, own], -1), self.weight)


class FoldedUpdate(nn.Module):
    """Applies Wtu and Wto to the few user tokens, once for each head, and not to every candidate.

    Candidates lie along the last axis, so that the short softmax runs on many at once.
    """

    def __init__(self, update: CandidateUpdate) -> None:
        super().__init__()
        attention, self.w_uk, self.w_uv = update.attention, update.w_uk, update.w_uv
        self.heads, self.tokens = attention.heads, update.user_tokens
        self.w_tu = nn.Parameter(update.w_tu.weight * attention.head_width**-0.5)
        self.from_s, self.from_u = (nn.Parameter(w.clone()) for w in update.w_to.weight.chunk(2, 1))
        channels_HD = torch.eye(self.heads).repeat_interleave(attention.head_width, 1)
        self.own_channels = nn.Parameter(channels_HD[:, None])

    def forward(self, t_from_s: Tensor, t_normed: Tensor, u_normed: Tensor) -> Tensor:
        stacked, by_head = (1, self.heads * self.tokens, -1), (self.heads, self.tokens, -1)
        k, v = ((w(u_normed) * self.own_channels).reshape(stacked) for w in (self.w_uk, self.w_uv))
        logits = k @ self.w_tu @ t_normed.transpose(1, 2)
        weights = logits.reshape(by_head).softmax(1).reshape(stacked)
        read: Tensor = weights.transpose(1, 2) @ functional.linear(v, self.from_u)
        return functional.linear(t_from_s, self.from_s) + read


@torch.no_grad()
def rewrite_model(model: RankingModel) -> RankingModel:
    """A copy of the model for one request at a time, on the CPU."""
    model = copy.deepcopy(model).cpu().eval().requires_grad_(False)
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, SubspaceMixing):
                setattr(parent, name, SplitMixing(layer))
            elif isinstance(layer, Compression) and 0 < layer.overlap <= layer.conv.stride[0]:
                setattr(parent, name, ProductCompression(layer))
            elif isinstance(layer, SwiGLU):
                setattr(parent, name, ExpandedSwiGLU(layer))
            elif isinstance(layer, CandidateUpdate):
                setattr(parent, name, FoldedUpdate(layer))
            elif isinstance(layer, CrossFieldAttention) and layer.attention.scale:
                for projection in (layer.w_uq, layer.w_ts):
                    projection.weight.mul_(layer.attention.scale)
                layer.attention.scale = None
    return model.requires_grad_(False)
