"""Sampled negatives, for logs that contain only what users chose."""

import numpy as np

from ccformer.features.arrays import Array, Floats, Ints

_NEIGHBOR_EVENTS = 250
"""Evaluation negatives come from this many events before and after their positive."""
_MAX_ATTEMPTS = 20


class NegativeSampler:
    """Samples the items that training saw: half uniformly, and half by popularity.

    Popular items are the harder negatives, but sampling them more often would cancel popularity
    out of the scores. Subtracting the logit corrections in training gives the model that uniform
    sampling would.
    """

    def __init__(self, item_counts: Ints) -> None:
        seen = item_counts > 0
        probabilities = (item_counts / item_counts.sum() + seen / seen.sum()) / 2
        self._cumulative = np.cumsum(probabilities)
        self._ratios_to_uniform = probabilities * seen.sum()

    def sample_negatives(self, targets_BC: Array, count: int, rng: np.random.Generator) -> Array:
        """Return [B, count * C] targets."""
        negatives = np.tile(targets_BC, count)
        samples = rng.random(negatives.shape) * self._cumulative[-1]
        negatives["item"] = self._cumulative.searchsorted(samples, side="right")
        negatives["actions"] = 0
        return negatives

    def get_logit_corrections(self, items: Ints) -> Floats:
        corrections: Floats = np.log(self._ratios_to_uniform[items], dtype=np.float32)
        return corrections


def sample_evaluation_negatives(targets: Array, item_count: int, count: int) -> Ints:
    """Return [targets, count] item indices: what other users chose at about the same time.

    They are as new and as active as the positives, so neither property alone separates the two.
    """
    rng, target_count = np.random.default_rng(0), len(targets)
    order = np.argsort(targets["cut"], kind="stable")
    users, items = targets["user"][order], targets["item"][order].astype(np.int64)
    negatives = np.empty(target_count * count, np.int64)
    pending = np.arange(len(negatives))
    for attempt in range(_MAX_ATTEMPTS):
        positives = pending // count
        low, high = positives - _NEIGHBOR_EVENTS, positives + _NEIGHBOR_EVENTS + 1
        neighbors = rng.integers(low.clip(min=0), high.clip(max=target_count))
        negatives[pending] = items[neighbors]
        is_rejected = items[neighbors] == items[positives]
        if attempt < _MAX_ATTEMPTS // 2:  # After that, assume that no other user was active.
            is_rejected |= users[neighbors] == users[positives]
        pending = pending[is_rejected]
    shifts = rng.integers(1, max(2, item_count), len(pending))
    negatives[pending] = (negatives[pending] + shifts) % item_count
    return negatives.reshape(target_count, count)[np.argsort(order)]
