"""Process-wide settings. A server applies them; a Ranker embedded in an application does not."""

import asyncio
import ctypes
import gc
import os
import sys
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path

from ccformer.common.allocator import retain_freed_memory
from ccformer.common.errors import UserError

_MAX_OPEN_FILES = 65_536


def tune_for_serving(runs_inference: bool = True) -> None:
    # A full collection would otherwise traverse every imported module during a request.
    gc.freeze()
    gc.set_threshold(20_000)  # A long inline history would otherwise trigger many collections.
    # While a version loads, a ranking should not wait 5 ms each time it needs the GIL.
    sys.setswitchinterval(0.001)
    # A waking thread should not preempt inference only to block on the GIL: on one busy core,
    # those context switches cost a tenth of the throughput. Threads inherit the policy.
    # A supervisor must preempt, or idle workers would wait a time slice for their next request.
    if runs_inference and sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    retain_freed_memory(64 * 2**20)  # Page faults would cost up to a sixth of the throughput.


def run_event_loop(main: Coroutine[object, object, None]) -> None:
    if sys.platform == "win32":
        asyncio.run(main)
    else:
        import uvloop

        uvloop.run(main)


def raise_open_file_limit() -> int:
    """Raise the soft limit on file descriptors toward the hard limit, and return it."""
    if sys.platform == "win32":
        return _MAX_OPEN_FILES
    import resource

    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limit = _MAX_OPEN_FILES if hard_limit < 0 else min(hard_limit, _MAX_OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, v1
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def require_cuda() -> None:
    """Query the driver, because there may be no model yet for an engine to load."""
    with suppress(OSError):
        if ctypes.CDLL("libcuda.so.1").cuInit(0) == 0:
            return
    raise UserError("--device cuda needs an NVIDIA driver and a GPU, and this process sees none")
