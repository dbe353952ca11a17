"""The inputs and outputs of every ranking model.

Models see embeddings, never ids: the table is external, so that it can stay INT8 and on disk.
Tensor names end in their dimensions:
  B requests    L history positions   C candidates   D width         F feature columns
  A actions     T tasks               H heads        U user tokens   N counters
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from ccformer.model.config import ModelConfig

HistoryTensors = tuple[Tensor, ...]
"""A model's encoding of a history, against which any number of candidates can be scored."""


class Events(NamedTuple):
    """Position 0 is a start token. The events follow, oldest first, and then zero padding."""

    items_BLD: Tensor
    """The sum of each item's id and feature embeddings."""
    actions_BLA: Tensor
    gaps_BL: Tensor
    """Hours since the previous event."""
    ages_BL: Tensor
    """Hours before the newest event."""
    mask_BL: Tensor
    """1.0 for the start token and the events."""


class Query(NamedTuple):
    user_BFD: Tensor
    candidates_BCFD: Tensor
    context_BCFD: Tensor
    """C is 1 where all candidates share one context."""
    ages_BL: Tensor
    mask_BL: Tensor
    counters_BCN: Tensor | None = None
    """Required if `counter_count` is positive, and otherwise not read."""


class RankingModel(nn.Module, ABC):
    """Two halves: one encodes the history, and the other scores each candidate independently."""

    exportable = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def alignment(self) -> int:
        """Histories must be padded to a multiple of this length."""
        return 16

    @abstractmethod
    def encode_history(self, events: Events) -> HistoryTensors: ...

    @abstractmethod
    def score_candidates(self, query: Query, history: HistoryTensors) -> Tensor:
        """Return logits [B, C, T]."""

    def forward(self, events: Events, query: Query) -> Tensor:
        return self.score_candidates(query, self.encode_history(events))
