"""Each version's state in this process, and the shell commands that the console suggests."""

import shlex
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlsplit

from ccformer.common.time_utils import format_time
from ccformer.runtime.artifacts.repository import VersionError, VersionRepository
from ccformer.service.experiments.config import ExperimentConfig, read_experiment_config
from ccformer.service.models.loaded_model import ModelKey
from ccformer.service.models.registry import ModelRegistry
from ccformer.store import Routing, Store

_MAX_VERSIONS_PER_NAME = 20


def format_cli_options(home: Path, store_url: str | None) -> str:
    """Return the options that point a command at this server's home and store."""
    options = f"--home {shlex.quote(str(home.absolute()))}"
    if not store_url:
        return options
    if "@" in store_url or "password" in urlsplit(store_url).query:
        # `:?` makes the shell fail if the variable is unset, instead of selecting SQLite.
        return f'{options} --store "${{CCFORMER_STORE:?}}"'
    return f"{options} --store {shlex.quote(store_url)}"


def describe_live_models(registry: ModelRegistry) -> list[dict[str, object]]:
    """The default model is first."""
    return [
        {
            "name": model.name,
            "version": model.version,
            "tasks": model.tasks,
            "actions": model.manifest.spec.history.actions,
            "can_recommend": model.candidate_source.is_available,
        }
        for model in sorted(
            registry.live.values(), key=lambda m: (m is not registry.default, m.name)
        )
    ]


def describe_versions(
    repository: VersionRepository, store: Store, registry: ModelRegistry, cli_options: str
) -> list[dict[str, object]]:
    """List each name's newest versions, and every older one that has a state."""
    routing, errors = store.get_routing(), dict(registry.failed_versions)
    states = _collect_states(registry, routing, read_experiment_config(store))
    keys = set(states).union(
        (name, version)
        for name in repository.list_names()
        for version in repository.list_versions(name)[-_MAX_VERSIONS_PER_NAME:]
    )
    rows = []
    newest_first = sorted(keys, reverse=True)
    for key in sorted(newest_first, key=lambda key: (key[0] != routing.default, key[0])):
        name, version = key
        row: dict[str, object] = {
            "name": name,
            "version": version,
            "states": states[key],
            "error": errors.get(key),
        }
        try:
            manifest = repository.read_manifest(name, version)
        except VersionError:
            states[key].append("unreadable")
        else:
            is_worse = bool((manifest.report.get("comparison") or {}).get("clearly_worse"))
            row |= {
                "trained_through": format_time(manifest.trained_through),
                "test": manifest.report.get("test"),
                "notes": manifest.report.get("notes"),
                "command": _suggest_command(key, routing, is_worse, cli_options),
            }
        rows.append(row)
    return rows


def _collect_states(
    registry: ModelRegistry, routing: Routing, config: ExperimentConfig
) -> defaultdict[ModelKey, list[str]]:
    """A role is reported only for a loaded version, whatever the store requests."""
    states = defaultdict[ModelKey, list[str]](list)
    live, loaded = registry.live, registry.loaded
    for model in live.values():
        states[model.key].append("default" if model is registry.default else "live")
    roles = {"shadow": config.shadow.target} if config.shadow else {}
    if experiment := config.running_experiment:
        roles |= {"control": experiment.control, "treatment": experiment.treatment}
    for role, (name, version) in roles.items():
        if version is None and name in live:
            states[live[name].key].append(role)
        elif version and (name, version) in loaded:
            states[name, version].append(role)
    for key in {*routing.live.items(), *config.list_pinned_versions()} - loaded.keys():
        states[key].append("refused" if key in registry.failed_versions else "loading")
    return states


def _suggest_command(
    key: ModelKey, routing: Routing, is_worse: bool, cli_options: str
) -> dict[str, str] | None:
    name, version = key
    live_version, flags = routing.live.get(name, ""), []
    if version == live_version:
        if name == routing.default:
            return None
        description, flags = "Make it the default", ["--default"]
    else:
        description = "Roll back to it" if version < live_version else "Promote it"
    if is_worse:
        description += ", although it tested clearly worse than its predecessor"
        flags.append("--force")
    command = shlex.join(["ccformer", "promote", name, version, *flags])
    return {"description": f"{description}:", "text": f"{command} {cli_options}"}
