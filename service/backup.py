"""A copy of a home that is in use, from which a server can start."""

import shutil
from collections.abc import Callable
from pathlib import Path

from ccformer.common.errors import UserError
from ccformer.common.files import stage_directory
from ccformer.features.arrays import Ints
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.service.releases import list_versions_in_use
from ccformer.store import allow_volatile_store, open_store
from ccformer.store.backends.sqlite import RESERVE_FILE, SQLITE_FILE

UserRemover = Callable[[Path, Path | None, Ints], None]
"""Removes these user hashes from a version directory and its checkpoint directory, in place."""


def create_backup(
    home: Path, store_url: str | None, output_directory: Path, remove_users: UserRemover
) -> None:
    """Copy the store to SQLite, and the versions in use without the rows of erased users."""
    if output_directory.exists():
        raise UserError(f"{output_directory} exists: back up to a new directory")
    with (
        open_store(home, allow_volatile_store(store_url), create=False) as store,
        stage_directory(output_directory) as staged_home,
    ):
        staged_home.chmod(0o700)
        store.create_backup(staged_home / SQLITE_FILE)
        with open_store(staged_home) as store_copy:
            version_keys = list_versions_in_use(store_copy)
            erased_users = store_copy.list_erased_users()
        (staged_home / RESERVE_FILE).unlink(missing_ok=True)

        originals, copies = VersionRepository(home), VersionRepository(staged_home)
        for key in version_keys:
            if not (original_directory := originals.get_directory(*key)).is_dir():
                raise UserError(
                    f"the version {original_directory} is in use but missing: check --home"
                )
            shutil.copytree(original_directory, copies.get_directory(*key))
            copies.open(*key)  # Verifies the checksums.
            checkpoint_directory = None
            if (original_checkpoint := originals.get_checkpoint_directory(*key)).is_dir():
                checkpoint_directory = copies.get_checkpoint_directory(*key)
                shutil.copytree(original_checkpoint, checkpoint_directory)
            remove_users(copies.get_directory(*key), checkpoint_directory, erased_users)
