"""STCA (Guan et al., arXiv 2511.06077): stacked cross-attention from a candidate to the history."""

import torch
from torch import Tensor, nn

from ccformer.model.base import Events, HistoryTensors, Query
from ccformer.model.baselines.layers import BaselineModel, InterestHead, TimedEventTokens
from ccformer.model.config import ModelConfig
from ccformer.model.layers import (
    SwiGLU,
    attention,
    build_candidate_tokens,
    build_padding_bias,
    init_scaled_identity,
)


class STCA(BaselineModel):
    """Every layer reads the raw events: the history never attends to itself.

    The paper reorders the attention to avoid computing keys and values. The result is the same,
    and above d / (h - 1) candidates it is cheaper to compute them once, as here.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        d, layers = config.width, range(config.blocks)
        self.event_tokens = TimedEventTokens(config)
        self.f = nn.ModuleList(nn.Sequential(SwiGLU(d, 4 * d), nn.LayerNorm(d)) for _ in layers)
        self.w_q, self.w_k, self.w_v, self.w_o = (
            nn.ModuleList(nn.Linear(d, d, bias=False) for _ in layers) for _ in range(4)
        )
        self.w_c = nn.ModuleList(nn.Linear((layer + 2) * d, d, bias=False) for layer in layers)
        init_scaled_identity(
            *(w[:, :d] for x in (self.w_q, self.w_k, self.w_c) for w in x.parameters())
        )
        self.f_z = SwiGLU(d, 4 * d)
        self.dropout = nn.Dropout(config.dropout)
        self.head = InterestHead(config)

    def encode_history(self, events: Events) -> HistoryTensors:
        x, history = self.event_tokens(events), []
        for f, w_k, w_v in zip(self.f, self.w_k, self.w_v, strict=True):
            x_i = f(x)
            history += [w_k(x_i), w_v(x_i)]
        return tuple(history)

    def compute_logits(self, query: Query, history: HistoryTensors) -> Tensor:
        fused = build_candidate_tokens(query)
        read, bias = [fused], build_padding_bias(query.mask_BL)
        for i, (k, v) in enumerate(zip(history[::2], history[1::2], strict=True)):
            q = self.w_q[i](self.f[i](fused))
            read.append(self.dropout(self.w_o[i](attention(self.config, q, k, v, bias))))
            fused = self.w_c[i](torch.cat(read, -1))
        logits_BCT: Tensor = self.head(query, fused + self.f_z(fused))
        return logits_BCT
