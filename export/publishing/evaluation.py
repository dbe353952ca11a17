"""Evaluates a published version."""

from pathlib import Path

import numpy as np

from ccformer.common.errors import UserError
from ccformer.common.time_utils import format_time
from ccformer.data.source import LogSource
from ccformer.data.store_import import prepare_for_store
from ccformer.export.publishing.versions import PublishedVersion
from ccformer.features.timestamps import parse_timestamp
from ccformer.retrieval.combiner import Combiner
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.store import Store
from ccformer.training.dataset.inputs import LogEncoder
from ccformer.training.dataset.split import require_events
from ccformer.training.dataset.statistics import EventStatistics
from ccformer.training.dataset.timeline import Period, Timeline
from ccformer.training.devices import resolve_device
from ccformer.training.evaluation.evaluator import Evaluator
from ccformer.training.evaluation.report import OutputPaths, Report
from ccformer.training.evaluation.top_k import DEFAULT_TOP_K, evaluate_top_k
from ccformer.training.retrieval.builder import RetrievalBuilder


def evaluate_version(
    published: PublishedVersion,
    source: LogSource,
    home: Path,
    store: Store,
    test_from: int | None,
    outputs: OutputPaths,
    device: str = "auto",
    top_k: int = DEFAULT_TOP_K,
) -> Report:
    """Evaluate on the log's users and times, with the store's earlier history and features."""
    manifest, source = published.manifest, published.inherit_source_options(source)
    ranker = published.ranker.to(resolve_device(device))
    outputs.check_paths(source)
    cutoff_time = manifest.trained_through
    if test_from is None:
        test_from = max(cutoff_time, parse_timestamp(manifest.report["split"]["test_from"]))
    elif test_from < cutoff_time:
        raise UserError(
            f"this version trained on events up to {format_time(cutoff_time)}: test from then on"
        )

    log = files = prepare_for_store(source, home, store, with_history=True)
    published.require_features(log)
    if source.events:
        files = prepare_for_store(source.allow_missing_tasks(), home, store)
    timeline = Timeline(log, manifest.tasks)
    first_time, last_time = files.info.valid_time_range
    period = Period(max(test_from, first_time), last_time + 1)
    training_period = Period(log.info.valid_time_range[0], cutoff_time)
    training_statistics = EventStatistics.from_period(timeline, training_period)
    active_users = files.users.hashes[np.diff(files.offsets) > 0]
    timeline.included_users = np.isin(log.users.hashes, active_users)
    hint = f"the version trained up to {format_time(cutoff_time)}, so give it a newer log"
    require_events(timeline, "test", period, hint)

    log_encoder = LogEncoder(timeline, ranker.encoder, ranker.model.alignment)
    row_limit = manifest.report["settings"]["evaluation_rows"]
    evaluator = Evaluator(ranker, log_encoder, row_limit, progress=True)
    report, predictions = evaluator.evaluate_test_period(period, training_statistics)
    retrieval_builder = RetrievalBuilder(ranker, log_encoder)
    directory = VersionRepository(home).get_directory(manifest.name, manifest.version)
    combiner = Combiner.load(directory)
    report["top_k"] = (
        evaluate_top_k(retrieval_builder, combiner, period, top_k) if combiner else None
    )
    if not combiner:
        report["notes"].append("No top-k metrics: `ccformer export` adds a retrieval index.")
    report["split"] = {
        "test_from": format_time(period.start),
        "test_until": format_time(period.end),
    }
    outputs.write_files(f"{manifest.name} {manifest.version}", report, timeline, predictions)
    return report
