import asyncio
from itertools import repeat

from ccformer.loadtest.harness.load_generator import (
    HOST,
    format_request,
    run_closed_loop,
    run_open_loop,
)
from ccformer.loadtest.harness.report import markdown


def run_against_server(load, respond):
    """Run `load(port)` against a server that answers each path with `await respond(path)`."""
    paths = []

    async def answer(reader, writer):
        while line := await reader.readline():
            await reader.readuntil(b"\r\n\r\n")
            paths.append(line.split()[1].decode())
            if (status := await respond(paths[-1])) is None:
                break
            writer.write(b"HTTP/1.1 %d x\r\nContent-Length: 2\r\n\r\n{}" % status)
        writer.close()

    async def main():
        async with await asyncio.start_server(answer, HOST, 0) as server:
            return await load(server.sockets[0].getsockname()[1])

    return asyncio.run(main()), paths


def cycle_get_requests(*paths):
    return [format_request("GET", path) for path in paths]


def test_an_exchange_counts_once_and_only_if_all_of_it_succeeds():
    async def respond(path):
        return {"/ok": 200, "/busy": 503, "/drop": None}[path]

    def traffic():
        yield from (
            cycle_get_requests("/ok", "/ok"),
            cycle_get_requests("/busy", "/ok"),
            cycle_get_requests("/ok", "/drop"),
        )
        stop.set()
        yield cycle_get_requests("/ok")

    stop = asyncio.Event()
    result, paths = run_against_server(
        lambda port: run_open_loop(port, traffic(), 60, 500, stop), respond
    )
    assert len(result.latencies) == 2
    assert result.failures == {"503": 1, "IncompleteReadError": 1}
    assert paths.count("/ok") == 4


def test_open_loop_keeps_sending_while_no_response_arrives():
    waiting, release = [], asyncio.Event()

    async def respond(path):
        waiting.append(path)
        if len(waiting) == 20:
            release.set()
        await release.wait()
        return 200

    traffic = repeat(cycle_get_requests("/"))
    result, _ = run_against_server(
        lambda port: run_open_loop(port, traffic, 20, 200, release), respond
    )
    assert len(result.latencies) >= 20
    assert not result.failure_count


def test_closed_loop_has_one_request_in_flight_for_each_caller():
    in_flight, seen = [], set()

    async def respond(path):
        in_flight.append(path)
        await asyncio.sleep(0.01)
        seen.add(len(in_flight))
        in_flight.pop()
        return 200

    traffic = repeat(cycle_get_requests("/"))
    result, paths = run_against_server(lambda port: run_closed_loop(port, traffic, 0.2, 3), respond)
    assert max(seen) == 3
    assert len(result.latencies) == len(paths)


def test_a_table_has_every_column_of_every_row():
    assert markdown(
        [{"name": "a", "rate": 1234.5678}, {"name": "b", "ms": 0.12345}]
    ).splitlines() == [
        "| name | rate  | ms    |",
        "| ---- | ----- | ----- |",
        "| a    | 1,235 |       |",
        "| b    |       | 0.123 |",
    ]
