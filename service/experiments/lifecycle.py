"""Starts, ramps up and stops experiments. Running servers poll the configuration."""

from ccformer.common.errors import UserError
from ccformer.common.time_utils import get_current_time
from ccformer.runtime.artifacts.repository import VersionRepository, check_name, generate_version_id
from ccformer.service.experiments.config import (
    Experiment,
    ExperimentConfig,
    Shadow,
    Target,
    update_experiment_config,
)
from ccformer.store import Store

_MAX_RETAINED_EXPERIMENTS = 50


def parse_traffic_fraction(text: str) -> float:
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = 0
    if not 0 < fraction <= 1:
        raise UserError(f"share {text!r} is not a fraction in (0, 1]: write a tenth as 10% or 0.1")
    return fraction


def start_experiment(
    repository: VersionRepository,
    store: Store,
    treatment: str,
    control: str | None = None,
    traffic_fraction: float = 0.5,
    name: str | None = None,
    goal: str | None = None,
    simulated: bool = False,
) -> Experiment:
    """`treatment` and `control` are NAME or NAME@VERSION, or None for the default model."""
    _check_control_is_not_empty(traffic_fraction)
    default = store.get_routing().default or ""
    variants = [
        _resolve_target(repository, store, text) for text in (treatment, control or default)
    ]
    _, default_tasks = _resolve_target(repository, store, default)
    for target, tasks in variants:
        if missing := [task for task in default_tasks if task not in tasks]:
            raise UserError(
                f"{target} does not predict {', '.join(missing)} as {default} does, so requests"
                " that weight it would fail for some users: train it with the same --tasks"
            )
        if tasks[0] != default_tasks[0]:
            raise UserError(
                f"without weights, {target} ranks by {tasks[0]} and {default} by"
                f" {default_tasks[0]}, so the experiment would compare tasks: train it with"
                f" {default_tasks[0]} first in --tasks"
            )
    goal = goal or default_tasks[0]
    if goal not in (actions := dict.fromkeys((*store.list_actions(), *default_tasks))):
        raise UserError(f"goal {goal!r} is not one of the actions: {', '.join(actions)}")
    start_time = get_current_time()
    experiment = Experiment(
        name=check_name(name or generate_version_id()),
        treatment=variants[0][0],
        control=variants[1][0],
        share=traffic_fraction,
        goal=goal,
        started=start_time,
        since=start_time,
        simulated=simulated,
    )

    def append_experiment(config: ExperimentConfig) -> None:
        if running := config.running_experiment:
            raise UserError(f"{running.name} is running: `ccformer experiment stop` ends it")
        if any(earlier.name == experiment.name for earlier in config.experiments):
            raise UserError(f"an earlier experiment was named {experiment.name}: choose another")
        config.experiments = [*config.experiments, experiment][-_MAX_RETAINED_EXPERIMENTS:]

    update_experiment_config(store, append_experiment)
    return experiment


def increase_traffic_fraction(store: Store, traffic_fraction: float) -> Experiment:
    _check_control_is_not_empty(traffic_fraction)

    def set_fraction(config: ExperimentConfig) -> None:
        experiment = _require_running_experiment(config)
        if traffic_fraction < experiment.share:
            raise UserError(
                f"the share is {100 * experiment.share:g}% and can only increase. To remove users"
                " from the treatment, stop the experiment"
            )
        if traffic_fraction > experiment.share:
            experiment.share, experiment.since = traffic_fraction, get_current_time()

    return update_experiment_config(store, set_fraction).experiments[-1]


def stop_experiment(store: Store) -> Experiment:
    def mark_stopped(config: ExperimentConfig) -> None:
        _require_running_experiment(config).stopped = get_current_time()

    return update_experiment_config(store, mark_stopped).experiments[-1]


def start_shadow(
    repository: VersionRepository, store: Store, model: str, traffic_fraction: float
) -> Shadow:
    """Replace any running shadow."""
    target, _ = _resolve_target(repository, store, model)
    shadow = Shadow(target=target, share=traffic_fraction, started=get_current_time())
    update_experiment_config(store, lambda config: setattr(config, "shadow", shadow))
    return shadow


def stop_shadow(store: Store) -> None:
    def remove_shadow(config: ExperimentConfig) -> None:
        if not config.shadow:
            raise UserError("no shadow is running")
        config.shadow = None

    update_experiment_config(store, remove_shadow)


def _require_running_experiment(config: ExperimentConfig) -> Experiment:
    if not config.running_experiment:
        hint = ". To stop the shadow, use `stop --shadow`" if config.shadow else ""
        raise UserError(f"no experiment is running{hint}")
    return config.running_experiment


def _check_control_is_not_empty(traffic_fraction: float) -> None:
    if traffic_fraction >= 1:
        raise UserError(
            "a share of 100% leaves no control group. To serve a model to all users, stop the"
            " experiment and run `ccformer promote NAME --default`"
        )


def _resolve_target(
    repository: VersionRepository, store: Store, text: str
) -> tuple[Target, list[str]]:
    """Verify NAME or NAME@VERSION, where VERSION may be `newest`. Also return the tasks."""
    name, _, pinned_version = text.partition("@")
    live_versions = store.get_routing().live
    if name not in live_versions:
        names = ", ".join(live_versions) or "none"
        raise UserError(f"no live model is named {name!r}. The live models are: {names}")
    stored_versions = repository.list_versions(name)
    if pinned_version == "newest" and stored_versions:
        pinned_version = stored_versions[-1]
    if (version := pinned_version or live_versions[name]) not in stored_versions:
        raise UserError(
            f"{repository.root} has no version {version} of {name}: `ccformer models` lists them"
        )
    return Target(name, pinned_version or None), repository.open(name, version).manifest.tasks
