"""Listing, promoting and removing model versions."""

from contextlib import suppress
from typing import NamedTuple

from ccformer.common.errors import UserError
from ccformer.runtime.artifacts.manifest import Manifest
from ccformer.runtime.artifacts.repository import VersionError, VersionRepository
from ccformer.service.experiments.config import Target, read_experiment_config
from ccformer.store import Store


class VersionEntry(NamedTuple):
    name: str
    version: str
    is_live: bool
    is_default: bool
    manifest: Manifest | None
    """None if the version is corrupt or missing."""


def list_version_entries(repository: VersionRepository, store: Store) -> list[VersionEntry]:
    """List every version, by name and then oldest first."""
    routing, entries = store.get_routing(), []
    for name in sorted({*repository.list_names(), *routing.live}):
        versions = set(repository.list_versions(name))
        if live_version := routing.live.get(name):
            versions.add(live_version)  # Listed even if its directory was deleted.
        for version in sorted(versions):
            manifest, is_live = None, version == live_version
            with suppress(VersionError):
                manifest = repository.read_manifest(name, version)
            is_default = is_live and name == routing.default
            entries.append(VersionEntry(name, version, is_live, is_default, manifest))
    return entries


def promote_version(
    repository: VersionRepository,
    store: Store,
    name: str,
    version: str | None,
    default: bool,
    force: bool,
) -> str:
    """Verify `version`, by default the newest, and make it live."""
    version = repository.resolve_version(name, version)
    manifest = repository.open(name, version).manifest
    if not force:
        with suppress(VersionError):  # A corrupt live version must not block a rollback.
            _check_experiment_tasks(repository, store, name, manifest.tasks)
        _check_no_regression(version, manifest)
    store.promote_version(name, version, default)
    return version


def list_versions_in_use(store: Store) -> set[tuple[str, str]]:
    pinned_versions = read_experiment_config(store).list_pinned_versions()
    return {*store.get_routing().live.items(), *pinned_versions}


def prune_versions(repository: VersionRepository, store: Store, keep: int) -> list[tuple[str, str]]:
    """Remove all but each name's `keep` newest versions and those in use."""
    in_use, live = list_versions_in_use(store), store.get_routing().live
    if unrouted_names := [name for name in repository.list_names() if name not in live]:
        # With the wrong store, the live version would appear unused.
        raise UserError(
            f"the store at {store.location} names no live version of {unrouted_names[0]}: pass the"
            " --store that the servers use, or promote a version first"
        )
    removed = [
        (name, version)
        for name in repository.list_names()
        for version in repository.list_versions(name)[::-1][keep:]
        if (name, version) not in in_use
    ]
    for key in removed:
        repository.remove(*key)
    repository.remove_incomplete()
    return removed


def remove_model(repository: VersionRepository, store: Store, name: str) -> int:
    """Stop serving `name` and remove all of its versions. Returns their count."""
    if name not in (live := store.get_routing().live):
        # With the wrong store, a model that is in use would appear unused.
        raise UserError(
            f"the store at {store.location} has no live model named {name}. Its models are:"
            f" {', '.join(live) or 'none'}"
        )
    if any(target.name == name for target in read_experiment_config(store).list_targets()):
        raise UserError(f"{name} is in the experiment or is the shadow: stop that first")
    store.retire_model(name)
    for version in (versions := repository.list_versions(name)):
        repository.remove(name, version)
    return len(versions)


def _check_experiment_tasks(
    repository: VersionRepository, store: Store, name: str, tasks: list[str]
) -> None:
    """A variant must keep its default task, and every task that requests may weight."""
    experiment = read_experiment_config(store).running_experiment
    if experiment and Target(name) in (experiment.control, experiment.treatment):
        live_tasks = repository.read_manifest(name, store.get_routing().live[name]).tasks
        if tasks[0] != live_tasks[0] or not set(live_tasks) <= set(tasks):
            raise UserError(
                f"{name} is in the running test {experiment.name} with the tasks"
                f" {', '.join(live_tasks)}, and this version has {', '.join(tasks)}: stop the"
                " test, or pass --force"
            )


def _check_no_regression(version: str, manifest: Manifest) -> None:
    comparison = manifest.report.get("comparison") or {}
    if worse_tasks := comparison.get("clearly_worse"):
        regressions = ", ".join(
            "{} AUC {old_auc:.4f} -> {new_auc:.4f}".format(task, **comparison["tasks"][task])
            for task in worse_tasks
        )
        raise UserError(
            f"{version} is clearly worse than {comparison['against']} ({regressions}):"
            " pass --force to promote it anyway"
        )
