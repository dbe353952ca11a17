"""The only module that wires the service's components together."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing

from threadpoolctl import threadpool_limits

from ccformer.common.errors import OverloadedError
from ccformer.common.time_utils import DAY, get_current_time
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.runtime.engines import EngineOptions
from ccformer.service.background import PeriodicTask
from ccformer.service.event_writer import EventWriter
from ccformer.service.experiments.assignment import ExperimentListener, VariantSelector
from ccformer.service.experiments.ranking_log import RankingLog
from ccformer.service.experiments.shadow import ShadowScorer
from ccformer.service.metrics import Metrics, MetricsSnapshot
from ccformer.service.ranker import Ranker
from ccformer.service.ranking.scheduler import Scheduler
from ccformer.service.settings import ServerSettings
from ccformer.service.store_queue import StoreQueue
from ccformer.store import StoreUnavailable, open_store

_POLL_INTERVAL_SECONDS = 0.25

logger = logging.getLogger(__name__)


class ServiceContext:
    """The components of one process that ranks. They are closed in reverse order of creation.

    Of a server's workers, only the one with `is_primary` runs store-wide background tasks.
    """

    def __init__(
        self, settings: ServerSettings, options: EngineOptions, is_primary: bool = True
    ) -> None:
        # Requests already run on every core, where the threads of a small product would spin.
        threadpool_limits(1, "blas")
        self.settings = settings
        self.closing = ExitStack()
        self._is_store_up = True
        try:
            self._create_components(options)
            self._start_background_tasks(is_primary)
        except BaseException:
            self.close()
            raise

    def check_readiness(self) -> None:
        if not self._is_store_up:
            raise OverloadedError("The store is unavailable; retry after 1 s")

    def has_pending_version(self) -> bool:
        """Whether this process has yet to apply the store's routing, failed versions aside."""
        registry, routing = self.ranker.models, self.store.get_routing()
        served_keys = {model.key for model in registry.live.values()}
        pending_keys = routing.live.items() - served_keys - registry.failed_versions.keys()
        default_model = registry.live.get(routing.default or "", registry.default)
        is_rerouted = registry.live.keys() - routing.live or default_model is not registry.default
        return bool(pending_keys or is_rerouted)

    def collect_metrics(self) -> MetricsSnapshot:
        self.ranker.flush_metrics()
        return self.metrics.take_snapshot()

    def close(self) -> None:
        self.closing.close()

    def _create_components(self, options: EngineOptions) -> None:
        settings, own = self.settings, self.closing.enter_context
        # A worker that restarts must not initialize a store that has been emptied since.
        self.store = own(open_store(settings.home, settings.store, create=False))
        self._store_generation = self.store.check_health().generation
        self.versions = VersionRepository(settings.home)
        self.metrics, selector = Metrics(), VariantSelector(self.store)
        self.ranker = ranker = Ranker(
            self.versions, self.store, options, settings.cache_mb, self.metrics, selector
        )
        self.scheduler = Scheduler(
            "rank",
            ranker.pipeline.process_batch,
            options.threads,
            settings.deadline_ms / 1000,
            self.metrics,
            ranker.get_max_batch_size,
        )
        own(closing(self.scheduler))
        ranking_log = None
        if settings.ranking_log:
            ranking_log = own(closing(RankingLog(self.store, self.metrics, settings.ranking_log)))
        shadow_scorer = own(closing(ShadowScorer(self.store, self.metrics, self.scheduler)))
        self.listeners = [ExperimentListener(selector, ranker.models, ranking_log, shadow_scorer)]
        self.event_writer = own(closing(EventWriter(self.store)))
        self.store_queue = own(closing(StoreQueue(self.metrics)))
        self.metrics.store_up.set_function(lambda: self._is_store_up)

    def _start_background_tasks(self, is_primary: bool) -> None:
        def start_task(
            seconds: float, function: Callable[[], object], low_priority: bool = False
        ) -> None:
            def run_if_store_is_up() -> None:
                if self._is_store_up:
                    function()

            task = PeriodicTask(
                function.__name__, seconds, run_if_store_is_up, low_priority=low_priority
            )
            self.closing.callback(task.close)

        monitor = PeriodicTask("check_store", _POLL_INTERVAL_SECONDS, self._check_store)
        self.closing.callback(monitor.close)
        start_task(_POLL_INTERVAL_SECONDS, self.ranker.poll_routing)
        start_task(_POLL_INTERVAL_SECONDS, self.ranker.load_pending_models, low_priority=True)
        start_task(1, self.ranker.evict_erased_users)
        start_task(1, self.ranker.refresh_aggregates)
        if is_primary:
            start_task(5, self.store.run_maintenance)
        if is_primary and self.settings.retention_days:
            start_task(3600, self._delete_expired_events, low_priority=True)
        if is_primary and not self.ranker.models.live:
            logger.warning("no model is live: candidates are returned in request order")

    def _check_store(self) -> None:
        was_up = self._is_store_up
        try:
            generation = self.store.check_health().generation
        except StoreUnavailable as error:
            self._is_store_up = False
            if was_up:
                logger.error("the store is unavailable: %s", error)
        else:
            # After a restart, failover or restore, the store may lack data that is cached here.
            if generation != self._store_generation or not was_up:
                self.ranker.clear_caches()
            self._store_generation, self._is_store_up = generation, True
            if not was_up:
                logger.info("the store is available again")

    def _delete_expired_events(self) -> None:
        assert self.settings.retention_days
        self.store.delete_expired(get_current_time() - self.settings.retention_days * DAY)
