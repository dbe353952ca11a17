"""A real `ccformer serve` process on a free loopback port."""

import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from ccformer.cli.main import build_app

CCFORMER = str(Path(sys.executable).with_name("ccformer"))


def build_environment(extra=None):
    """This process's environment, without inherited CCFORMER_ variables."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("CCFORMER_")}
    return inherited | (extra or {})


def run_ccformer(*arguments, env=None):
    """Run a command in a subprocess until it exits."""
    command = [CCFORMER, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=build_environment(env), timeout=300
    )


def invoke_cli(*arguments):
    """Run a command in this process, which is quicker. Returns its output, or raises UserError."""
    runner = CliRunner(env={name: None for name in os.environ if name.startswith("CCFORMER_")})
    result = runner.invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def wait_until(condition, seconds=60):
    """Return the first truthy value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.02)
    return value


class Server:
    """`with Server(home, "--cache-mb", "0") as server:` starts one, and waits until it is ready."""

    def __init__(self, home, *options, store=None, env=None, wrapper=()):
        self.home = home
        options = (*options, "--store", store) if store else options
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*wrapper, CCFORMER, "serve", "--home", str(home), "--port", "0", *map(str, options)],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=build_environment(env),
        )
        with self.process.stdout as stdout:
            line = stdout.readline() if select.select([stdout], [], [], 180)[0] else ""
        if not line:
            self.kill()
            raise RuntimeError(f"the server did not start:\n{self.read_log()}")
        self.url = line.split()[-1]
        self.client = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)

    def rank(self, model=None, **body):
        path = f"/v1/models/{model}/rank" if model else "/v1/rank"
        return _parse_success(self.client.post(path, json=body))

    def post_events(self, events):
        return _parse_success(self.client.post("/v1/events", json={"events": events}))

    def put_items(self, features_by_id):
        items = [{"item_id": i, "features": features} for i, features in features_by_id.items()]
        return _parse_success(self.client.put("/v1/items", json={"items": items}))

    def get_live_versions(self):
        return {
            m["name"]: m["version"] for m in _parse_success(self.client.get("/v1/models"))["models"]
        }

    def get_metric(self, name, **labels):
        """The sum of the samples that have this full name and these labels."""
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def read_log(self):
        return Path(self._log.name).read_text()

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.stop()
        self._log.close()


def _parse_success(response):
    assert response.status_code == 200, response.text
    return response.json()
