"""How many cores this process may really use."""

import os
from pathlib import Path


def count_allowed_cores(root: Path = Path("/")) -> int:
    """The CPU affinity, capped by the tightest control-group quota, rounded down."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *_read_cpu_quotas(root)]))


def _read_cpu_quotas(root: Path) -> list[int]:
    mount = root / "sys/fs/cgroup"
    memberships = _read_words(root / "proc/self/cgroup")
    own = Path(next((line[4:] for line in memberships if line.startswith("0::/")), ""))
    limits = [_read_words(mount / group / "cpu.max") for group in (own, *own.parents)]
    limits.append(
        _read_words(mount / "cpu/cpu.cfs_quota_us") + _read_words(mount / "cpu/cpu.cfs_period_us")
    )
    return [int(limit[0]) // int(limit[1]) for limit in limits if limit and limit[0].isdigit()]


def _read_words(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []
