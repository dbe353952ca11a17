"""Reads a `LogSource` into a `PreparedLog`."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import xxhash
from rich.console import Console

from ccformer.common.errors import UserError
from ccformer.common.time_utils import format_time, get_current_time
from ccformer.data.preparation.prepared_log import CHUNK_ROWS, ColumnKind, LogInfo, PreparedLog
from ccformer.data.preparation.workspace import create_workspace
from ccformer.data.preparation.writer import LogWriter
from ccformer.data.readers.conditions import Condition
from ccformer.data.readers.events import EventReader
from ccformer.data.readers.feature_kinds import parse_kind_overrides
from ccformer.data.readers.features import FeatureReader
from ccformer.data.readers.formats import TableOpener
from ccformer.data.readers.input_tables import InputTables
from ccformer.data.readers.sql import connect
from ccformer.data.readers.sql_table import SqlTable, normalize_name
from ccformer.data.source import LogSource
from ccformer.data.store_export import export_store
from ccformer.features.arrays import Ints
from ccformer.features.events import ROW_DTYPE
from ccformer.features.timestamps import MAX_FUTURE_MICROS, YEAR_1980
from ccformer.store import Store


def prepare_log(
    source: LogSource,
    home: Path,
    *,
    erased: Ints | Sequence[int] = (),
    history: Store | None = None,
) -> PreparedLog:
    """Exclude the users whose hashes are in `erased`, and include the contents of `history`."""
    if not (source.has_files or history):
        raise UserError("name the log's files, as in: ccformer train events.csv")
    workspace = create_workspace(home)
    with TemporaryDirectory(dir=workspace) as scratch_name:
        scratch_directory = Path(scratch_name)
        (directory := scratch_directory / "log").mkdir()
        with Console(stderr=True).status("Reading the log"):
            stored_paths = export_store(history, scratch_directory / "store") if history else {}
            erased = np.unique(np.asarray(erased, np.int64))
            info = _write_log(directory, scratch_directory, source, stored_paths, erased)
        return PreparedLog.open(directory.rename(workspace / _compute_fingerprint(directory, info)))


def _write_log(
    directory: Path,
    scratch_directory: Path,
    source: LogSource,
    stored_paths: dict[str, Path],
    erased: Ints,
) -> LogInfo:
    with connect(scratch_directory) as connection:
        inputs = InputTables(TableOpener(connection, scratch_directory, source), stored_paths)
        tables, stored = inputs.tables, inputs.stored_tables
        events = EventReader(tables["events"], stored.get("events"), source)
        items = FeatureReader("items", tables["items"], stored.get("items"), source, events)
        users = FeatureReader("users", tables["users"], stored.get("users"), source)
        writer = LogWriter(directory, scratch_directory, events.context_kinds, erased)
        writer.write_log(
            events.iter_batches(),
            items.read_features(connection, scratch_directory),
            users.read_features(connection, scratch_directory),
        )
        report = inputs.finish_report()
    if tables["events"] and not (writer.row_count or tables["items"] or tables["users"]):
        exception = ", except those of erased users" * bool(writer.erased_row_count)
        raise UserError(f"{tables['events'][0].path} has no rows{exception}")
    report.erased_row_count, report.empty_page_count = (
        writer.erased_row_count,
        events.empty_page_count,
    )
    report.has_pages = bool(source.shown_column)
    kinds = {"items": items.kinds, "users": users.kinds, "context": events.context_kinds}
    info = LogInfo(
        shape=events.shape,
        actions=tuple(events.actions),
        tasks=tuple(events.tasks),
        kinds=kinds,
        ignored=tuple(dict.fromkeys(events.ignored_columns)),
        conditions=_collect_conditions(tables["events"], source),
        rows_read=writer.row_count,
        valid_time_range=_find_valid_time_range(directory / "rows.bin"),
        explicit_kinds=_list_explicit_kinds(kinds, source),
    )
    (directory / "info.json").write_text(info.model_dump_json(), encoding="utf-8")
    (directory / "report.json").write_text(report.model_dump_json(), encoding="utf-8")
    return info


def _collect_conditions(tables: Sequence[SqlTable], source: LogSource) -> dict[str, str]:
    exported = [c for table in tables if table.export for c in table.export.conditions.values()]
    conditions = Condition.parse_all([*exported, *source.tasks]) if tables else []
    return {condition.name: str(condition) for condition in conditions}


def _list_explicit_kinds(
    kinds: dict[str, dict[str, ColumnKind]], source: LogSource
) -> tuple[str, ...]:
    options = list(source.kinds)
    for option in filter(options.__contains__, source.inherited_options):
        options.remove(option)
    keys = parse_kind_overrides(options)
    return tuple(name for group in kinds.values() for name in group if normalize_name(name) in keys)


def _find_valid_time_range(rows_path: Path) -> tuple[int, int]:
    """A time is an outlier if it is in the future, or before 1980 unless over 90% of times are."""
    periods: list[list[tuple[int, int, int]]] = [[], [], []]
    boundaries = [YEAR_1980, get_current_time() + MAX_FUTURE_MICROS]
    with rows_path.open("rb") as file:
        while len(times := np.fromfile(file, ROW_DTYPE, CHUNK_ROWS)["time"]):
            period_indices = np.digitize(times, boundaries)
            for index, spans in enumerate(periods):
                if len(selected := times[period_indices == index]):
                    spans.append((len(selected), int(selected.min()), int(selected.max())))
    early, valid, future = periods
    if sum(span[0] for span in early) > 9 * sum(span[0] for span in valid):
        valid += early
    if future and not valid:
        raise UserError(f"every time in the log is in the future: {format_time(future[0][1])}")
    return (min(s[1] for s in valid), max(s[2] for s in valid)) if valid else (0, 0)


def _compute_fingerprint(directory: Path, info: LogInfo) -> str:
    """Hash what training reads. Interrupted runs are stored under it, so its format is fixed."""
    info_json = info.model_dump_json(indent=1, by_alias=True, exclude={"explicit_kinds"})
    info_json = info_json.replace(': "words"', ': "text"')  # The name of that kind in format 1.
    digest = xxhash.xxh3_128()
    for path in sorted(directory.iterdir()):
        if path.name == "info.json":
            digest.update(xxhash.xxh3_128_digest(info_json.encode()))
        elif path.name not in ("row_details.arrow", "report.json"):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).digest())
    return digest.hexdigest()
