"""The pointwise DLRM (Naumov et al., arXiv 1906.00091): each candidate is a row of its own."""

import math

import torch
from torch import Tensor, nn

from ccformer.model.base import Events, HistoryTensors, Query, RankingModel
from ccformer.model.config import ModelConfig
from ccformer.model.counter_network import build_counter_network
from ccformer.model.layers import EventTokens, build_mlp, concatenate_columns, masked_mean

COMPUTE_RATIO = 20
"""The CCFormer paper compares with a DLRM of a twentieth of its compute per sample."""
_GAIN = 2.0
"""Table rows are small, and their dot products would start too near 0 to be learned from."""


class DotInteraction(nn.Module):
    """The dot products of all pairs of fields, for each candidate."""

    pairs: Tensor

    def __init__(self, field_count: int) -> None:
        super().__init__()
        first, second = torch.triu_indices(field_count, field_count, offset=1)
        self.register_buffer("pairs", first * field_count + second, persistent=False)

    def forward(
        self, history: HistoryTensors, user_BFD: Tensor, context_BCFD: Tensor, items_BCFD: Tensor
    ) -> Tensor:
        batch, count = items_BCFD.shape[:2]
        shared_B1FD = torch.cat([*history, user_BFD], 1)[:, None]
        repeated = (x.expand(batch, count, -1, -1) for x in (shared_B1FD, context_BCFD))
        fields_BCFD = torch.cat([*repeated, items_BCFD], 2)
        return (fields_BCFD @ fields_BCFD.transpose(2, 3)).flatten(2).index_select(2, self.pairs)


class DLRM(RankingModel):
    """Dot products of all pairs of fields, then a top MLP. The history is one pooled field."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        d = config.width
        field_count = 2 + config.user_slots + config.context_slots + config.item_slots
        self.interaction = DotInteraction(field_count)
        self.event_tokens = EventTokens(config)
        self.bottom = build_mlp(config.actions + 1, d, d)
        self.counter_network = build_counter_network(config)
        inputs = (4 if config.counter_count else 3) * d + len(self.interaction.pairs)
        self.top = build_mlp(inputs, *self.get_top_widths(inputs), config.tasks)

    def get_top_widths(self, inputs: int) -> list[int]:
        """Layers of w, w, w and w / 2 that spend the compute budget."""
        budget = _count_ccformer_multiply_adds(self.config) / COMPUTE_RATIO
        w = (math.sqrt(inputs**2 + 10 * budget) - inputs) / 5
        w = max(32, round(w / 32) * 32)
        return [w, w, w, w // 2]

    def encode_history(self, events: Events) -> HistoryTensors:
        """The dense features (the history's length and action rates), and the pooled events."""
        length_B11 = torch.log1p(events.mask_BL.sum(1))[:, None, None]
        dense = torch.cat([length_B11, masked_mean(events.actions_BLA, events.mask_BL)], -1)
        return self.bottom(dense), masked_mean(self.event_tokens(events), events.mask_BL)

    def score_candidates(self, query: Query, history: HistoryTensors) -> Tensor:
        user_BFD, candidates, scaled_context = (x * _GAIN for x in query[:3])
        dots = self.interaction(history, user_BFD, scaled_context, candidates)
        top_inputs = [*history, candidates.sum(2), dots]
        if self.counter_network is not None:
            counter_token_BCD, counter_logits_BCT = self.counter_network(query.counters_BCN)
            top_inputs.append(counter_token_BCD)
        logits_BCT: Tensor = self.top(concatenate_columns(top_inputs))
        if self.counter_network is not None:
            logits_BCT = logits_BCT + counter_logits_BCT
        return logits_BCT


class KaggleDLRM(DLRM):
    """The DLRM with the top MLP of its authors' Criteo Kaggle model."""

    def get_top_widths(self, inputs: int) -> list[int]:
        return [512, 256]


def _count_ccformer_multiply_adds(config: ModelConfig) -> float:
    """CCFormer's matrix products for a full history and one candidate."""
    d, queries = config.width, config.user_tokens + 1
    tokens = [config.history / config.stride**block for block in range(config.blocks)]
    mixing = (3 * config.group_channels + 1) * config.group_events * d
    compression = config.kernel * d * d / config.stride
    sequence = 2 * d * d * sum(tokens) + (mixing + compression) * sum(tokens[:-1])
    return sequence + queries * (10 * d * d * config.blocks + 2 * d * sum(tokens))
