"""Fits the combiner on replayed requests, with the other retrieved items as negatives."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ccformer.retrieval.combiner import Combiner, build_combiner_inputs
from ccformer.training.dataset.timeline import Period
from ccformer.training.devices import WorkerPool
from ccformer.training.retrieval.builder import ReplayedRequest, RetrievalBuilder

_MAX_REQUESTS = 3_000
_MIN_REQUESTS = 50
_CANDIDATES_PER_REQUEST = 64
_TRENDING_DROPOUT = 0.25
_FOLD_COUNT = 4
_HIDDEN_UNITS = 32
_STEP_COUNT = 300
_STEPS_PER_EVALUATION = 20
_BATCH_SIZE = 64
_LEARNING_RATE = 0.005
_WEIGHT_DECAY = 0.1
_POINTWISE_WEIGHT = 0.1


class _Examples(NamedTuple):
    """R: requests, C: candidates, F: inputs. Before padding, one request without the R axis."""

    inputs_RCF: Tensor
    labels_RC: Tensor
    mask_RC: Tensor
    users_R: Tensor

    def select(self, selection: Tensor) -> Self:
        return type(self)._make(tensor[selection] for tensor in self)


def fit_combiner(
    builder: RetrievalBuilder, period: Period, parent: Combiner | None = None
) -> Combiner:
    """The model must not have trained on `period`, or its scores would look better than they are.

    The result is the mean of one network per cross-validation fold. A continual run keeps its
    `parent` combiner unless those have a lower held-out loss.
    """
    prior = Combiner.create_prior(builder.task_count)
    unpadded = _collect_examples(builder, period)
    if len(unpadded) < _MIN_REQUESTS:
        return parent or prior
    examples = _Examples._make(
        pad_sequence(list(tensors), batch_first=True) for tensors in zip(*unpadded, strict=True)
    )
    # One user's requests have overlapping labels, so each fold is a range of users.
    folds = examples.users_R[:, 0].argsort(stable=True).tensor_split(_FOLD_COUNT)
    with WorkerPool() as pool:
        results = pool.map(partial(_fit_fold, prior, examples, folds), range(_FOLD_COUNT))
        losses, combiners = zip(*results, strict=True)
    if parent and _compute_loss([*map(torch.tensor, parent)], examples) <= np.mean(losses):
        return parent
    return Combiner.average(combiners)


def _fit_fold(
    prior: Combiner, examples: _Examples, folds: Sequence[Tensor], fold: int
) -> tuple[float, Combiner]:
    """Return the lowest loss on `fold`, and the weights that have it.

    Training starts from `prior` and stops early, so a small log stays close to it.
    """
    held_out = examples.select(folds[fold])
    train_indices = torch.cat([*folds[:fold], *folds[fold + 1 :]])
    valid_inputs = examples.inputs_RCF[examples.mask_RC]
    mean, deviation = valid_inputs.mean(0), valid_inputs.std(0)
    scale = torch.where(deviation > 1e-3, 1 / deviation, 0)
    generator, input_count = torch.Generator().manual_seed(fold), len(mean)
    prior_weights = torch.tensor(prior.linear_weights)
    parameters = [
        torch.zeros(input_count),
        torch.randn(input_count, _HIDDEN_UNITS, generator=generator) / math.sqrt(3 * input_count),
        torch.zeros(_HIDDEN_UNITS),
        torch.zeros(_HIDDEN_UNITS),
        examples.labels_RC[examples.mask_RC].mean().logit(1e-3)[None],
    ]

    def absorb_standardization() -> list[Tensor]:
        """Return the fields of `Combiner`, which takes raw inputs."""
        linear, hidden, hidden_biases, output, bias = parameters
        linear, hidden = prior_weights + linear * scale, hidden * scale[:, None]
        return [linear, hidden, hidden_biases - mean @ hidden, output, bias - mean @ linear]

    optimizer = torch.optim.AdamW(
        [x.requires_grad_() for x in parameters], weight_decay=_WEIGHT_DECAY, fused=True
    )
    best_loss, best = math.inf, prior
    for step in range(_STEP_COUNT + 1):
        if step % _STEPS_PER_EVALUATION == 0:
            with torch.no_grad():
                if (loss := float(_compute_loss(absorb_standardization(), held_out))) < best_loss:
                    best = Combiner._make(t.clone().numpy() for t in absorb_standardization())
                    best_loss = loss
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / _STEP_COUNT)
        optimizer.zero_grad()
        sampled = torch.randint(len(train_indices), (_BATCH_SIZE,), generator=generator)
        _compute_loss(absorb_standardization(), examples.select(train_indices[sampled])).backward()
        optimizer.step()
    return best_loss, best


def _compute_loss(weights: Sequence[Tensor], batch: _Examples) -> Tensor:
    linear, hidden, hidden_biases, output, bias = weights
    activations = functional.linear(batch.inputs_RCF, hidden.T, hidden_biases).relu()
    logits = batch.inputs_RCF @ linear + activations @ output + bias
    logits = logits.masked_fill(~batch.mask_RC, -1e4)
    listwise = -(logits.log_softmax(1) * batch.labels_RC).sum()
    # The softmax ignores a shift of all of a request's logits. This term keeps them in range.
    pointwise = functional.binary_cross_entropy_with_logits(
        logits, batch.labels_RC, reduction="sum"
    )
    return (listwise + _POINTWISE_WEIGHT * pointwise) / len(logits)


def _collect_examples(builder: RetrievalBuilder, period: Period) -> list[_Examples]:
    """Return one example per request: its retrieved positives and a sample of its negatives."""

    def build_examples(batch: list[ReplayedRequest]) -> list[_Examples]:
        requests, samples = [], []
        for request in batch:
            candidates = request.query.retrieve_candidates(request.is_eligible)
            labels = (candidates.item_hashes[:, None] == request.relevant_hashes).any(axis=1)
            if labels.any():
                noise = np.random.default_rng(abs(int(request.target["cut"]))).random(len(labels))
                sampled = np.argsort(noise - labels)[:_CANDIDATES_PER_REQUEST]
                requests.append(request)
                samples.append(
                    (candidates.item_hashes[sampled], candidates.features[sampled], labels[sampled])
                )
        task_scores = builder.score_items(requests, [hashes for hashes, _, _ in samples])
        return [
            _Examples(
                torch.from_numpy(build_combiner_inputs(features, scores)),
                torch.from_numpy(labels).float(),
                torch.ones(len(labels), dtype=torch.bool),
                torch.tensor([int(request.target["user"])]),
            )
            for request, (_, features, labels), scores in zip(
                requests, samples, task_scores, strict=True
            )
        ]

    index = builder.build_index(period.start)
    return builder.replay_requests(build_examples, index, period, _MAX_REQUESTS, _TRENDING_DROPOUT)
