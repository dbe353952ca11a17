"""Evaluates a ranker on held-out events, and builds the metrics of a report."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ccformer.features.arrays import Bools, Floats, Ints
from ccformer.training.dataset.inputs import LogEncoder
from ccformer.training.dataset.statistics import EventStatistics
from ccformer.training.dataset.timeline import Period
from ccformer.training.evaluation.metrics import (
    Predictions,
    bootstrap_auc_difference,
    compute_auc,
    summarize_predictions,
)
from ccformer.training.evaluation.predict import (
    NEGATIVES_PER_EVENT,
    predict_targets,
    select_evaluation_targets,
)
from ccformer.training.progress import create_progress_bar
from ccformer.training.trainable_model import TrainableModel

MIN_AUC_REGRESSION = 0.002
"""A smaller loss never rejects a version, however significant it is."""
_MIN_CLASS_SIZE = 20
"""With fewer rows, a bootstrap interval is far too narrow."""
_CALIBRATION_BIN_COUNT = 10
_HISTORY_LENGTH_EDGES = (0, 1, 8, 32, 128, 512)


@dataclass(frozen=True)
class Evaluator:
    ranker: TrainableModel
    log_encoder: LogEncoder
    row_limit: int
    progress: bool = False

    def predict_period(self, period: Period, title: str, is_exact: bool = False) -> Predictions:
        timeline = self.log_encoder.timeline
        targets, is_negative = select_evaluation_targets(timeline, period, self.row_limit)
        with create_progress_bar(self.progress) as bar:
            task = bar.add_task(title, total=len(targets), note="")
            return predict_targets(
                self.ranker,
                self.log_encoder,
                targets,
                is_negative,
                lambda n: bar.advance(task, n),
                is_exact=is_exact,
            )

    def evaluate_test_period(
        self, period: Period, training_statistics: EventStatistics
    ) -> tuple[dict[str, Any], Predictions]:
        """Return a report's test sections. `training_statistics` gives the popularity baseline."""
        timeline = self.log_encoder.timeline
        # Users compare these scores with served ones, also with those of an fp32 engine.
        predictions = self.predict_period(period, "testing", is_exact=True)
        popularity = training_statistics.score_popularity(
            predictions.items, by_count=timeline.needs_negatives
        )
        report = {
            "test": summarize_predictions(predictions, timeline.tasks),
            "details": {
                task: _build_details(predictions, column, popularity[:, column])
                for column, task in enumerate(timeline.tasks)
            },
            "notes": self._list_notes(period, int((~predictions.is_sampled_negative).sum())),
        }
        return report, predictions

    def _list_notes(self, period: Period, evaluated_count: int) -> list[str]:
        timeline, notes = self.log_encoder.timeline, []
        spans = timeline.find_spans(period)
        capped_counts = spans.get_capped_counts()
        if bot_count := np.count_nonzero(capped_counts < spans.counts):
            notes.append(
                f"{bot_count:,} user(s) with far more test events than the others count for"
                f" {capped_counts.max():,} events each."
            )
        if evaluated_count < capped_counts.sum():
            notes.append(
                f"Test metrics are from a seeded sample of users: {evaluated_count:,} of"
                f" {spans.counts.sum():,} events."
            )
        if timeline.needs_negatives:
            notes.append(
                "The log has no negatives, so scores rank items but are not probabilities. Each"
                f" held-out event is evaluated against {NEGATIVES_PER_EVENT} items that other"
                " users chose at about the same time."
            )
        return notes


def compare_predictions(
    old: Predictions, new: Predictions, tasks: tuple[str, ...]
) -> dict[str, Any]:
    """Compare two models on the same rows. `low` and `high` bound new AUC - old AUC, at 95%."""
    results, regressed_tasks = {}, []
    for task, labels, old_scores, new_scores in zip(
        tasks, new.labels.T, old.scores.T, new.scores.T, strict=True
    ):
        if (old_auc := compute_auc(labels, old_scores)) is None:
            continue
        delta, low, high = bootstrap_auc_difference(labels, new_scores, old_scores, new.users)
        results[task] = {"old_auc": old_auc, "new_auc": old_auc + delta, "low": low, "high": high}
        is_significant = high < 0 and min(labels.sum(), (~labels).sum()) >= _MIN_CLASS_SIZE
        if is_significant and delta < -MIN_AUC_REGRESSION:
            regressed_tasks.append(task)
    return {"rows": len(new.labels), "tasks": results, "clearly_worse": regressed_tasks}


def _build_details(predictions: Predictions, column: int, popularity: Floats) -> dict[str, Any]:
    labels, scores = predictions.labels[:, column], predictions.scores[:, column]

    def summarize_slices(masks: dict[str, Bools]) -> dict[str, Any]:
        return {
            name: {
                "rows": int(mask.sum()),
                "auc": compute_auc(labels[mask], scores[mask]),
                "popularity_auc": compute_auc(labels[mask], popularity[mask]),
            }
            for name, mask in masks.items()
            if mask.any()
        }

    bins = np.array_split(np.argsort(scores), _CALIBRATION_BIN_COUNT)
    return {
        "popularity_auc": compute_auc(labels, popularity),
        "by_history_length": summarize_slices(_slice_by_length(predictions.history_lengths)),
        "by_item": summarize_slices({"known": predictions.known, "new": ~predictions.known}),
        "calibration": [
            {"predicted": float(scores[rows].mean()), "observed": float(labels[rows].mean())}
            for rows in bins
            if len(rows) and not predictions.is_sampled_negative.any()
        ],
    }


def _slice_by_length(lengths: Ints) -> dict[str, Bools]:
    masks = {
        f"{start}-{end - 1}" if start else "0": (lengths >= start) & (lengths < end)
        for start, end in pairwise(_HISTORY_LENGTH_EDGES)
    }
    return masks | {f"{_HISTORY_LENGTH_EDGES[-1]}+": lengths >= _HISTORY_LENGTH_EDGES[-1]}
