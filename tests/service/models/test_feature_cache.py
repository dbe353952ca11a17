import tracemalloc

import numpy as np
import pytest

from ccformer.features.ids import hash_ids
from ccformer.service.models.feature_cache import ItemFeatureCache
from ccformer.service.models.hash_table import MISSING, HashIndex
from ccformer.store import open_store
from support.versions import make_item_features, make_random_parts


@pytest.fixture(scope="module")
def encoder():
    return make_random_parts()[1].item


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as opened:
        yield opened


def test_hash_index_agrees_with_a_dict():
    rng = np.random.default_rng(0)
    # Keys that differ only in their low or high bits, and the extremes.
    universe = [*range(-3000, 3000), *range(0, 2**62, 2**50), -(2**63), 2**63 - 1]
    universe = np.concatenate((universe, rng.integers(-(2**63), 2**63, 10_000)))
    index, expected = HashIndex(), {}
    for size in (0, 1, 600, 5000, 3, 9000):
        keys = rng.choice(universe, size)
        rows = index.add_keys(keys)
        assert rows.tolist() == [expected.setdefault(key, len(expected)) for key in keys.tolist()]
        actual = index.find_rows(universe).tolist()
        assert actual == [expected.get(key, MISSING) for key in universe.tolist()]
    assert index.keys.tolist() == list(expected)


@pytest.mark.parametrize("max_bytes", [2**13, 2**22])
def test_item_cache_agrees_with_the_store_within_its_bound(store, encoder, max_bytes):
    rng = np.random.default_rng(0)
    records = {f"i{n}": make_item_features(n) for n in range(400)}
    store.put_items(records.items())
    cache = ItemFeatureCache(store, encoder, max_bytes)
    cache.preload_items(throttle=False)
    for _ in range(30):
        updates = {f"i{n}": make_item_features(rng.integers(99).item()) for n in rng.choice(450, 9)}
        store.put_items(updates.items())
        store.delete_items([deleted_id := f"i{rng.integers(450)}"])
        records |= updates | {deleted_id: {}}
        item_ids = [f"i{n}" for n in rng.choice(500, rng.integers(300))]
        expected = encoder.encode(hash_ids(item_ids), [records.get(i, {}) for i in item_ids])
        actual = cache.get_feature_ids(hash_ids(item_ids), store.get_revision())
        np.testing.assert_array_equal(actual, expected)
        assert len(cache) * (4 * encoder.column_count + 32) <= max_bytes


def test_unused_features_of_fetched_items_are_not_in_memory_together(store, encoder):
    cache, item_ids = ItemFeatureCache(store, encoder), [f"p{n}" for n in range(2000)]
    store.put_items((item_id, {"description": "x" * 16_000}) for item_id in item_ids)
    tracemalloc.start()
    try:
        cache.get_feature_ids(hash_ids(item_ids), store.get_revision())
        retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < 2**20
    assert peak_bytes < 12 * 2**20  # The records total 32 MB, and parsing doubles that.
