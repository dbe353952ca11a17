import asyncio
import threading
from contextlib import closing

import pytest

from ccformer.common.errors import OverloadedError
from ccformer.service import store_queue
from ccformer.service.background import BufferedWriter, PeriodicTask
from ccformer.service.metrics import Metrics
from ccformer.store import StoreUnavailable
from support.server import wait_until


def test_periodic_task_continues_after_an_exception(caplog):
    call_log = []

    def fail():
        call_log.append(None)
        raise ValueError

    with closing(PeriodicTask("failing", 0.001, fail)):
        wait_until(lambda: len(call_log) >= 3)
    assert "background task failing failed" in caplog.text


def test_buffered_writer_retains_items_in_order_while_the_store_is_down():
    batches, store_is_up = [], threading.Event()

    def write_batch(batch):
        if not store_is_up.is_set():
            raise StoreUnavailable("down")
        batches.append(batch)

    writer = BufferedWriter("test", write_batch, max_pending=5, batch_size=2, interval_seconds=60)
    with writer._flush_lock:  # Excludes the flush that runs at the start.
        assert [writer.add(item) for item in range(6)] == [True] * 5 + [False]
    writer.flush()
    store_is_up.set()
    writer.close()
    assert batches == [[0, 1], [2, 3], [4]]


def test_store_queue_rejects_when_full_and_drops_expired_jobs(monkeypatch):
    monkeypatch.setattr(store_queue, "MAX_PENDING_JOBS", 5)
    metrics, release, started = Metrics(), threading.Event(), []

    def block():
        started.append(None)
        release.wait(60)

    async def run():
        with closing(store_queue.StoreQueue(metrics)) as queue:
            jobs = [asyncio.create_task(queue.run(block)) for _ in range(5)]
            await asyncio.to_thread(wait_until, lambda: len(started) == 4)
            with pytest.raises(OverloadedError, match="limit of 5"):
                await queue.run(block)
            monkeypatch.setattr(store_queue, "MAX_WAIT_SECONDS", 0)
            release.set()
            results = await asyncio.gather(*jobs, return_exceptions=True)
            assert results[:4] == [None] * 4
            assert isinstance(results[4], OverloadedError)

    asyncio.run(run())
    assert len(started) == 4
    for reason in ("full", "deadline"):
        labels = {"queue": "store", "reason": reason}
        assert metrics.registry.get_sample_value("ccformer_shed_total", labels) == 1
