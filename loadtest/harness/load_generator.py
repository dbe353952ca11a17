"""The load generator: ready-made HTTP/1.1 requests over keep-alive connections to loopback."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
import orjson

HOST = "127.0.0.1"

_MAX_CONNECTIONS = 512
_TIMEOUT_SECONDS = 30
_LENGTH = re.compile(rb"\ncontent-length: *(\d+)")

Traffic = Iterator[Sequence[bytes]]
"""Endless exchanges. An exchange's requests are sent one after another, and count as one."""


def format_request(method: str, path: str, body: Any = None) -> bytes:
    content = b"" if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
    headers = f"host: {HOST}\r\ncontent-type: application/json\r\ncontent-length: {len(content)}"
    return f"{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + content


@dataclass
class LoadResult:
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    """Of the exchanges that returned 200."""
    failures: Counter[str] = field(default_factory=Counter)
    """The others, by status or by the name of the error."""

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    @property
    def failure_count(self) -> int:
        return self.failures.total()

    def get_percentile_ms(self, percentile: float) -> float:
        return float(np.percentile(self.latencies or [np.nan], percentile)) * 1000


async def run_closed_loop(port: int, traffic: Traffic, seconds: float, callers: int) -> LoadResult:
    """Each caller starts an exchange as soon as its last one ends."""

    async def run_caller() -> None:
        while (now := perf_counter()) < session.start_time + seconds:
            await session.run_exchange(next(traffic), now)

    with _Session(port) as session:
        await asyncio.gather(*(run_caller() for _ in range(callers)))
    return session.result


async def run_open_loop(
    port: int, traffic: Traffic, seconds: float, rate: float, stop: asyncio.Event | None = None
) -> LoadResult:
    """Poisson arrivals that wait for no response. Latency counts from when each was due."""
    # Uniform times are a Poisson process that is known to have had just this many arrivals.
    count = max(1, round(rate * seconds))
    offsets = np.sort(np.random.default_rng(count).uniform(0, seconds, count)).tolist()
    with _Session(port) as session:
        async with asyncio.TaskGroup() as exchanges:
            for due in (session.start_time + offset for offset in offsets):
                # The loop's timers are in whole milliseconds, and may fire early.
                while (wait := due - perf_counter()) > 0:
                    await asyncio.sleep(max(wait, 0.001))
                if stop and stop.is_set():
                    break
                exchanges.create_task(session.run_exchange(next(traffic), due))
    return session.result


class _Session:
    def __init__(self, port: int) -> None:
        self.result, self.start_time = LoadResult(), perf_counter()
        self._port = port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)

    def __enter__(self) -> "_Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.result.seconds = perf_counter() - self.start_time
        for _reader, writer in self._idle:
            writer.close()

    async def run_exchange(self, requests: Sequence[bytes], due: float) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS), self._connections:
                for message in requests:
                    if (status := await self._send_request(message)) != "200":
                        self.result.failures[status] += 1
                        return
            self.result.latencies.append(perf_counter() - due)
        except (OSError, EOFError) as error:
            self.result.failures[type(error).__name__] += 1

    async def _send_request(self, message: bytes) -> str:
        while self._idle and self._idle[-1][0].at_eof():  # The server closed it while idle.
            self._idle.pop()[1].close()
        reader, writer = (
            self._idle.pop() if self._idle else await asyncio.open_connection(HOST, self._port)
        )
        try:
            writer.write(message)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            await reader.readexactly(int(_LENGTH.findall(head)[0]))
        except BaseException:
            writer.close()
            raise
        if b"connection: close" in head:
            writer.close()
        else:
            self._idle.append((reader, writer))
        return head[9:12].decode()
