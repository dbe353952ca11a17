"""HSTU (Zhai et al., arXiv 2402.17152), with M-FALCON's shared keys and values."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccformer.model.base import Events, HistoryTensors, Query
from ccformer.model.baselines.layers import BaselineModel, TimedEventTokens, build_position_indices
from ccformer.model.config import ModelConfig
from ccformer.model.layers import (
    build_candidate_tokens,
    build_mlp,
    count_later_events,
    init_scaled_identity,
    merge_heads,
    split_heads,
)

_BANDS = 4
"""Queries go in bands, so that most of the half that the causal mask hides is never computed."""


class HSTULayer(nn.Module):
    """X + (U * LN(A V)) W2, where A = mask * SiLU(Q K^T + p[i - j]) / N."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        d = self.width = config.width
        self.heads, self.max_length = config.heads, config.history
        self.norm = nn.LayerNorm(d, eps=1e-6, elementwise_affine=False)
        self.w_uq, self.w_kv = nn.Linear(d, 2 * d, bias=False), nn.Linear(d, 2 * d, bias=False)
        init_scaled_identity(self.w_uq.weight.data[d:], self.w_kv.weight.data[:d])
        self.p = nn.Parameter(torch.randn(config.history + 1) * 0.02)
        self.w_out = nn.Linear(d, d)
        self.dropout = nn.Dropout(config.dropout)

    def project(self, weights: nn.Linear, normed: Tensor) -> tuple[Tensor, Tensor]:
        both = functional.silu(weights(normed))
        return both[..., : self.width], both[..., self.width :]

    def encode_history(
        self, x: Tensor, normed: Tensor, k: Tensor, v: Tensor, positions_L: Tensor
    ) -> Tensor:
        """Padding comes last, so the causal mask hides it too."""
        u, q = self.project(self.w_uq, normed)
        q, k, v = map(self._split_heads, (q, k, v))
        bands, size = [], x.shape[1] // _BANDS
        for band in range(_BANDS):
            start, end = band * size, (band + 1) * size
            distances = positions_L[start:end, None] - positions_L[:end]
            visible = (distances >= 0).type_as(q)
            logits = q[:, :, start:end] @ k[:, :, :end].transpose(2, 3)
            # SiLU(0) = 0, so one pass adds the bias and applies the mask.
            logits = torch.addcmul(
                self._get_position_bias(distances).type_as(q) * visible, logits, visible
            )
            bands.append(functional.silu(logits) @ v[:, :, :end])
        return self._project_output(x, u, torch.cat(bands, 2))

    def encode_candidates(self, x: Tensor, k: Tensor, v: Tensor, distances_BL: Tensor) -> Tensor:
        """Each sees the history, whose padded values are 0, and itself."""
        normed = self.norm(x)
        u, q = self.project(self.w_uq, normed)
        q, k, v, own_k, own_v = map(self._split_heads, (q, k, v, *self.project(self.w_kv, normed)))
        logits = (
            q @ k.transpose(2, 3) + self._get_position_bias(distances_BL).type_as(q)[:, None, None]
        )
        own_logits = (q * own_k).sum(-1, keepdim=True) + self.p[0]
        return self._project_output(
            x, u, functional.silu(logits) @ v + functional.silu(own_logits) * own_v
        )

    def _split_heads(self, x: Tensor) -> Tensor:
        return split_heads(x, self.heads, self.width // self.heads)

    def _get_position_bias(self, distances: Tensor) -> Tensor:
        flat = distances.clamp(0, self.max_length).flatten()
        return self.p.index_select(0, flat).reshape(distances.shape)

    def _project_output(self, x: Tensor, u: Tensor, z_BHLD: Tensor) -> Tensor:
        z = self.norm(merge_heads(z_BHLD, self.width) / self.max_length)
        out: Tensor = x + self.w_out(self.dropout(u * z))
        return out


class HSTU(BaselineModel):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        d = config.width
        self.event_tokens = TimedEventTokens(config)
        self.user = nn.Linear(config.user_slots * d, d)
        self.layers = nn.ModuleList(HSTULayer(config) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(d)
        self.item = nn.Sequential(build_mlp(d, d, d), nn.LayerNorm(d))
        self.head = build_mlp(2 * d, 512, config.tasks)

    def encode_history(self, events: Events) -> HistoryTensors:
        x, positions_L = self.event_tokens(events), build_position_indices(events.mask_BL)
        history = []
        for layer in self.layers:
            assert isinstance(layer, HSTULayer)
            normed = layer.norm(x)
            k, v = layer.project(layer.w_kv, normed)
            history += [k.contiguous(), v * events.mask_BL[..., None].type_as(v)]
            if layer is not self.layers[-1]:  # Nothing reads the history after the last layer.
                x = layer.encode_history(x, normed, k, v, positions_L)
        return tuple(history)

    def compute_logits(self, query: Query, history: HistoryTensors) -> Tensor:
        c = build_candidate_tokens(query)
        x = c + self.user(query.user_BFD.flatten(1))[:, None]
        distances_BL = count_later_events(query.mask_BL) + 1
        for layer, k, v in zip(self.layers, history[::2], history[1::2], strict=True):
            assert isinstance(layer, HSTULayer)
            x = layer.encode_candidates(x, k, v, distances_BL)
        y = self.norm(x)
        logits_BCT: Tensor = self.head(torch.cat([y, y * self.item(c)], -1))
        return logits_BCT
