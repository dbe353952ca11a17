"""Writes a prepared log in bounded memory: rows are spilled in buckets of users, and each bucket
is merged separately."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ccformer.data.preparation.prepared_log import FEATURE_PREFIX, ROW_DETAILS
from ccformer.data.readers.events import EventColumns
from ccformer.data.readers.feature_merge import MergedFeatures
from ccformer.data.readers.sql_table import TEXT
from ccformer.features.arrays import Ints, mark_run_starts
from ccformer.features.events import make_rows, merge_rows
from ccformer.features.ids import NO_ID, hash_ids

MERGE_ROWS = 100_000
"""Small sorts stay in the CPU cache."""
_BUCKET_COUNT = 256
_SPILL_SCHEMA = pa.schema(
    [
        *((name, pa.int64()) for name in ("user", "item", "time", "request", "actions", "context")),
        *ROW_DETAILS,
    ]
)


class DistinctRows:
    """Collects one row for each hash."""

    def __init__(self, names: Iterable[str]) -> None:
        schema = pa.schema([*((name, TEXT) for name in names), ("hash", pa.int64())])
        self._tables = [schema.empty_table()]

    def add_rows(self, columns: list[Any], hashes: Ints) -> None:
        self._tables.append(pa.table([*columns, hashes], schema=self._tables[0].schema))
        if sum(map(len, self._tables)) > 2 * len(self._tables[0]):
            self._tables = [self.build_table()]

    def add_ids(self, ids: Any) -> Ints:
        """Return the hash of each id."""
        distinct_ids, distinct_hashes, hashes = _hash_texts(ids)
        self.add_rows([distinct_ids], distinct_hashes)
        return hashes

    def build_table(self) -> Any:
        """Return the rows sorted by hash."""
        table = pa.concat_tables(self._tables)
        return table.take(np.unique(table["hash"].to_numpy(), return_index=True)[1])


class LogWriter:
    def __init__(
        self, directory: Path, scratch_directory: Path, context_names: Iterable[str], erased: Ints
    ) -> None:
        self.row_count = self.erased_row_count = 0
        self._directory, self._erased = directory, erased
        self._spill_path = scratch_directory / "spill.arrow"
        self._users, self._items = DistinctRows(["id"]), DistinctRows(["id"])
        self._contexts = DistinctRows(FEATURE_PREFIX + name for name in context_names)
        self._batch_indices_by_bucket: list[list[int]] = [[] for _ in range(_BUCKET_COUNT)]

    def write_log(
        self, batches: Iterable[EventColumns], items: MergedFeatures, users: MergedFeatures
    ) -> None:
        self._spill_batches(batches)
        user_table = _join_features(self._users, users.current)
        user_table = user_table.filter(~np.isin(user_table["hash"].to_numpy(), self._erased))
        tables = {
            "items": _join_features(self._items, items.current),
            "users": user_table,
            "context": self._contexts.build_table(),
        }
        if len(items.superseded):
            tables["item_versions"] = _append_versions(tables["items"], items)
        for name, table in tables.items():
            with pa.ipc.new_file(self._directory / f"{name}.arrow", table.schema) as file:
                file.write_table(table.combine_chunks())
        self._merge_buckets(user_table["hash"].to_numpy(), tables["context"]["hash"].to_numpy())

    def _spill_batches(self, batches: Iterable[EventColumns]) -> None:
        batch_count = 0
        with pa.ipc.new_file(self._spill_path, _SPILL_SCHEMA) as spill:
            for batch in batches:
                users = self._users.add_ids(batch.user_ids)
                columns = [users, self._items.add_ids(batch.item_ids), batch.times]
                columns += [_hash_texts(batch.request_ids)[2], batch.action_masks]
                columns += [self._hash_contexts(batch), batch.request_ids, batch.values]
                rows = pa.record_batch(columns, schema=_SPILL_SCHEMA)
                buckets = ((users >> 56) + 128).astype(np.uint8)
                order = buckets.argsort(kind="stable")
                order = order[~np.isin(users[order], self._erased)]
                rows, sizes = rows.take(order), np.bincount(buckets[order], minlength=_BUCKET_COUNT)
                self.row_count += len(order)
                self.erased_row_count += len(users) - len(order)
                for bucket, start in enumerate(sizes.cumsum() - sizes):
                    if sizes[bucket]:
                        spill.write_batch(rows.slice(start, sizes[bucket]))
                        self._batch_indices_by_bucket[bucket].append(batch_count)
                        batch_count += 1

    def _hash_contexts(self, batch: EventColumns) -> Ints:
        """Return the sum of one hash per column, which is 0 where all are empty."""
        hashes = np.zeros(len(batch.times), np.int64)
        for index, column in enumerate(batch.context.values()):
            hashes += _hash_texts(column, f"{index}:")[2]
        distinct, firsts = np.unique(hashes, return_index=True)
        self._contexts.add_rows([cells.take(firsts) for cells in batch.context.values()], distinct)
        return hashes

    def _merge_buckets(self, user_hashes: Ints, context_hashes: Ints) -> None:
        counts = np.zeros(len(user_hashes), np.int64)
        with ExitStack() as stack:
            rows_file = stack.enter_context((self._directory / "rows.bin").open("wb"))
            contexts_file = stack.enter_context((self._directory / "row_contexts.bin").open("wb"))
            details = pa.ipc.new_file(self._directory / "row_details.arrow", ROW_DETAILS)
            stack.enter_context(details)
            for chunk in self._iter_chunks():
                user, item, time, request, actions, context = map(np.asarray, chunk.columns[:6])
                # The first duplicate is retained, so sort rows with a value or a context first.
                # The result is then independent of the order of the files.
                value = chunk["value"].fill_null(-np.inf).to_numpy()
                order = np.lexsort((context.view(np.uint64), value))[::-1]
                rows = make_rows(item, time, request, actions)[order]
                rows, sources = merge_rows(rows, user[order])
                sources = order[sources]
                rows_file.write(rows.data)
                context_indices = context_hashes.searchsorted(context[sources])
                contexts_file.write(context_indices.astype("<i4").data)
                details.write_table(chunk.select(ROW_DETAILS.names).take(sources))
                starts = np.flatnonzero(mark_run_starts(user := user[sources]))
                counts[user_hashes.searchsorted(user[starts])] = np.diff(starts, append=len(user))
        (self._directory / "offsets.bin").write_bytes(np.append(0, counts.cumsum()).data)

    def _iter_chunks(self) -> Iterator[Any]:
        """Yield complete buckets, in the order of their users' hashes."""
        batches: list[Any] = []
        with pa.OSFile(str(self._spill_path)) as file:
            spill = pa.ipc.open_file(file)
            for bucket, batch_indices in enumerate(self._batch_indices_by_bucket):
                batches += map(spill.get_batch, batch_indices)
                is_last = bucket == _BUCKET_COUNT - 1
                if batches and (sum(map(len, batches)) >= MERGE_ROWS or is_last):
                    yield pa.Table.from_batches(batches).combine_chunks()
                    batches = []


def _hash_texts(texts: Any, prefix: str = "") -> tuple[Any, Ints, Ints]:
    """Return the distinct texts, their hashes, and the hash of each text."""
    encoded = pc.dictionary_encode(texts)
    distinct = encoded.dictionary.to_pylist()
    hashes = hash_ids((prefix + text for text in distinct) if prefix else distinct)
    codes = encoded.indices.fill_null(len(hashes)).to_numpy()
    return encoded.dictionary, hashes, np.append(hashes, NO_ID)[codes]


def _join_features(ids: DistinctRows, features: Any) -> Any:
    feature_hashes = ids.add_ids(features["id"].combine_chunks())
    table = ids.build_table()
    indices = np.full(len(table), -1)
    indices[table["hash"].to_numpy().searchsorted(feature_hashes)] = np.arange(len(features))
    features = features.drop_columns("id").take(pa.array(indices, mask=indices < 0))
    return pa.table([*table.columns, *features.columns], table.column_names + features.column_names)


def _append_versions(item_table: Any, items: MergedFeatures) -> Any:
    hashes = _hash_texts(items.superseded["id"].combine_chunks())[2]
    versions = items.superseded.append_column("hash", pa.array(hashes))
    versions = versions.append_column("end_time", pa.array(items.end_times))
    versions = versions.take(np.lexsort((items.end_times, hashes)))
    return pa.concat_tables([item_table, versions], promote_options="default")
