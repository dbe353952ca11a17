"""The model versions in service, synchronized with the store's routing."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from ccformer.common.errors import UserError
from ccformer.common.time_utils import SECOND
from ccformer.runtime.executor import Executor
from ccformer.service.metrics import Metrics
from ccformer.service.models.loaded_model import LoadedModel, ModelKey
from ccformer.store import Routing, Store, StoreUnavailable

_MAX_RETRY_SECONDS = 60

logger = logging.getLogger(__name__)


class UnknownModelError(UserError):
    """No live model has the requested name."""


class ModelSelector(Protocol):
    def poll_pinned_keys(self) -> Iterable[ModelKey]:
        """Return the versions to keep loaded besides the live ones. Called at each poll."""

    def select_model(self, models: "ModelRegistry", user_id: str | None) -> LoadedModel | None:
        """Return the model for a request that names none."""


class DefaultModelSelector:
    def poll_pinned_keys(self) -> Iterable[ModelKey]:
        return ()

    def select_model(self, models: "ModelRegistry", user_id: str | None) -> LoadedModel | None:
        return models.default


class _LoadFailure(NamedTuple):
    message: str
    backoff_seconds: float
    retry_time: float


class ModelRegistry:
    """Polling and loading hold separate locks, so a routing change never waits for a load.

    `default`, `live` and `loaded` are replaced and never mutated, so readers need no lock.
    """

    def __init__(
        self,
        store: Store,
        load_model: Callable[[ModelKey, bool], LoadedModel],
        selector: ModelSelector,
        metrics: Metrics,
        on_switch: Callable[[set[ModelKey]], None],
    ) -> None:
        """`load_model(key, throttle)` loads a version, and `on_switch` gets the loaded keys."""
        self.default: LoadedModel | None = None
        self.live: dict[str, LoadedModel] = {}
        self.loaded: dict[ModelKey, LoadedModel] = {}
        """The live versions, and those that the selector pins."""
        self._store, self._load_model, self._selector = store, load_model, selector
        self._metrics, self._on_switch = metrics, on_switch
        self._routing = Routing({}, None)
        self._required_keys: list[ModelKey] = []
        self._failures: dict[ModelKey, _LoadFailure] = {}
        self._retired: list[tuple[weakref.ref[LoadedModel], Executor]] = []
        self._routing_lock, self._loading_lock = threading.Lock(), threading.Lock()

    @property
    def failed_versions(self) -> dict[ModelKey, str]:
        """The error message of each required version that could not be loaded."""
        return {key: failure.message for key, failure in self._failures.items()}

    def get_live_model(self, name: str) -> LoadedModel:
        if model := self.live.get(name):
            return model
        names = ", ".join(self.live) or "none"
        raise UnknownModelError(f"No live model has that name. The live models are: {names}")

    def load_initial_models(self) -> None:
        """Load every required version. Raises the error of the default model, if it fails."""
        self.poll_routing()
        live_versions, default_name = self._routing
        if default_name is not None and default_name in live_versions:
            self._update_routing(
                self._load_model((default_name, live_versions[default_name]), False)
            )
        self.load_pending_models(throttle=False)

    def poll_routing(self) -> None:
        """Read the routing and apply all of it that needs no load."""
        self._update_routing(None)

    def load_pending_models(self, throttle: bool = True) -> None:
        """Load the versions that the last poll required. If one fails, its predecessor serves."""
        with self._loading_lock:
            for key in self._required_keys:
                if key in self._required_keys and key not in self.loaded:
                    self._try_load_model(key, throttle and bool(self.live))
            with self._routing_lock:
                retired = self._retired
                self._retired = [entry for entry in retired if entry[0]()]
            # Freeing an executor takes as long as a dozen requests, so it is done here.
            del retired

    def _try_load_model(self, key: ModelKey, throttle: bool) -> None:
        failure = self._failures.get(key, _LoadFailure("", 0.5, 0))
        if time.monotonic() < failure.retry_time:
            return
        try:
            model = self._load_model(key, throttle)
        except StoreUnavailable:
            raise
        except Exception as error:  # No defect of a new version may stop the old one.
            logger.error("failed to load version %s of %s: %s", key[1], key[0], error)
            self._metrics.version_load_failures.labels(key[0]).inc()
            backoff = min(2 * failure.backoff_seconds, _MAX_RETRY_SECONDS)  # It may be mid-copy.
            failure = _LoadFailure(str(error), backoff, time.monotonic() + backoff)
            with self._routing_lock:
                self._set_failures(self._failures | {key: failure})
        else:
            self._update_routing(model)

    def _update_routing(self, new_model: LoadedModel | None) -> None:
        """Read the routing again, so that a version withdrawn during its load never serves."""
        with self._routing_lock:
            routing = self._routing = self._store.get_routing()
            required = list(
                dict.fromkeys([*routing.live.items(), *self._selector.poll_pinned_keys()])
            )
            available = self.loaded | ({new_model.key: new_model} if new_model else {})
            live = {
                name: model
                for name, version in routing.live.items()
                if (model := available.get((name, version), self.live.get(name)))
            }
            retained = {*required, *(model.key for model in live.values())}
            loaded = {key: model for key, model in available.items() if key in retained}
            self._required_keys = required
            self._switch_models(loaded, live, routing.default)
            self._set_failures(self._failures)

    def _switch_models(
        self,
        loaded: dict[ModelKey, LoadedModel],
        live: dict[str, LoadedModel],
        default_name: str | None,
    ) -> None:
        old_loaded, old_live = self.loaded, self.live
        if loaded != old_loaded:
            self._on_switch(set(loaded))
        self.loaded, self.live = loaded, live
        self.default = live.get(default_name or "") or (
            self.default and live.get(self.default.name)
        )
        for key in old_loaded.keys() - loaded.keys():
            logger.info("unloaded version %s of %s", key[1], key[0])
            old_loaded[key].metrics.flush()
            self._retired.append((weakref.ref(old_loaded[key]), old_loaded[key].executor))
        if live != old_live:
            self._metrics.model_info.clear()
            self._metrics.trained_through.clear()
            for name, model in live.items():
                labels = *model.key, model.executor.engine, model.executor.precision
                self._metrics.model_info.labels(*labels).set(1)
                trained_through = model.manifest.trained_through / SECOND
                self._metrics.trained_through.labels(name).set(trained_through)
                if model is not old_live.get(name):
                    logger.info("serving %s version %s on %s in %s", *labels)

    def _set_failures(self, failures: dict[ModelKey, _LoadFailure]) -> None:
        pending = [key for key in self._required_keys if key not in self.loaded]
        self._failures = {key: failures[key] for key in pending if key in failures}
        failed_names = {name for name, _ in self._failures}
        for name in {name for name, _ in (*self._required_keys, *failures)}:
            self._metrics.version_load_failures.labels(name)  # Export 0 before the first failure.
            self._metrics.version_load_failed.labels(name).set(name in failed_names)
