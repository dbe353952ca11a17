import random
import time
from urllib.parse import quote

import numpy as np

from ccformer.common.time_utils import SECOND
from ccformer.store import EventBatch, Ranking, open_store
from support.rankings import ITEM_IDS, START_TIME, have_equal_scores, make_events, make_history
from support.server import Server, wait_until


def get_user(server, user_id, **query):
    return server.client.get(f"/v1/users/{quote(user_id, safe='')}", params=query).json()


def list_user_pages(server, user_id, limit):
    pages = [get_user(server, user_id, limit=limit)]
    while cursor := pages[-1]["next_cursor"]:
        pages.append(get_user(server, user_id, limit=limit, cursor=cursor))
    return pages


def import_events(home, events):
    names = ["like", "click"]
    batch = EventBatch(
        names,
        [event["user_id"] for event in events],
        [event["item_id"] for event in events],
        np.array([event["timestamp"] * SECOND for event in events]),
        np.array([sum(1 << names.index(name) for name in event["actions"]) for event in events]),
        [event.get("request_id") for event in events],
    )
    with open_store(home) as store:
        store.import_events([batch])


def test_each_type_of_write_changes_the_next_ranking(server):
    def rank_candidates():
        return server.rank(user_id="u10", candidates=["i1", "fresh"])

    writes = [
        lambda: server.post_events(make_events("u10", 1)),
        lambda: server.post_events([make_events("u10", 1)[0] | {"item_id": "past"}]),
        lambda: server.put_items({"fresh": {"category": "c1"}}),
        lambda: server.put_items({"past": {"price": 35}}),
        lambda: server.put_items({"past": {"price": None}}),
        lambda: server.client.put("/v1/users/u10", json={"features": {"country": "k1"}}),
    ]
    for write in writes:
        before = rank_candidates()
        write()
        assert not have_equal_scores(before, rank_candidates(), 1e-7)


def test_features_merge_and_null_removes_one(server):
    for features in ({"a": 1, "b": ["x", 2]}, {"a": None, "c": True}):
        assert server.client.put("/v1/users/a%2Fb%0A", json={"features": features}).is_success
    assert get_user(server, "a/b\n")["features"] == {"b": ["x", 2], "c": True}
    assert get_user(server, "a/b")["features"] == {}


def test_live_events_in_any_order_with_retries_equal_an_import(server):
    rng = random.Random(0)
    rows = [
        {
            "item_id": f"i{rng.randrange(12)}",
            "timestamp": START_TIME + 60 * rng.randrange(40),
            "actions": rng.choice([[], ["click"], ["like"]]),
            "request_id": rng.choice([None, f"r{rng.randrange(6)}"]),
        }
        for _ in range(150)
    ]
    import_events(server.home, [row | {"user_id": "imported"} for row in rows])
    sent = [row | {"user_id": "live"} for row in rng.sample(rows * 2, 300)]
    for start in range(0, len(sent), 17):
        server.post_events(sent[start : start + 17])
    for at in (None, START_TIME + 1200):
        imported = server.rank(user_id="imported", candidates=ITEM_IDS, at=at)
        assert imported["history_length"] > 30
        assert have_equal_scores(imported, server.rank(user_id="live", candidates=ITEM_IDS, at=at))
        assert have_equal_scores(imported, server.rank(history=rows, candidates=ITEM_IDS, at=at))


def test_events_without_a_time_are_distinguished_by_request_id(server):
    event = {"user_id": "timeless", "item_id": "i1", "actions": []}
    for _ in range(2):
        server.post_events([event | {"request_id": "r1"}, event | {"request_id": "r2"}])
    assert server.rank(user_id="timeless", candidates=[])["history_length"] == 2


def test_a_write_is_atomic(server):
    valid_events = make_events("atomic", 3)
    invalid_fields = [
        ("actions", ["buy"]),
        ("timestamp", time.time() + 86_400),
        ("timestamp", -5),
        ("timestamp", None),
        ("context", {"page": "x" * 8192}),
    ]
    for field, value in invalid_fields:
        response = server.client.post(
            "/v1/events", json={"events": [*valid_events, valid_events[0] | {field: value}]}
        )
        assert response.status_code == 422
        assert response.json()["error"]["field"] == f"events.3.{field}"
    assert get_user(server, "atomic")["events"] == []


def test_a_user_is_paginated(server):
    extra = {"request_id": "r", "context": {"tab": "1"}, "value": 2.5}
    server.post_events([event | extra for event in make_events("paged", 25)])
    pages = list_user_pages(server, "paged", 10)
    events = [event for page in pages for event in page["events"]]
    assert len(pages) == 3
    assert [e["item_id"] for e in events] == [e["item_id"] for e in make_history(25)[::-1]]
    assert (
        events[-1] == {"item_id": "i0", "timestamp": "2023-11-14T22:13:20Z", "actions": []} | extra
    )


def test_a_users_rankings_are_paginated_too(server):
    server.post_events(make_events("ranked", 3))
    with open_store(server.home) as store:
        store.log_rankings([Ranking(f"r{n}", "ranked", n, "m", "v", ["a"], [1]) for n in range(5)])
    pages = list_user_pages(server, "ranked", 2)
    assert [len(page["events"]) for page in pages] == [2, 1, 0]
    request_ids = [ranking["request_id"] for page in pages for ranking in page["rankings"]]
    assert request_ids == ["r4", "r3", "r2", "r1", "r0"]


def test_an_erased_user_is_unknown_and_stays_so(server):
    server.post_events(make_events("u11", 20))
    anonymous = server.rank(candidates=ITEM_IDS)
    cached_before = server.get_metric("ccformer_cache_bytes")
    assert not have_equal_scores(anonymous, server.rank(user_id="u11", candidates=ITEM_IDS))
    assert server.get_metric("ccformer_cache_bytes") > cached_before

    assert server.client.delete("/v1/users/u11").status_code == 204
    assert server.post_events(make_events("u11", 3)) == {"accepted": 0}
    import_events(server.home, make_events("u11", 20))
    server.client.put("/v1/users/u11", json={"features": {"country": "k1"}})
    assert have_equal_scores(anonymous, server.rank(user_id="u11", candidates=ITEM_IDS))
    assert server.get_metric("ccformer_cache_bytes") == cached_before
    user = get_user(server, "u11")
    assert (user["erased"], user["features"], user["events"]) == (True, {}, [])


def test_a_new_site_collects_events_before_it_has_a_model(tmp_path):
    now = int(time.time())
    import_events(tmp_path, make_events("old", 3) + make_events("recent", 3, now - 600))
    with Server(
        tmp_path, "--workers", 1, env={"CCFORMER_ACTIONS": "buy", "CCFORMER_RETENTION_DAYS": "30"}
    ) as server:
        response = server.rank(user_id="u", candidates=["b", "a", "b", "c"], top_k=2)
        assert (response["model"], response["version"]) == (None, None)
        assert response["items"] == [
            {"item_id": item, "score": 0, "scores": {}, "known": False} for item in "ba"
        ]
        event = {"item_id": "a", "actions": ["buy"], "request_id": response["request_id"]}
        assert server.post_events([event | {"user_id": "u"}]) == {"accepted": 1}
        assert server.client.get("/readyz").status_code == 200

        wait_until(lambda: get_user(server, "old")["events"] == [])
        assert len(get_user(server, "recent")["events"]) == 3
