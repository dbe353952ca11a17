"""The baseline on Triton Inference Server, from the nvidia-pytriton wheel.

That wheel has only the Python backend, so the model calls ONNX Runtime from Python. This module is
both the launcher and, copied into the model repository, the model.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

import numpy as np

from ccformer.loadtest.baselines.model import GRAPH_VARIABLE, HOST, open_cpu_session

_DATA_TYPES = {"tensor(float)": "TYPE_FP32", "tensor(int32)": "TYPE_INT32"}


def _open_graph() -> Any:
    return open_cpu_session(Path(os.environ[GRAPH_VARIABLE]))


class TritonPythonModel:
    """Triton requires this name and these methods."""

    def initialize(self, arguments: dict[str, str]) -> None:
        import triton_python_backend_utils

        self._backend, self._session = triton_python_backend_utils, _open_graph()
        # The benchmark ends Triton with SIGKILL, so unlink its shared memory now that it is mapped.
        for path in Path("/dev/shm").glob(f"ccformer_triton_{os.getppid()}_*"):
            path.unlink()

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            scores = 1 / (1 + np.exp(-self._session.run(None, inputs)[0]))
            output = self._backend.Tensor("scores", scores)
            responses.append(self._backend.InferenceResponse([output]))
        return responses


def write_model_repository(directory: Path) -> None:
    """Declare each input of the graph as a tensor of the model."""
    lines = [
        'backend: "python"',
        "instance_group { kind: KIND_CPU }",
        'output { name: "scores" data_type: TYPE_FP32 dims: [-1, -1] }',
    ]
    for port in _open_graph().get_inputs():
        dims = [size if isinstance(size, int) else -1 for size in port.shape]
        lines.append(
            f'input {{ name: "{port.name}" data_type: {_DATA_TYPES[port.type]} dims: {dims} }}'
        )
    (directory / "rank/1").mkdir(parents=True)
    (directory / "rank/config.pbtxt").write_text("\n".join(lines))
    shutil.copy(__file__, directory / "rank/1/model.py")


def serve(port: str) -> None:
    """Replace this process with Triton. Its files are written to the working directory."""
    packages = Path(sysconfig.get_path("platlib"))
    triton = packages / "pytriton/tritonserver"
    backends, models = Path("triton-backends").absolute(), Path("triton-models").absolute()
    shutil.copytree(triton / "backends", backends)
    stub = triton / "python_backend_stubs" / sysconfig.get_python_version()
    Path(shutil.copy(stub / "triton_python_backend_stub", backends / "python")).chmod(0o755)
    write_model_repository(models)
    # The stub embeds the first Python on PATH, and links to its shared library.
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{packages}/nvidia_pytriton.libs:{sysconfig.get_config_var('LIBDIR')}",
    }
    command = [
        str(triton / "bin/tritonserver"),
        f"--model-repository={models}",
        f"--backend-directory={backends}",
        f"--backend-config=python,shm-region-prefix-name=ccformer_triton_{os.getpid()}_",
        f"--http-address={HOST}",
        f"--http-port={port}",
        "--allow-grpc=false",
        "--allow-metrics=false",
    ]
    os.execve(command[0], command, environment)


if __name__ == "__main__":
    serve(sys.argv[1])
