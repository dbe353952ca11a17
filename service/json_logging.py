"""JSON log lines on standard error, written in batches so that no request blocks on them."""

import logging
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import orjson

_MAX_PENDING_ENTRIES = 20_000
_FLUSH_INTERVAL_SECONDS = 0.2


class JsonLogHandler(logging.Handler):
    """Drops the oldest pending entries if nothing reads the stream."""

    def __init__(self, **constant_fields: Any) -> None:
        super().__init__()
        self._constant_fields = constant_fields
        self._pending: deque[dict[str, Any]] = deque(maxlen=_MAX_PENDING_ENTRIES)
        self.add_entry = self._pending.append
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, name="log", daemon=True)

    def start_writing(self) -> None:
        """Entries are buffered until this call, so that a failed start prints only its error."""
        if not self._writer.is_alive():
            self._writer.start()

    def add_line(self, line: bytes) -> None:
        """Add a line from a child process's standard error, which need not be JSON."""
        try:
            entry = orjson.loads(line)
        except orjson.JSONDecodeError:
            message = line.decode(errors="replace").rstrip()
            entry = {"time": time.time(), "level": "warning", "message": message}
        self.add_entry(entry)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage().encode(errors="replace").decode()
        entry = {"time": record.created, "level": record.levelname.lower(), "message": message}
        if hasattr(record, "request_id"):
            entry["request_id"] = record.request_id
        if record.exc_info and (error := record.exc_info[1]):
            # The exception's text is omitted, because it may quote user data.
            entry["error"] = type(error).__name__
            entry["traceback"] = "".join(traceback.format_tb(error.__traceback__))
        self.add_entry(entry | self._constant_fields)

    def close(self) -> None:
        self._closing.set()
        if self._writer.is_alive():
            self._writer.join(timeout=2)
        super().close()

    def _write_until_closed(self) -> None:
        while not self._closing.wait(_FLUSH_INTERVAL_SECONDS):
            self._write_pending()
        self._write_pending()

    def _write_pending(self) -> None:
        lines = [orjson.dumps(self._pending.popleft()) for _ in range(len(self._pending))]
        if lines:
            with suppress(OSError):  # A full disk or a closed pipe must not stop this thread.
                print(b"\n".join(lines).decode(), file=sys.stderr, flush=True)


@contextmanager
def capture_logs(**constant_fields: Any) -> Iterator[JsonLogHandler]:
    """Send this process's log records to a new handler."""
    handler = JsonLogHandler(**constant_fields)
    logging.getLogger().addHandler(handler)
    logging.getLogger("ccformer").setLevel(logging.INFO)
    try:
        yield handler
    finally:
        logging.getLogger().removeHandler(handler)
        handler.close()
