"""The experiment configuration, stored as one document, and the assignment of users to variants."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from pydantic import BaseModel

from ccformer.common.errors import UserError
from ccformer.features.ids import hash_id
from ccformer.store import Store

Variant = Literal["control", "treatment"]
VARIANTS: tuple[Variant, Variant] = ("control", "treatment")

_DOCUMENT_NAME = "experiments"


class Target(NamedTuple):
    """A model. Without a version, it follows the live version."""

    name: str
    version: str | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name


def is_sampled(salt: str, key: str, fraction: float) -> bool:
    """A salted key hashes to a fixed point in [0, 1), so a larger `fraction` only adds keys."""
    return hash_id(f"{salt}:{key}") % 2**32 < fraction * 2**32


# The field names of the models below are stored.
class Experiment(BaseModel):
    name: str
    """Also the hash salt, so a name cannot be reused."""
    control: Target
    treatment: Target
    share: float
    """The fraction of users who are assigned to the treatment."""
    goal: str
    """The action whose rate is the primary metric."""
    started: int
    since: int
    """When `share` was last set. The report starts at this time."""
    stopped: int | None = None
    simulated: bool = False

    def assign_variant(self, user_id: str) -> Variant:
        return VARIANTS[is_sampled(self.name, user_id, self.share)]

    def get_target(self, variant: Variant) -> Target:
        return self.control if variant == "control" else self.treatment


class Shadow(BaseModel):
    target: Target
    share: float
    started: int


class ExperimentConfig(BaseModel):
    experiments: list[Experiment] = []
    """Oldest first. Only the last can be running."""
    shadow: Shadow | None = None

    @property
    def running_experiment(self) -> Experiment | None:
        return next((e for e in self.experiments[-1:] if e.stopped is None), None)

    def get_experiment(self, name: str | None) -> Experiment:
        """Return the named experiment, or the newest if `name` is None."""
        for experiment in reversed(self.experiments):
            if name in (None, experiment.name):
                return experiment
        if not self.experiments:
            raise UserError("no experiment exists: see `ccformer experiment start --help`")
        names = ", ".join(experiment.name for experiment in self.experiments)
        raise UserError(f"no experiment is named {name}. The experiments are: {names}")

    def list_targets(self) -> list[Target]:
        """Return the models of the running experiment and of the shadow."""
        experiment = self.running_experiment
        targets = [experiment.control, experiment.treatment] if experiment else []
        return [*targets, self.shadow.target] if self.shadow else targets

    def list_pinned_versions(self) -> list[tuple[str, str]]:
        """Return the versions that must stay loaded and on disk, even if they are not live."""
        return [(name, version) for name, version in self.list_targets() if version]


def read_experiment_config(store: Store) -> ExperimentConfig:
    return ExperimentConfig.model_validate(store.get_document(_DOCUMENT_NAME) or {})


def update_experiment_config(
    store: Store, update: Callable[[ExperimentConfig], None]
) -> ExperimentConfig:
    """Apply `update` atomically. It edits the configuration in place, and aborts by raising."""

    def update_document(document: object) -> object:
        config = ExperimentConfig.model_validate(document or {})
        update(config)
        return config.model_dump(mode="json")

    return ExperimentConfig.model_validate(store.update_document(_DOCUMENT_NAME, update_document))
