"""DeepFM (Guo et al., arXiv 1703.04247): a factorization machine and an MLP on the same fields."""

import torch
from torch import Tensor, nn

from ccformer.model.base import Events, HistoryTensors, Query
from ccformer.model.baselines.layers import BaselineModel, TimedEventTokens
from ccformer.model.config import ModelConfig
from ccformer.model.layers import GAIN, build_mlp, masked_mean

_HIDDEN = 256


class DeepFM(BaselineModel):
    """The history is one pooled field. All that it and the user add is summed once a request."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        d, tasks = config.width, config.tasks
        self.event_tokens = TimedEventTokens(config)
        # For each group of fields: the MLP's first layer, then the first-order terms.
        self.linear = nn.ModuleList(
            nn.Linear(fields * d, _HIDDEN + tasks)
            for fields in (1 + config.user_slots, config.context_slots, config.item_slots)
        )
        self.deep = nn.Sequential(
            nn.ReLU(), nn.Dropout(config.dropout), build_mlp(_HIDDEN, 128, tasks)
        )
        self.pairs_to_tasks = nn.Linear(d, tasks, bias=False)
        nn.init.ones_(self.pairs_to_tasks.weight)

    def encode_history(self, events: Events) -> HistoryTensors:
        return (masked_mean(self.event_tokens(events), events.mask_BL) / GAIN,)

    def compute_logits(self, query: Query, history: HistoryTensors) -> Tensor:
        shared_B1FD = torch.cat([*history, query.user_BFD], 1)[:, None]
        groups = (shared_B1FD, query.context_BCFD, query.candidates_BCFD)
        linear = _sum_tensors([w(x.flatten(2)) for w, x in zip(self.linear, groups, strict=True)])
        sums, squares = (
            _sum_tensors([x.sum(2) for x in groups]),
            _sum_tensors([(x * x).sum(2) for x in groups]),
        )
        second_order = self.pairs_to_tasks((sums * sums - squares) / 2)
        logits_BCT: Tensor = linear[..., _HIDDEN:] + second_order + self.deep(linear[..., :_HIDDEN])
        return logits_BCT


def _sum_tensors(tensors: list[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])
