"""Group commit: requests that wait together share one transaction and one fsync."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from ccformer.common.errors import OverloadedError, UserError
from ccformer.common.time_utils import format_time, from_datetime, get_current_time
from ccformer.features.count_entries import load_entry_kernel
from ccformer.features.values import MAX_FUTURE_MICROS
from ccformer.service.schemas import MAX_WRITE_ROWS, NewEvent
from ccformer.store import Event, Store, StoreUnavailable

MAX_QUEUED_EVENTS = 2 * MAX_WRITE_ROWS


class _PendingWrite(NamedTuple):
    events: list[Event]
    future: Future[int]


class EventWriter:
    """Commits the submitted events on its own thread, in the order of submission."""

    def __init__(self, store: Store) -> None:
        load_entry_kernel()  # So that the first request does not wait for Numba.
        self._store = store
        self._queue: deque[_PendingWrite] = deque()
        self._queued_event_count = 0
        self._is_closed = False
        self._condition = threading.Condition(threading.Lock())
        self._thread = threading.Thread(target=self._run_loop, name="event-writer", daemon=True)
        self._thread.start()

    def check_capacity(self) -> None:
        if self._is_closed:
            raise OverloadedError("The server is shutting down; retry after 1 s")
        if self._queued_event_count >= MAX_QUEUED_EVENTS:
            raise OverloadedError(
                f"{self._queued_event_count} events are waiting for the store, at the limit of"
                f" {MAX_QUEUED_EVENTS}; retry after 1 s"
            )

    def submit(self, events: list[Event]) -> Future[int]:
        """Queue an atomic write. The future gives the accepted count once they are durable."""
        future: Future[int] = Future()
        future.set_running_or_notify_cancel()  # A caller that disconnects cannot cancel the write.
        if not events:
            future.set_result(0)
            return future
        with self._condition:
            self.check_capacity()
            self._queue.append(_PendingWrite(events, future))
            self._queued_event_count += len(events)
            self._condition.notify()
        return future

    def close(self) -> None:
        """Commit the queued writes and stop the thread."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._thread.join()

    def _run_loop(self) -> None:
        while group := self._dequeue_group():
            self._commit_group(group)

    def _dequeue_group(self) -> list[_PendingWrite]:
        """Block until there is a write. Return an empty group only after `close`."""
        group: list[_PendingWrite] = []
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._is_closed)
            event_count = 0
            while self._queue and (
                not group or event_count + len(self._queue[0].events) <= MAX_WRITE_ROWS
            ):
                group.append(self._queue.popleft())
                event_count += len(group[-1].events)
            self._queued_event_count -= event_count
        return group

    def _commit_group(self, group: list[_PendingWrite]) -> None:
        events = [event for write in group for event in write.events]
        try:
            accepted_count = self._store.add_events(events)
        except Exception as error:
            if len(group) == 1 or isinstance(error, StoreUnavailable):
                for write in group:
                    write.future.set_exception(error)
                return
        else:
            if len(group) == 1 or accepted_count == len(events):
                for write in group:
                    write.future.set_result(min(accepted_count, len(write.events)))
                return
        # One write was invalid, or had an erased user's events. Writing twice is harmless.
        for write in group:
            self._commit_group([write])


def convert_events(events: Sequence[NewEvent]) -> list[Event]:
    """Check the times of a request's events, and assign those that are missing."""
    received_time, rows = get_current_time(), []
    for index, event in enumerate(events):
        request_id = event.get("request_id")
        if timestamp := event.get("timestamp"):
            time = from_datetime(timestamp)
        elif request_id:
            # Distinct times: equal ones would merge an item's impressions in different requests.
            time = received_time - len(events) + index
        else:
            message = "An event needs a timestamp or a request_id, so that a retry is idempotent"
            raise UserError(message, f"events.{index}.timestamp")
        if not 0 <= time <= received_time + MAX_FUTURE_MICROS:
            raise UserError(
                "The timestamp must be between 1970 and one hour after the server's time,"
                f" {format_time(received_time)}. Check its unit and its time zone",
                f"events.{index}.timestamp",
            )
        details = event["actions"], request_id, event.get("context"), event.get("value")
        rows.append(Event(event["user_id"], event["item_id"], time, *details))
    return rows
