"""Keys, scopes, and the Host and Origin checks."""

import json
import re
from contextlib import closing

import pytest

from ccformer.runtime.engines import EngineOptions
from ccformer.service.api.app import ROUTER_BUILDERS
from ccformer.service.api.route_table import UNLISTED_ROUTE, match_route
from ccformer.service.context import ServiceContext
from ccformer.service.settings import ServerSettings
from ccformer.store import open_store
from support.server import wait_until

KEY_NAMES = ("api", "rank", "write")
EVENT = {"user_id": "user-secret", "item_id": "item-secret", "timestamp": 1e9, "actions": []}
MERGE = {"source_user_id": "visitor-secret", "target_user_id": "user-secret"}


@pytest.fixture(scope="module")
def keyed_server(serve, tmp_path_factory):
    keys = {f"CCFORMER_{name.upper()}_KEY": f"{name}-secret\n" for name in KEY_NAMES}
    with serve(tmp_path_factory.mktemp("parent") / "new-home", env=keys) as server:
        yield server


@pytest.mark.parametrize(
    ("route", "body", "allowed_keys"),
    [
        ("POST /v1/rank", {"candidates": ["item-secret"]}, {"api", "rank"}),
        ("POST /v1/recommend", {}, {"api", "rank"}),
        ("POST /v2/models/x/infer", {}, {"api", "rank"}),
        ("GET /v1/models", None, {"api", "rank", "write"}),
        ("POST /v1/events", {"events": [EVENT]}, {"api", "write"}),
        ("GET /v1/items", None, {"api", "write"}),
        ("DELETE /v1/items/item-secret", None, {"api", "write"}),
        ("PUT /v1/users/user-secret", {"features": {}}, {"api", "write"}),
        ("GET /v1/users/user-secret", None, {"api"}),
        ("HEAD /v1/users/user-secret", None, {"api"}),
        ("DELETE /v1/users/erased-secret", None, {"api"}),
        ("POST /v1/users/merge", MERGE, {"api"}),
        ("GET /v1/experiment", None, {"api"}),
        ("GET /v1/console/metrics", None, {"api"}),
        ("GET /not/in/the/table", None, {"api"}),
        ("POST /metrics", None, {"api"}),
        ("GET /%761/users/user-secret", None, {"api"}),
    ],
)
def test_each_key_opens_only_its_routes(keyed_server, route, body, allowed_keys):
    def get_status(headers):
        return keyed_server.client.request(*route.split(), json=body, headers=headers).status_code

    assert get_status({}) == get_status({"authorization": "Bearer wrong-secret"}) == 401
    for name in KEY_NAMES:
        status = get_status({"authorization": f"Bearer {name}-secret"})
        assert status not in (401, 403, 500) if name in allowed_keys else status == 403


def test_public_routes_need_no_key_and_the_log_has_no_secrets(keyed_server):
    client = keyed_server.client
    for path in ("/healthz", "/readyz", "/metrics", "/openapi.json", "/"):
        assert client.get(path).status_code == client.head(path).status_code == 200
    response = client.get("/v1/users/user-secret", headers={"authorization": "Bearer rank-secret"})
    assert "--api-key" in response.json()["error"]["message"]
    wait_until(lambda: response.headers["x-request-id"] in keyed_server.read_log())
    last_entry = json.loads(keyed_server.read_log().splitlines()[-1])
    assert (last_entry["route"], last_entry["status"]) == ("users", 403)
    assert "secret" not in keyed_server.read_log()


def test_serve_reports_a_new_home_and_makes_it_private(keyed_server):
    wait_until(lambda: f"new home directory at {keyed_server.home}" in keyed_server.read_log())
    assert keyed_server.home.stat().st_mode & 0o777 == 0o700


def test_every_endpoint_has_a_row_in_the_route_table(tmp_path):
    open_store(tmp_path).close()
    with closing(ServiceContext(ServerSettings(home=tmp_path), EngineOptions())) as context:
        routes = [route for build in ROUTER_BUILDERS for route in build(context).routes]
    assert len(routes) > 15
    for route in routes:
        for method in getattr(route, "methods", ()):
            path = re.sub(r"{.*?}", "x", route.path)
            assert match_route(method, path)[0] is not UNLISTED_ROUTE, (method, route.path)


def test_a_web_page_cannot_use_a_server_that_has_no_key(server):
    def get_status(**headers):
        return server.client.get("/v1/users/u1", headers=headers).status_code

    for host in ("pages.example:8000", "localhost.pages.example"):
        assert get_status(host=host) == 403
    for origin in ("http://pages.example", "null", "http://127.0.0.1:1"):
        assert get_status(origin=origin) == 403
    assert get_status(origin=server.url) == 200
    assert get_status(host="localhost:1") == get_status(host="[::1]:1") == 200
