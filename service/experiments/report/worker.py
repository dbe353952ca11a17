"""Builds a server's experiment reports in a low-priority subprocess."""

import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import orjson

from ccformer.service.experiments.config import Experiment, read_experiment_config
from ccformer.store import open_store

_COOLDOWN_RATIO = 10
"""The pause between reports, as a multiple of the last report's CPU time."""
# The priority is lowered before the imports, which are most of a small report's cost.
_CHILD_SCRIPT = f"import os; os.nice(19); from {__name__} import print_report; print_report()"

logger = logging.getLogger(__name__)


class ReportWorker:
    """A report reads every participant's events, so one runs at a time, and only on demand."""

    def __init__(self, home: Path, store_url: str | None) -> None:
        self._environment = os.environ | {
            "CCFORMER_HOME": str(home),
            "CCFORMER_STORE": store_url or "",
        }
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._experiment: Experiment | None = None
        self._response_fields: dict[str, object] = {}
        self._next_start_time = 0.0

    def poll_report(self, experiment: Experiment) -> dict[str, object]:
        """Return the latest `report` or `problem`, if any, and start a new report if one is due."""
        with self._lock:
            is_current = experiment == self._experiment
            if not self._process and (not is_current or time.monotonic() > self._next_start_time):
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _CHILD_SCRIPT],
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    env=self._environment,
                )
                arguments = self._process, experiment
                threading.Thread(target=self._collect_output, args=arguments, daemon=True).start()
            return self._response_fields if is_current else {}

    def close(self) -> None:
        if process := self._process:
            process.kill()

    def _collect_output(self, process: "subprocess.Popen[bytes]", experiment: Experiment) -> None:
        start_time = time.monotonic()
        stdout, stderr = process.communicate()
        fields: dict[str, object]
        if process.returncode:
            logger.warning("the report failed: %s", stderr[-2000:].decode(errors="replace"))
            fields = {"problem": "The report failed. `ccformer experiment report` shows why."}
            cost_seconds = time.monotonic() - start_time
        else:
            report, cpu_seconds = stdout.splitlines()
            fields, cost_seconds = {"report": orjson.Fragment(report)}, float(cpu_seconds)
        with self._lock:
            self._process, self._experiment, self._response_fields = None, experiment, fields
            self._next_start_time = time.monotonic() + _COOLDOWN_RATIO * cost_seconds


def print_report() -> None:
    """The subprocess's entry point: print the newest report as JSON, then the CPU seconds used."""
    from ccformer.service.experiments.report.builder import build_report

    home, store_url = Path(os.environ["CCFORMER_HOME"]), os.environ["CCFORMER_STORE"]
    with open_store(home, store_url, create=False) as store:
        report = build_report(store, read_experiment_config(store).get_experiment(None))
    sys.stdout.buffer.write(f"{report.model_dump_json()}\n{time.process_time()}\n".encode())
