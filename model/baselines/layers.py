"""Layers that the comparison models share."""

import math
from abc import abstractmethod

import torch
from torch import Tensor, nn

from ccformer.model.base import Events, HistoryTensors, Query, RankingModel
from ccformer.model.config import ModelConfig
from ccformer.model.counter_network import build_counter_network
from ccformer.model.layers import GAIN, EventTokens, count_later_events

_KNOTS = 12
_MAX_LOG_SECONDS = 19  # About five years.


class BaselineModel(RankingModel):
    """Gives a published architecture the counters as CCFormer has them: in the token and logits."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.counter_network = build_counter_network(config)

    @abstractmethod
    def compute_logits(self, query: Query, history: HistoryTensors) -> Tensor:
        """The published architecture."""

    def score_candidates(self, query: Query, history: HistoryTensors) -> Tensor:
        if self.counter_network is None:
            return self.compute_logits(query, history)
        token_BCD, counter_logits_BCT = self.counter_network(query.counters_BCN)
        id_BC1D, features_BCFD = query.candidates_BCFD[:, :, :1], query.candidates_BCFD[:, :, 1:]
        candidates = torch.cat([id_BC1D + token_BCD[:, :, None] / GAIN, features_BCFD], 2)
        logits_BCT = self.compute_logits(query._replace(candidates_BCFD=candidates), history)
        return logits_BCT.add(counter_logits_BCT)


def build_position_indices(mask_BL: Tensor) -> Tensor:
    """0, 1, 2, ... as integers [L]. A traced `arange` would be tied to one device."""
    return (mask_BL[0] >= 0).long().cumsum(0) - 1


class TimedEventTokens(nn.Module):
    """Event tokens, gated and shifted by their position from the end, their age and their gap.

    Each of the three has learned vectors at knots on a log scale, interpolated linearly.
    With buckets, a rounding error at an edge would move a score.
    """

    knots: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.tokens = EventTokens(config)
        self.gate, self.shift = (nn.Linear(3 * _KNOTS, config.width, bias=False) for _ in range(2))
        self.tokens.init_near_identity(gain=1)
        nn.init.zeros_(self.gate.weight)
        nn.init.normal_(self.shift.weight, std=0.02)
        self.max_log_position = math.log1p(config.history)
        self.register_buffer("knots", torch.arange(_KNOTS).float(), persistent=False)

    def forward(self, events: Events) -> Tensor:
        positions_BL = count_later_events(events.mask_BL).type_as(events.ages_BL)
        fractions = [
            torch.log1p(positions_BL) / self.max_log_position,
            *(
                (torch.log(hours_BL + 1 / 3600) + math.log(3600)) / _MAX_LOG_SECONDS
                for hours_BL in (events.ages_BL, events.gaps_BL)
            ),
        ]
        distances = (torch.stack(fractions, -1)[..., None] * (_KNOTS - 1) - self.knots).abs()
        knot_weights = torch.relu(1 - distances).flatten(2)
        tokens_BLD: Tensor = self.tokens(events) * (1 + self.gate(knot_weights)) + self.shift(
            knot_weights
        )
        return tokens_BLD * GAIN


class InterestHead(nn.Module):
    """MLP([user, context, c, interests, c * interests]), of DIN's sizes. The user is read once."""

    def __init__(self, config: ModelConfig, interests: int = 1) -> None:
        super().__init__()
        d = config.width
        self.from_user = nn.Linear(config.user_slots * d, 200)
        self.from_context = nn.Linear(config.context_slots * d, 200, bias=False)
        self.from_candidate = nn.Linear((1 + 2 * interests) * d, 200, bias=False)
        self.rest = nn.Sequential(
            nn.SiLU(),
            nn.Dropout(config.dropout),
            nn.Linear(200, 80),
            nn.SiLU(),
            nn.Linear(80, config.tasks),
        )

    def forward(self, query: Query, *interests: Tensor) -> Tensor:
        """An interest is [B, C, D], or [B, 1, D] where it does not depend on the candidate."""
        c = query.candidates_BCFD.sum(2)
        tensors = [c, *(x.expand_as(c) for x in interests), *(x * c for x in interests)]
        logits_BCT: Tensor = self.rest(
            self.from_user(query.user_BFD.flatten(1))[:, None]
            + self.from_context(query.context_BCFD.flatten(2))
            + self.from_candidate(torch.cat(tensors, -1))
        )
        return logits_BCT
