"""Detects item and user features that were computed from the log's own labels.

A legitimate feature can predict an item's true action rate, but not the sampling noise of its
observed rate. So items with adjacent feature values must differ by at least that noise. If they
agree more closely, the feature was derived from the same events, the test period included.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtr

from ccformer.data.preparation.prepared_log import FeatureTable
from ccformer.features.arrays import Array, Ints
from ccformer.features.spec import parse_feature

_MAX_DISPERSION = 0.6
"""Squared differences of adjacent records, relative to the sampling variance. Noise gives 1."""
_MAX_P_VALUE = 1e-6
_MAX_SQUARED_SCORE = 9
"""Limits the weight of a pair that spans a gap between values."""
_MIN_PAIRS = 20
_MAX_RECORDS = 200_000


class FeatureLeak(NamedTuple):
    group: str
    """Either "item" or "user"."""
    name: str
    kind: str
    task: str

    def __str__(self) -> str:
        return (
            f"The {self.group} feature {self.name!r} is not used: it matches each {self.group}'s"
            f" {self.task} rate or count in this log more closely than sampling noise allows, so it"
            f" would leak the test labels. To use it anyway, pass --kinds {self.name}={self.kind}."
        )


def find_leaked_task(
    table: FeatureTable, name: str, event_counts: Ints, positive_counts: Ints, has_negatives: bool
) -> int | None:
    """Return the row of `positive_counts` [tasks, records] that the feature mirrors, if any."""
    records = np.flatnonzero(event_counts)[:_MAX_RECORDS]
    values = table.get_values(name, records)
    keys = np.array([parse_feature("number", value) for value in values], np.float64)
    if np.isnan(keys).sum() > values.count(None):  # Text: only equal values are adjacent.
        codes: dict[object, int] = {}
        keys = np.array([codes.setdefault(v, len(codes)) if v else np.nan for v in values])
    records, keys = records[~np.isnan(keys)], keys[~np.isnan(keys)]
    ordered = records[np.argsort(keys, kind="stable")]
    for task, positives in enumerate(positive_counts):
        for by_rate in (True, False) if has_negatives else (False,):
            # Records are in hash order, so their own order gives random pairs.
            adjacent, random = (
                _compute_squared_scores(
                    positives[order], event_counts[order], by_rate, has_negatives
                )
                for order in (ordered, records)
            )
            if min(len(adjacent), len(random)) < _MIN_PAIRS:
                continue
            is_significant = chdtr(len(adjacent), adjacent.sum()) < _MAX_P_VALUE
            if is_significant and adjacent.mean() < _MAX_DISPERSION * min(1, random.mean()):
                return task
    return None


def _compute_squared_scores(
    positives: Ints, totals: Ints, by_rate: bool, has_negatives: bool
) -> Array:
    """Return z² of the difference within each consecutive pair that has any variance."""
    end = len(positives) // 2 * 2
    (k1, k2), (n1, n2) = (x[:end].reshape(-1, 2).T.astype(np.float64) for x in (positives, totals))
    k, n = k1 + k2, n1 + n2
    negative_fraction = (n - k) / (n - 1) if has_negatives else 1
    if by_rate:  # Hypergeometric, given the pair's totals.
        difference, variance = k1 - k * n1 / n, k * n1 * n2 / n**2 * negative_fraction
    else:
        difference, variance = k1 - k2, k * negative_fraction
    scores: Array = difference[variance > 0] ** 2 / variance[variance > 0]
    return scores.clip(max=_MAX_SQUARED_SCORE)
