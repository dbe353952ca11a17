import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ccformer.training.evaluation.metrics import (
    bootstrap_auc_difference,
    compute_auc,
    compute_gauc,
    compute_log_loss,
)


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.1, 0.9, 600).round(1)  # Many ties.
    return rng.random(600) < scores, scores, rng.integers(120, size=600)


def test_auc_and_log_loss_agree_with_scikit_learn(rows):
    labels, scores, weights = rows
    assert compute_auc(labels, scores) == pytest.approx(roc_auc_score(labels, scores))
    weighted = roc_auc_score(labels, scores, sample_weight=weights)
    assert compute_auc(labels, scores, weights) == pytest.approx(weighted)
    assert compute_log_loss(labels, scores) == pytest.approx(log_loss(labels, scores))


def test_gauc_weights_each_user_with_both_classes_by_their_rows(rows):
    labels, scores, users = rows
    masks = [mask for user in set(users) if len(set(labels[mask := users == user])) == 2]
    aucs = [roc_auc_score(labels[mask], scores[mask]) for mask in masks]
    assert compute_gauc(*rows) == pytest.approx(
        np.average(aucs, weights=[mask.sum() for mask in masks])
    )


def test_one_class_has_no_auc(rows):
    _, scores, users = rows
    assert compute_auc(scores > 0, scores) is None
    assert compute_gauc(scores > 1, scores, users) is None


def test_bootstrap_interval_separates_a_real_difference_from_noise(rows):
    labels, scores, users = rows
    rng = np.random.default_rng(1)
    difference, low, high = bootstrap_auc_difference(labels, scores, rng.random(600), users)
    assert 0 < low < difference < high
    noisy_scores = scores + rng.normal(0, 0.05, (2, 600))
    _, low, high = bootstrap_auc_difference(labels, *noisy_scores, users)
    assert low < 0 < high
