"""The directory of a process's prepared logs. None is retained, so none outlives an erasure."""

import atexit
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


def create_workspace(home: Path) -> Path:
    """Return a directory that is removed at exit or, after a kill, by the next call."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (root := home.absolute() / "prepared").mkdir(mode=0o700, exist_ok=True)
    for path in root.glob("*.lock"):
        with suppress(Timeout):
            _remove_workspace(_acquire_lock(path, blocking=False))
    lock = _acquire_lock(root / f"{secrets.token_hex(8)}.lock", blocking=True)
    atexit.register(_remove_workspace, lock)
    (directory := Path(lock.lock_file).with_suffix("")).mkdir()
    return directory


def _acquire_lock(path: Path, blocking: bool) -> BaseFileLock:
    lock = FileLock(path, thread_local=False)
    lock.acquire(blocking=blocking)
    return lock


def _remove_workspace(lock: BaseFileLock) -> None:
    path = Path(lock.lock_file)
    shutil.rmtree(path.with_suffix(""), ignore_errors=True)
    path.unlink(missing_ok=True)
    lock.release()
