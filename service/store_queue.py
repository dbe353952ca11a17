"""A bounded thread pool for store calls, which block on the disk or the network."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import TypeVar

from ccformer.common.errors import OverloadedError
from ccformer.service.metrics import Metrics

T = TypeVar("T")

MAX_PENDING_JOBS = 1024
MAX_WAIT_SECONDS = 4.0
_THREAD_COUNT = 4


class StoreQueue:
    """Rejects jobs beyond MAX_PENDING_JOBS, and drops one queued for MAX_WAIT_SECONDS.

    Call it from the event loop only.
    """

    def __init__(self, metrics: Metrics) -> None:
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "store")
        self._pending_count = 0
        self._rejected = metrics.shed.labels("store", "full")
        self._expired = metrics.shed.labels("store", "deadline")
        metrics.queue_depth.labels("store").set_function(
            lambda: max(0, self._pending_count - _THREAD_COUNT)
        )

    def check_capacity(self) -> None:
        if self._pending_count >= MAX_PENDING_JOBS:
            self._rejected.inc()
            raise OverloadedError(
                f"The store queue is at its limit of {MAX_PENDING_JOBS} requests; retry after 1 s"
            )

    async def run(self, function: Callable[[], T]) -> T:
        self.check_capacity()
        future = self._executor.submit(self._run_job, function, perf_counter())
        self._pending_count += 1
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._pending_count -= 1

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _run_job(self, function: Callable[[], T], enqueue_time: float) -> T:
        if perf_counter() - enqueue_time > MAX_WAIT_SECONDS:
            self._expired.inc()
            raise OverloadedError(
                f"The request waited over {MAX_WAIT_SECONDS:g} s for the store; retry after 1 s"
            )
        return function()
