"""MIMN (Pi et al., arXiv 1905.09248): a neural Turing machine that reads one event at a time.

Beside the dimensions of base.py: S memory slots, R rows (requests, or all their candidates).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccformer.model.base import Events, HistoryTensors, Query
from ccformer.model.baselines.layers import BaselineModel, InterestHead, TimedEventTokens
from ccformer.model.config import ModelConfig
from ccformer.model.layers import build_candidate_tokens, masked_mean

_SLOTS = 4


class MIMN(BaselineModel):
    """The machine's state after the history is shared. Each candidate takes one step from it."""

    exportable = False  # A trace would unroll the loop over events for one length.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        d = config.width
        self.event_tokens = TimedEventTokens(config)
        self.controller = nn.GRUCell(2 * d, d)
        self.emit = nn.Linear(d, 4 * d + 2)
        self.keys = nn.Parameter(torch.randn(_SLOTS, d))
        self.first_memory = nn.Parameter(torch.randn(_SLOTS, d) * 0.1)
        self.output = nn.Linear(2 * d, d)
        self.head = InterestHead(config, interests=3)

    def encode_history(self, events: Events) -> HistoryTensors:
        e, mask_BL = self.event_tokens(events), events.mask_BL
        memory = self.first_memory.expand(len(e), -1, -1)
        hidden = read = written = torch.zeros_like(memory[:, 0])
        # The state is a few small vectors that every step rounds again, so it stays in fp32.
        with torch.autocast(e.device.type, enabled=False):
            steps = zip(e.type_as(memory).unbind(1), mask_BL[..., None].unbind(1), strict=True)
            for event, is_valid_B1 in list(steps)[: int(mask_BL.sum(1).max())]:
                new_hidden, new_read, weights_BS, erase, add = self.step(
                    event, hidden, read, memory
                )
                hidden, read = (
                    hidden.lerp(new_hidden, is_valid_B1),
                    read.lerp(new_read, is_valid_B1),
                )
                change = add[:, None] - memory * erase[:, None]
                memory = torch.addcmul(memory, (weights_BS * is_valid_B1)[..., None], change)
                written = torch.addcmul(written, add, is_valid_B1)
        mean_written = written / mask_BL.sum(1, keepdim=True)
        return hidden, read, memory, masked_mean(e, mask_BL), mean_written[:, None]

    def compute_logits(self, query: Query, history: HistoryTensors) -> Tensor:
        *state, mean_event, mean_written = history
        c = build_candidate_tokens(query)
        state = [x.repeat_interleave(c.shape[1], 0) for x in state]
        out = self.output(torch.cat(self.step(c.flatten(0, 1), *state)[:2], -1)).view_as(c)
        logits_BCT: Tensor = self.head(query, out, mean_event, mean_written)
        return logits_BCT

    def step(self, x: Tensor, hidden: Tensor, read: Tensor, memory_RSD: Tensor) -> HistoryTensors:
        """The controller's new state, what it read, and its write: weights, erase and add."""
        d = self.config.width
        hidden = self.controller(torch.cat([x, read], -1), hidden)
        vectors, erase, sharpness = self.emit(hidden).split([3 * d, d, 2], -1)
        heads_R2D, add = vectors.tanh().unflatten(1, (3, d)).split([2, 1], 1)
        addresses_RSD = _normalize_vectors(memory_RSD) + _normalize_vectors(self.keys)
        cosines_R2S = _normalize_vectors(heads_R2D) @ addresses_RSD.transpose(1, 2)
        weights = ((1 + functional.softplus(sharpness))[..., None] * cosines_R2S).softmax(-1)
        to_read, to_write = weights.unbind(1)
        return (
            hidden,
            (to_read[..., None] * memory_RSD).sum(1),
            to_write,
            erase.sigmoid(),
            add[:, 0],
        )


def _normalize_vectors(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-8)
