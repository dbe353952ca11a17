"""Exports an existing version's checkpoint again, as a new version."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ccformer.common.errors import UserError
from ccformer.data.source import LogSource
from ccformer.data.store_import import prepare_for_store
from ccformer.export.publishing.versions import (
    PublishedVersion,
    build_parity_sample,
    publish_version,
)
from ccformer.retrieval.arrays import copy_artifacts, has_artifacts
from ccformer.runtime.artifacts.manifest import Manifest
from ccformer.runtime.artifacts.repository import Version, VersionRepository
from ccformer.store import Store
from ccformer.training.dataset.inputs import LogEncoder
from ccformer.training.dataset.split import require_events
from ccformer.training.dataset.timeline import Period, Timeline
from ccformer.training.retrieval.builder import RetrievalBuilder
from ccformer.training.retrieval.combiner_trainer import fit_combiner


def reexport_version(published: PublishedVersion, home: Path, store: Store) -> Manifest:
    """A version without retrieval artifacts gets them from the store's events."""
    manifest, repository, sample = published.manifest, VersionRepository(home), None
    directory = repository.get_directory(manifest.name, manifest.version)
    write_artifacts: Callable[[Version], None] = partial(_copy_artifacts, directory)
    try:
        log_encoder, period = _load_stored_events(published, home, store)
    except UserError as error:
        print(f"No stored events to check lower precisions on, so earlier results apply: {error}")
        if not has_artifacts(directory):
            print("Without stored events, the version cannot serve /v1/recommend.")
    else:
        sample = build_parity_sample(published.ranker, log_encoder, period)
        if not has_artifacts(directory):
            builder = RetrievalBuilder(published.ranker, log_encoder)
            combiner = fit_combiner(builder, period._replace(start=manifest.trained_through))
            write_artifacts = partial(builder.write_artifacts, combiner=combiner)
    return publish_version(
        repository,
        manifest.name,
        published.ranker,
        published.source_options,
        tasks=manifest.tasks,
        trained_through=manifest.trained_through,
        report=manifest.report,
        held_out=sample,
        earlier=manifest,
        write_artifacts=write_artifacts,
    )


def _copy_artifacts(source_directory: Path, version: Version) -> None:
    copy_artifacts(source_directory, version.directory)


def _load_stored_events(
    published: PublishedVersion, home: Path, store: Store
) -> tuple[LogEncoder, Period]:
    source, ranker = published.inherit_source_options(LogSource()), published.ranker
    log = prepare_for_store(source, home, store, with_history=True)
    published.require_features(log)
    timeline = Timeline(log, published.manifest.tasks)
    first_time, last_time = log.info.valid_time_range
    period = Period(first_time, last_time + 1)
    require_events(timeline, "stored", period, "import a log")
    return LogEncoder(timeline, ranker.encoder, ranker.model.alignment), period
