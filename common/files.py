"""Atomic, durable writes of files and directories."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def stage_directory(destination: Path) -> Iterator[Path]:
    """Yield a directory to fill. On success it is synced and renamed to `destination`."""
    with stage_file(destination) as staged:
        staged.mkdir()
        yield staged
        for path in staged.rglob("*"):
            _sync_path(path)


@contextmanager
def stage_file(destination: Path) -> Iterator[Path]:
    """Yield a path to write. On success it is synced and atomically replaces `destination`."""
    staged = destination.with_name(f"{destination.name}.{secrets.token_hex(4)}.partial")
    staged.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield staged
        _sync_path(staged)
        staged.replace(destination)
        _sync_path(destination.parent)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
        staged.unlink(missing_ok=True)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
