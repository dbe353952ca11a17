"""A model version with everything that serving it needs."""

import numpy as np

from ccformer.features.history import History
from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.engines import EngineOptions
from ccformer.runtime.executor import Executor
from ccformer.service.metrics import Metrics
from ccformer.service.models.candidate_source import CandidateSource
from ccformer.service.models.feature_cache import EntityFeatureCache, ItemFeatureCache
from ccformer.service.models.model_metrics import ModelMetrics
from ccformer.store import Store

ModelKey = tuple[str, str]
"""A model's name and one of its versions."""


class LoadedModel:
    """A version that is verified, loaded and warmed up."""

    def __init__(
        self, version: Version, options: EngineOptions, store: Store, metrics: Metrics
    ) -> None:
        self.manifest, self.encoder = version.manifest, version.encoder
        self.key: ModelKey = version.directory.parent.name, version.directory.name
        self.name, self.version = self.key
        self.tasks = tuple(self.manifest.tasks)
        self.executor = Executor(version, options)
        self.candidate_source = CandidateSource(version, store)
        self.item_features = ItemFeatureCache(store, self.encoder.item)
        self.user_features = EntityFeatureCache(self.encoder.user)
        self.context_features = EntityFeatureCache(self.encoder.context)
        self.metrics = ModelMetrics(metrics, self.name, self.encoder)

        spec, no_events = self.encoder.spec, np.empty(0, np.int64)
        self.context_kinds = {feature.name: feature.kind for feature in spec.context.features}
        no_actions = np.empty((0, len(spec.history.actions)), np.bool_)
        self.empty_history = History(no_events, no_events, no_actions)
