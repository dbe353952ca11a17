"""Downloads an archive, and extracts files from it."""

import hashlib
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from fnmatch import fnmatch
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.request import urlopen

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from ccformer.common.errors import UserError


def download_file(url: str, md5: str, directory: Path) -> Path:
    """Skip the download if the file exists with the checksum `md5`."""
    path = directory / PurePosixPath(url).name
    if path.exists() and _compute_md5(path) == md5:
        return path
    directory.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    hint = "try again, or download it yourself and pass it with --from"
    columns = *Progress.get_default_columns(), DownloadColumn()
    try:
        with (
            urlopen(url, timeout=60) as response,
            partial.open("wb") as file,
            Progress(*columns, console=Console(stderr=True)) as progress,
        ):
            task = progress.add_task(path.name, total=response.length)
            while block := response.read(2**20):
                progress.advance(task, file.write(block))
        if (actual_md5 := _compute_md5(partial)) != md5:
            raise UserError(f"{url} has the checksum {actual_md5}, not {md5}: {hint}")
        return partial.replace(path)
    except (OSError, HTTPException) as error:
        raise UserError(f"could not download {url} ({error}): {hint}") from None
    finally:
        partial.unlink(missing_ok=True)


def extract_files(path: Path, patterns: Sequence[str], output_directory: Path) -> list[Path]:
    """Return the files whose names match, from a directory or an archive, or else `path`."""

    def is_requested(name: str) -> bool:
        return any(fnmatch(PurePosixPath(name).name, pattern) for pattern in patterns)

    def save_member(name: str, member: IO[bytes]) -> Path:
        # Only the base name is used, so that an archive cannot write elsewhere.
        with member, (target := output_directory / PurePosixPath(name).name).open("wb") as file:
            shutil.copyfileobj(member, file)
        return target

    if path.is_dir():
        return sorted(
            file for file in path.rglob("*") if file.is_file() and is_requested(file.name)
        )
    try:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                return [
                    save_member(name, archive.open(name))
                    for name in filter(is_requested, archive.namelist())
                ]
        if path.name.endswith((".tar", ".tar.gz", ".tgz")):
            with tarfile.open(path, "r|*") as tar:
                return [
                    save_member(entry.name, member)
                    for entry in tar
                    if entry.isfile()
                    and is_requested(entry.name)
                    and (member := tar.extractfile(entry))
                ]
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise UserError(f"{path} is a truncated or corrupt archive: {error}") from None
    return [path]


def _compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
