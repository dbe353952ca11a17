"""Input files with their reading options, and the layout of a directory of Parquet log files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Self

from ccformer.common.errors import UserError

Shape = Literal["impressions", "actions"]

DEFAULT_INVALID_ROWS_FILE = Path("_invalid_rows.jsonl")
"""The underscore keeps the file from being read as a part of a log directory."""
_TABLE_NAMES = ("events", "items", "users")


@dataclass(frozen=True, kw_only=True)
class LogSource:
    events: tuple[Path, ...] = ()
    """Files, directories or glob patterns, as are `items` and `users`."""
    items: Path | tuple[Path, ...] | None = None
    users: Path | tuple[Path, ...] | None = None
    tasks: tuple[str, ...] = ()
    """Actions to predict, or conditions such as "liked=rating>=4". Empty means every action."""
    context: tuple[str, ...] = ()
    """Event columns that were known before the event, and so may be model inputs."""
    item_features: tuple[str, ...] = ()
    """Event columns that describe the item."""
    ignore: tuple[str, ...] = ()
    """Columns to exclude, in any of the files."""
    kinds: tuple[str, ...] = ()
    """Overrides of the inferred feature kinds, such as "year=category"."""
    inherited_options: tuple[str, ...] = ()
    """The entries of `ignore` and `kinds` from an earlier run, whose columns may be absent."""
    requires_all_tasks: bool = True
    stored_actions: tuple[str, ...] = ()
    stored_conditions: tuple[str, ...] = ()
    """The store's other conditions. They apply to files that have their column."""
    shape: Shape | None = None
    """Overrides the inferred shape."""
    user_column: str | None = None
    item_column: str | None = None
    time_column: str | None = None
    action_column: str | None = None
    request_column: str | None = None
    shown_column: str | None = None
    """The list of item ids, in a log with one row per page."""
    clicked_column: str | None = None
    item_time_column: str | None = None
    """The time from which a row of an item file is valid."""
    columns: tuple[str, ...] = ()
    """All column names, for event files without a header."""
    item_file_columns: tuple[str, ...] = ()
    time_format: str | None = None
    """A strptime format, or "%s" for epoch numbers."""
    time_zone: str = "UTC"
    """The zone of timestamps without a UTC offset."""
    decimal_mark: Literal[".", ","] | None = None
    delimiter: str | None = None
    quote: str | None = None
    """The CSV quote character. Empty disables quoting."""
    encoding: str = "utf-8"
    skip_invalid_rows: bool = False
    invalid_rows_file: Path = DEFAULT_INVALID_ROWS_FILE

    @property
    def paths_by_table(self) -> dict[str, tuple[Path, ...]]:
        return {
            name: (paths,) if isinstance(paths, Path) else paths or ()
            for name, paths in zip(_TABLE_NAMES, (self.events, self.items, self.users), strict=True)
        }

    @property
    def paths(self) -> list[Path]:
        return [path for paths in self.paths_by_table.values() for path in paths]

    @property
    def has_files(self) -> bool:
        return bool(self.paths)

    def allow_missing_tasks(self) -> Self:
        """A part of a log, such as one day, need not contain every task."""
        return replace(self, requires_all_tasks=False)


def get_log_paths(directory: Path) -> dict[str, Path]:
    return {name: directory / f"{name}.parquet" for name in _TABLE_NAMES}


def make_directory_source(
    directory: Path, tasks: tuple[str, ...] = (), context: tuple[str, ...] = ()
) -> LogSource:
    events, items, users = get_log_paths(directory).values()
    return LogSource(
        events=(events,),
        items=items if items.exists() else None,
        users=users if users.exists() else None,
        tasks=tasks,
        context=context,
    )


@contextmanager
def stage_log_files(directory: Path) -> Iterator[dict[str, Path]]:
    """Yield temporary output paths, and move them into `directory` once all are complete."""
    paths = get_log_paths(directory)
    for path in filter(Path.exists, paths.values()):
        raise UserError(f"{path} exists: remove it, or choose another directory")
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=directory) as staging_directory:
        staged_paths = get_log_paths(Path(staging_directory))
        yield staged_paths
        for name in reversed(_TABLE_NAMES):
            if staged_paths[name].exists():
                staged_paths[name].rename(paths[name])
