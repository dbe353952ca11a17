import random

import pytest

from ccformer.store import open_store
from support.rankings import ITEM_IDS, REQUEST_TIME, START_TIME, have_equal_scores, make_events
from support.server import wait_until


@pytest.fixture(scope="module")
def servers(serve, new_home):
    """Two servers on one store, of which only the first has a cache."""
    home = new_home()
    with serve(home, "--cache-mb", 1) as cached, serve(home, "--cache-mb", 0) as uncached:
        yield cached, uncached


@pytest.mark.parametrize("seed", range(2))
def test_cache_changes_no_score(servers, exported, seed):
    cached, uncached = servers
    rng, user, sent_events = random.Random(seed), f"u{seed}", []

    def post_event(**fields):
        actions = rng.choice([[], ["click"], ["click", "like"], ["share"], ["hide"]])
        sent_events.append(
            {"user_id": user, "item_id": f"i{rng.randrange(220)}", "actions": actions} | fields
        )
        rng.choice(servers).post_events(sent_events[-1:])

    def append_events():
        for _ in range(rng.randint(1, 5)):
            post_event(
                timestamp=START_TIME + 600 * len(sent_events), request_id=f"r{len(sent_events)}"
            )

    def insert_late_event():
        post_event(
            timestamp=START_TIME + rng.randrange(600 * len(sent_events)),
            request_id=f"r{len(sent_events)}",
        )

    def add_action():
        post_event(
            **rng.choice(sent_events[-20:])
            | {"timestamp": START_TIME + 600 * len(sent_events), "actions": ["like"]}
        )

    def edit_item():
        rng.choice(servers).put_items(
            {rng.choice(sent_events[-20:])["item_id"]: {"price": rng.randrange(40)}}
        )

    def promote_version(version):
        with open_store(cached.home) as store:
            store.promote_version("ccformer", version)
        wait_until(lambda: all(s.get_live_versions()["ccformer"] == version for s in servers))

    hits = cached.get_metric("ccformer_cache_lookups_total", result="hit")
    append_events()
    for step in range(120):
        if step in (70, 95):
            promote_version(exported.second if step == 70 else exported.first)
        rng.choices([append_events, insert_late_event, add_action, edit_item], [5, 1, 1, 1])[0]()
        at = (
            START_TIME + rng.randrange(600 * len(sent_events))
            if rng.random() < 0.1
            else REQUEST_TIME
        )
        request = {"user_id": user, "candidates": ITEM_IDS[:5], "at": at}
        assert have_equal_scores(cached.rank(**request), uncached.rank(**request)), step
    assert len(sent_events) > 3 * 64
    assert cached.get_metric("ccformer_cache_lookups_total", result="hit") - hits == 117
    assert uncached.get_metric("ccformer_cache_bytes") == 0


def test_cache_evicts_least_recently_used_within_its_bound(servers):
    cached = servers[0]
    cached.post_events([event for n in range(80) for event in make_events(f"user{n}", 60)])
    for n in range(80):
        cached.rank(user_id=f"user{n}", candidates=ITEM_IDS[:1])
    assert 2**19 < cached.get_metric("ccformer_cache_bytes") <= 2**20
    for user, result in (("user79", "hit"), ("user0", "miss")):
        before = cached.get_metric("ccformer_cache_lookups_total", result=result)
        cached.rank(user_id=user, candidates=ITEM_IDS[:1])
        assert cached.get_metric("ccformer_cache_lookups_total", result=result) == before + 1


def test_bulk_import_invalidates_cached_item_features(servers):
    cached = servers[0]
    before = cached.rank(candidates=["bulk7"], at=REQUEST_TIME)
    with open_store(cached.home) as store:
        store.import_items((f"bulk{n}", {"price": 35}) for n in range(3000))
    assert not have_equal_scores(before, cached.rank(candidates=["bulk7"], at=REQUEST_TIME))
