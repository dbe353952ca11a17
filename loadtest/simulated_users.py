"""An A/B test on the demo's simulated users, who browse through the real HTTP API."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from ccformer.client import Client, Event
from ccformer.common.errors import UserError
from ccformer.common.time_utils import get_current_time
from ccformer.data.simulator import TABS, TASKS, World
from ccformer.data.source import get_log_paths
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.service.experiments.lifecycle import start_experiment, stop_experiment
from ccformer.service.experiments.report.builder import Report, build_report
from ccformer.store import open_store

PAGE_SIZE = 8

_CANDIDATE_COUNT = 100
_USER_BATCH_SIZE = 100


def simulate_experiment(home: Path, store_url: str | None, max_pages: int, seed: int) -> Report:
    """Compare CCFormer with the DLRM, on a temporary server."""
    paths = get_log_paths(home / "simulated")
    if not paths["users"].exists():
        raise UserError(f"{home} is not a demo's home directory: run `ccformer demo` first")
    world = World(*(pq.read_metadata(paths[name]).num_rows for name in ("users", "items")))
    with open_store(home, store_url, create=False) as store:
        start_experiment(VersionRepository(home), store, "ccformer", "dlrm", simulated=True)
        try:
            with _run_server(home, store_url) as client:
                _simulate_browsing(client, world, max_pages, np.random.default_rng(seed))
        finally:
            experiment = stop_experiment(store)
        return build_report(store, experiment)


def _simulate_browsing(
    client: Client, world: World, max_pages: int, rng: np.random.Generator
) -> None:
    """Each click increases the probability that a user opens another page."""
    for start in range(0, world.users, _USER_BATCH_SIZE):
        users = list(range(start, min(start + _USER_BATCH_SIZE, world.users)))
        for _ in range(max_pages):
            if not users:
                break
            pages = [_open_page(client, world, user, rng) for user in users]
            client.post_events([event for page in pages for event in page])
            click_counts = np.array([sum("click" in e["actions"] for e in page) for page in pages])
            users = list(compress(users, rng.random(len(users)) > 0.6 * 0.8**click_counts))


def _open_page(client: Client, world: World, user: int, rng: np.random.Generator) -> list[Event]:
    """Rank sampled candidates, and return the user's events. A liked item is bought."""
    users, times = np.array([user]), np.array([get_current_time()])
    sampled = world.sample_impressions(users, times, min(_CANDIDATE_COUNT, world.items), rng)[0]
    candidates = {world.item_ids[item]: item for item in sampled}
    user_id, context = world.user_ids[user], {"tab": TABS[0]}
    response = client.rank(
        candidates=list(candidates), user_id=user_id, context=context, top_k=PAGE_SIZE
    )
    page = [candidates[item.item_id] for item in response.items]
    events = []
    for item, labels in zip(page, world.react(users, np.array([page]), times, rng)[0], strict=True):
        actions = list(compress(TASKS, labels))
        events.append(
            Event(
                user_id=user_id,
                item_id=world.item_ids[item],
                actions=actions,
                request_id=response.request_id,
                context=context,
                value=float(world.price[item]) if "like" in actions else None,
            )
        )
    return events


@contextmanager
def _run_server(home: Path, store_url: str | None) -> Iterator[Client]:
    """The server stops on SIGTERM, which flushes its ranking log."""
    command = [sys.executable, "-P", "-c", "from ccformer.cli.main import main; main()", "serve"]
    command += ["--home", str(home), "--port", "0", "--workers", "1", "--threads", "1"]
    command += ["--deadline-ms", "60000", "--no-log-requests"]
    # A CCFORMER_STORE in the user's shell must not send synthetic events to their real store.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("CCFORMER_")}
    environment |= {"CCFORMER_STORE": store_url or ""}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, env=environment, text=True
        ) as process,
    ):
        try:
            if not (line := process.stdout and process.stdout.readline()):
                log.seek(0)
                raise UserError(f"the server did not start:\n{log.read()[-2000:]}")
            with Client(line.split()[-1], timeout_seconds=120, trust_env=False) as client:
                yield client
        finally:
            process.terminate()
