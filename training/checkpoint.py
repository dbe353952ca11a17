"""Checkpoint files: written atomically, versioned, and loaded without executing code."""

import pickle
from pathlib import Path
from typing import IO, Any, cast

import torch

from ccformer.common.errors import UserError, check_format_version
from ccformer.common.files import stage_file

FORMAT_VERSION = 2


class _DeferredErrorWriter:
    """Records a failed write, which PyTorch's archive writer would turn into a RuntimeError."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            if self.error is None:
                self.file.write(data)
        except OSError as error:
            self.error = error
        return len(data)

    def flush(self) -> None:
        """Closing the file flushes it."""


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """On failure, an earlier checkpoint at `path` is left intact."""
    try:
        with stage_file(path) as staged_path, staged_path.open("wb") as file:
            writer = _DeferredErrorWriter(file)
            torch.save({"format_version": FORMAT_VERSION, **state}, cast(IO[bytes], writer))
            if writer.error:
                raise writer.error
    except OSError as error:
        raise UserError(f"cannot write the checkpoint {path}: {error.strerror}") from error


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        state: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"the checkpoint {path} is missing or corrupt") from error
    check_format_version(path, state["format_version"], FORMAT_VERSION)
    return state
