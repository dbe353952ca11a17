"""OneTrans (Zhang et al., arXiv 2510.26104): one causal Transformer over [S; NS].

S, the events, is run once per request. It is ordered newest first, so that the pyramid is a prefix.
Each candidate has N tokens of its own (NS), with weights for each of the N.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccformer.model.base import Events, HistoryTensors, Query
from ccformer.model.baselines.layers import BaselineModel, TimedEventTokens, build_position_indices
from ccformer.model.config import ModelConfig
from ccformer.model.layers import (
    GAIN,
    MASKED_LOGIT,
    attention,
    build_candidate_tokens,
    build_mlp,
    build_padding_bias,
    count_later_events,
    init_scaled_identity,
    rms_norm,
    split_heads,
)


class SequenceLayer(nn.Module):
    """One layer's work on S. Only the newest `query_count` tokens are queries and outputs."""

    def __init__(self, config: ModelConfig, query_count: int) -> None:
        super().__init__()
        d, self.config, self.query_count = config.width, config, query_count
        self.w_q = nn.Linear(d, d, bias=False)
        self.ffn = nn.Sequential(nn.Linear(d, 4 * d), nn.GELU(), nn.Linear(4 * d, d))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, s: Tensor, k: Tensor, v: Tensor, mask_BL: Tensor, w_out: nn.Linear) -> Tensor:
        s, positions_L = s[:, : self.query_count], build_position_indices(mask_BL)
        newer = (positions_L < positions_L[: self.query_count, None]).type_as(mask_BL)
        bias = build_padding_bias(mask_BL) + newer * MASKED_LOGIT
        s = s + self.dropout(w_out(attention(self.config, self.w_q(rms_norm(s)), k, v, bias)))
        out: Tensor = s + self.dropout(self.ffn(rms_norm(s)))
        return out


class CandidateLayer(nn.Module):
    """One layer's work on NS: a token sees all of S, its candidate's earlier tokens and itself."""

    causal: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        d, n = self.width, self.n = config.width, config.user_tokens
        self.heads = config.heads
        self.w_qkv, self.w_1, self.w_2 = (
            nn.Parameter(torch.randn(n, inputs, outputs) / (3 * inputs) ** 0.5)
            for inputs, outputs in ((d, 3 * d), (d, 4 * d), (4 * d, d))
        )
        init_scaled_identity(*self.w_qkv.data[:, :, :d])
        self.w_out = nn.Linear(d, d, bias=False)
        self.dropout = nn.Dropout(config.dropout)
        self.register_buffer("causal", torch.full((n, n), MASKED_LOGIT).triu(1), persistent=False)

    def forward(self, x_NRD: Tensor, k: Tensor, v: Tensor, mask_BL: Tensor) -> Tensor:
        """R is all candidates of all requests."""
        batch, n, heads, size = k.shape[0], self.n, self.heads, self.width // self.heads
        qkv = (rms_norm(x_NRD) @ self.w_qkv).reshape(n, batch, -1, 3 * heads, size)
        q, own_k, own_v = qkv.permute(1, 3, 2, 0, 4).split(heads, 1)  # [B, H, C, N, size]
        q, k, v = q * size**-0.5, split_heads(k, heads, size), split_heads(v, heads, size)
        on_own = q @ own_k.transpose(3, 4) + self.causal.type_as(q)
        on_s = q.flatten(2, 3) @ k.transpose(2, 3) + build_padding_bias(mask_BL).type_as(q)
        weights = torch.cat([on_own.flatten(2, 3), on_s], -1).softmax(-1)
        from_own = weights[..., :n].reshape(batch, heads, -1, n, n) @ own_v
        from_s = (weights[..., n:] @ v).reshape(batch, heads, -1, n, size)
        read_NRD = (from_own + from_s).permute(3, 0, 2, 1, 4).reshape(n, -1, self.width)
        x_NRD = x_NRD + self.dropout(self.w_out(read_NRD))
        out: Tensor = x_NRD + self.dropout(functional.gelu(rms_norm(x_NRD) @ self.w_1) @ self.w_2)
        return out


class OneTrans(BaselineModel):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        d, n, blocks = config.width, config.user_tokens, config.blocks
        self.event_tokens = TimedEventTokens(config)
        self.from_user = nn.Linear(config.user_slots * d, 4 * d)
        self.from_context = nn.Linear(config.context_slots * d, 4 * d, bias=False)
        self.from_item = nn.Linear(d, 4 * d, bias=False)
        self.auto_split = nn.Linear(4 * d, n * d)
        self.w_k = nn.ModuleList(nn.Linear(d, d, bias=False) for _ in range(blocks))
        init_scaled_identity(*self.w_k.parameters())
        self.w_v = nn.ModuleList(nn.Linear(d, d, bias=False) for _ in range(blocks))
        self.pyramid = [-(-config.history * (blocks - block) // blocks) for block in range(blocks)]
        """The maximum number of S tokens that enter each layer."""
        self.sequence_layers = nn.ModuleList(SequenceLayer(config, x) for x in self.pyramid[1:])
        self.candidate_layers = nn.ModuleList(CandidateLayer(config) for _ in range(blocks))
        self.head = build_mlp(n * d, 2 * d, config.tasks)

    def encode_history(self, events: Events) -> HistoryTensors:
        """The keys of all layers, concatenated, and their values."""
        s, mask_BL = self.event_tokens(events), events.mask_BL
        s = s.gather(1, count_later_events(mask_BL)[..., None].expand_as(s))[:, : self.pyramid[0]]
        keys, values = [], []
        for block, candidate_layer in enumerate(self.candidate_layers):
            normed = rms_norm(s)
            k, v = self.w_k[block](normed), self.w_v[block](normed)
            keys.append(k)
            values.append(v)
            if block < len(self.sequence_layers):
                layer = self.sequence_layers[block]
                s = layer(s, k, v, mask_BL[:, : k.shape[1]], candidate_layer.w_out)
        return torch.cat(keys, 1), torch.cat(values, 1)

    def compute_logits(self, query: Query, history: HistoryTensors) -> Tensor:
        d, n = self.config.width, self.config.user_tokens
        hidden = (
            self.from_user(query.user_BFD.flatten(1))[:, None]
            + self.from_context(query.context_BCFD.flatten(2))
            + self.from_item(query.candidates_BCFD.sum(2))
        )
        x_NRD = self.auto_split(functional.gelu(hidden * GAIN)).reshape(-1, n, d).transpose(0, 1)
        x_NRD = x_NRD + build_candidate_tokens(query).reshape(-1, d)
        start = 0
        for layer, query_count in zip(self.candidate_layers, self.pyramid, strict=True):
            mask_BL = query.mask_BL[:, :query_count]
            end = start + mask_BL.shape[1]
            x_NRD = layer(x_NRD, *(x[:, start:end] for x in history), mask_BL)
            start = end
        flat = rms_norm(x_NRD).transpose(0, 1).reshape(hidden.shape[0], -1, n * d)
        logits_BCT: Tensor = self.head(flat)
        return logits_BCT
