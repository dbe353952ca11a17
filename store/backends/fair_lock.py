"""A FIFO lock."""

import threading
from collections import deque


class FairLock:
    """With `threading.Lock`, a busy thread can reacquire the lock before a waiter wakes."""

    def __init__(self) -> None:
        self._tickets: deque[object] = deque()
        self._condition = threading.Condition(threading.Lock())

    def acquire(self, timeout: float | None = None) -> bool:
        ticket, is_acquired = object(), False
        with self._condition:
            self._tickets.append(ticket)
            try:
                is_acquired = self._condition.wait_for(lambda: self._tickets[0] is ticket, timeout)
                return is_acquired
            finally:
                if not is_acquired:
                    self._tickets.remove(ticket)
                    self._condition.notify_all()

    def release(self) -> None:
        with self._condition:
            self._tickets.popleft()
            if self._tickets:
                self._condition.notify_all()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()
