"""The item and user routes, and the value rules of writes."""

from urllib.parse import quote

import pytest

from support.deployment import create_client


def build_event(user_id, item_id, **fields):
    event = {"user_id": user_id, "item_id": item_id, "actions": ["click"]}
    return event | {"timestamp": 1_700_000_000} | fields


def list_event_items(server, user_id):
    events = server.client.get(f"/v1/users/{quote(user_id, safe='')}").json()["events"]
    return sorted(event["item_id"] for event in events)


def merge_users(server, source, target):
    body = {"source_user_id": source, "target_user_id": target}
    return server.client.post("/v1/users/merge", json=body)


@pytest.mark.parametrize("item_id", ["plain", "a/b", "50%2F", "名前 1", "line\nbreak"])
def test_an_item_is_read_deleted_and_restored(server, item_id):
    client, path = server.client, f"/v1/items/{quote(item_id, safe='')}"
    assert client.get(path).status_code == 404
    for features in ({"color": "red"}, {"size": 3}):
        server.put_items({item_id: features})
        assert client.get(path).json() == {"item_id": item_id, "features": features}
        assert [client.delete(path).status_code for _ in range(2)] == [204, 204]
        assert client.get(path).status_code == 404


def test_listing_returns_every_item_once(server):
    item_ids, parameters = [], {"limit": 37}
    while True:
        page = server.client.get("/v1/items", params=parameters).json()
        assert len(page["items"]) <= 37
        item_ids += [item["item_id"] for item in page["items"]]
        if page["next_cursor"] is None:
            break
        parameters["cursor"] = page["next_cursor"]
    assert len(item_ids) == len(set(item_ids))
    assert {f"i{index}" for index in range(200)} <= set(item_ids)
    assert server.client.get("/v1/items?cursor=what").json()["error"]["field"] == "cursor"


@pytest.mark.parametrize("suffix", ["/", "/events", "//"])
def test_a_literal_slash_is_never_part_of_an_id(server, suffix):
    server.post_events([build_event("slash", "a")])
    for method in ("GET", "PUT", "DELETE"):
        for resource in ("users", "items"):
            response = server.client.request(method, f"/v1/{resource}/slash{suffix}", json={})
            assert response.status_code == 404
    assert list_event_items(server, "slash") == ["a"]


def test_merge_is_idempotent_redirects_later_events_and_shares_erasure(server):
    server.post_events([build_event("visitor", "a"), build_event("member", "b")])
    for _ in range(2):
        assert merge_users(server, "visitor", "member").json() == {"accepted": 1}
    server.post_events([build_event("visitor", "c")])
    assert list_event_items(server, "member") == ["a", "b", "c"]
    assert server.rank(user_id="visitor", candidates=["i1"])["history_length"] == 3
    assert merge_users(server, "visitor", "another member").status_code == 409

    assert server.client.delete("/v1/users/visitor").status_code == 204
    assert server.client.get("/v1/users/member").json()["erased"]
    assert merge_users(server, "new visitor", "member").json() == {"accepted": 0}


def test_a_user_may_be_named_merge(server):
    assert server.client.put("/v1/users/merge", json={"features": {"a": 1}}).status_code == 200
    assert server.client.get("/v1/users/merge").json()["features"] == {"a": 1}


@pytest.mark.parametrize("request_id", ["undefined", "null"])
def test_a_placeholder_request_id_does_not_merge_impressions(server, request_id):
    user_id = f"placeholder {request_id}"
    events = [
        build_event(user_id, "i1", timestamp=1_700_000_000 + 60 * index, request_id=request_id)
        for index in range(3)
    ]
    server.post_events(events)
    assert server.rank(user_id=user_id, candidates=["i1"])["history_length"] == 3


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (
            "POST events",
            {"events": [build_event("rules", "a", timestamp=20270105)]},
            "events.0.timestamp",
        ),
        ("POST events", {"events": [build_event("undefined", "a")]}, "events.0.user_id"),
        ("POST events", {"events": [build_event("rules", "null")]}, "events.0.item_id"),
        (
            "PUT items",
            {"items": [{"item_id": "rules", "features": {"price": "1,200"}}]},
            "items.0.features.price",
        ),
        ("PUT users/undefined", {"features": {}}, "user_id"),
        ("POST users/merge", {"source_user_id": "null", "target_user_id": "a"}, "source_user_id"),
    ],
)
def test_an_ambiguous_value_is_rejected_and_nothing_is_written(server, route, body, field):
    method, path = route.split()
    response = server.client.request(method, f"/v1/{path}", json=body)
    assert (response.status_code, response.json()["error"]["field"]) == (422, field)
    assert list_event_items(server, "rules") == []
    assert server.client.get("/v1/items/rules").status_code == 404


def test_an_h2c_upgrade_request_keeps_its_body(server):
    headers = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    with create_client(server.url, headers=headers) as client:
        response = client.post("/v1/rank", json={"candidates": ["i1"]})
    assert (response.http_version, len(response.json()["items"])) == ("HTTP/1.1", 1)
