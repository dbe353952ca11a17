"""Runs the locustfile on each route in a subprocess, because importing locust monkey-patches."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import orjson

from ccformer.common.errors import UserError
from ccformer.loadtest.harness.report import Row, print_progress
from ccformer.store import open_store

LOCUSTFILE = Path(__file__).with_name("locustfile.py")

_SAMPLED_BATCHES = 10


@dataclass(frozen=True)
class LoadOptions:
    url: str
    seconds: int
    users: int
    candidates: int
    api_key: str | None


def sample_ids(home: Path, store_url: str | None) -> dict[str, list[str]]:
    """Return some users who have events, and the items in those events."""
    users, items = set[str](), set[str]()
    if store_url or home.exists():
        with open_store(home, store_url, create=False) as store:
            for batch in islice(store.scan_events(), _SAMPLED_BATCHES):
                users.update(batch.user_ids)
                items.update(batch.item_ids)
    if not users:
        print_progress(f"{home} has no events, so requests will use the demo's users and items")
        return {}
    return {"users": sorted(users), "items": sorted(items)}


def compare_routes(
    paths: Sequence[str], load_options: LoadOptions, ids: dict[str, list[str]]
) -> list[Row]:
    """Load one route at a time: in a mix, locust would send all at the same rate."""
    if importlib.util.find_spec("locust") is None:
        raise ModuleNotFoundError(name="locust")
    if not paths:
        raise UserError("--paths names no route")
    return [_run_locust(path, load_options, ids) for path in paths]


def _run_locust(path: str, load_options: LoadOptions, ids: dict[str, list[str]]) -> Row:
    print_progress(
        f"{load_options.users} users on {load_options.url}{path} for {load_options.seconds} s"
    )
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "ids.json").write_bytes(orjson.dumps(ids))
        options = {
            "locustfile": LOCUSTFILE,
            "host": load_options.url,
            "users": load_options.users,
            "spawn-rate": load_options.users,
            "run-time": load_options.seconds,
            "paths": path,
            "candidates": load_options.candidates,
            "ids": "ids.json" if ids else "",
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        process = subprocess.run(
            [sys.executable, "-m", "locust", "--headless", "--json", *flags],
            cwd=directory,
            env=os.environ | {"CCFORMER_API_KEY": load_options.api_key or ""},
            capture_output=True,
            text=True,
        )
    if not (stats := orjson.loads(process.stdout or "[]")):
        raise UserError(f"locust finished no request:\n{process.stderr[-2000:]}")
    return _summarize_stats(path, stats[0], process.stderr)


def _summarize_stats(path: str, stats: Row, log: str) -> Row:
    request_count, failure_count = stats["num_requests"], stats["num_failures"]
    if failure_count == request_count:
        raise UserError(f"every request to {path} failed.\n{log[log.rfind('Error report') :]}")
    counts = stats["response_times"]
    latencies_ms = np.repeat(np.array([*counts], float), [*counts.values()])
    seconds = stats["last_request_timestamp"] - stats["start_time"]
    return {
        "route": path,
        "QPS": (request_count - failure_count) / seconds,
        "p50 ms": float(np.percentile(latencies_ms, 50)),
        "p99 ms": float(np.percentile(latencies_ms, 99)),
        "requests": request_count,
        "failed": failure_count,
    }
