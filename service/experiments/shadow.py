"""A second model scores real requests again, when the server is otherwise idle."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from time import perf_counter, sleep
from typing import NamedTuple

from ccformer.common.errors import OverloadedError, UserError
from ccformer.service.background import PeriodicTask
from ccformer.service.experiments.config import Shadow
from ccformer.service.experiments.shadow_totals import add_totals, measure_agreement
from ccformer.service.metrics import Metrics
from ccformer.service.models.loaded_model import LoadedModel
from ccformer.service.ranking.request_state import RequestState
from ccformer.service.ranking.result import RankResult
from ccformer.service.ranking.scheduler import Scheduler
from ccformer.service.schemas import RankRequest, ScoringRequest
from ccformer.store import Store, StoreUnavailable

_MAX_PENDING_JOBS = 64
_DELAY_SECONDS = 0.002  # On a single core, scoring at once would delay the response.

logger = logging.getLogger(__name__)


class _Job(NamedTuple):
    shadow: Shadow
    served: RankResult
    state: RequestState


class ShadowScorer:
    def __init__(self, store: Store, metrics: Metrics, scheduler: Scheduler) -> None:
        self._store, self._scheduler = store, scheduler
        self._pending_jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._unsaved_totals: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._lock = threading.Lock()
        self._get_result_counter = cache(
            metrics.create_counter(
                "shadow", "Requests sampled for the shadow.", "model", "result"
            ).labels
        )
        self._latency_histogram = metrics.create_histogram(
            "shadow_seconds", "The shadow's time to rank.", "model"
        )
        threading.Thread(target=self._submit_jobs, name="shadow", daemon=True).start()
        self._save_task = PeriodicTask("save_shadow_totals", 1, self._save_totals)

    def submit_request(
        self, shadow: Shadow, model: LoadedModel, request: ScoringRequest, served: RankResult
    ) -> None:
        if not served.item_ids:
            return
        top_k = None if isinstance(request, RankRequest) else request.top_k
        parse = partial(request.model_copy, update={"top_k": top_k, "explain": False})
        state = RequestState(served.request_id, parse, model=model, is_shadow=True)
        if self._pending_jobs.qsize() < _MAX_PENDING_JOBS:
            self._pending_jobs.put(_Job(shadow, served, state))
        else:
            self._count_result(shadow, "dropped")

    def close(self) -> None:
        self._pending_jobs.put(None)
        self._save_task.close()
        self._save_totals()

    def _submit_jobs(self) -> None:
        while job := self._pending_jobs.get():
            sleep(max(0, job.state.arrival_time + _DELAY_SECONDS - perf_counter()))
            on_done = partial(self._record_result, job.shadow, job.served)
            if not self._scheduler.submit_low_priority(job.state, on_done):
                self._count_result(job.shadow, "dropped")
            del job  # It refers to a model, which may be retired.

    def _record_result(self, shadow: Shadow, served: RankResult, state: RequestState) -> None:
        if state.error is None:
            seconds = state.processing_seconds
            self._latency_histogram.labels(shadow.target.name).observe(seconds)
            agreement = measure_agreement(served.item_ids, state.result.item_ids, seconds)
            self._count_result(shadow, "scored", agreement)
        elif isinstance(state.error, OverloadedError):
            self._count_result(shadow, "dropped")
        else:
            self._count_result(shadow, "failed")
            if not isinstance(state.error, UserError):  # Such as weights for a task that it lacks.
                logger.error("the shadow failed", exc_info=state.error)

    def _count_result(
        self, shadow: Shadow, result: str, totals: Mapping[str, float] | None = None
    ) -> None:
        self._get_result_counter(shadow.target.name, result).inc()
        with self._lock:
            self._unsaved_totals[shadow.started].update({result: 1, **(totals or {})})

    def _save_totals(self) -> None:
        with self._lock:
            unsaved, self._unsaved_totals = self._unsaved_totals, defaultdict(Counter)
        with suppress(StoreUnavailable):
            for start_time, totals in unsaved.items():
                add_totals(self._store, start_time, totals)
