import asyncio
import threading

import pytest

from ccformer.common.errors import OverloadedError
from ccformer.service.metrics import Metrics
from ccformer.service.ranking.pipeline import run_model_stage, run_stage
from ccformer.service.ranking.request_state import RequestState, Stage
from ccformer.service.ranking.scheduler import MAX_LOW_PRIORITY_REQUESTS, Scheduler


def make_state(name, call_count=1, age_seconds=0):
    """`parse` pops one token per call, so the request finishes after `call_count` calls."""
    state = RequestState(name, [*range(call_count)].pop)
    state.arrival_time -= age_seconds
    return state


def run_behind_blocked_thread(submit, deadline_seconds=600):
    """Call `submit(scheduler)` while the only thread is blocked.

    Return the results of the awaitables that it returned, and the names in each batch.
    """
    batches, is_blocked, is_released = [], threading.Event(), threading.Event()

    def process_request(state):
        state.response = state.request_id
        return Stage.PARSE if state.parse() else Stage.DONE

    def process_batch(batch):
        if batch[0].request_id == "blocker":
            is_blocked.set()
            is_released.wait()
        else:
            batches.append([state.request_id for state in batch])
        run_stage(batch, Stage.PARSE, process_request)

    async def run():
        scheduler = Scheduler("test", process_batch, 1, deadline_seconds, Metrics(), lambda: 4)
        # A low-priority request leaves the estimate of the time per request unchanged.
        scheduler.submit_low_priority(make_state("blocker", age_seconds=-600), lambda _: None)
        is_blocked.wait()
        try:
            awaitables = submit(scheduler)
        finally:
            is_released.set()
        results = await asyncio.gather(*awaitables, return_exceptions=True)
        scheduler.close()
        return results

    return asyncio.run(run()), batches


def submit_low_priority(scheduler, state):
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    assert scheduler.submit_low_priority(
        state, lambda done: loop.call_soon_threadsafe(future.set_result, done.error)
    )
    return future


def test_new_requests_alternate_with_unfinished_ones_and_precede_low_priority_ones():
    def submit(scheduler):
        states = [make_state("a", 3), make_state("b", 2), *map(make_state, "cdefg")]
        futures = [scheduler.submit_request(state) for state in states]
        return [*futures, submit_low_priority(scheduler, make_state("z", 2, age_seconds=-600))]

    results, batches = run_behind_blocked_thread(submit)
    assert results == [*"abcdefg", None]
    assert ["".join(batch) for batch in batches] == ["abcd", "a", "efg", "a", "b", "z", "z"]


def test_expired_requests_are_not_started():
    def submit(scheduler):
        return [
            scheduler.submit_request(make_state("expired", age_seconds=520)),
            scheduler.submit_request(make_state("current", age_seconds=400)),
            submit_low_priority(scheduler, make_state("stale", age_seconds=1)),
        ]

    results, batches = run_behind_blocked_thread(submit)
    assert [type(result) for result in results] == [OverloadedError, str, OverloadedError]
    assert batches == [["current"]]


def test_request_is_rejected_when_its_estimated_wait_nears_the_deadline():
    def submit(scheduler):
        futures, states = [], [make_state("a", age_seconds=-600) for _ in range(100)]
        with pytest.raises(OverloadedError):
            futures.extend(map(scheduler.submit_request, states))
        return futures

    results, _ = run_behind_blocked_thread(submit, deadline_seconds=0.1)
    assert results == ["a"] * 61  # 60% of the deadline, at the initial estimate of 1 ms each.


def test_every_queue_is_bounded():
    def submit(scheduler):
        futures = [scheduler.submit_request(make_state("long", 50)) for _ in range(20)]
        with pytest.raises(OverloadedError):
            futures.extend(scheduler.submit_request(make_state("short")) for _ in range(5000))
        accepted = [scheduler.submit_low_priority(make_state("low"), id) for _ in range(40)]
        assert sum(accepted) == MAX_LOW_PRIORITY_REQUESTS
        return futures

    results, _ = run_behind_blocked_thread(submit)
    assert results[:8] == ["long"] * 8
    assert all(isinstance(result, OverloadedError) for result in results[8:20])
    assert results[20:] == ["short"] * (4096 - 20)


def test_exception_fails_only_the_request_that_raised_it():
    def process_group(model, group):
        for state in group:
            state.response = 1 / int(state.request_id)
        for state in group:
            state.stage = Stage.DONE

    def process_request(state):
        process_group(None, [state])
        return Stage.DONE

    for run in (
        lambda batch: run_stage(batch, Stage.PARSE, process_request),
        lambda batch: run_model_stage(batch, Stage.PARSE, process_group),
    ):
        batch = [RequestState(name, dict, model="model") for name in "102"]
        run(batch)
        assert [state.response for state in batch] == [1, None, 0.5]
        assert [type(state.error) for state in batch] == [type(None), ZeroDivisionError, type(None)]
        assert all(state.is_finished for state in batch)
