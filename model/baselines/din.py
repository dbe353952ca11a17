"""DIN (Zhou et al., arXiv 1706.06978): a small MLP weighs each event for each candidate."""

import torch
from torch import Tensor, nn

from ccformer.model.base import Events, HistoryTensors, Query
from ccformer.model.baselines.layers import BaselineModel, InterestHead, TimedEventTokens
from ccformer.model.config import ModelConfig
from ccformer.model.layers import build_candidate_tokens, build_padding_bias

_HIDDEN = 80


class DIN(BaselineModel):
    """The weights are softmax(MLP([c, e, c - e, c * e])), as in the authors' code.

    The first layer is linear, so c - e folds into c and e, and e's term is computed only once.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        d = config.width
        self.event_tokens = TimedEventTokens(config)
        self.from_event = nn.Linear(d, _HIDDEN)
        self.from_candidate = nn.Linear(d, _HIDDEN, bias=False)
        self.from_product = nn.Linear(d, _HIDDEN, bias=False)
        second, third = nn.Linear(_HIDDEN, 40), nn.Linear(40, 1, bias=False)
        self.rest = nn.Sequential(nn.Sigmoid(), second, nn.Sigmoid(), third)
        with torch.no_grad():  # An event's weight initially increases with the similarity c . e.
            for layer, slope in ((self.from_product, 2), (second, 4), (third, 12)):
                layer.weight.add_(slope / layer.in_features)
            second.bias.sub_(2)
        self.head = InterestHead(config)

    def encode_history(self, events: Events) -> HistoryTensors:
        e = self.event_tokens(events)
        return e, self.from_event(e)

    def compute_logits(self, query: Query, history: HistoryTensors) -> Tensor:
        e, from_events = history
        c = build_candidate_tokens(query).type_as(from_events)
        hidden = self.from_product(c[:, :, None] * e.type_as(c)[:, None])
        hidden = hidden + from_events[:, None] + self.from_candidate(c)[:, :, None]
        logits_BCL = self.rest(hidden)[..., 0] + build_padding_bias(query.mask_BL)[:, 0]
        logits_BCT: Tensor = self.head(query, logits_BCL.softmax(-1) @ e)
        return logits_BCT
