"""Writes the test rows' scores as CSV or Parquet."""

import csv
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ccformer.common.time_utils import format_time
from ccformer.training.dataset.timeline import Timeline
from ccformer.training.evaluation.metrics import Predictions

_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")
"""What a spreadsheet would evaluate. A plain signed number is only a value."""


def write_predictions(path: Path, timeline: Timeline, predictions: Predictions) -> None:
    """A path that ends in .parquet gets exact ids. In CSV, a formula gets a leading apostrophe."""
    rows = np.flatnonzero(~predictions.is_sampled_negative)
    rows = rows[np.argsort(predictions.times[rows], kind="stable")]
    is_parquet = path.suffix.lower() == ".parquet"

    def convert_ids(ids: list[str]) -> list[str]:
        return ids if is_parquet else [f"'{id}" if _FORMULA.match(id) else id for id in ids]

    def convert_times(times: Any) -> Any:
        if is_parquet:
            return pa.array(times[rows], pa.timestamp("us", "UTC"))
        return map(format_time, times[rows].tolist())

    columns: dict[str, Any] = {
        "user_id": convert_ids(timeline.log.users.get_ids(predictions.users[rows])),
        "item_id": convert_ids(timeline.log.items.get_ids(predictions.items[rows])),
        "timestamp": convert_times(predictions.times),
    }
    for column, task in enumerate(timeline.tasks):
        columns[f"score_{task}"] = predictions.scores[rows, column]
    if not np.array_equal(predictions.cutoff_times, predictions.times):
        columns["at"] = convert_times(predictions.cutoff_times)
    if is_parquet:
        pq.write_table(pa.table(columns), path)
        return
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
