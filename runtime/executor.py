"""A version, loaded on the fastest engine that passes the parity check."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from ccformer.common.errors import UserError
from ccformer.features.arrays import Floats
from ccformer.features.encoder import EncodedHistory, EncodedRequest
from ccformer.runtime.artifacts.manifest import Manifest
from ccformer.runtime.artifacts.reference import Reference, get_tolerance
from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.device.remote_engine import RemoteEngine
from ccformer.runtime.engines import EngineOptions, get_engine_class, list_engine_configs
from ccformer.runtime.engines.base import Engine, EngineConfig, EngineUnavailableError, HistoryState

__all__ = ["Executor", "HistoryState"]

logger = logging.getLogger(__name__)


class Executor:
    """Thread-safe: up to `options.threads` callers run at once, and others block."""

    def __init__(self, version: Version, options: EngineOptions) -> None:
        first: Engine[Any]
        if options.device_address:
            first = RemoteEngine(version, options.device_address)
        else:
            first = _select_engine(version, options)
        self.engine, self.precision = first.config.engine, first.config.precision
        self.max_batch_size, self.is_batch_invariant = (
            first.max_batch_size,
            first.is_batch_invariant,
        )
        self.get_padded_length = first.get_padded_length
        self._idle_engines: SimpleQueue[Engine[Any]] = SimpleQueue()

        example = Reference.load(version.directory).requests[0]

        def add_engine(index: int) -> None:
            engine = first.clone() if index else first
            engine.warm_up_buckets(example)
            self._idle_engines.put(engine)

        with ThreadPoolExecutor(options.threads) as pool:
            list(pool.map(add_engine, range(options.threads)))

    def encode_histories(
        self, histories: Sequence[EncodedHistory], previous: Sequence[HistoryState | None]
    ) -> list[HistoryState]:
        """Each previous state is extended in place, and must not be used again."""
        engine = self._idle_engines.get()
        try:
            return engine.encode_histories(histories, previous)
        finally:
            self._idle_engines.put(engine)

    def score_candidates(
        self, states: Sequence[HistoryState], requests: Sequence[EncodedRequest]
    ) -> list[Floats]:
        """Return each request's probabilities, [candidates, tasks]."""
        engine = self._idle_engines.get()
        try:
            return engine.score_candidates(states, requests)
        finally:
            self._idle_engines.put(engine)


def _select_engine(version: Version, options: EngineOptions) -> Engine[Any]:
    reference, reasons = Reference.load(version.directory), []
    for config in list_engine_configs(options):
        engine_class = get_engine_class(config)
        if options.precision == "auto" and not engine_class.is_preferred(config):
            continue
        try:
            _check_export_result(version.manifest, config, options)
            engine = engine_class(version, config)
            error = reference.measure_error(engine.score_request)
            if error <= (tolerance := get_tolerance(config.precision)):
                return engine
            raise EngineUnavailableError(
                f"parity check failed: max_abs_error={error:.1e} exceeds tolerance={tolerance:.1e}"
            )
        except EngineUnavailableError as reason:
            reasons.append(f"{config}: {reason}")
            logger.info("not using %s", reasons[-1])
    raise UserError(f"no engine can serve {version.directory} ({'; '.join(reasons)})")


def _check_export_result(manifest: Manifest, config: EngineConfig, options: EngineOptions) -> None:
    """A lower precision is a default only if export verified it on real rows."""
    result = manifest.parity.get(str(config))
    if config.precision in manifest.refused_precisions or (result and not result.passed):
        raise EngineUnavailableError("it failed the parity check at export")
    if config.precision not in ("fp32", options.precision) and not (result and result.is_verified):
        raise EngineUnavailableError(
            "export did not check it on real rows: run `ccformer export` on this machine, or"
            f" pass --precision {config.precision}"
        )
