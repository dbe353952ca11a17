"""CCFormer (Wang et al., arXiv 2607.28070): user tokens U, a sequence S and candidates T.

S never reads U or T, so its side of every block runs first, once, as `encode_history`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccformer.model.base import Events, HistoryTensors, Query, RankingModel
from ccformer.model.config import ModelConfig
from ccformer.model.counter_network import build_counter_network
from ccformer.model.cross_field import CrossFieldAttention
from ccformer.model.layers import (
    GAIN,
    EventTokens,
    build_candidate_tokens,
    init_scaled_identity,
    masked_mean,
    rms_norm,
)
from ccformer.model.sequence import (
    Compression,
    SelfAttentionMixing,
    SubspaceMixing,
    TemporalPositionalEncoding,
)

_MIXINGS = {"subspace": SubspaceMixing, "attention": SelfAttentionMixing}


class SequenceBlock(nn.Module):
    """One block's work on S, before compression."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.temporal = TemporalPositionalEncoding(config) if config.temporal_encoding else None
        self.mixing = _MIXINGS[config.mixing](config) if config.mixing != "none" else None

    def forward(self, s: Tensor, s_normed: Tensor, gaps_BL: Tensor, mask_BL: Tensor) -> Tensor:
        """Padded positions come in as zeros and leave as zeros."""
        if self.temporal is not None:
            s = (s + self.temporal(s_normed, gaps_BL)) * mask_BL[..., None]
            s_normed = rms_norm(s)
        if self.mixing is not None:
            s = (s + self.mixing(s_normed, mask_BL)) * mask_BL[..., None]
        return s


class TaskHeads(nn.Module):
    """One two-layer head per task, over a candidate's token and the request's pooled tokens."""

    own_units: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        tasks, d = config.tasks, config.width
        self.from_candidate = nn.Linear(d, tasks * d, bias=False)
        self.from_request = nn.Linear(2 * d, tasks * d)
        self.w_out = nn.Parameter(torch.randn(tasks, d) / d)
        self.bias = nn.Parameter(torch.zeros(tasks))
        self.register_buffer("own_units", torch.eye(tasks)[:, :, None], persistent=False)

    def forward(self, t_BCD: Tensor, request_B1D: Tensor) -> Tensor:
        hidden = functional.silu(self.from_candidate(t_BCD) + self.from_request(request_B1D))
        return functional.linear(hidden, (self.own_units * self.w_out).flatten(1), self.bias)


class CCFormer(RankingModel):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        d, blocks = config.width, range(config.blocks)
        self.stride = config.stride if config.compression else 1
        self.event_tokens = EventTokens(config)
        self.user_tokens = nn.Linear(d, config.user_tokens * d)
        self.w_sk = nn.ModuleList(nn.Linear(d, d, bias=False) for _ in blocks)
        self.w_sv = nn.ModuleList(nn.Linear(d, d, bias=False) for _ in blocks)
        self.cross_fields = nn.ModuleList(CrossFieldAttention(config) for _ in blocks)
        # Nothing attends to what the last block would make of S, so it is left out.
        self.sequence_blocks = nn.ModuleList(SequenceBlock(config) for _ in blocks[1:])
        self.compressions = nn.ModuleList(
            Compression(config) for _ in blocks[1:] if config.compression
        )
        self.heads = TaskHeads(config)
        self.counter_network = build_counter_network(config)
        self.event_tokens.init_near_identity(GAIN)
        init_scaled_identity(*self.w_sk.parameters())

    @property
    def alignment(self) -> int:
        """The history positions that one group of the deepest grouping block covers."""
        m, stride = self.config.group_events, self.stride
        group_length = m if m % stride == 0 else m * stride
        return int(group_length * stride ** max(0, self.config.blocks - 2))

    @property
    def extendable(self) -> bool:
        """Whether a chunk of a history depends on earlier ones only through the carry."""
        overlap = self.config.kernel - self.config.stride
        local = self.config.mixing != "attention"
        return local and len(self.compressions) > 0 and 0 < overlap <= self.config.group_events

    def encode_history(self, events: Events) -> HistoryTensors:
        overlap = self.config.kernel - self.config.stride
        zeros = events.items_BLD.new_zeros(events.items_BLD.shape[0], overlap, self.config.width)
        return self.encode_chunk(events, [zeros] * len(self.compressions))[0]

    def encode_chunk(
        self, events: Events, carry: Sequence[Tensor]
    ) -> tuple[HistoryTensors, list[Tensor]]:
        """Each block's Ks and Vs for an aligned part of a history, and its S before compression.

        `carry` holds, for each compression, the last k - s tokens of S before this chunk.
        """
        s = self.event_tokens(events)
        gaps_BL, mask_BL = events.gaps_BL, events.mask_BL.type_as(s)
        s = s * mask_BL[..., None]
        history, uncompressed = [], []
        for block in range(self.config.blocks):
            s_normed = rms_norm(s)
            history += [self.w_sk[block](s_normed), self.w_sv[block](s_normed)]
            if block < len(self.sequence_blocks):
                s = self.sequence_blocks[block](s, s_normed, gaps_BL, mask_BL)
            if block < len(self.compressions):
                uncompressed.append(s)
                # A merged token carries its newest time, so its gap is the sum of its parts'.
                gaps_BL, mask_BL = (
                    self._group_by_stride(gaps_BL).sum(-1),
                    self._group_by_stride(mask_BL)[..., 0],
                )
                s = self.compressions[block](s, carry[block]) * mask_BL[..., None]
        return tuple(history), uncompressed

    def score_candidates(self, query: Query, history: HistoryTensors) -> Tensor:
        config, ages_BL, mask_BL = self.config, query.ages_BL, query.mask_BL
        u = self.user_tokens(query.user_BFD.sum(1)).reshape(-1, config.user_tokens, config.width)
        t = build_candidate_tokens(query)
        if self.counter_network is not None:
            counter_token_BCD, counter_logits_BCT = self.counter_network(query.counters_BCN)
            t = t + counter_token_BCD
        for block, cross_field in enumerate(self.cross_fields):
            if block:
                ages_BL, mask_BL = (
                    self._group_by_stride(ages_BL)[..., -1],
                    self._group_by_stride(mask_BL)[..., 0],
                )
            u, t = cross_field(u, t, history[2 * block], history[2 * block + 1], ages_BL, mask_BL)

        # The last block's Vs is a linear map of the normalized S, so it is used to pool S.
        pooled = [rms_norm(u).mean(1, keepdim=True), masked_mean(history[-1], mask_BL)]
        logits_BCT: Tensor = self.heads(rms_norm(t), torch.cat(pooled, -1))
        if self.counter_network is not None:
            logits_BCT = logits_BCT + counter_logits_BCT
        return logits_BCT

    def _group_by_stride(self, x_BL: Tensor) -> Tensor:
        """Group the positions that compression merges into one token, on a new last axis."""
        return x_BL.reshape(x_BL.shape[0], -1, self.stride)
