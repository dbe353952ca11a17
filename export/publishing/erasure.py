"""Removes erased users from a copy of a version. A backup needs no torch, so neither does this."""

import pickle
import zipfile
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ccformer.common.errors import UserError
from ccformer.common.files import stage_file
from ccformer.features.arrays import Array, Ints, TableRows
from ccformer.features.vocabulary import Vocabulary
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.artifacts.reference import Reference
from ccformer.runtime.artifacts.repository import Version, write_manifest
from ccformer.runtime.engines import EngineOptions, get_engine_class, list_engine_configs
from ccformer.runtime.engines.base import EngineUnavailableError
from ccformer.training.erasure import remove_user_keys

RANKER_CHECKPOINT = "ranker.pt"
_STORAGE_DTYPES = {
    "FloatStorage": "f4",
    "CharStorage": "i1",
    "IntStorage": "i4",
    "LongStorage": "i8",
}


def remove_users(version_directory: Path, checkpoint_directory: Path | None, erased: Ints) -> None:
    """Edit a private copy of a version in place. Other users' scores do not change."""
    version = Version.open(version_directory)
    vocabulary, rows = remove_user_keys(version.encoder, erased)
    if len(vocabulary.keys) == len(version.encoder.vocabulary.keys):
        return
    table = Int8Table(np.array(version.table.values), np.array(version.table.scales))
    table.values[rows], table.scales[rows] = 0, 0
    reference = _rescore_reference(replace(version, table=table))
    table.save(version_directory)
    vocabulary.save(version_directory)
    reference.save(version_directory)
    write_manifest(version_directory, version.manifest)
    if checkpoint_directory:
        _edit_checkpoint(checkpoint_directory / RANKER_CHECKPOINT, vocabulary, rows)


def _rescore_reference(version: Version) -> Reference:
    """The synthetic requests read random table rows, which may be among the zeroed ones."""
    requests = Reference.load(version.directory).requests
    for config in list_engine_configs(EngineOptions(precision="fp32")):
        try:
            engine = get_engine_class(config)(version, config)
        except EngineUnavailableError:
            continue
        return Reference(requests, np.concatenate([*map(engine.score_request, requests)]))
    raise UserError("removing erased users from a version needs an engine: install the `cpu` extra")


class _TensorRecord(NamedTuple):
    """Where a contiguous tensor is in a `torch.save` archive."""

    storage: tuple[str, str, str, str, int]
    """("storage", type name, member name, device, element count)"""
    offset: int
    shape: tuple[int, ...]


class _RecordUnpickler(pickle.Unpickler):
    """Reads a checkpoint's structure, with a `_TensorRecord` for each tensor. Imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda storage, offset, shape, *_: _TensorRecord(storage, offset, shape)
        return OrderedDict if name == "OrderedDict" else name

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _edit_checkpoint(path: Path, vocabulary: Vocabulary, rows: TableRows) -> None:
    with zipfile.ZipFile(path) as archive:
        members = {name: bytearray(archive.read(name)) for name in archive.namelist()}
        root = next(iter(members)).partition("/")[0]
        ranker = _RecordUnpickler(archive.open(f"{root}/data.pkl")).load()["ranker"]

    def map_tensor(record: _TensorRecord) -> Array:
        _, type_name, member, *_ = record.storage
        values = np.frombuffer(members[f"{root}/data/{member}"], _STORAGE_DTYPES[type_name])
        return values[record.offset :][: np.prod(record.shape)].reshape(record.shape)

    for record in filter(None, ranker["table"].values()):
        map_tensor(record)[rows] = 0
    retained_arrays: list[Array] = [vocabulary.keys, vocabulary.rows]
    for record, retained in zip(ranker["vocabulary"], retained_arrays, strict=True):
        # Shapes are fixed by the pickle, and repeating the last entry changes no lookup.
        map_tensor(record)[:] = np.pad(retained, (0, record.shape[0] - len(retained)), "edge")
    with stage_file(path) as staged_path, zipfile.ZipFile(staged_path, "w") as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
