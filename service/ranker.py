"""Ranking without HTTP: a synchronous facade over the pipeline that the routes use."""

from pathlib import Path
from typing import Self

from ccformer.common.errors import UserError
from ccformer.common.time_utils import get_current_time
from ccformer.features.arrays import Ints
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.runtime.engines import EngineOptions
from ccformer.service.metrics import Metrics
from ccformer.service.models.loaded_model import LoadedModel, ModelKey
from ccformer.service.models.registry import DefaultModelSelector, ModelRegistry, ModelSelector
from ccformer.service.ranking.counters import ItemCounterCache
from ccformer.service.ranking.history_cache import HistoryCache
from ccformer.service.ranking.item_catalog import ItemCatalog
from ccformer.service.ranking.pipeline import RankingPipeline
from ccformer.service.ranking.request_state import RequestState, generate_request_id
from ccformer.service.ranking.result import RankResult
from ccformer.service.schemas import RankRequest, RecommendRequest, ScoringRequest
from ccformer.store import Store, open_store


class Ranker:
    """Ranks and recommends with the live models of a home directory. Thread-safe.

    >>> with Ranker.open("ccformer-home") as ranker:
    ...     result = ranker.rank(RankRequest(user_id="u1", candidates=["a", "b"]))
    """

    def __init__(
        self,
        repository: VersionRepository,
        store: Store,
        options: EngineOptions,
        cache_mb: int,
        metrics: Metrics | None = None,
        selector: ModelSelector | None = None,
    ) -> None:
        self.store, self.metrics = store, metrics or Metrics()
        self._repository, self._options = repository, options
        self._erasure_count = store.get_erasure_count()
        self._catalog, self._counters = ItemCatalog(store), ItemCounterCache(store)
        self.history_cache = history_cache = HistoryCache(cache_mb * 2**20)
        self.metrics.cache_bytes.set_function(lambda: history_cache.nbytes)
        selector = selector or DefaultModelSelector()
        self.models = ModelRegistry(
            store, self._load_model, selector, self.metrics, history_cache.retain_models
        )
        self.pipeline = RankingPipeline(
            store, self.models, selector, history_cache, self._catalog, self._counters
        )
        self._counters.refresh()
        self.models.load_initial_models()

    @classmethod
    def open(
        cls,
        home: Path | str,
        store_url: str | None = None,
        options: EngineOptions | None = None,
        cache_mb: int = 512,
    ) -> Self:
        """Open the store and load the live versions. Raises UserError if the default fails."""
        if not Path(home).is_dir():
            raise UserError(f"there is no home directory at {Path(home).absolute()}")
        store = open_store(Path(home), store_url)
        try:
            return cls(VersionRepository(Path(home)), store, options or EngineOptions(), cache_mb)
        except BaseException:
            store.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.store.close()

    def rank(self, request: RankRequest, model: str | None = None) -> RankResult:
        """Rank with the model named `model`, or with the one that serves /v1/rank.

        Raises UserError for an unknown model, task, action or feature, and StoreUnavailable.
        """
        return self._process_request(request, model)

    def recommend(self, request: RecommendRequest, model: str | None = None) -> RankResult:
        """Retrieve candidates from the catalog and rank them. Raises what `rank` raises."""
        return self._process_request(request, model)

    def erase_user(self, user_id: str) -> None:
        """Permanently remove a user from the store and from this process's caches."""
        self._evict_users(self.store.erase_user(user_id))

    def refresh(self) -> None:
        """Apply the promotions, erasures and aggregates that changed since the last call."""
        self.poll_routing()
        self.load_pending_models()
        self.evict_erased_users()
        self.refresh_aggregates()

    # A server calls each of the following from a periodic task of its own.

    def poll_routing(self) -> None:
        self.models.poll_routing()

    def load_pending_models(self) -> None:
        self.models.load_pending_models()

    def refresh_aggregates(self) -> None:
        """Update the item counters, the trending and new items, and the filter indexes."""
        self._catalog.follow_changes()
        self._counters.refresh()
        item_counts = self._counters.get_item_counts(get_current_time())
        for model in self.models.loaded.values():
            model.candidate_source.refresh(item_counts)

    def evict_erased_users(self) -> None:
        """Evict the users that another process has erased. One small read if there are none."""
        erasure_count = self.store.get_erasure_count()
        if erasure_count != self._erasure_count:
            self._evict_users(self.store.list_erased_users())
            self._erasure_count = erasure_count

    def clear_caches(self) -> None:
        """Drop everything that was derived from the store, after it was restarted or restored."""
        self.history_cache.clear()
        self._catalog.clear()
        self._counters.clear()
        for model in self.models.loaded.values():
            model.item_features.clear()
            model.user_features.clear()

    def get_max_batch_size(self) -> int:
        return max((m.executor.max_batch_size for m in self.models.loaded.values()), default=1)

    def flush_metrics(self) -> None:
        for model in self.models.loaded.values():
            model.metrics.flush()

    def _process_request(self, request: ScoringRequest, model_name: str | None) -> RankResult:
        model = None if model_name is None else self.models.get_live_model(model_name)
        state = RequestState(generate_request_id(), lambda: request, model=model)
        while not state.is_finished:
            self.pipeline.process_batch([state])
        if state.error:
            raise state.error
        return state.result

    def _load_model(self, key: ModelKey, throttle: bool) -> LoadedModel:
        version = self._repository.open(*key)
        model = LoadedModel(version, self._options, self.store, self.metrics)
        model.candidate_source.refresh(self._counters.get_item_counts(get_current_time()))
        model.item_features.preload_items(throttle)
        return model

    def _evict_users(self, user_hashes: Ints) -> None:
        # First, since it increments the generation that stops requests in flight from caching.
        self.history_cache.evict_users(user_hashes)
        for model in self.models.loaded.values():
            model.user_features.evict_entities(user_hashes)
        self.flush_metrics()  # Buffered traces contain feature ids of users.
