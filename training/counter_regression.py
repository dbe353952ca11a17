"""Starts a new model at the logistic regression of its labels on the live counters.

The best weights of the counters are far larger than a short run could move them. A long run does
slightly better without this.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ccformer.training.dataset.batches import EpochDataset

_MAX_BATCHES = 50
_SLOPE_PENALTY, _BIAS_PENALTY = 1.0, 0.01
_MAX_ITERATIONS = 100


def fit_counter_regression(dataset: EpochDataset, batch_limit: int | None) -> tuple[Tensor, Tensor]:
    """Return slopes [tasks, counters] and biases, from the first batches, which are random."""
    batch_count = min(len(dataset), _MAX_BATCHES, batch_limit or _MAX_BATCHES)
    columns = []
    for batch in map(dataset.load_batch, range(batch_count)):
        is_real = batch.weights_BCT.any(-1)
        columns.append([array[is_real] for array in (batch.requests.counters_BCN, *batch[1:])])
    counters, labels, weights, corrections = (
        torch.from_numpy(np.concatenate(column)) for column in zip(*columns, strict=True)
    )
    slopes = torch.zeros(labels.shape[1], counters.shape[1], requires_grad=True)
    biases = torch.zeros(labels.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [slopes, biases], max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = functional.linear(counters, slopes, biases) - corrections[:, None]
        loss = functional.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
        loss = loss + _SLOPE_PENALTY * slopes.square().sum() + _BIAS_PENALTY * biases.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return slopes.detach(), biases.detach()
