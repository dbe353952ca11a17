"""Expands directories and glob patterns, and accounts for every file that is not read."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ccformer.common.errors import UserError

FileFormat = Literal["csv", "json", "parquet"]

_FORMATS: dict[str, FileFormat | None] = {
    **dict.fromkeys(("csv", "tsv", "txt"), "csv"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
}
_UNSUPPORTED_SUFFIXES = re.compile(
    r"\.(xlsx?|ods|zip|tar|tar\.\w+|tgz|7z|xz|rar|avro|orc|feather|arrow)$", re.IGNORECASE
)
_AUXILIARY_NAMES = re.compile(
    r"^(readme|license|manifest$)|\.(md|rst|html|pdf|png|jpg|py|ipynb|sh|sql|ya?ml|crc|md5|sha256)$",
    re.IGNORECASE,
)
_TEMPORARY_NAMES = re.compile(r"^~|~$|\.(bak|orig|tmp|swp|partial|inprogress)$", re.IGNORECASE)
_TABLE_FORMAT_MARKERS = {
    "Delta Lake": "_delta_log",
    "Hudi": ".hoodie",
    "Iceberg": "metadata/*.metadata.json*",
}


def list_files(paths: Sequence[Path], skipped_files: dict[str, str] | None = None) -> list[Path]:
    """Return the data files in `paths`, and add the others to `skipped_files` with a reason."""
    skipped_files = {} if skipped_files is None else skipped_files
    files: dict[Path, Path] = {}
    for pattern in paths:
        matches = [pattern] if pattern.exists() else map(Path, glob.glob(str(pattern)))  # noqa: PTH207
        data_files = []
        for match in sorted(matches):
            for file in sorted(match.rglob("*")) if match.is_dir() else [match]:
                if file.is_dir():
                    continue
                if file != pattern and (reason := _get_skip_reason(file, match, pattern)):
                    skipped_files[str(file)] = reason
                else:
                    data_files.append(file)
        if not data_files:
            raise UserError(f"{pattern}: no such file, or no data file in it")
        for file in data_files:
            files.setdefault(file.resolve(), file)
    for directory in {parent for file in files for parent in file.parents}:
        _reject_table_format(directory)
    return list(files.values())


def get_file_format(path: Path) -> FileFormat | None:
    """Return the format that the name gives, also in a rotated name such as a.csv.2.gz."""
    if _UNSUPPORTED_SUFFIXES.search(path.name):
        raise UserError(f"{path}: unpack it or save it as CSV, TSV, JSON Lines or Parquet")
    suffixes = re.findall(r"\.([a-z]+)", path.name.lower())
    return next((_FORMATS[suffix] for suffix in reversed(suffixes) if suffix in _FORMATS), None)


def _get_skip_reason(file: Path, match: Path, pattern: Path) -> str | None:
    root = match if match == pattern else match.parent
    if any(part[0] in "._" and "=" not in part for part in file.relative_to(root).parts):
        return "hidden"
    if _TEMPORARY_NAMES.search(file.name):
        return "temporary"
    return "not data" if _AUXILIARY_NAMES.search(file.name) else None


def _reject_table_format(directory: Path) -> None:
    for name, marker in _TABLE_FORMAT_MARKERS.items():
        if next(directory.glob(marker), None):
            raise UserError(
                f"{directory} is a table in the {name} format, whose data files include deleted"
                " and superseded rows: export its current snapshot as Parquet"
            )
