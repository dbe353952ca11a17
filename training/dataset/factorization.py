"""Initial embeddings of item ids, from truncated SVDs of the training events.

Gradient descent needs several epochs to find the collaborative structure that an SVD gives in
seconds. One matrix counts user-item pairs. For an impression log, another has the reactions.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import svds

from ccformer.features.arrays import Array, Floats, Ints
from ccformer.training.dataset.timeline import Period, Timeline

_MAX_EVENTS = 5_000_000
_RANK = 24
_OCCURRENCE_NORM, _REACTION_NORM = 0.9, 2.0
"""The root mean square length of the vectors, if all of their components are reliable."""
_DEGREE_OFFSET, _RARE_ITEM_OFFSET = 50, 200
"""Pseudo-events that shrink the entries of small users and items, and the vectors of rare items."""
_BIAS_SHRINKAGE = 10
_HELD_OUT_FRACTION = 0.1


def factorize_events(timeline: Timeline, period: Period) -> tuple[Ints, Floats]:
    """Return indices into the log's items, and a vector for each."""
    targets = timeline.select_targets(period, _MAX_EVENTS)
    users = np.unique(targets["user"], return_inverse=True)[1]
    item_indices, items = np.unique(targets["item"], return_inverse=True)
    if min(users.max(), items.max()) <= _RANK:
        return item_indices, np.zeros((len(item_indices), 0), np.float32)
    vectors = [_OCCURRENCE_NORM * _factorize_matrix(users, items, np.ones(len(items)))]
    if not timeline.needs_negatives:
        residuals = _score_reactions(targets["actions"])
        for ids in (items, users):
            residuals -= (np.bincount(ids, residuals) / (np.bincount(ids) + _BIAS_SHRINKAGE))[ids]
        vectors.append(_REACTION_NORM * _factorize_matrix(users, items, residuals))
    return item_indices, np.hstack(vectors, dtype=np.float32)


def _score_reactions(action_masks: Ints) -> Array:
    """Return each event's first principal component: a like and a dislike get opposite signs."""
    masks, inverse, counts = np.unique(action_masks, return_inverse=True, return_counts=True)
    flags = (masks[:, None] >> np.arange(64) & 1).astype(np.float64)
    flags -= np.average(flags, 0, counts)
    scores: Array = flags @ np.linalg.eigh(flags.T * counts @ flags).eigenvectors[:, -1]
    return scores[inverse]


def _factorize_matrix(users: Ints, items: Ints, values: Array) -> Array:
    """Return [items, rank], with each component scaled by its reliability.

    A component that only fits noise would leak each training label into its item's vector. So
    reliability is the fraction of a singular value that held-out entries reproduce.
    """
    user_counts, item_counts = np.bincount(users), np.bincount(items)
    degrees = (user_counts + _DEGREE_OFFSET)[users] * (item_counts + _DEGREE_OFFSET)[items]
    entries = (values / np.sqrt(degrees)).astype(np.float32)
    # The repeats of a pair are held out together, or a memorized pair would count as reproduced.
    pairs = users * len(item_counts) + items
    _, firsts, inverse = np.unique(pairs, return_index=True, return_inverse=True)
    is_held_out = np.random.default_rng(0).random(len(pairs))[firsts[inverse]] < _HELD_OUT_FRACTION
    shape = len(user_counts), len(item_counts)
    fitted, held_out = (
        sparse.csr_array((entries[mask], (users[mask], items[mask])), shape)
        for mask in (~is_held_out, is_held_out)
    )
    if not fitted.count_nonzero():
        return np.zeros((len(item_counts), 0))
    left, singular_values, right = svds(fitted, _RANK, tol=1e-2, rng=0)
    reproduced = (left * (held_out @ right.T)).sum(0) * (1 / _HELD_OUT_FRACTION - 1)
    reliabilities = (reproduced / singular_values.clip(min=1e-9)).clip(0, 1)
    vectors = (fitted + held_out).T @ left / np.sqrt(item_counts + _RARE_ITEM_OFFSET)[:, None]
    # The mean is the same for all items, so it would only displace what distinguishes them.
    vectors -= np.average(vectors, 0, item_counts)
    norm = np.sqrt(np.average(np.square(vectors).sum(1), weights=item_counts))
    scaled: Array = vectors * reliabilities / max(norm, 1e-9)
    return scaled
