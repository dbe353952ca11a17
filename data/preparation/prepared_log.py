"""A log in the form that training reads: sorted by user, and memory-mapped."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict, Field

from ccformer.data.source import Shape
from ccformer.features.arrays import Array, Floats, Ints
from ccformer.features.events import ROW_DTYPE
from ccformer.features.spec import FeatureKind, Record

CHUNK_ROWS = 2_000_000
ROW_DETAILS = pa.schema({"request_id": pa.large_string(), "value": pa.float64()})
VECTOR = pa.large_list(pa.float32())
FEATURE_PREFIX = "feature."
"""Distinguishes a feature from the id column of the same name."""

ColumnKind = Literal[FeatureKind, "text"]
"""A "text" column, such as a URL, is stored but is not a model input."""


class LogInfo(BaseModel):
    """Its JSON is part of the fingerprint by which an interrupted run resumes."""

    model_config = ConfigDict(populate_by_name=True)

    shape: Shape
    actions: tuple[str, ...]
    """The names of the bits of a row's `actions`."""
    tasks: tuple[str, ...]
    kinds: dict[str, dict[str, ColumnKind]]
    """The feature columns of "items", "users" and "context"."""
    ignored: tuple[str, ...] = ()
    """Event columns that were not read."""
    conditions: dict[str, str] = {}
    """The actions that are conditions on a column, by name."""
    rows_read: int
    """Valid event rows, before duplicates were merged."""
    valid_time_range: tuple[int, int] = Field(alias="usual_times")
    """The first and last time, excluding outliers."""
    explicit_kinds: tuple[str, ...] = ()
    """The features whose kind --kinds sets."""


class ReadReport(BaseModel):
    """Accounts for every input file and row."""

    file_count: int = 0
    """Files that were read."""
    skipped_files: dict[str, str] = {}
    """The reason for each file that was not read."""
    skipped_line_count: int = 0
    """Titles, comments and repeated headers."""
    row_counts: dict[str, int] = {}
    """Rows in the files of "events", "items" and "users", including invalid rows."""
    invalid_row_counts: dict[str, int] = {}
    invalid_rows_file: str = ""
    stored_row_count: int = 0
    """Event rows that came from the store."""
    erased_row_count: int = 0
    has_pages: bool = False
    empty_page_count: int = 0


@dataclass(frozen=True)
class FeatureTable:
    """Feature values as text, except that vectors are lists of float32."""

    columns: dict[str, ColumnKind]
    table: Any

    @property
    def kinds(self) -> dict[str, FeatureKind]:
        """The features that are model inputs."""
        return {name: kind for name, kind in self.columns.items() if kind != "text"}

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def get_records(self, indices: Ints | slice = slice(None)) -> list[Record]:
        """Return the features at `indices`, without the missing ones."""
        rows = _select_rows(self.table, indices)
        records: list[dict[str, Any]] = [{} for _ in range(rows.num_rows)]
        for name in self.columns:
            for record, value in zip(records, _to_values(rows[FEATURE_PREFIX + name]), strict=True):
                if value is not None:
                    record[name] = value
        return list(records)

    def get_values(self, name: str, indices: Ints | slice = slice(None)) -> list[Any]:
        """Return one feature's values, with None where it is missing."""
        return _to_values(_select_rows(self.table[FEATURE_PREFIX + name], indices))

    def get_vectors(self, name: str, indices: Ints | slice = slice(None)) -> Floats:
        """Return a vector feature as [rows, length], with zeros where it is missing."""
        column = self.table[FEATURE_PREFIX + name]
        length = pc.max(pc.list_value_length(column)).as_py() or 0
        column = _select_rows(column, indices)
        is_present = column.is_valid().to_numpy()
        vectors = np.zeros((len(column), length), np.float32)
        vectors[is_present] = pc.list_flatten(column).to_numpy().reshape(is_present.sum(), length)
        return vectors

    def count_rows_with_features(self) -> int:
        masks = [self.table[FEATURE_PREFIX + name].is_valid().to_numpy() for name in self.columns]
        return int(np.any(masks, axis=0).sum())


@dataclass(frozen=True)
class EntityTable(FeatureTable):
    """Every item, or user, in the log or in its feature files, sorted by id hash."""

    hashes: Ints

    def get_ids(self, indices: Ints | slice = slice(None)) -> list[str]:
        return list(_select_rows(self.table["id"], indices).to_pylist())

    def find_indices(self, hashes: Ints) -> Ints:
        return self.hashes.searchsorted(hashes)


@dataclass(frozen=True)
class PreparedLog:
    directory: Path
    """Its name is a fingerprint of its contents. It is removed when the creating process exits."""
    info: LogInfo
    report: ReadReport
    rows: Array
    """Merged rows. Those of the user at index `u` are `rows[offsets[u] : offsets[u + 1]]`."""
    offsets: Ints
    users: EntityTable
    items: EntityTable
    """With each item's latest features."""
    item_versions: EntityTable
    """The rows of `items`, followed by the superseded versions, sorted by item and time."""
    contexts: FeatureTable
    """Each distinct context."""
    row_contexts: Array
    """For each row, its index in `contexts`."""
    row_details: Any
    """The columns of each row that only the store needs, as an Arrow table."""

    @classmethod
    def open(cls, directory: Path) -> Self:
        info = LogInfo.model_validate_json((directory / "info.json").read_bytes())

        def map_entities(name: str, group: str) -> EntityTable:
            table = _map_table(directory / f"{name}.arrow")
            return EntityTable(info.kinds[group], table, table["hash"].to_numpy())

        items = map_entities("items", "items")
        has_versions = (directory / "item_versions.arrow").exists()
        return cls(
            directory=directory,
            info=info,
            report=ReadReport.model_validate_json((directory / "report.json").read_bytes()),
            rows=_map_array(directory / "rows.bin", ROW_DTYPE),
            offsets=_map_array(directory / "offsets.bin", np.int64),
            users=map_entities("users", "users"),
            items=items,
            item_versions=map_entities("item_versions", "items") if has_versions else items,
            contexts=FeatureTable(info.kinds["context"], _map_table(directory / "context.arrow")),
            row_contexts=_map_array(directory / "row_contexts.bin", np.int32),
            row_details=_map_table(directory / "row_details.arrow"),
        )

    def get_user_rows(self, user: int) -> Array:
        return self.rows[self.offsets[user] : self.offsets[user + 1]]

    def iter_chunks(self, size: int = CHUNK_ROWS) -> Iterator[tuple[slice, Ints]]:
        """Yield spans of about `size` rows that contain whole users, with each row's user index."""
        boundaries = np.arange(0, len(self.rows), size)
        firsts = np.unique(self.offsets.searchsorted(boundaries, side="right") - 1).tolist()
        for first, end in zip(firsts, [*firsts[1:], len(self.users)], strict=False):
            offsets = self.offsets[first : end + 1]
            users = np.repeat(np.arange(first, end), np.diff(offsets))
            yield slice(int(offsets[0]), int(offsets[-1])), users

    def find_item_versions(self, item_indices: Array, times: Ints | int) -> Array:
        """Return the rows of `item_versions` that were valid at `times`. The arguments broadcast.

        An item's first version also applies to earlier times.
        """
        if self.item_versions is self.items:
            return item_indices
        end_times, keys = self._version_index
        item_keys = np.asarray(item_indices, np.int64) * (len(end_times) + 1)
        indices = keys.searchsorted(item_keys + end_times.searchsorted(times, side="right"))
        is_superseded = keys[indices] <= item_keys + len(end_times)
        return np.where(is_superseded, len(self.items) + indices, item_indices)

    @cached_property
    def _version_index(self) -> tuple[Ints, Ints]:
        """The distinct end times, and each superseded version's sorted (item, end time) key."""
        superseded = self.item_versions.table[len(self.items) :]
        end_times, ranks = np.unique(superseded["end_time"].to_numpy(), return_inverse=True)
        keys = self.items.find_indices(superseded["hash"].to_numpy()) * (len(end_times) + 1) + ranks
        return end_times, np.append(keys, np.iinfo(np.int64).max)


def _select_rows(table: Any, indices: Ints | slice) -> Any:
    return table[indices] if isinstance(indices, slice) else table.take(indices)


def _to_values(column: Any) -> list[Any]:
    if column.type != VECTOR:
        return list(column.to_pylist())
    # Through JSON, a float32 becomes 0.1 and not 0.10000000149, which halves the stored size.
    arrays = column.to_numpy().tolist()
    return list(orjson.loads(orjson.dumps(arrays, option=orjson.OPT_SERIALIZE_NUMPY)))


def _map_array(path: Path, dtype: Any) -> Array:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


def _map_table(path: Path) -> Any:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()
