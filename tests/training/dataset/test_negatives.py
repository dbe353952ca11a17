import numpy as np
import pytest

from ccformer.training.dataset.negatives import sample_evaluation_negatives
from ccformer.training.dataset.timeline import TARGET_DTYPE
from ccformer.training.evaluation.metrics import compute_auc


def test_evaluation_negatives_are_as_new_and_as_active_as_the_positives():
    rng, targets = np.random.default_rng(0), np.zeros(20_000, TARGET_DTYPE)
    targets["user"] = np.sort(rng.integers(500, size=len(targets)))
    targets["cut"] = rng.permutation(len(targets))
    # Each item is live for a fraction of the period, and items below 900 are from before it.
    targets["item"] = 880 + targets["cut"] // 100 + (rng.random(len(targets)) ** 2 * 60).astype(int)
    negatives = sample_evaluation_negatives(targets, 1200, 3)
    assert (negatives != targets["item"][:, None]).all()

    items = np.column_stack([targets["item"], negatives])
    labels = np.tile([True, False, False, False], len(targets))
    ages = targets["cut"][:, None] // 100 - items
    for shortcut in (items >= 900, np.bincount(targets["item"])[items], ages):
        assert compute_auc(labels, shortcut.ravel().astype(np.float32)) == pytest.approx(
            0.5, abs=0.01
        )


def test_evaluation_negatives_differ_from_the_only_chosen_item():
    negatives = sample_evaluation_negatives(np.zeros(5, TARGET_DTYPE), 4, 3)
    assert set(negatives.ravel()) == {1, 2, 3}
