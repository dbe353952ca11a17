from types import SimpleNamespace

import numpy as np
import pytest

from ccformer.common.errors import UserError
from ccformer.common.time_utils import MINUTE
from ccformer.export.exporter import export_version
from ccformer.features.history import History
from ccformer.features.ids import hash_id, hash_ids
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.service.models.candidate_source import SOURCE_NAMES, CandidateSource
from ccformer.store import open_store
from support.retrieval import write_test_artifacts
from support.versions import ACTIONS, make_item_features, make_random_parts

NO_ITEMS = np.zeros(0, np.int64)


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    repository = VersionRepository(tmp_path_factory.mktemp("home"))
    manifest = export_version(
        repository,
        "ccformer",
        *make_random_parts(),
        tasks=ACTIONS,
        trained_through=0,
        report={},
        write_artifacts=write_test_artifacts,
    )
    return repository.open("ccformer", manifest.version)


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as opened_store:
        yield opened_store


@pytest.fixture
def source(version, store):
    return CandidateSource(version, store)


def make_history(*item_ids):
    actions = np.tile([True, False, False], (len(item_ids), 1))
    return History(hash_ids(item_ids), np.arange(len(item_ids)) * MINUTE, actions)


def retrieve(source, history, related_to=NO_ITEMS):
    excluded = np.concatenate([history.items, related_to])
    return source.retrieve_candidates(history, related_to, lambda h: ~np.isin(h, excluded), 20)


def compute_scores(source, candidates):
    task_scores = np.full((len(candidates.item_hashes), len(ACTIONS)), 0.5, np.float32)
    return source.compute_final_scores(candidates, task_scores, task_scores[:, 0], False)


def recommend(source, history, related_to=NO_ITEMS):
    candidates = retrieve(source, history, related_to)
    return source.get_item_ids(
        candidates.item_hashes[np.argsort(-compute_scores(source, candidates))]
    )


def get_sources(candidates, item_id):
    (bits,) = candidates.sources[candidates.item_hashes == hash_id(item_id)]
    return {name for bit, name in SOURCE_NAMES.items() if bits & bit}


def test_recent_events_outweigh_older_ones(source):
    early, late = ([f"i{n}" for n in range(start, start + 8)] for start in (20, 120))
    assert recommend(source, make_history(*early, *late))[0] == "i128"
    assert recommend(source, make_history(*late, *early))[0] == "i28"


def test_related_items_replace_the_history(source):
    best = recommend(source, make_history("i20"), hash_ids(["i120"]))[:5]
    assert all(abs(int(item_id[1:]) - 120) < 10 for item_id in best)


def test_an_empty_history_gets_popular_items(source):
    item_ids = recommend(source, make_history())
    assert len(item_ids) == 200
    assert all(int(item_id[1:]) < 60 for item_id in item_ids[:20])


def test_candidates_are_distinct_and_eligible(source):
    eligible = hash_ids(f"i{n}" for n in range(0, 200, 7))
    history = make_history("i3", "unknown")
    candidates = source.retrieve_candidates(history, NO_ITEMS, lambda h: np.isin(h, eligible), 20)
    assert sorted(candidates.item_hashes) == sorted(eligible)


def test_features_do_not_depend_on_the_other_candidates(source):
    history = make_history("i20", "i50", "unknown", "i21")
    candidates = retrieve(source, history)
    hashes = np.append(candidates.item_hashes[::-3], hash_id("unknown"))
    subset = source.describe_items(history, NO_ITEMS, hashes)
    np.testing.assert_allclose(subset.features[:-1], candidates.features[::-3], atol=1e-5)


def test_weights_scale_the_final_score(source):
    candidates = retrieve(source, make_history("i20"))
    scores = np.random.default_rng(0).uniform(0.1, 0.9, (len(candidates.sources), 3)).astype("f")
    default = source.compute_final_scores(candidates, scores, scores[:, 0], False)
    weighted = source.compute_final_scores(candidates, scores, 2 * scores[:, 1], True)
    np.testing.assert_allclose(weighted, default * 2 * scores[:, 1] / scores[:, 0], rtol=1e-5)


def test_trending_items_rise_unless_their_id_is_unknown(source, store):
    store.import_items([("described", {"price": 5})])
    trending = hash_ids(["i190", "described", "undescribed"]), np.full(3, 5_000, np.float32)
    source.refresh(SimpleNamespace(find_trending_items=lambda time, limit: trending))
    candidates = retrieve(source, make_history())
    assert "trending" in get_sources(candidates, "i190")
    assert get_sources(candidates, "described") == {"trending", "new"}
    assert hash_id("undescribed") not in candidates.item_hashes
    assert set(recommend(source, make_history())[:2]) == {"i190", None}  # None: not indexed.


def test_a_new_item_is_promoted_to_position_10_and_has_related_items(source, store):
    store.put_items([("new", make_item_features(3)), ("i21", make_item_features(21))])
    source.refresh(None)
    candidates = retrieve(source, make_history("i20"))
    assert get_sources(candidates, "new") == {"new"}
    assert "new" not in get_sources(candidates, "i21")
    scores = compute_scores(source, candidates)
    before, after = (
        candidates.item_hashes[np.argsort(-values)].tolist()
        for values in (scores, source.promote_new_item(candidates, scores))
    )
    assert before.index(hash_id("new")) > after.index(hash_id("new")) == 9

    related = recommend(source, make_history(), hash_ids(["new"]))[:10]
    assert sum(int(item_id[1:]) % 7 == 3 for item_id in related) >= 4


def test_a_version_without_artifacts_names_the_remedy(version, store, tmp_path):
    source = CandidateSource(SimpleNamespace(directory=tmp_path, manifest=version.manifest), store)
    source.refresh(None)
    with pytest.raises(UserError, match="run `ccformer export`"):
        retrieve(source, make_history())
