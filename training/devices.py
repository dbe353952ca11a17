"""Device selection, and the CPU threads that run PyTorch."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ccformer.common.errors import UserError
from ccformer.common.system import count_allowed_cores

_MAX_WORKERS = 4
"""Python dispatches operators under the GIL, which more workers would contend for."""


def resolve_device(name: str) -> str:
    """Return `name`, or for "auto" a GPU if there is one. Raises UserError if it is unusable."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"cannot use the device {name!r}: {error}") from error
    return name


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(map(capabilities.get, ("avx512_bf16", "amx_bf16")))


class WorkerPool(ThreadPoolExecutor):
    """Divides PyTorch's threads among workers.

    The models run many small operators, so whole shards in parallel scale better than parallel
    operators do.
    """

    def __init__(self) -> None:
        # PyTorch ignores a container's CPU quota and a later affinity, and its idle threads spin.
        self._thread_count = min(torch.get_num_threads(), count_allowed_cores())
        intra_op_threads = -(-self._thread_count // _MAX_WORKERS)
        self.worker_count = self._thread_count // intra_op_threads
        super().__init__(self.worker_count, "torch", _initialize_worker, (intra_op_threads,))

    def __exit__(self, *_: Any) -> None:
        self.shutdown(cancel_futures=True)
        torch.set_num_threads(self._thread_count)


def _initialize_worker(intra_op_threads: int) -> None:
    torch.get_num_threads()  # Triggers the thread's lazy initialization, which resets the count.
    torch.set_num_threads(intra_op_threads)
