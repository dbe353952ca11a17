"""Exports the store as Parquet files that `train` and `import` read."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ccformer.data.preparation.prepared_log import FEATURE_PREFIX
from ccformer.data.readers.actions import ACTION_LIST_COLUMN
from ccformer.data.readers.events import CONTEXT_PREFIX
from ccformer.data.readers.formats import EXPORT_KEY, EXPORT_METADATA_KEY
from ccformer.data.readers.sql_table import ExportMetadata
from ccformer.data.source import get_log_paths, stage_log_files
from ccformer.features.events import decode_actions
from ccformer.features.spec import Record
from ccformer.features.values import format_value
from ccformer.store import FeatureRecord, Store

CONDITIONS_DOCUMENT = "conditions"
SHAPE_DOCUMENT = "shape"

_EVENT_SCHEMA = pa.schema(
    {
        "user_id": pa.string(),
        "item_id": pa.string(),
        "timestamp": pa.timestamp("us", "UTC"),
        ACTION_LIST_COLUMN: pa.list_(pa.string()),
        "request_id": pa.string(),
        "value": pa.float64(),
    }
)


def export_store(store: Store, directory: Path) -> dict[str, Path]:
    """Write "events", "items" and "users". Late feedback keeps its time, on a separate row."""
    metadata = ExportMetadata(
        actions=store.list_actions(),
        conditions=store.get_document(CONDITIONS_DOCUMENT) or {},
        shape=store.get_document(SHAPE_DOCUMENT),
    )
    schema = _EVENT_SCHEMA.with_metadata({EXPORT_METADATA_KEY: metadata.model_dump_json()})
    with stage_log_files(directory) as paths:
        _write_parquet(paths["events"], schema, _iter_event_batches(store))
        for name, pages in (("item", store.scan_items()), ("user", store.scan_users())):
            batches = (_convert_records(f"{name}_id", page) for page in pages)
            _write_parquet(paths[f"{name}s"], pa.schema({f"{name}_id": pa.string()}), batches)
    return get_log_paths(directory)


def _iter_event_batches(store: Store) -> Iterator[dict[str, Any]]:
    for batch in store.scan_events():
        masks, nulls = batch.actions.tolist(), [None] * len(batch.actions)
        names = {mask: decode_actions(mask, batch.action_names) for mask in set(masks)}
        columns = [batch.user_ids, batch.item_ids, batch.times, [names[mask] for mask in masks]]
        columns += [batch.request_ids or nulls, batch.values or nulls]
        arrays = {
            field.name: pa.array(column, field.type)
            for field, column in zip(_EVENT_SCHEMA, columns, strict=True)
        }
        context = _to_text_columns([record or {} for record in batch.contexts or ()])
        yield arrays | {CONTEXT_PREFIX + name: column for name, column in context.items()}


def _convert_records(id_column: str, records: list[FeatureRecord]) -> dict[str, Any]:
    columns = _to_text_columns([record.features for record in records])
    if id_column in columns:
        columns[FEATURE_PREFIX + id_column] = columns[id_column]
    return columns | {id_column: pa.array([record.id for record in records], pa.string())}


def _to_text_columns(records: list[Record]) -> dict[str, Any]:
    return {
        name: pa.array([format_value(record.get(name)) or None for record in records], pa.string())
        for name in sorted(set().union(*records))
    }


def _write_parquet(path: Path, schema: Any, batches: Iterable[dict[str, Any]]) -> None:
    """Batches are spilled to disk, because the columns are only known after the last one."""
    metadata = {EXPORT_KEY: "1", **(schema.metadata or {})}
    with TemporaryDirectory(dir=path.parent) as spill_directory:
        spill_paths = []
        for index, table in enumerate(map(pa.table, batches)):
            spill_paths.append(Path(spill_directory, f"{index}.parquet"))
            pq.write_table(table, spill_paths[-1])
            schema = pa.unify_schemas([schema, table.schema])
        schema = schema.with_metadata(metadata)
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for spill_path in spill_paths:
                writer.write_table(pq.read_table(spill_path, schema=schema, partitioning=None))
