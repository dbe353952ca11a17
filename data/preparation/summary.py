"""Summarizes how a log was read, for the user to check before training."""

from collections import Counter
from collections.abc import Iterable, Mapping
from unicodedata import normalize

import numpy as np
import pyarrow.compute as pc

from ccformer.common.time_utils import SECOND, format_time
from ccformer.data.preparation.prepared_log import (
    FEATURE_PREFIX,
    EntityTable,
    FeatureTable,
    PreparedLog,
    ReadReport,
)
from ccformer.features.arrays import Bools, mark_run_starts
from ccformer.features.events import count_actions

_MAX_LISTED_FILES = 5
_MAX_COMPARED_VALUES = 100_000
_SHAPE_DESCRIPTIONS = {
    "impressions": "impressions: the items that were shown and ignored are the negatives",
    "actions": "actions: ignored items were not logged, so negatives are sampled",
}


def format_summary(log: PreparedLog) -> str:
    report = log.report
    lines = _summarize_files(report)
    if len(log.rows):
        lines |= _summarize_events(log)
    for name, entities in {"item": log.items, "user": log.users}.items():
        if (row_count := report.row_counts.get(f"{name}s")) is not None:
            lines[f"{name} rows"] = (
                _format_counts(
                    {"read": row_count, "invalid": report.invalid_row_counts[f"{name}s"]}
                )
                + f"; {entities.count_rows_with_features():,} {name}s have features"
            )
        lines[f"{name} features"] = _format_kinds(entities)
        if count := _count_unicode_duplicates(entities):
            lines[f"{name} ids"] = f"{count:,} differ from another id only in Unicode form"
    if count := len(log.item_versions) - len(log.items):
        lines["item versions"] = f"{count:,} superseded; events use the version of their time"
    lines["context"] = _format_kinds(log.contexts)
    lines["columns ignored"] = ", ".join(log.info.ignored)
    if report.invalid_rows_file:
        lines["invalid rows"] = f"skipped, and written to {report.invalid_rows_file}"
    return "\n".join(f"{name:<17}{_escape_controls(text)}" for name, text in lines.items() if text)


def _summarize_files(report: ReadReport) -> dict[str, str]:
    skipped = [f"{path} ({reason})" for path, reason in report.skipped_files.items()]
    if len(skipped) > _MAX_LISTED_FILES:
        reasons = Counter(list(report.skipped_files.values())[_MAX_LISTED_FILES:])
        skipped[_MAX_LISTED_FILES:] = [f"and {_format_counts(reasons)}"]
    file_count, line_count = (
        report.file_count + len(report.skipped_files),
        report.skipped_line_count,
    )
    return {
        "files": f"{file_count:,} found, {report.file_count:,} read" if file_count else "",
        "files skipped": ", ".join(skipped),
        "lines skipped": f"{line_count:,} titles, comments or repeated headers" * bool(line_count),
    }


def _summarize_events(log: PreparedLog) -> dict[str, str]:
    info, (first_time, last_time) = log.info, log.info.valid_time_range
    lengths, is_logged = np.zeros(len(log.users), np.int64), np.zeros(len(log.items), np.bool_)
    action_counts, early_count, future_count = np.zeros(len(info.actions), np.int64), 0, 0
    for span, users in log.iter_chunks():
        rows = log.rows[span]
        starts = np.flatnonzero(mark_run_starts(users, rows["event_time"], rows["item"]))
        action_counts += count_actions(
            np.bitwise_or.reduceat(rows["actions"], starts), info.actions
        )
        lengths[users[0] : users[-1] + 1] = np.bincount(users[starts] - users[0])
        is_logged[log.items.find_indices(np.sort(rows["item"]))] = True
        early_count += int((rows["time"] < first_time).sum())
        future_count += int((rows["time"] > last_time).sum())

    event_count, is_active = int(lengths.sum()), lengths > 0
    rates = {
        name: f"{name} {count / event_count:.2%}"
        for name, count in zip(info.actions, action_counts.tolist(), strict=True)
    }
    median, p99 = np.percentile(lengths[is_active], [50, 99], method="higher")
    top_users = np.argsort(-lengths, kind="stable")[: min(3, is_active.sum())]
    outliers = {"rows before 1980": early_count, "rows in the future": future_count}
    return {
        "shape": _SHAPE_DESCRIPTIONS[info.shape],
        **_summarize_rows(log, event_count),
        "users": f"{is_active.sum():,}{_format_coverage(log.users, is_active)}",
        "items": f"{is_logged.sum():,}{_format_coverage(log.items, is_logged)}",
        "time": " to ".join(format_time(t // SECOND * SECOND) for t in (first_time, last_time)),
        "outlier times": _format_counts(outliers),
        "tasks": ", ".join(rates[name] for name in info.tasks),
        "other actions": ", ".join(text for name, text in rates.items() if name not in info.tasks),
        "events per user": f"median {median:,}, 99th percentile {p99:,}, max {lengths.max():,}",
        "top users": ", ".join(
            f"{user_id} ({count:,}, {count / event_count:.1%})"
            for user_id, count in zip(log.users.get_ids(top_users), lengths[top_users], strict=True)
        ),
    }


def _summarize_rows(log: PreparedLog, event_count: int) -> dict[str, str]:
    report, lines = log.report, {}
    counts = {
        "read": report.row_counts.get("events", 0),
        "invalid": report.invalid_row_counts.get("events", 0),
    }
    if report.has_pages:
        lines["pages"] = _format_counts(counts | {"empty": report.empty_page_count})
        counts = {"read": log.info.rows_read + report.erased_row_count - report.stored_row_count}
    counts |= {
        "from the store": report.stored_row_count,
        "of erased users": report.erased_row_count,
        "merged": log.info.rows_read - len(log.rows),
        "kept": len(log.rows),
    }
    return lines | {"rows": f"{_format_counts(counts)}, which make {event_count:,} events"}


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {label}" for label, n in counts.items() if n or label == "read")


def _format_coverage(entities: EntityTable, is_logged: Bools) -> str:
    """Reveals a feature file whose ids do not match those of the log."""
    if not entities.columns:
        return ""
    logged = FeatureTable(entities.columns, entities.table.filter(is_logged))
    return f", of which {logged.count_rows_with_features():,} have features"


def _format_kinds(features: FeatureTable) -> str:
    descriptions = []
    for name, kind in features.columns.items():
        note = ", not a model input" if kind == "text" else ""
        if kind == "category" and (count := _count_near_duplicates(features, name)):
            note = f"; {count:,} values differ from another only in case or Unicode form"
        descriptions.append(f"{name} ({kind}{note})")
    return ", ".join(descriptions)


def _count_near_duplicates(features: FeatureTable, name: str) -> int:
    values = pc.unique(features.table[FEATURE_PREFIX + name]).drop_null()
    keys = values[:_MAX_COMPARED_VALUES].to_pylist()
    return _count_repeats(normalize("NFKC", text).casefold() for text in keys)


def _count_unicode_duplicates(entities: EntityTable) -> int:
    ids = entities.table["id"]
    non_ascii_ids = ids.filter(pc.invert(pc.string_is_ascii(ids))).to_pylist()
    return _count_repeats(normalize("NFC", text) for text in non_ascii_ids)


def _count_repeats(keys: Iterable[str]) -> int:
    return sum(count for count in Counter(keys).values() if count > 1)


def _escape_controls(text: str) -> str:
    """Names and ids are user input, and must not send escape sequences to the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
