"""ccformer.client. Each test runs with Client and with AsyncClient."""

import asyncio
import inspect
import pickle
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from ccformer.client import ApiError, AsyncClient, Client, TransportError

DOCUMENTATION_PATH = Path(__file__).parents[2] / "docs/client.md"


class BlockingAdapter:
    """Runs each coroutine of an AsyncClient to completion."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        method = getattr(self._client, name)
        return lambda *args, **kwargs: self._runner.run(method(*args, **kwargs))


@pytest.fixture(params=["sync", "async"])
def mode(request):
    return request.param


@pytest.fixture
def connect(mode):
    with ExitStack() as stack:

        def create_client(url, **options):
            options |= {"trust_env": False, "verify": False}
            if mode == "sync":
                return stack.enter_context(Client(url, **options))
            runner = stack.enter_context(asyncio.Runner())
            client = BlockingAdapter(AsyncClient(url, **options), runner)
            stack.callback(client.close)
            return client

        yield create_client


@pytest.fixture(scope="module")
def api_server(serve, new_home):
    with serve(new_home(with_dlrm=True), "--api-key", "clé") as server:
        server.client.headers.update({b"authorization": "Bearer clé".encode()})
        yield server


@pytest.fixture
def client(connect, api_server):
    return connect(api_server.url, api_key="clé\n", timeout_seconds=60)


@pytest.fixture
def retry_delays(monkeypatch):
    """Records the clients' sleeps instead of waiting."""
    delays = []

    async def record_delay(seconds):
        delays.append(seconds)

    module = sys.modules[Client.__module__]
    monkeypatch.setattr(module, "time", type("Time", (), {"sleep": delays.append}))
    monkeypatch.setattr(module, "asyncio", type("Asyncio", (), {"sleep": record_delay}))
    return delays


@contextmanager
def run_faulty_proxy(server, faults):
    """Forwards each POST to `server`. The first responses are replaced by `faults`: None closes
    the connection, and (status, headers) is sent as an HTML error page.
    """
    remaining_faults = list(faults)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            json_type = {"content-type": "application/json"}
            response = server.client.post(self.path, content=body, headers=json_type)
            status, headers, content = response.status_code, {}, response.content
            if remaining_faults:
                if (fault := remaining_faults.pop(0)) is None:
                    return
                (status, headers), content = fault, b"<html>"
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def test_every_v1_route_is_called_by_a_method(connect, api_server, mode):
    requests = []

    def record_request(request):
        requests.append(f"{request.method} {request.url.path}")
        return asyncio.sleep(0) if mode == "async" else None

    client = connect(api_server.url, api_key="clé", event_hooks={"request": [record_request]})
    item_id, user_id = f"item-{mode}", f"user-{mode}"

    assert client.put_items({item_id: {"price": np.float32(2.5)}}).accepted == 1
    assert client.get_item(item_id).features == {"price": 2.5}
    first_page = client.list_items(limit=150)
    second_page = client.list_items(cursor=first_page.next_cursor)
    assert len({item.item_id for item in first_page.items + second_page.items}) == 201
    assert client.delete_item(item_id) is None

    assert client.put_user(user_id, {"country": "k1"}).accepted == 1
    event = {"user_id": f"visitor-{mode}", "item_id": "i1", "actions": ["click"]}
    assert client.post_events(iter([event])).accepted == 1
    assert client.merge_users(source_user_id=event["user_id"], target_user_id=user_id).accepted
    assert [event.item_id for event in client.get_user(user_id).events] == ["i1"]

    for model in (None, "dlrm"):
        response = client.rank(np.array(["i1", "i2"]), user_id=user_id, model=model, top_k=None)
        expected = api_server.rank(model, user_id=user_id, candidates=["i1", "i2"])["items"]
        assert [item.item_id for item in response.items] == [item["item_id"] for item in expected]
        assert (response.model, response.history_length) == (model or "ccformer", 1)
        response = client.recommend(
            user_id=user_id, model=model, top_k=3, filter={"category": "c2"}, explain=True
        )
        assert [int(item.item_id[1:]) % 7 for item in response.items] == [2, 2, 2]
        assert response.items[0].explanation.features

    assert {model.name for model in client.list_models().models} == {"ccformer", "dlrm"}
    assert client.get_experiment()["experiment"] is None
    assert client.delete_user(user_id) is None
    assert client.get_user(user_id).erased

    paths = api_server.client.get("/openapi.json").json()["paths"]
    for path in (path for path in paths if path.startswith("/v1/")):
        for method in paths[path]:
            pattern = re.sub(r"\{.*?\}", "[^/]+", f"{method.upper()} {path}")
            assert any(re.fullmatch(pattern, request) for request in requests), pattern


def test_scoring_options_match_the_request_schemas():
    from ccformer.client.client import ScoringOptions
    from ccformer.service.schemas import ScoringRequest

    assert ScoringOptions.__annotations__.keys() == ScoringRequest.model_fields.keys()
    with Client(verify=False) as client:
        assert next(iter(inspect.signature(client.rank).parameters)) == "candidates"


@pytest.mark.parametrize("user_id", ["..", "a/b?c#d", "%2F é\n", "merge", 7])
def test_ids_survive_the_path_and_the_routing_header(client, user_id):
    client.put_user(user_id, {"name": str(user_id)})
    user = client.get_user(user_id)
    assert (user.user_id, user.features) == (str(user_id), {"name": str(user_id)})
    assert len(client.rank(["i1"], user_id=user_id).items) == 1


def test_error_names_the_field_and_is_not_retried(client, retry_delays):
    with pytest.raises(ApiError, match=r"^weights\.buy: Unknown task.*HTTP 422") as caught:
        client.rank(["i1"], weights={"buy": 1})
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status_code, error.field, len(error.request_id)) == (422, "weights.buy", 24)
    with pytest.raises(ApiError, match=r"^topk: .*valid fields.*top_k"):
        client.rank(["i1"], topk=1)
    with pytest.raises(ApiError, match=r"^candidates: "):
        client.rank("i1")
    with pytest.raises(ApiError, match=r"^items\.0\.features\.price: "):
        client.put_items({"i1": {"price": float("nan")}})
    assert retry_delays == []


def test_retry_after_lost_responses_stores_each_event_once(connect, client, api_server, mode):
    user_id = f"retried-{mode}"
    events = [
        {"user_id": user_id, "item_id": "i1", "actions": ["click"], "request_id": request_id}
        for request_id in ("r1", "r2")
    ]
    with run_faulty_proxy(api_server, [None, (502, {})]) as url:
        assert connect(url).post_events(events).accepted == 2
    assert [event.request_id for event in client.get_user(user_id).events] == ["r2", "r1"]
    assert client.rank(["i1"], user_id=user_id).history_length == 2
    assert "timestamp" not in events[0]


def test_retries_wait_for_retry_after(connect, api_server, retry_delays):
    retry_time = datetime.now(UTC) + timedelta(seconds=29)
    headers = [{"retry-after": value} for value in (format_datetime(retry_time, True), "7", "?")]
    with run_faulty_proxy(api_server, [(503, header) for header in headers]) as url:
        assert len(connect(url).rank(["i1"]).items) == 1
    date_delay, seconds_delay, backoff = retry_delays
    assert retry_time.timestamp() - time.time() - 1 <= date_delay <= 29.1
    assert 7 < seconds_delay <= 7.2
    assert 0.2 <= backoff <= 0.4


def test_retries_are_bounded(connect, api_server, retry_delays):
    faults = [(503, {})] * 3 + [(503, {"retry-after": "3600"}), (200, {})]
    with run_faulty_proxy(api_server, faults) as url:
        client = connect(url, max_retries=2)
        for expected in ("HTTP 503", "HTTP 503", "check the client's `url`"):
            with pytest.raises(ApiError, match=expected):
                client.rank(["i1"])
    assert len(retry_delays) == 2


def test_unresponsive_server_times_out(connect, retry_delays):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(TransportError, match="Timeout on attempt 2"):
            connect(url, timeout_seconds=0.05, max_retries=1).list_models()


def test_invalid_constructor_arguments_are_named():
    with pytest.raises(ValueError, match="`url`"):
        Client("localhost:8000")
    with pytest.raises(ValueError, match=r"^`api_key` contains a control character$"):
        Client(api_key="secret\nkey")


def test_documented_loop_runs_without_loading_heavy_packages(api_server):
    example = re.search(r"```python\n(.*?)```", DOCUMENTATION_PATH.read_text(), re.DOTALL)[1]
    assert len(example.strip().splitlines()) <= 10
    example = example.replace("http://127.0.0.1:8000", api_server.url).replace("KEY", "clé")
    script = f"{example}\nimport sys; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    heavy = {"torch", "scipy", "numba", "onnxruntime", "openvino", "duckdb", "fastapi", "redis"}
    assert not heavy.intersection(result.stdout.splitlines()[-1].split())
    events = api_server.client.get("/v1/users/u1").json()["events"]
    assert sorted(event["actions"] for event in events) == [[]] * 10 + [["click"]]
