"""AUC, GAUC, log loss and calibration. A metric that is undefined on the rows is None."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ccformer.features.arrays import Array, Bools, Floats, Ints, mark_run_starts

_BOOTSTRAP_ROUNDS = 200
_MIN_PROBABILITY = 1e-7


@dataclass(frozen=True)
class Predictions:
    """Held-out rows, with a model's scores."""

    users: Ints
    """Indices into the log's users."""
    items: Ints
    times: Ints
    cutoff_times: Ints
    """What to send as `at`: the time of the first row of the request."""
    labels: Bools
    """[rows, tasks]"""
    scores: Floats
    history_lengths: Ints
    known: Bools
    """Whether the item was in the training data."""
    is_sampled_negative: Bools


def summarize_predictions(
    predictions: Predictions, tasks: Sequence[str]
) -> dict[str, dict[str, Any]]:
    summary = {}
    for task, labels, scores in zip(tasks, predictions.labels.T, predictions.scores.T, strict=True):
        has_rate = labels.any() and not predictions.is_sampled_negative.any()
        summary[task] = {
            "auc": compute_auc(labels, scores),
            "gauc": compute_gauc(labels, scores, predictions.users),
            "logloss": compute_log_loss(labels, scores),
            "calibration": float(scores.mean(dtype=float) / labels.mean()) if has_rate else None,
            "rows": len(labels),
            "positives": int(labels.sum()),
        }
    return summary


def compute_log_loss(labels: Bools, scores: Floats) -> float:
    likelihoods = np.where(labels, scores, 1 - scores.astype(np.float64))
    return float(-np.log(likelihoods.clip(min=_MIN_PROBABILITY)).mean())


def compute_auc(labels: Bools, scores: Floats, weights: Array | None = None) -> float | None:
    """Return the probability that a positive outscores a negative. A tie counts as a half."""
    weights = np.ones(len(labels)) if weights is None else weights
    return _compute_auc_from_ranks(labels, _compute_dense_ranks(scores), weights)


def compute_gauc(labels: Bools, scores: Floats, users: Ints) -> float | None:
    """Return the mean AUC of the users who have both classes, weighted by their row counts."""
    order = np.lexsort((scores, users))
    labels, scores, users = labels[order], scores[order], users[order]
    tie_groups = np.cumsum(mark_run_starts(users, scores)) - 1
    users = np.cumsum(mark_run_starts(users)) - 1
    row_counts, positive_counts = np.bincount(users), np.bincount(users, labels)
    tie_counts = np.bincount(tie_groups)
    mean_ranks = (np.cumsum(tie_counts) - (tie_counts - 1) / 2)[tie_groups]
    ranks = mean_ranks - (np.cumsum(row_counts) - row_counts)[users]
    u_statistics = np.bincount(users, ranks * labels) - positive_counts * (positive_counts + 1) / 2
    pair_counts = positive_counts * (row_counts - positive_counts)
    if not (has_pairs := pair_counts > 0).any():
        return None
    aucs = u_statistics[has_pairs] / pair_counts[has_pairs]
    return float(np.average(aucs, weights=row_counts[has_pairs]))


def bootstrap_auc_difference(
    labels: Bools, scores_a: Floats, scores_b: Floats, users: Ints
) -> tuple[float, float, float]:
    """Return AUC(a) - AUC(b) and its 95% interval, by resampling users. Needs both classes."""
    distinct_users, user_indices = np.unique(users, return_inverse=True)
    both_ranks = [_compute_dense_ranks(scores) for scores in (scores_a, scores_b)]
    user_count, rng = len(distinct_users), np.random.default_rng(0)
    differences, weights = [], np.ones(len(labels), np.int64)
    for _ in range(1 + _BOOTSTRAP_ROUNDS):
        a, b = (_compute_auc_from_ranks(labels, ranks, weights) for ranks in both_ranks)
        if a is not None and b is not None:
            differences.append(a - b)
        resampled = rng.integers(user_count, size=user_count)
        weights = np.bincount(resampled, minlength=user_count)[user_indices]
    low, high = np.quantile(differences, [0.025, 0.975])
    return differences[0], float(low), float(high)


def _compute_dense_ranks(scores: Floats) -> Ints:
    return np.unique(scores, return_inverse=True)[1]


def _compute_auc_from_ranks(labels: Bools, ranks: Ints, weights: Array) -> float | None:
    positives = np.bincount(ranks, weights * labels)
    negatives = np.bincount(ranks, weights) - positives
    pair_count = positives.sum() * negatives.sum()
    u_statistic = (positives * (np.cumsum(negatives) - negatives / 2)).sum()
    return float(u_statistic / pair_count) if pair_count > 0 else None
