"""Tiny models in double precision, and inputs for them."""

import torch

from ccformer.model.base import Events, Query
from ccformer.model.config import ModelConfig

D, M, N, HEADS = 8, 4, 2, 2
SLOTS = {"tasks": 2, "actions": 2, "item_slots": 2, "user_slots": 1, "context_slots": 1}


def make_config(**changes):
    sizes = {"width": D, "heads": HEADS, "group_events": M, "group_channels": N, "user_tokens": 3}
    return ModelConfig(**SLOTS | sizes | changes)


def randomize_weights(module):
    """No weight is left at a starting value that would hide a missing term."""
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.data.normal_(0, 0.5)
    return module.double().eval()


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def make_inputs(events, slots, candidates=3):
    mask = (torch.arange(slots) <= events).double()[None]
    times = randn(slots).exp().cumsum(0)
    gaps = torch.diff(times, prepend=times[:1])[None] * mask
    ages = (times[events] - times)[None] * mask
    history = Events(randn(1, slots, D), randn(1, slots, 2), gaps, ages, mask)
    return history, Query(randn(1, 1, D), randn(1, candidates, 2, D), randn(1, 1, 1, D), ages, mask)


def attend(query, keys, values, bias=lambda head, j: 0):
    size, out = D // HEADS, []
    for head in range(HEADS):
        h = slice(head * size, (head + 1) * size)
        weights = [(query[h] @ k[h] / size**0.5 + bias(head, j)).exp() for j, k in enumerate(keys)]
        out.append(sum(w * v[h] for w, v in zip(weights, values, strict=True)) / sum(weights))
    return torch.cat(out)
