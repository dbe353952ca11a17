"""From a log to a live model: train, evaluate, export, import and promote."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ccformer.common.errors import UserError
from ccformer.common.time_utils import format_time
from ccformer.data.preparation.prepared_log import PreparedLog
from ccformer.data.preparation.summary import format_summary
from ccformer.data.source import LogSource
from ccformer.data.store_import import import_log, prepare_for_store
from ccformer.export.publishing.backfill import count_rows_before, find_backfill_start
from ccformer.export.publishing.versions import (
    PublishedVersion,
    build_parity_sample,
    get_source_options,
    publish_version,
)
from ccformer.model.registry import MODELS
from ccformer.retrieval.combiner import Combiner
from ccformer.runtime.artifacts.manifest import Manifest
from ccformer.runtime.artifacts.repository import VersionRepository, check_name
from ccformer.store import Store
from ccformer.training.config import PER_RUN_SETTINGS, TrainingConfig
from ccformer.training.dataset.inputs import LogEncoder
from ccformer.training.dataset.split import Split, split_by_time
from ccformer.training.dataset.timeline import Period, Timeline
from ccformer.training.devices import resolve_device
from ccformer.training.distributed import ProcessGroup, join_process_group
from ccformer.training.erasure import remove_users_from_model
from ccformer.training.evaluation.report import OutputPaths, format_report
from ccformer.training.pipeline import ParentModel, TrainingResult, run_training
from ccformer.training.retrieval.builder import RetrievalBuilder
from ccformer.training.run_directory import get_run_directory, migrate_format_1_run, remove_runs


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """The arguments of `ccformer train`."""

    source: LogSource
    changes: dict[str, Any] = field(default_factory=dict)
    """Overrides of the default config, or of the parent's."""
    name: str | None = None
    parent: str | None = None
    """NAME or NAME/VERSION"""
    valid_from: int | None = None
    test_from: int | None = None
    feedback_delay: int | None = None
    refit: bool = False
    imports: bool | None = None
    """Whether to import the files. By default yes, except under a new name beside live models."""
    outputs: OutputPaths = field(default_factory=OutputPaths)
    notes: tuple[str, ...] = ()


def train_and_publish(job: TrainingJob, home: Path, store: Store) -> Manifest | None:
    """Under torchrun, only rank 0 publishes and returns a manifest."""
    versions, parent = VersionRepository(home), None
    if job.parent:
        parent_name, _, parent_version = job.parent.partition("/")
        parent = PublishedVersion.find(versions, store, parent_name, parent_version)
        job = replace(job, source=parent.inherit_source_options(job.source))
    elif not job.source.events:
        raise UserError("name a file of events to train on, or use --from NAME")
    config = _build_config(job.changes, parent)
    name = check_name(job.name or (parent.manifest.name if parent else config.model))
    if job.refit and job.outputs.predictions:
        raise UserError("--refit trains on the test rows, so it has no --predictions")
    job.outputs.check_paths(job.source)

    with join_process_group(config.device) as process_group:
        timeline, split, notes = _load_log(job, parent, home, store, process_group)
        if not parent:
            notes += map(str, timeline.feature_leaks)
        start = None
        if parent:
            directory = versions.get_directory(parent.manifest.name, parent.manifest.version)
            start = ParentModel(parent.manifest.version, parent.ranker, Combiner.load(directory))
        run_directory = get_run_directory(
            home, timeline, split, config, name, start.version if start else None
        )
        process_group.run_on_rank_zero(
            lambda: migrate_format_1_run(
                run_directory,
                timeline,
                split,
                job.changes,
                name,
                parent.manifest if parent else None,
            )
        )
        result = run_training(timeline, split, config, run_directory, start, job.refit)
    if result is None:
        return None

    report = result.report
    report["notes"] += [*notes, *job.notes]
    report["trained_row_count"] = count_rows_before(timeline.log, result.trained_through)
    print(format_report(report), flush=True)
    source_options = get_source_options(job.source)
    if parent and not job.source.events:
        source_options = parent.source_options
    manifest = _export_result(versions, store, name, result, split, source_options)
    html_path = job.outputs.html or home / "reports" / f"{name}-{manifest.version}.html"
    title = f"{name} {manifest.version}"
    outputs = replace(job.outputs, html=html_path)
    outputs.write_files(title, report, timeline, result.test_predictions)
    if job.source.has_files and _should_import(job, name, store):
        log = timeline.log
        if parent:  # That log contains the whole store as well.
            log = prepare_for_store(job.source.allow_missing_tasks(), home, store)
        print(import_log(log, store))
    is_live = store.promote_if_unset(name, manifest.version)
    remove_runs(run_directory, store.list_erased_users())
    print(f"Report: {html_path}")
    status = f"{title} is live." if is_live else f"To make it live: ccformer promote {title}"
    print(status, flush=True)
    return manifest


def _build_config(overrides: dict[str, Any], parent: PublishedVersion | None) -> TrainingConfig:
    if parent is None:
        config = TrainingConfig().apply_overrides(overrides)
    else:
        settings = parent.manifest.report["settings"].items()
        inherited = TrainingConfig(**{k: v for k, v in settings if k not in PER_RUN_SETTINGS})
        config = inherited.apply_overrides(overrides)
        is_same_model = config.build_model_config() == inherited.build_model_config()
        if not is_same_model or config.table != inherited.table:
            raise UserError(
                "--from keeps the model, its size and its table: train a new model to change them"
            )
    if not MODELS[config.model].exportable:
        raise UserError(f"{config.model} cannot be served: compare it with `ccformer study`")
    return config.model_copy(update={"device": resolve_device(config.device)})


def _load_log(
    job: TrainingJob,
    parent: PublishedVersion | None,
    home: Path,
    store: Store,
    process_group: ProcessGroup,
) -> tuple[Timeline, Split, list[str]]:
    """Return the log, its split, and notes for the report."""
    directory = process_group.run_on_rank_zero(
        lambda: prepare_for_store(job.source, home, store, with_history=bool(parent)).directory
    )
    log = PreparedLog.open(directory)
    if parent:
        parent.require_features(log)
    if process_group.rank == 0:
        print(format_summary(log), flush=True)
    timeline = Timeline(log, parent.manifest.tasks if parent else ())
    since = parent.manifest.trained_through if parent else None
    backfill_start = process_group.run_on_rank_zero(
        lambda: (
            find_backfill_start(parent.manifest, log, job.source, home, store) if parent else None
        )
    )
    try:
        split = split_by_time(
            timeline, job.valid_from, job.test_from, since=since, feedback_delay=job.feedback_delay
        )
    except UserError as error:
        if since is None or backfill_start is None:
            raise
        raise UserError(
            f"the files have new events from before the parent's cutoff, {format_time(since)},"
            f" but too few after it to evaluate on ({error}): train a new model without --from"
        ) from error
    if since is None or backfill_start is None:
        return timeline, split, []
    note = (
        f"The files have new events from before the parent's cutoff, {format_time(since)}, so"
        f" training started at {format_time(backfill_start)}."
    )
    return timeline, split._replace(train=Period(backfill_start, split.train.end)), [note]


def _export_result(
    versions: VersionRepository,
    store: Store,
    name: str,
    result: TrainingResult,
    split: Split,
    source_options: dict[str, Any],
) -> Manifest:
    log_encoder = result.fit.inputs
    # Users may have been erased while the model trained.
    ranker = remove_users_from_model(result.fit.ranker, store.list_erased_users())
    if len(ranker.encoder.vocabulary.keys) < len(log_encoder.encoder.vocabulary.keys):
        log_encoder = LogEncoder(log_encoder.timeline, ranker.encoder, log_encoder.alignment)
    retrieval_builder = RetrievalBuilder(ranker, log_encoder)
    return publish_version(
        versions,
        name,
        ranker,
        source_options,
        tasks=list(log_encoder.timeline.tasks),
        trained_through=result.trained_through,
        report=result.report,
        held_out=build_parity_sample(ranker, log_encoder, split.valid),
        write_artifacts=partial(retrieval_builder.write_artifacts, combiner=result.combiner),
    )


def _should_import(job: TrainingJob, name: str, store: Store) -> bool:
    """All models share the store, so importing a trial's files would change live scores."""
    if job.imports is not None:
        return job.imports
    live_names = store.get_routing().live
    if live_names and name not in live_names:
        print(
            f"Imported nothing: {name} is a new model, and the files would change the histories"
            f" and features of the live {', '.join(live_names)}. To import them, pass --import or"
            " run `ccformer import`."
        )
        return False
    return True
