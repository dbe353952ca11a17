"""Admission control and batch formation, between the event loop and the worker threads."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

from ccformer.common.errors import OverloadedError
from ccformer.service.metrics import Metrics
from ccformer.service.ranking.request_state import RequestState

MAX_WAITING_REQUESTS = 4096
MAX_UNFINISHED_REQUESTS_PER_THREAD = 8
MAX_LOW_PRIORITY_REQUESTS = 16
# Fractions of the deadline. The remainder is for processing and for sending the response.
_MAX_ESTIMATED_WAIT_FRACTION = 0.6
_MAX_WAIT_FRACTION = 0.85
_MAX_BATCH_SECONDS = 0.03
# After this, the user's history may be newer than the one that the served model read.
_MAX_LOW_PRIORITY_WAIT_SECONDS = 0.25
_SMOOTHING_REQUEST_COUNT = 32

_Job = tuple[RequestState, asyncio.Future[Any]]
_LowPriorityJob = tuple[RequestState, Callable[[RequestState], None]]

logger = logging.getLogger(__name__)


class Scheduler:
    """Runs `process_batch` on the requests that are waiting; it never waits for a batch to fill.

    A request is rejected if its estimated wait exceeds 60% of `deadline_seconds`, and dropped once
    it has waited 85%. A started request is not canceled. If it needs several calls, these
    alternate with batches of new requests.
    """

    def __init__(
        self,
        name: str,
        process_batch: Callable[[list[RequestState]], None],
        thread_count: int,
        deadline_seconds: float,
        metrics: Metrics,
        get_max_batch_size: Callable[[], int],
    ) -> None:
        self._process_batch = process_batch
        self._thread_count = thread_count
        self._deadline_seconds = deadline_seconds
        self._get_max_batch_size = get_max_batch_size
        self._seconds_per_request = 0.001
        self._waiting: SimpleQueue[_Job | None] = SimpleQueue()  # None only wakes a thread.
        self._unfinished: deque[_Job] = deque()
        self._low_priority: deque[_LowPriorityJob] = deque()
        self._is_closed = False
        self._shed = {reason: metrics.shed.labels(name, reason) for reason in ("full", "deadline")}
        metrics.queue_depth.labels(name).set_function(self._waiting.qsize)
        self._threads = [
            threading.Thread(target=self._run_worker, name=name, daemon=True)
            for _ in range(thread_count)
        ]
        for thread in self._threads:
            thread.start()

    def check_capacity(self) -> None:
        """Raise OverloadedError if a new request would wait too long."""
        waiting_count = self._waiting.qsize()
        estimated_wait = waiting_count * self._seconds_per_request / self._thread_count
        if (
            estimated_wait > self._deadline_seconds * _MAX_ESTIMATED_WAIT_FRACTION
            or waiting_count >= MAX_WAITING_REQUESTS
        ):
            raise self._shed_request("full")

    def submit_request(self, state: RequestState) -> asyncio.Future[Any]:
        """Return a future of `state.response`. All calls must come from one event loop."""
        self.check_capacity()
        future = asyncio.get_running_loop().create_future()
        self._waiting.put((state, future))
        return future

    def submit_low_priority(
        self, state: RequestState, on_done: Callable[[RequestState], None]
    ) -> bool:
        """Process `state` when no other request waits. Return False if that queue is full."""
        if len(self._low_priority) >= MAX_LOW_PRIORITY_REQUESTS:
            return False
        self._low_priority.append((state, on_done))
        self._waiting.put(None)
        return True

    def close(self) -> None:
        self._is_closed = True
        self._waiting.put(None)
        for thread in self._threads:
            thread.join()

    def _run_worker(self) -> None:
        while not self._is_closed:
            self._start_requests(self._collect_batch())
            if self._unfinished:
                self._resume_request()
            elif self._low_priority and self._waiting.empty():
                self._run_low_priority_request()
        self._waiting.put(None)  # Wake the next thread, so that it exits too.

    def _collect_batch(self) -> list[_Job]:
        """Return the next request and this thread's portion of those that wait behind it."""
        jobs = []
        with suppress(Empty):
            jobs.append(self._waiting.get(block=not (self._unfinished or self._low_priority)))
            if portion := self._waiting.qsize() // self._thread_count:
                max_seconds = min(_MAX_BATCH_SECONDS, self._deadline_seconds / 10)
                batch_size = int(max_seconds / self._seconds_per_request)
                for _ in range(min(portion, batch_size - 1, self._get_max_batch_size() - 1)):
                    jobs.append(self._waiting.get_nowait())
        return [job for job in jobs if job]

    def _start_requests(self, jobs: list[_Job]) -> None:
        start_time, batch = perf_counter(), []
        for state, _ in jobs:
            state.queue_seconds = start_time - state.arrival_time
            if state.queue_seconds > self._deadline_seconds * _MAX_WAIT_FRACTION:
                state.set_error(self._shed_request("deadline"))
            else:
                batch.append(state)
        if batch:
            self._process_batch(batch)
            self._update_estimate(perf_counter() - start_time, len(batch))
        finished_jobs = []
        for job in jobs:
            if job[0].is_finished or not self._defer_request(job):
                finished_jobs.append(job)
        _complete_jobs(finished_jobs)

    def _defer_request(self, job: _Job) -> bool:
        """Queue an unfinished request, or fail it and return False if too many are queued."""
        if len(self._unfinished) >= MAX_UNFINISHED_REQUESTS_PER_THREAD * self._thread_count:
            job[0].set_error(self._shed_request("full"))
            return False
        self._unfinished.append(job)
        if len(self._unfinished) > 1:
            self._waiting.put(None)
        return True

    def _resume_request(self) -> None:
        try:
            job = self._unfinished.popleft()
        except IndexError:  # Another thread took it.
            return
        start_time = perf_counter()
        self._process_batch([job[0]])
        if job[0].is_finished:
            _complete_jobs([job])
        else:
            self._unfinished.appendleft(job)
        if not self._waiting.empty():  # The waiting requests were delayed by this call.
            self._update_estimate(perf_counter() - start_time, 1)

    def _run_low_priority_request(self) -> None:
        try:
            state, on_done = job = self._low_priority.popleft()
        except IndexError:  # Another thread took it.
            return
        is_expired = perf_counter() - state.arrival_time > _MAX_LOW_PRIORITY_WAIT_SECONDS
        if is_expired and not state.processing_seconds:
            state.set_error(OverloadedError("A low-priority request expired in the queue"))
        else:
            self._process_batch([state])
        if not state.is_finished:
            self._low_priority.appendleft(job)
            return
        try:
            on_done(state)
        except Exception:
            logger.exception("the callback of a low-priority request failed")

    def _update_estimate(self, seconds: float, request_count: int) -> None:
        sample = min(seconds / request_count, self._deadline_seconds)
        weight = min(request_count / _SMOOTHING_REQUEST_COUNT, 0.5)
        self._seconds_per_request += (sample - self._seconds_per_request) * weight

    def _shed_request(self, reason: str) -> OverloadedError:
        self._shed[reason].inc()
        return OverloadedError("The server is overloaded; retry after 1 s")


def _complete_jobs(jobs: list[_Job]) -> None:
    """Wake the event loop once for the whole batch."""
    if jobs:
        with suppress(RuntimeError):  # The loop has closed, so nothing awaits these futures.
            jobs[0][1].get_loop().call_soon_threadsafe(_resolve_futures, jobs)


def _resolve_futures(jobs: list[_Job]) -> None:
    for state, future in jobs:
        # The traceback refers to the state, so keeping the error there would form a cycle.
        error, state.error = state.error, None
        if future.cancelled():
            continue
        if error is None:
            future.set_result(state.response)
        else:
            future.set_exception(error)
