"""The servers that we are compared with, each in a virtual environment of its own."""

import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import ccformer
from ccformer.common.errors import UserError
from ccformer.loadtest.baselines.model import GRAPH_VARIABLE, PRECISION_VARIABLE
from ccformer.loadtest.harness.load_generator import HOST
from ccformer.loadtest.harness.report import print_progress
from ccformer.loadtest.harness.servers import Server

TUNED, TRITON, BATCHING = "tuned", "triton", "litserve-batching"


class BaselineServer(NamedTuple):
    packages: tuple[str, ...]
    engine: str
    module: tuple[str, ...]
    """What follows `python -m`, up to the port."""
    ready_path: str


_COMMON = ("uvloop", "httptools", "pybase64")
"""uvicorn uses the first two when they are installed."""
_FASTAPI = ("ccformer.loadtest.baselines.fastapi_server",)
_BENTOML = (
    "bentoml",
    "serve",
    "ccformer.loadtest.baselines.bentoml_server:Rank",
    "--host",
    HOST,
    "--port",
)
BASELINE_SERVERS = {
    "fastapi": BaselineServer(("fastapi", "uvicorn"), "onnxruntime", _FASTAPI, "/openapi.json"),
    "litserve": BaselineServer(
        ("litserve",), "onnxruntime", ("ccformer.loadtest.baselines.litserve_server",), "/health"
    ),
    "bentoml": BaselineServer(("bentoml",), "onnxruntime", _BENTOML, "/readyz"),
    "mlserver": BaselineServer(
        ("mlserver",),
        "onnxruntime",
        ("ccformer.loadtest.baselines.mlserver_server",),
        "/v2/models/rank/ready",
    ),
    TRITON: BaselineServer(
        ("nvidia-pytriton==0.7.0",),
        "onnxruntime",
        ("ccformer.loadtest.baselines.triton_server",),
        "/v2/models/rank/ready",
    ),
    TUNED: BaselineServer(("fastapi", "uvicorn", "orjson"), "openvino", _FASTAPI, "/openapi.json"),
}
_ENVIRONMENTS = BASELINE_SERVERS | {
    BATCHING: BaselineServer(
        ("litserve",),
        "onnxruntime-gpu",
        ("ccformer.loadtest.baselines.litserve_batching_server",),
        "/health",
    )
}
"""With the GPU baseline, which only `bench machine` runs."""


def list_requirements(name: str) -> list[str]:
    """The engine is the release that we run."""
    baseline = _ENVIRONMENTS[name]
    extras = "[cuda,cudnn]" if name == BATCHING else ""
    return [*baseline.packages, f"{baseline.engine}{extras}=={version(baseline.engine)}", *_COMMON]


def install_environment(name: str, environments: Path) -> None:
    requirements, marker = list_requirements(name), environments / f"{name}.txt"
    if marker.exists() and marker.read_text().split() == requirements:
        return
    print_progress(f"installing {' '.join(requirements)} in {environments / name}")
    for command in (
        [sys.executable, "-m", "venv", str(environments / name)],
        [str(environments / name / "bin/python"), "-m", "pip", "install", "--quiet", *requirements],
    ):
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            raise UserError(
                f"cannot install {name}; --only can exclude it:\n{process.stderr[-2000:]}"
            )
    marker.write_text("\n".join(requirements))


def start_baseline_server(
    name: str,
    environments: Path,
    graph: Path,
    precision: str,
    directory: Path,
    cores: Sequence[int],
) -> Server:
    """`precision` is for the tuned baseline."""
    # `python -m` finds this link, and none of the packages that are installed beside ccformer.
    (directory / "ccformer").symlink_to(Path(ccformer.__file__).parent)
    variables = {
        GRAPH_VARIABLE: str(graph),
        "PYTHONPATH": str(directory),
        "TMPDIR": str(directory),
        "BENTOML_HOME": str(directory / "bentoml-home"),
        "BENTOML_DO_NOT_TRACK": "True",
    }
    if name == TUNED:
        variables[PRECISION_VARIABLE] = precision
    command = [environments / name / "bin/python", "-m", *_ENVIRONMENTS[name].module]
    return Server(command, _ENVIRONMENTS[name].ready_path, directory, cores, variables)
