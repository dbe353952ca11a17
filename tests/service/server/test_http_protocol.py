"""The HTTP protocol and middleware on a loopback socket, in front of an echo handler."""

import asyncio
import re
import socket
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from ccformer.common.errors import OverloadedError
from ccformer.service.api import middleware as middleware_module
from ccformer.service.api.middleware import RequestMiddleware
from ccformer.service.api.request_context import HttpResponse
from ccformer.service.json_logging import JsonLogHandler
from ccformer.service.metrics import RequestMetrics
from ccformer.service.server import http_protocol
from ccformer.service.settings import ServerSettings

TIMEOUT_SECONDS = 0.05


class EchoHandler:
    def check_capacity(self, route):
        pass

    async def handle_request(self, call):
        if call.body == b"slow":
            await asyncio.sleep(4 * TIMEOUT_SECONDS)
        if call.body == b"invalid status":
            return HttpResponse(999, [], b"")
        if call.body == b"overload":
            raise OverloadedError("overloaded")
        return HttpResponse(200, [], b"x" * 2**24 if call.body == b"large" else b"<%b>" % call.body)


def build_request(body, *headers, content_type=b"application/json"):
    lines = b"POST /v1/rank HTTP/1.1", b"host: localhost", b"content-type: " + content_type
    if not any(b"chunked" in header for header in headers):
        headers = *headers, b"content-length: %d" % len(body)
    return b"\r\n".join((*lines, *headers, b"", body))


@asynccontextmanager
async def run_server(max_connections=100):
    middleware = RequestMiddleware(
        EchoHandler(), ServerSettings(home=Path()), RequestMetrics(), JsonLogHandler()
    )
    manager, writers = http_protocol.ConnectionManager(middleware, max_connections), []
    listener = await manager.loop.create_server(manager.create_protocol, "127.0.0.1", 0)

    async def connect(data=b""):
        client = socket.create_connection(listener.sockets[0].getsockname())
        client.sendall(data)
        reader, writer = await asyncio.open_connection(sock=client)
        writers.append(writer)
        return reader, writer

    try:
        async with asyncio.timeout(60):
            yield SimpleNamespace(connect=connect, manager=manager, middleware=middleware)
    finally:
        for writer in writers:
            writer.transport.abort()
        listener.close()
        await manager.close(0)


def exchange(*chunks):
    """Send `chunks`, and return everything received until the server closes the connection."""

    async def run():
        async with run_server() as server:
            reader, writer = await server.connect(chunks[0])
            for chunk in chunks[1:]:
                await asyncio.sleep(0.001)
                writer.write(chunk)
            return await reader.read()

    return uvloop.run(run())


def parse_statuses(responses):
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", responses)]


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.fixture
def short_timeouts(monkeypatch):
    for name in ("READ_TIMEOUT", "WRITE_TIMEOUT", "IDLE_TIMEOUT", "SWEEP_INTERVAL"):
        monkeypatch.setattr(http_protocol, f"{name}_SECONDS", TIMEOUT_SECONDS)


SLOW_REQUEST = build_request(b"slow")
CLOSE = b"connection: close"
UPGRADE = b"connection: Upgrade, HTTP2-Settings", b"upgrade: h2c", b"http2-settings: AAMAAABk"
CHUNKED = b"transfer-encoding: chunked"
PIPELINE = (
    build_request(b"a", *UPGRADE)
    + build_request(b"b", content_type=b"text/plain")
    + build_request(b"1\r\nc\r\n1\r\nd\r\n0\r\nhost: trailer\r\n\r\n", CHUNKED, *UPGRADE)
    + build_request(b"e", CLOSE)
)


@pytest.mark.parametrize("missing_count", [0, 1, 4, 20, len(SLOW_REQUEST)])
def test_only_an_incomplete_request_times_out(short_timeouts, missing_count):
    response = exchange(SLOW_REQUEST[: len(SLOW_REQUEST) - missing_count])
    assert response == b"" if missing_count else response.endswith(b"<slow>")


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.sets(st.integers(1, len(PIPELINE) - 1), max_size=6))
def test_pipelined_and_h2c_requests_are_answered_in_order_for_any_split(offsets):
    offsets = [0, *sorted(offsets), len(PIPELINE)]
    responses = exchange(*(PIPELINE[a:b] for a, b in pairwise(offsets)))
    assert parse_statuses(responses) == [200, 415, 200, 200]
    assert re.findall(rb"<(\w+)>", responses) == [b"a", b"cd", b"e"]


@pytest.mark.parametrize(
    ("data", "expected_statuses"),
    [
        (b"nonsense\r\n\r\n", [400]),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", [400]),
        (build_request(b"a", b"content-length: 2"), [400]),
        (build_request(b"a") + b"nonsense\r\n\r\n", [200]),
        (build_request(b"a").replace(b"HTTP/1.1", b"HTTP/1.0"), [200]),
        (build_request(b"a", CLOSE) + build_request(b"b"), [200]),
        (build_request(b"a", b"expect: 100-continue", CLOSE), [100, 200]),
        (build_request(b"a", b"expect: 100-continue", content_type=b"text/plain")[:-1], [415]),
        (build_request(b"a") * 200, [200] * (http_protocol.MAX_PIPELINED_REQUESTS + 1)),
        (build_request(b"a") + build_request(b"invalid status"), [200]),
    ],
    ids=range(10),
)
def test_connection_closes_after_the_expected_responses(data, expected_statuses):
    assert parse_statuses(exchange(data)) == expected_statuses


@pytest.mark.parametrize("request_count", [0, 1, 3])
def test_half_closed_connection_gets_a_response_to_each_complete_request(request_count):
    async def run():
        async with run_server() as server:
            reader, writer = await server.connect(SLOW_REQUEST * request_count + SLOW_REQUEST[:-1])
            writer.write_eof()
            return await reader.read()

    assert parse_statuses(uvloop.run(run())) == [200] * request_count


def test_head_response_has_the_length_of_the_body_but_no_body():
    responses = exchange(b"HEAD /healthz HTTP/1.1\r\n\r\n" + build_request(b"a", CLOSE))
    assert b"content-length: 2\r\n\r\nHTTP/1.1 200" in responses


def test_continue_follows_the_response_to_an_earlier_request():
    async def run():
        async with run_server() as server:
            head = build_request(b"a", b"expect: 100-continue", CLOSE)[:-1]
            reader, writer = await server.connect(SLOW_REQUEST + head)
            responses = await reader.readuntil(b"100 Continue")
            writer.write(b"a")
            return responses + await reader.read()

    assert parse_statuses(uvloop.run(run())) == [200, 100, 200]


@pytest.mark.parametrize("limit", ["WRITE_TIMEOUT_SECONDS", "MAX_UNSENT_BYTES"])
def test_client_that_never_reads_is_disconnected(monkeypatch, limit):
    monkeypatch.setattr(http_protocol, "SWEEP_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(http_protocol, limit, 0.1)

    async def run():
        async with run_server() as server, asyncio.timeout(25):
            await server.connect(build_request(b"large") * 3)
            await wait_until(lambda: server.manager.connections)
            await wait_until(lambda: not server.manager.connections)

    uvloop.run(run())


def test_connection_limit_closes_the_longest_idle_connection():
    async def run():
        async with run_server(max_connections=3) as server:
            busy, _ = await server.connect(SLOW_REQUEST)
            await wait_until(lambda: any(c.is_processing for c in server.manager.connections))
            idle_readers = [(await server.connect())[0] for _ in range(2)]
            newest, _ = await server.connect(build_request(b"new"))
            await newest.readuntil(b"<new>")
            await busy.readuntil(b"<slow>")
            assert await idle_readers[0].read() == b""
            assert not idle_readers[1].at_eof()

    uvloop.run(run())


def test_buffered_body_budget_is_released_when_a_connection_drops(monkeypatch):
    monkeypatch.setattr(middleware_module, "MAX_BUFFERED_BYTES", 120_000)
    request = build_request(b"x" * 100_000, CLOSE)

    async def run():
        async def get_statuses():
            reader, writer = await server.connect()
            writer.write(request)
            return parse_statuses(await reader.read())

        async with run_server() as server:
            _, stalled = await server.connect()
            stalled.write(request[:-1])
            await wait_until(lambda: server.middleware._buffered_bytes == 99_999)
            assert await get_statuses() == [503]
            stalled.close()
            await wait_until(lambda: not server.manager.connections)
            assert await get_statuses() == [200]

    uvloop.run(run())


def test_rejections_are_delayed_in_proportion_to_their_rate(monkeypatch):
    delays = []

    async def record_delay(seconds):
        delays.append(seconds)

    async def run():
        async with run_server() as server:
            with monkeypatch.context() as patch:
                patch.setattr(middleware_module, "perf_counter", lambda: 1000.0)
                patch.setattr(asyncio, "sleep", record_delay)
                headers = {b"content-type": b"application/json"}
                for _ in range(100):
                    await server.middleware.handle_request("POST", "/v1/rank", headers, b"overload")

    uvloop.run(run())
    assert delays == pytest.approx([min(0.004 * count, 0.25) for count in range(1, 100)])
