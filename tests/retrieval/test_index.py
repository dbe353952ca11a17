import numpy as np
import pytest

from ccformer.common.time_utils import HOUR
from ccformer.retrieval import neighbors, vectors
from ccformer.retrieval.arrays import MISSING, find_indices
from ccformer.retrieval.artifacts import ItemIds
from ccformer.retrieval.combiner import Combiner
from ccformer.retrieval.ease import EaseMatrix, EaseModel
from ccformer.retrieval.neighbors import EventSequences, build_cooccurrence_table
from ccformer.retrieval.vectors import ItemVectors
from ccformer.runtime.artifacts.embedding_table import Int8Table

ITEM_COUNT = 30


@pytest.fixture(scope="module")
def events():
    rng = np.random.default_rng(0)
    users = np.sort(rng.integers(0, 40, 1_200))
    items = (users % 3 * 8 + rng.integers(0, 12, len(users))) % (ITEM_COUNT - 1)
    return EventSequences(users, items, np.cumsum(rng.integers(0, 2 * HOUR, len(users))))


def to_dense(table):
    dense = np.zeros((ITEM_COUNT, ITEM_COUNT, 2))
    dense[np.arange(ITEM_COUNT).repeat(np.diff(table.offsets)), table.neighbors] = table.weights
    return dense


def normalize_channels(dense):
    return dense / dense.sum(axis=(0, 1))


def test_cooccurrence_matches_a_direct_count_of_pairs(events):
    forward = np.zeros((ITEM_COUNT, ITEM_COUNT))
    for first, (user, item, time) in enumerate(zip(*events, strict=True)):
        for second in range(first + 1, min(first + 21, len(events.users))):
            if events.users[second] == user:
                time_weight = (1 + (events.times[second] - time) / HOUR) ** -0.25
                forward[item, events.items[second]] += 0.9 ** (second - first) * time_weight
    counts = np.bincount(events.items, minlength=ITEM_COUNT) + 1.0
    expected = np.stack([forward, forward.T], -1) * np.outer(counts**-0.5, counts**-0.3)[..., None]
    actual = to_dense(build_cooccurrence_table(events, ITEM_COUNT))
    np.testing.assert_allclose(normalize_channels(actual), normalize_channels(expected), rtol=1e-4)


def test_a_table_over_its_entry_limit_retains_the_strongest_neighbors(events, monkeypatch):
    strengths = to_dense(build_cooccurrence_table(events, ITEM_COUNT)) @ [1, 0.5]
    monkeypatch.setattr(neighbors, "MAX_TABLE_ENTRIES", 100)
    table = build_cooccurrence_table(events, ITEM_COUNT)
    assert 60 < len(table.neighbors) <= 100
    for item, row in enumerate(np.split(table.neighbors, table.offsets[1:-1])):
        assert set(row) == set(np.argsort(-strengths[item])[: len(row)])


def build_ease_table(events, item_count):
    return EaseModel.fit(events, item_count).build_neighbor_table(item_count)


def solve_ease(events):
    interactions = np.zeros((40, ITEM_COUNT))
    interactions[events.users, events.items] = 1
    gram = interactions.T @ interactions
    inverse = np.linalg.inv(gram + 300 * np.eye(ITEM_COUNT))
    return np.eye(ITEM_COUNT) - inverse / inverse.diagonal(), gram


def test_ease_table_matches_the_closed_form(events):
    weights, gram = solve_ease(events)
    norms = np.sqrt(gram.diagonal() + 1)
    expected = np.stack([weights, gram / np.outer(norms, norms)], -1)
    expected *= (expected > 0).all(-1, keepdims=True)
    actual = to_dense(build_ease_table(events, ITEM_COUNT))
    np.testing.assert_allclose(normalize_channels(actual), normalize_channels(expected), atol=1e-6)


def test_ease_matrix_sums_the_weights_of_all_seeds(events):
    """Item 29 has no event, so the matrix does not cover it."""
    seeds, is_engagement = np.array([3, MISSING, 29, 12, 20]), np.array([1, 1, 1, 0, 1], np.bool_)
    items, ages = np.array([5, 29, MISSING, 14, 3]), np.arange(5)[::-1]
    profiles = np.array([np.ones(5), is_engagement, 0.5 ** (ages / 4), 0.5 ** (ages / 16)])
    expected = (profiles @ solve_ease(events)[0][seeds][:, items]).T
    matrix = EaseMatrix.quantize(EaseModel.fit(events, ITEM_COUNT))
    np.testing.assert_allclose(matrix.score_items(seeds, is_engagement, items), expected, atol=3e-4)
    assert np.abs(expected).max() > 0.01


@pytest.mark.parametrize("event_count", [0, 1])
def test_ease_matrix_without_pairs_scores_zero(events, event_count):
    matrix = EaseMatrix.quantize(EaseModel.fit(events.select(np.arange(event_count)), ITEM_COUNT))
    items = np.arange(ITEM_COUNT)
    assert not matrix.score_items(items, items > 0, items).any()


@pytest.mark.parametrize("build_table", [build_cooccurrence_table, build_ease_table])
@pytest.mark.parametrize("event_count", [0, 1])
def test_a_log_without_pairs_gives_an_empty_table(events, build_table, event_count):
    table = build_table(events.select(np.arange(event_count)), ITEM_COUNT)
    assert table.offsets.tolist() == [0] * (ITEM_COUNT + 1)


def test_the_ann_index_finds_the_exact_neighbors_after_a_reload(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(100, 32)).repeat(30, axis=0) + rng.normal(0, 0.3, (3_000, 32))
    arguments = Int8Table.quantize(embeddings.astype(np.float32)), np.arange(3_000)[:, None]
    searchable = np.flatnonzero(np.arange(3_000) % 5)
    exact = ItemVectors.build(*arguments, searchable)
    monkeypatch.setattr(vectors, "MAX_EXACT_ITEMS", 1_000)
    ItemVectors.build(*arguments, searchable).save(tmp_path)
    approximate = ItemVectors.load(tmp_path)

    assert (tmp_path / "retrieval_vectors.faiss").exists()
    recalls = [
        np.isin(exact.search_neighbors(query, 10), approximate.search_neighbors(query, 15)).mean()
        for query in exact.get_vectors(np.arange(0, 3_000, 50))
    ]
    assert np.mean(recalls) > 0.95


def test_item_ids_round_trip():
    item_ids = ["a", "Amélie (2001)", "名前\n", "=1+1"]
    assert ItemIds.from_strings(item_ids).decode_ids(np.array([3, 1, 2, 0])) == [
        item_ids[index] for index in (3, 1, 2, 0)
    ]


@pytest.mark.parametrize("size", [0, 1, 2, 7, 64])
def test_find_indices_marks_absent_keys(size):
    keys = np.arange(-3, 2 * size + 3)
    expected = [key // 2 if key in range(0, 2 * size, 2) else MISSING for key in keys.tolist()]
    assert find_indices(2 * np.arange(size), keys).tolist() == expected


def test_averaged_combiner_gives_the_mean_of_the_logits():
    rng, shapes = np.random.default_rng(0), [5, (5, 3), 3, 3, 1]
    combiners = [Combiner._make(rng.normal(size=shape) for shape in shapes) for _ in range(4)]
    inputs = rng.normal(size=(7, 5))
    expected = np.mean([combiner.compute_logits(inputs) for combiner in combiners], 0)
    np.testing.assert_allclose(Combiner.average(combiners).compute_logits(inputs), expected)
