"""How long a model takes as it is served: exported, on one core, without HTTP or the store."""

import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from ccformer.export.publishing.versions import publish_version
from ccformer.export.reference import make_synthetic_request
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.runtime.engines import EngineOptions
from ccformer.runtime.executor import Executor, HistoryState
from ccformer.training.trainable_model import TrainableModel

_REPEATS = 30


def measure_serving_latency(ranker: TrainableModel, candidates: int) -> dict[str, Any]:
    """With a full history: encoded from scratch (cold), and already encoded (cached)."""
    config = ranker.model.config
    tasks = [f"task{number}" for number in range(config.tasks)]
    with TemporaryDirectory() as home:
        versions = VersionRepository(Path(home))
        manifest = publish_version(
            versions, config.model, ranker, {}, tasks=tasks, trained_through=0, report={}
        )
        executor = Executor(versions.open(manifest.name, manifest.version), EngineOptions())
        request = make_synthetic_request(
            ranker.encoder, config.history - 1, candidates, ranker.model.alignment
        )

        def encode_history() -> list[HistoryState]:
            return executor.encode_histories([request.history], [None])

        cached = encode_history()
        return {
            "cold ms": _measure_ms(lambda: executor.score_candidates(encode_history(), [request])),
            "cached ms": _measure_ms(lambda: executor.score_candidates(cached, [request])),
            "engine": f"{executor.engine} {executor.precision}",
        }


def _measure_ms(call: Callable[[], object]) -> float:
    return 1000 * median(timeit.repeat(call, number=1, repeat=_REPEATS))
