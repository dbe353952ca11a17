"""Publishes a trained model as a version with a checkpoint, and opens one for further training."""

import shutil
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ccformer.common.errors import UserError
from ccformer.data.preparation.prepared_log import PreparedLog
from ccformer.data.readers.sql_table import normalize_name
from ccformer.data.source import LogSource
from ccformer.export.exporter import export_version
from ccformer.export.parity import HeldOutSample
from ccformer.export.publishing.erasure import RANKER_CHECKPOINT
from ccformer.runtime.artifacts.manifest import Manifest
from ccformer.runtime.artifacts.repository import VersionRepository, generate_version_id
from ccformer.store import Store
from ccformer.training.checkpoint import load_checkpoint, save_checkpoint
from ccformer.training.dataset.inputs import LogEncoder
from ccformer.training.dataset.timeline import Period
from ccformer.training.erasure import remove_users_from_model
from ccformer.training.evaluation.predict import (
    iterate_request_batches,
    select_evaluation_targets,
)
from ccformer.training.evaluation.scorers import score_requests
from ccformer.training.trainable_model import TrainableModel

_PARITY_EVENT_COUNT = 2_000
_INHERITED_SOURCE_OPTIONS = ("tasks", "context", "ignore", "item_features")


@dataclass(frozen=True)
class PublishedVersion:
    """A version, opened for training, evaluation or export. It knows no erased user."""

    manifest: Manifest
    ranker: TrainableModel
    source_options: dict[str, Any]
    """The options with which its training log was read."""

    @classmethod
    def find(
        cls, versions: VersionRepository, store: Store, name: str | None, version: str | None
    ) -> Self:
        """Defaults to the model that serves /v1/rank, and to its live version."""
        routing, names = store.get_routing(), versions.list_names()
        name = name or routing.default or next(iter(names), None)
        if name not in names:
            missing = f"no model named {name!r}" if name else "no model"
            raise UserError(f"there is {missing} in {versions.root}: see `ccformer models`")
        version = version or routing.live.get(name) or versions.list_versions(name)[-1]
        if version not in versions.list_versions(name):
            raise UserError(f"{name} has no version {version!r}: see `ccformer models`")
        state = load_checkpoint(
            versions.get_checkpoint_directory(name, version) / RANKER_CHECKPOINT
        )
        ranker = TrainableModel.from_state_dict(state["ranker"])
        ranker = remove_users_from_model(ranker, store.list_erased_users())
        return cls(versions.read_manifest(name, version), ranker, state["reading"])

    def inherit_source_options(self, source: LogSource) -> LogSource:
        """Fill in the options that `source` leaves unset from this version's training log."""
        tasks = [task.partition("=")[0].strip() for task in source.tasks]
        if tasks and sorted(tasks) != sorted(self.manifest.tasks):
            own_tasks = ",".join(self.manifest.tasks)
            raise UserError(f"{self.manifest.name} predicts {own_tasks}: leave out --tasks")
        ignore, kinds = self.source_options.get("ignore", ()), self._list_feature_kinds()
        source = replace(
            source,
            ignore=tuple(dict.fromkeys((*ignore, *source.ignore))),
            kinds=(*kinds, *source.kinds),
            inherited_options=(*ignore, *kinds),
            shape="impressions" if self.manifest.spec.history.sees_ignored else "actions",
        )
        if not source.events:
            return source
        options = self.source_options.items()
        return replace(source, **{name: x for name, x in options if not getattr(source, name)})

    def require_features(self, log: PreparedLog) -> None:
        """After `train --no-import`, the store lacks them."""
        spec = self.manifest.spec
        for option, group, table in (
            ("items", spec.item, log.items),
            ("users", spec.user, log.users),
        ):
            if group.features and not table.columns:
                names = ", ".join(feature.name for feature in group.features)
                raise UserError(
                    f"{self.manifest.name} reads the {option}' {names}, which the store does not"
                    f" have: name their file with --{option}"
                )

    def _list_feature_kinds(self) -> list[str]:
        """In the syntax of --kinds, except a name that has different kinds in two files."""
        spec = self.manifest.spec
        features = (*spec.item.features, *spec.user.features, *spec.context.features)
        kinds = sorted({(feature.name, feature.kind) for feature in features})
        counts = Counter(normalize_name(name) for name, _ in kinds)
        return [f"{name}={kind}" for name, kind in kinds if counts[normalize_name(name)] == 1]


def get_source_options(source: LogSource) -> dict[str, Any]:
    return {name: getattr(source, name) for name in _INHERITED_SOURCE_OPTIONS}


def publish_version(
    versions: VersionRepository,
    name: str,
    ranker: TrainableModel,
    source_options: dict[str, Any],
    **export_arguments: Any,
) -> Manifest:
    """The checkpoint is written first, so that no version lacks one."""
    ranker, version = ranker.to("cpu"), generate_version_id()
    directory = versions.get_checkpoint_directory(name, version)
    try:
        state = {"ranker": ranker.state_dict(), "reading": source_options}
        save_checkpoint(directory / RANKER_CHECKPOINT, state)
        model, table = ranker.model.eval(), ranker.table.to_int8_table()
        return export_version(
            versions, name, model, ranker.encoder, table, version_id=version, **export_arguments
        )
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise


def build_parity_sample(
    ranker: TrainableModel, log_encoder: LogEncoder, period: Period
) -> HeldOutSample:
    """Return real requests with the trained model's scores, for export's parity check."""
    targets = select_evaluation_targets(log_encoder.timeline, period, _PARITY_EVENT_COUNT)[0]
    requests, columns = [], []
    for indices_BC, batch in iterate_request_batches(log_encoder, targets):
        is_real_BC = np.diff(indices_BC, prepend=-1) != 0
        for index, size in enumerate(is_real_BC.sum(1)):
            requests.append(batch.get_request(index).select_candidates(slice(size)))
        labels = log_encoder.timeline.get_labels(targets[indices_BC])
        scores = (score_requests(ranker, batch, served) for served in (False, True))
        columns.append([array[is_real_BC] for array in (labels, *scores)])
    return HeldOutSample(requests, *map(np.concatenate, zip(*columns, strict=True)))
