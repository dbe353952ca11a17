"""`ccformer bench stress`: writes, overload, version swaps, a soak, and a large catalog."""

import asyncio
import shutil
from collections.abc import Sequence
from itertools import cycle, islice, repeat
from time import perf_counter
from typing import NamedTuple

import uvloop

from ccformer.common.errors import UserError
from ccformer.common.files import stage_directory
from ccformer.loadtest.harness import preparation, requests
from ccformer.loadtest.harness.load_generator import (
    LoadResult,
    Traffic,
    format_request,
    run_closed_loop,
    run_open_loop,
)
from ccformer.loadtest.harness.report import Report, Row, print_progress
from ccformer.loadtest.harness.workspace import Workspace
from ccformer.loadtest.suites.comparison import CALLERS
from ccformer.loadtest.suites.large_catalog import enlarge_workspace
from ccformer.runtime.artifacts.repository import write_manifest
from ccformer.runtime.engines.fused.instruction_sets import list_host_instruction_sets
from ccformer.store import open_store

_NORMAL_LOAD = 0.3
_SWAP_SECONDS = 120


class Sizes(NamedTuple):
    seconds: float
    swaps: int
    soak_seconds: float
    large_items: int


def run_suite(workspace: Workspace, report: Report, names: Sequence[str], sizes: Sizes) -> None:
    tests = {
        "writes": measure_writes,
        "overload": measure_overload,
        "swaps": measure_swaps,
        "soak": measure_soak,
        "large": measure_large,
    }
    if unknown := set(names).difference(tests):
        raise UserError(f"there is no stress test {min(unknown)!r}: choose from {', '.join(tests)}")
    preparation.prepare_workspace(workspace)
    for name in names or tests:
        print_progress(f"running {name}")
        with workspace.servers:
            report.add_table(name, uvloop.run(tests[name](workspace, sizes)))


class _TestServer:
    """A ccformer server, and the rankings to send it."""

    def __init__(self, workspace: Workspace, *options: str) -> None:
        self.server = workspace.start_server(["ccformer"], *options)
        self.bodies = requests.make_rank_bodies(workspace.workload, 2_000)
        self._ranks = requests.cycle_posts("/v1/rank", self.bodies)

    async def saturate(self, seconds: float) -> LoadResult:
        await run_closed_loop(self.server.port, self._ranks, seconds / 2, CALLERS)
        return await run_closed_loop(self.server.port, self._ranks, seconds, CALLERS)

    async def send_load(
        self,
        rate: float,
        seconds: float,
        traffic: Traffic | None = None,
        stop: asyncio.Event | None = None,
    ) -> LoadResult:
        return await run_open_loop(self.server.port, traffic or self._ranks, seconds, rate, stop)

    def summarize_result(self, name: str, result: LoadResult) -> Row:
        return {
            "traffic": name,
            "completed/s": result.rate,
            "p50 ms": result.get_percentile_ms(50),
            "p99 ms": result.get_percentile_ms(99),
            "max ms": result.get_percentile_ms(100),
            "failed": ", ".join(f"{n:,} x {reason}" for reason, n in result.failures.items()) or 0,
            "MB after": self.server.read_memory_mb(),
        }


async def measure_writes(workspace: Workspace, sizes: Sizes) -> list[Row]:
    target, workload = _TestServer(workspace, "--cache-mb", "0"), workspace.workload
    rate, seconds = (
        _NORMAL_LOAD * (await target.saturate(sizes.seconds / 2)).rate,
        2 * sizes.seconds,
    )
    rows = [target.summarize_result("ranking alone", await target.send_load(rate, seconds))]
    for batch in (100, 10):
        ranked, written = await asyncio.gather(
            target.send_load(rate, seconds),
            target.send_load(1_000 / batch, seconds, requests.generate_writes(workload, batch)),
        )
        rows.append(
            target.summarize_result(f"ranking under 1,000 events/s in batches of {batch}", ranked)
        )
        rows.append(
            target.summarize_result("those writes", written) | {"events/s": batch * written.rate}
        )
    traffic = requests.generate_writes(workload, 100)
    written = await run_closed_loop(target.server.port, traffic, sizes.seconds, CALLERS)
    return [
        *rows,
        target.summarize_result("batches of 100 alone", written) | {"events/s": 100 * written.rate},
    ]


async def measure_overload(workspace: Workspace, sizes: Sizes) -> list[Row]:
    target, seconds = _TestServer(workspace, "--cache-mb", "0"), 2 * sizes.seconds
    peak = await target.saturate(sizes.seconds)
    rows, probes = [target.summarize_result("saturated", peak)], ("/healthz", "/readyz", "/metrics")
    for attempt in ("5x capacity", "5x capacity, again"):
        overloaded, *probed = await asyncio.gather(
            target.send_load(5 * peak.rate, seconds),
            *(
                target.send_load(5, seconds, repeat([format_request("GET", path)]))
                for path in probes
            ),
        )
        rows.append(
            target.summarize_result(attempt, overloaded)
            | {"% of peak": 100 * overloaded.rate / peak.rate}
        )
        rows += map(target.summarize_result, probes, probed)
    return rows


async def measure_swaps(workspace: Workspace, sizes: Sizes) -> list[Row]:
    if len(workspace.versions.list_versions("ccformer")) < 2:
        _copy_version(workspace)
    target = _TestServer(workspace, "--cache-mb", "0")
    server, versions = target.server, cycle(workspace.versions.list_versions("ccformer")[-2:])
    rate = _NORMAL_LOAD * (await target.saturate(sizes.seconds / 2)).rate
    rows = [target.summarize_result("no swaps", await target.send_load(rate, 2 * sizes.seconds))]

    async def swap(count: int, done: asyncio.Event) -> None:
        with open_store(server.directory) as store:
            for version in islice(versions, count):
                await asyncio.to_thread(store.promote_version, "ccformer", version)
                deadline = perf_counter() + _SWAP_SECONDS
                while (await asyncio.to_thread(server.get_model_info))["version"] != version:
                    if perf_counter() > deadline:
                        raise UserError(f"version {version} did not go live")
                    await asyncio.sleep(0.1)
        done.set()

    # In two halves, so that memory can be seen to be constant.
    for count in filter(None, (sizes.swaps // 2, sizes.swaps - sizes.swaps // 2)):
        done = asyncio.Event()
        load = target.send_load(rate, count * _SWAP_SECONDS, stop=done)
        ranked, _ = await asyncio.gather(load, swap(count, done))
        rows.append(
            target.summarize_result(f"{count} swaps", ranked) | {"s a swap": ranked.seconds / count}
        )
    return rows


def _copy_version(workspace: Workspace) -> None:
    """Under an id that sorts first, so that other runs go on serving the original."""
    original, copy = workspace.open_version(), "0-copy"
    with stage_directory(workspace.versions.get_directory("ccformer", copy)) as directory:
        shutil.copytree(original.directory, directory, dirs_exist_ok=True)
        write_manifest(directory, original.manifest.model_copy(update={"version": copy}))


async def measure_soak(workspace: Workspace, sizes: Sizes) -> list[Row]:
    """Browsing, with item edits, user lookups, scrapes and rankings of other sizes among it."""
    target, workload = _TestServer(workspace), workspace.workload
    bodies, others = target.bodies, []
    for number, body in enumerate(bodies[:200]):
        item = {"item_id": body["candidates"][0], "features": {"price": number}}
        sized = body | {"candidates": [c for b in bodies[: number % 12] for c in b["candidates"]]}
        others += [
            [format_request("PUT", "/v1/items", {"items": [item]})],
            [format_request("GET", f"/v1/users/{body['user_id']}")],
            [format_request("GET", "/metrics")],
            [
                format_request(
                    "POST", "/v1/rank", sized | {"candidates": sized["candidates"][:10_000]}
                )
            ],
            [format_request("POST", "/v1/rank", {"candidates": body["candidates"][: 1 + number]})],
        ]
    pairs, rest = requests.generate_browsing(workload, bodies), cycle(others)
    mixed = (next(rest if turn == 0 else pairs) for turn in cycle(range(10)))
    capacity = (await run_closed_loop(target.server.port, mixed, sizes.seconds, CALLERS)).rate
    part = sizes.soak_seconds / 5
    return [
        target.summarize_result(
            f"to {n * part:g} s", await target.send_load(capacity / 2, part, mixed)
        )
        for n in range(1, 6)
    ]


async def measure_large(workspace: Workspace, sizes: Sizes) -> list[Row]:
    """Candidates seldom repeat, so most are read from the store and from unread table pages."""
    precision = ("--precision", "int16") if list_host_instruction_sets() else ()
    enlarged = enlarge_workspace(workspace, sizes.large_items)
    target = _TestServer(enlarged, "--cache-mb", "0", *precision)
    ready = {
        "ready in s": target.server.ready_seconds,
        "MB when ready": target.server.read_memory_mb(),
    }
    fresh = requests.cycle_posts("/v1/rank", requests.make_rank_bodies(enlarged.workload, 10_000))
    ranked = await run_closed_loop(target.server.port, fresh, 4 * sizes.seconds, CALLERS)
    return [target.summarize_result(f"{sizes.large_items:,} items", ranked) | ready]
