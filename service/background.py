"""Background threads: periodic tasks and batched writes."""

import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from ccformer.store import StoreUnavailable

T = TypeVar("T")

# About a tenth of a busy core, so that a rollback still completes under overload.
_LOW_PRIORITY_NICENESS = 10

logger = logging.getLogger(__name__)


class PeriodicTask:
    """Calls `function` now and then every `interval_seconds`, on its own thread, until closed.

    Use `low_priority` only for long jobs: on a busy core, foreground writes wait about ten times
    as long for a transaction that such a thread holds.
    """

    def __init__(
        self,
        name: str,
        interval_seconds: float,
        function: Callable[[], object],
        *,
        low_priority: bool = False,
    ) -> None:
        self._name, self._interval_seconds, self._function = name, interval_seconds, function
        self._low_priority = low_priority
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run_until_closed, name=name, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(timeout=10)

    def _run_until_closed(self) -> None:
        if self._low_priority and sys.platform == "linux":  # Only there is niceness per thread.
            os.nice(_LOW_PRIORITY_NICENESS)
        while not self._closing.is_set():
            try:
                self._function()
            except StoreUnavailable as error:
                logger.warning("background task %s was skipped: %s", self._name, error)
            except Exception:
                logger.exception("background task %s failed", self._name)
            self._closing.wait(self._interval_seconds)


class BufferedWriter(Generic[T]):
    """Buffers items and passes them to `write` in batches. They stay while the store is down."""

    def __init__(
        self,
        name: str,
        write: Callable[[list[T]], object],
        *,
        max_pending: int,
        batch_size: int,
        interval_seconds: float = 1.0,
    ) -> None:
        self._write, self._max_pending, self._batch_size = write, max_pending, batch_size
        self._pending: deque[T] = deque()
        self._flush_lock = threading.Lock()
        self._task = PeriodicTask(name, interval_seconds, self.flush)

    def add(self, item: T) -> bool:
        """Return False, and drop `item`, if `max_pending` items are already buffered."""
        if len(self._pending) >= self._max_pending:
            return False
        self._pending.append(item)
        return True

    def flush(self) -> None:
        with self._flush_lock, suppress(StoreUnavailable):
            remaining_count = len(self._pending)
            while count := min(remaining_count, self._batch_size):
                batch = [self._pending.popleft() for _ in range(count)]
                try:
                    self._write(batch)
                except StoreUnavailable:
                    self._pending.extendleft(reversed(batch))
                    raise
                remaining_count -= count

    def close(self) -> None:
        self._task.close()
        self.flush()
