"""The version repository: models/<name>/<version>/, with <version>.checkpoint/ beside it."""

import hashlib
import json
import re
import secrets
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, cast

import xxhash

from ccformer.common.errors import UserError, check_format_version
from ccformer.common.time_utils import DAY, SECOND, get_current_time
from ccformer.features.encoder import Encoder
from ccformer.features.vocabulary import Vocabulary
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.artifacts.manifest import FORMAT_VERSION, Manifest

MANIFEST = "manifest.json"
_MANIFEST_CHECKSUM = "manifest.xxh128"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


class VersionError(UserError):
    """A version is missing, corrupt, or too new for this release."""


@dataclass(frozen=True)
class Version:
    directory: Path
    manifest: Manifest
    encoder: Encoder
    table: Int8Table

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Check every file against its checksum, and map the tables."""
        manifest = read_manifest(directory)
        for name, checksum in manifest.checksums.items():
            _verify_checksum(directory / name, checksum)
        encoder = Encoder(manifest.spec, Vocabulary.load(directory))
        return cls(directory, manifest, encoder, Int8Table.load(directory))


class VersionRepository:
    """Every version under one home. The store records which are live."""

    def __init__(self, home: Path) -> None:
        self.root = home / "models"

    def list_names(self) -> list[str]:
        return [name for name in _list_subdirectories(self.root) if self.list_versions(name)]

    def list_versions(self, name: str) -> list[str]:
        """A name's versions, oldest first."""
        return _list_subdirectories(self.root / check_name(name))

    def resolve_version(self, name: str, version: str | None = None) -> str:
        """Return `version` if it exists, or the newest for None or "newest"."""
        if not (versions := self.list_versions(name)):
            names = ", ".join(self.list_names()) or "none"
            raise UserError(f"{self.root} has no model named {name}. Its models are: {names}")
        if version is None or version == "newest":
            return versions[-1]
        if version not in versions:
            raise UserError(f"{name} has no version {version}. It has: {', '.join(versions)}")
        return version

    def get_directory(self, name: str, version: str) -> Path:
        return self.root / check_name(name) / check_name(version)

    def get_checkpoint_directory(self, name: str, version: str) -> Path:
        return self.get_directory(name, version).with_suffix(".checkpoint")

    def read_manifest(self, name: str, version: str) -> Manifest:
        return read_manifest(self.get_directory(name, version))

    def open(self, name: str, version: str) -> Version:
        return Version.open(self.get_directory(name, version))

    def remove(self, name: str, version: str) -> None:
        """The removal is atomic, and does not affect a server that has loaded the version."""
        directory = self.get_directory(name, version)
        shutil.rmtree(directory.rename(directory.with_suffix(".removed")))
        shutil.rmtree(self.get_checkpoint_directory(name, version), ignore_errors=True)

    def remove_incomplete(self) -> None:
        """Delete what killed exports and removals left. A recent one may still be running."""
        for directory in (*self.root.glob("*/*.partial"), *self.root.glob("*/*.removed")):
            if directory.stat().st_mtime * SECOND < get_current_time() - DAY:
                version = directory.with_name(directory.name.partition(".")[0])
                if not version.exists():
                    shutil.rmtree(version.with_suffix(".checkpoint"), ignore_errors=True)
                shutil.rmtree(directory)


def generate_version_id() -> str:
    """Sorts by time, and is unique among machines that share the directory."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise UserError(f"{name!r} is not a valid name: use up to 64 letters, digits, '-' and '_'")
    return name


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Write the manifest with the checksum of every other file."""
    files = sorted(p for p in directory.iterdir() if p.name not in (MANIFEST, _MANIFEST_CHECKSUM))
    sealed = manifest.model_copy(
        update={"checksums": {p.name: _compute_checksum(p) for p in files}}
    )
    (directory / MANIFEST).write_text(sealed.model_dump_json(indent=1), encoding="utf-8")
    (directory / _MANIFEST_CHECKSUM).write_text(_compute_checksum(directory / MANIFEST))


def read_manifest(directory: Path) -> Manifest:
    try:
        fields = json.loads((directory / MANIFEST).read_bytes())
        check_format_version(directory, fields["format_version"], FORMAT_VERSION, VersionError)
        _verify_checksum(directory / MANIFEST, (directory / _MANIFEST_CHECKSUM).read_text())
        return Manifest.model_validate(fields)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise VersionError(f"{directory} is not a complete model version: {error}") from error


def _list_subdirectories(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.glob("*/") if _NAME.fullmatch(path.name))


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest())


def _verify_checksum(path: Path, checksum: str) -> None:
    if not path.is_file():
        raise VersionError(f"{path} is missing: the version is incomplete")
    if _compute_checksum(path) != checksum:
        raise VersionError(f"{path} does not match its checksum: it was truncated or modified")
