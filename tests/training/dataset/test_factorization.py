import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccformer.training.dataset import factorization
from ccformer.training.dataset.timeline import Period
from support.logs_for_training import START, build_timeline

ALL_TIME = Period(0, 2**62)
USER_COUNT, ITEM_COUNT, EVENT_COUNT = 300, 200, 15_000


def factorize_rows(directory, users, items, **columns):
    """Return the vector of each item number."""
    rows = [
        {"user_id": f"u{user}", "item_id": f"i{item}", "timestamp": START + n}
        | {name: int(values[n]) for name, values in columns.items()}
        for n, (user, item) in enumerate(zip(users, items, strict=True))
    ]
    timeline = build_timeline(directory, rows, tasks=tuple(columns))
    indices, vectors = factorization.factorize_events(timeline, ALL_TIME)
    return vectors[np.argsort([int(x[1:]) for x in timeline.log.items.get_ids(indices)])]


def measure_separation(vectors):
    """Return the squared distance between the means of the even and the odd items."""
    return np.square(vectors[::2].mean(0) - vectors[1::2].mean(0)).sum()


@pytest.fixture
def pairs():
    rng = np.random.default_rng(0)
    return np.divmod(rng.choice(USER_COUNT * ITEM_COUNT, EVENT_COUNT, replace=False), ITEM_COUNT)


def test_items_that_the_same_users_choose_are_close(tmp_path, pairs):
    users, items = pairs
    vectors = factorize_rows(tmp_path, users, items // 2 * 2 + users % 2)
    assert measure_separation(vectors) > 0.5


def test_a_dislike_does_not_cancel_a_like(tmp_path, pairs):
    users, items = pairs
    is_liked = users % 2 == items % 2
    vectors = factorize_rows(tmp_path, users, items, like=is_liked, hide=~is_liked)
    assert measure_separation(vectors) > 4


@pytest.mark.parametrize("repeat_count", [1, 3])
def test_random_reactions_are_not_memorized(tmp_path, pairs, repeat_count):
    """Without the reliability factor, the root mean square length would be 2."""
    clicks = np.random.default_rng(1).random(EVENT_COUNT) < 0.3
    users, items, clicks = (np.tile(column, repeat_count) for column in (*pairs, clicks))
    reaction_vectors = factorize_rows(tmp_path, users, items, click=clicks)[:, 24:]
    assert 0 < np.sqrt(np.square(reaction_vectors).sum(1).mean()) < 0.3


@settings(max_examples=60)
@given(st.integers(25, 60), st.integers(25, 60), st.integers(1, 20), st.integers(0, 40))
def test_degenerate_matrices_give_finite_vectors(user_count, item_count, repeats, nonzero_count):
    indices = np.arange(max(user_count, item_count) * repeats)
    values = (indices < nonzero_count).astype(float) if nonzero_count % 2 else indices * 0.0 + 1
    vectors = factorization._factorize_matrix(indices % user_count, indices % item_count, values)
    assert len(vectors) == item_count
    assert np.isfinite(vectors).all()
