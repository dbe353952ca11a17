"""Converts a public dataset to events, items and users in Parquet."""

import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from ccformer.common.errors import UserError
from ccformer.data.datasets.download import download_file, extract_files
from ccformer.data.datasets.registry import Dataset
from ccformer.data.readers.sql import connect, quote_literal, quote_path
from ccformer.data.source import LogSource, make_directory_source, stage_log_files

_FILE_PATTERN = re.compile(r"<([\w*.]+)>")


def convert_dataset(
    dataset: Dataset,
    output_directory: Path,
    download_directory: Path,
    local_copy: Path | None,
    size: str | None,
) -> LogSource:
    if local_copy and not local_copy.exists():
        raise UserError(f"--from: {local_copy} does not exist")
    queries = {"events": dataset.events, "items": dataset.items, "users": dataset.users}
    patterns = [
        p for options in queries.values() for sql in options for p in _FILE_PATTERN.findall(sql)
    ]
    with (
        stage_log_files(output_directory) as outputs,
        TemporaryDirectory(dir=outputs["events"].parent) as scratch_name,
    ):
        input_path = local_copy or _download_dataset(dataset, size, download_directory)
        files = extract_files(input_path, patterns, Path(scratch_name))
        if len(set(patterns)) == 1 and files == [input_path]:  # The file may have been renamed.
            suffix = input_path.suffix if input_path.suffix in (".gz", ".zst") else ""
            files = [Path(scratch_name, patterns[0].replace("*", suffix))]
            files[0].symlink_to(input_path.absolute())
        with connect(Path(scratch_name)) as connection:
            for name, options in queries.items():
                sql = next(
                    filter(None, (_substitute_files(option, files) for option in options)), None
                )
                if sql:
                    _write_query(connection, sql, outputs[name], input_path)
                elif name == "events":
                    raise UserError(f"{input_path} has no file named like {patterns[0]}")
    return make_directory_source(output_directory, dataset.tasks, dataset.context)


def _download_dataset(dataset: Dataset, size: str | None, download_directory: Path) -> Path:
    if not dataset.downloads:
        raise UserError("this dataset needs an account: download it, and pass it with --from")
    size = (size or next(iter(dataset.downloads))).lower()
    if size not in dataset.downloads:
        raise UserError(f"--size: choose from {', '.join(dataset.downloads)}")
    return download_file(*dataset.downloads[size], download_directory)


def _substitute_files(sql: str, files: Sequence[Path]) -> str | None:
    """Replace each <pattern> with the matching paths. Return None if one has no match."""
    for pattern in _FILE_PATTERN.findall(sql):
        if not (matches := sorted({file for file in files if fnmatch(file.name, pattern)})):
            return None
        sql = sql.replace(f"<{pattern}>", f"[{', '.join(map(quote_path, matches))}]")
    return sql


def _write_query(
    connection: duckdb.DuckDBPyConnection, sql: str, output: Path, input_path: Path
) -> None:
    try:
        connection.execute(f"COPY ({sql}) TO {quote_literal(output.absolute())} (FORMAT parquet)")
    except duckdb.Error as error:
        reason = " ".join(str(error).splitlines()[:3])
        raise UserError(f"{input_path} does not have the published layout: {reason}") from None
