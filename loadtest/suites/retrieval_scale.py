"""Throughput and memory of /v1/recommend beside /v1/rank, on a large synthetic catalog.

python -m ccformer.loadtest.suites.retrieval_scale DIRECTORY

The model has preset `small` and random weights. DIRECTORY is reused if it exists.
"""

import random
import time
from pathlib import Path

import numpy as np
import psutil
import typer
import uvloop

from ccformer.common.files import stage_directory
from ccformer.common.time_utils import MINUTE, get_current_time
from ccformer.export.exporter import export_version
from ccformer.export.parity import HeldOutSample
from ccformer.export.reference import make_synthetic_request
from ccformer.features.encoder import Encoder
from ccformer.features.history import HistoryRule
from ccformer.features.ids import hash_ids
from ccformer.features.spec import CounterSpec, Feature, FeatureGroup, FeatureSpec
from ccformer.loadtest.harness.load_generator import run_closed_loop
from ccformer.loadtest.harness.requests import cycle_posts
from ccformer.loadtest.harness.servers import Server, split_cores
from ccformer.retrieval.artifacts import ItemIds, RetrievalArtifacts
from ccformer.retrieval.combiner import Combiner
from ccformer.retrieval.index import RetrievalIndex
from ccformer.retrieval.neighbors import EventSequences
from ccformer.retrieval.vectors import ItemVectors
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.artifacts.repository import Version, VersionRepository
from ccformer.store import Event, open_store
from ccformer.training.config import TrainingConfig
from ccformer.training.trainable_model import TrainableModel

_EVENTS_PER_USER = 250
_STORED_USER_COUNT = 200
_CATEGORY_COUNT = 100
_HIDDEN_UNITS = 128
_ROUND_COUNT = 4


def measure_scale(
    directory: Path, item_count: int = 1_000_000, event_count: int = 8_000_000, seconds: float = 1.5
) -> None:
    if not directory.exists():
        with stage_directory(directory) as home:
            _create_home(home, item_count, event_count)
    print(f"retrieval memory: {_measure_memory_mb(directory):.0f} MB")

    rng, users = random.Random(0), [f"u{n}" for n in range(_STORED_USER_COUNT)]
    candidate_lists = ([f"i{n}" for n in rng.sample(range(item_count), 200)] for _ in users)
    bodies: dict[str, list[dict[str, object]]] = {
        "/v1/rank": [
            {"user_id": user, "candidates": candidates, "top_k": 20}
            for user, candidates in zip(users, candidate_lists, strict=True)
        ],
        "/v1/recommend": [{"user_id": user} for user in users],
    }
    rates: dict[str, list[float]] = {path: [] for path in bodies}
    with split_cores() as core:
        server = Server.start_ccformer(directory.resolve(), core, "--no-log-requests")
        try:
            for _ in range(1 + _ROUND_COUNT):  # The first round warms the caches.
                for path in bodies:
                    traffic = cycle_posts(path, bodies[path])
                    rates[path].append(
                        uvloop.run(run_closed_loop(server.port, traffic, seconds, 8)).rate
                    )
        finally:
            server.close()
    for path, values in rates.items():
        print(f"{path}: {np.median(values[1:]):.0f} requests/s, from {np.round(values[1:])}")


def _measure_memory_mb(home: Path) -> float:
    """Load the artifacts here. Mapped arrays count in full, even if their pages are unread."""
    repository, process = VersionRepository(home), psutil.Process()
    directory = repository.get_directory("ccformer", repository.list_versions("ccformer")[-1])
    before = process.memory_info()
    artifacts = RetrievalArtifacts.load(directory)
    after = process.memory_info()
    del artifacts
    array_bytes = sum(path.stat().st_size for path in directory.glob("retrieval_*.npy"))
    return float(after.rss - after.shared - before.rss + before.shared + array_bytes) / 1e6


def _create_home(home: Path, item_count: int, event_count: int) -> None:
    rng, item_ids = np.random.default_rng(0), [f"i{n}" for n in range(item_count)]
    hashes = hash_ids(item_ids)
    records = [{"category": f"c{n % _CATEGORY_COUNT}"} for n in range(item_count)]
    # A user stays in one category, within which popularity follows a power law.
    users = np.arange(event_count) // _EVENTS_PER_USER
    ranks = (item_count // _CATEGORY_COUNT * rng.random(event_count) ** 3).astype(np.int64)
    items = ranks * _CATEGORY_COUNT + users % _CATEGORY_COUNT
    times = (
        get_current_time() - (_EVENTS_PER_USER - np.arange(event_count) % _EVENTS_PER_USER) * MINUTE
    )
    is_click = rng.random(event_count) < 0.5

    spec = FeatureSpec(
        history=HistoryRule(256, ("click",), sees_ignored=True),
        item=FeatureGroup(features=(Feature(name="category", kind="category"),)),
        counters=CounterSpec(actions=("click",), rates=(0.5,), cross_features=("category",)),
    )
    model, encoder = TrainableModel.create(spec, 1, TrainingConfig()).model, Encoder(spec)
    tokens = encoder.item.tokenize(hashes, records)
    encoder = encoder.extend_vocabulary(np.concatenate(encoder.item.list_vocabulary_keys(tokens)))
    values = rng.integers(-127, 128, (encoder.table_row_count, model.config.width), np.int8)
    table = Int8Table(values, np.full(len(values), 1e-3, np.float32))

    def write_artifacts(version: Version) -> None:
        start_time, order = time.process_time(), hashes.argsort()
        indices = encoder.item.get_embedding_indices(
            encoder.item.lookup_feature_ids(tokens[order]), 0
        )
        vectors = ItemVectors.build(table, indices, np.arange(item_count))
        events = EventSequences(users, order.argsort()[items], times)
        index = RetrievalIndex.build(hashes[order], events, is_click, vectors)
        print(f"index built in {time.process_time() - start_time:.0f} CPU seconds")
        combiner = Combiner.create_prior(1)
        units = np.zeros((len(combiner.linear_weights), _HIDDEN_UNITS), np.float32)
        combiner = combiner._replace(
            hidden_weights=units, hidden_biases=units[0], output_weights=units[0]
        )
        sorted_ids = ItemIds.from_strings([item_ids[n] for n in order.tolist()])
        RetrievalArtifacts(index, sorted_ids, combiner).save(version.directory)

    requests = [make_synthetic_request(encoder, n, 1, model.alignment) for n in (0, 50, 255)]
    manifest = export_version(
        VersionRepository(home),
        "ccformer",
        model,
        encoder,
        table,
        tasks=["click"],
        trained_through=0,
        report={},
        held_out=HeldOutSample.from_unlabeled_requests(model, table, requests),
        write_artifacts=write_artifacts,
    )
    with open_store(home) as store:
        store.add_actions(["click"])
        store.import_items(zip(item_ids, records, strict=True))
        store.add_events(
            [
                Event(
                    f"u{users[n]}", item_ids[items[n]], int(times[n]), ["click"] * int(is_click[n])
                )
                for n in range(_STORED_USER_COUNT * _EVENTS_PER_USER)
            ]
        )
        store.promote_version("ccformer", manifest.version)


if __name__ == "__main__":
    typer.run(measure_scale)
