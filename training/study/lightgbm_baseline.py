"""The non-neural baseline: LightGBM on features, live counters and running aggregates."""

from collections.abc import Iterator, Mapping
from typing import Any

import lightgbm
import numpy as np
import torch

from ccformer.common.time_utils import MINUTE
from ccformer.features.arrays import Array, Floats, mark_run_starts
from ccformer.features.encoder import Encoder
from ccformer.features.spec import NO_TOKEN
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.batch_sampler import BatchSchedule, find_runs
from ccformer.training.dataset.inputs import LogEncoder
from ccformer.training.dataset.split import Split
from ccformer.training.dataset.statistics import EventStatistics
from ccformer.training.dataset.timeline import Timeline
from ccformer.training.dataset.vocabulary import tokenize_in_chunks
from ccformer.training.evaluation.predict import select_evaluation_targets
from ccformer.training.study.aggregates import RunningAggregates
from ccformer.training.trainable_model import TrainableModel

_MAX_TRAINING_EVENTS = 3_000_000
_MAX_CATEGORIES = 256
"""A feature with more values enters only through its rates, because trees would overfit to it."""
_MAX_ROUNDS, _EARLY_STOPPING_ROUNDS = 1000, 30
_DEFAULT_PARAMETERS = {"learning_rate": 0.08, "num_leaves": 63, "min_data_in_leaf": 200}
_REQUEST_TARGETS, _BATCH_REQUESTS = 32, 256


def predict_with_lightgbm(
    timeline: Timeline,
    split: Split,
    config: TrainingConfig,
    overrides: Mapping[str, Any],
    targets: Array,
) -> Floats:
    """Train one model for each task, with early stopping on the validation rows."""
    train = select_evaluation_targets(timeline, split.train, _MAX_TRAINING_EVENTS)[0]
    valid = select_evaluation_targets(timeline, split.valid, config.evaluation_rows)[0]
    statistics = EventStatistics.from_period(timeline, split.train)
    encoder = TrainableModel.initialize(timeline, split.train, statistics, config, None).encoder
    all_targets = np.hstack([train, valid, targets])
    columns: list[Array] = []
    categorical_columns = []
    for column, is_category in _generate_columns(timeline, encoder, all_targets):
        categorical_columns += [len(columns)] * is_category
        columns.append(column.astype(np.float32))
    log_encoder = LogEncoder(timeline, encoder, alignment=1)
    columns.append(np.vstack([_compute_counters(log_encoder, x) for x in (train, valid, targets)]))
    x_train, x_valid, x_targets = np.split(
        np.column_stack(columns), [len(train), len(train) + len(valid)]
    )
    parameters = {
        "objective": "binary",
        "feature_fraction": 0.7,
        "seed": config.seed,
        "num_threads": torch.get_num_threads(),
        "force_row_wise": True,
        "early_stopping_round": _EARLY_STOPPING_ROUNDS,
        "verbosity": -1,
        **_DEFAULT_PARAMETERS,
        **overrides,
    }
    scores = []
    for y_train, y_valid in zip(
        timeline.get_labels(train).T, timeline.get_labels(valid).T, strict=True
    ):
        dataset = lightgbm.Dataset(x_train, y_train, categorical_feature=categorical_columns)
        validation_set = dataset.create_valid(x_valid, y_valid)
        booster = lightgbm.train(parameters, dataset, _MAX_ROUNDS, [validation_set])
        scores.append(np.asarray(booster.predict(x_targets), np.float32))
    return np.column_stack(scores)


def _compute_counters(log_encoder: LogEncoder, targets: Array) -> Floats:
    """Return the neural models' live counters. `targets` is sorted by user and cutoff."""
    is_first = mark_run_starts(targets["user"])
    is_first[::_REQUEST_TARGETS] = True
    first_indices = np.flatnonzero(is_first)
    sizes = np.diff(first_indices, append=len(targets))
    batches = find_runs(np.arange(len(sizes)) // _BATCH_REQUESTS)
    schedule, indices = BatchSchedule(first_indices, sizes, batches), np.arange(len(targets))
    counters = np.empty((len(targets), log_encoder.encoder.counter_count), np.float32)
    for index in range(len(batches)):
        indices_BC = schedule.get_batch(indices, index)[0]
        counters[indices_BC] = log_encoder.encode_requests(targets[indices_BC]).counters_BCN
    return counters


def _generate_columns(
    timeline: Timeline, encoder: Encoder, targets: Array
) -> Iterator[tuple[Array, bool]]:
    """Yield each column, and whether it is categorical."""
    log, running = timeline.log, RunningAggregates(timeline.log, targets)
    users, items = targets["user"].astype(np.int64), targets["item"].astype(np.int64)

    def aggregate_by_user_and(item_values: Array) -> Iterator[Array]:
        size = int(item_values.max()) + 1
        return running.compute_columns(
            running.users * size + item_values[running.items], users * size + item_values[items]
        )

    aggregates = [
        running.compute_columns(running.users, users, 5, 20, 100),
        running.compute_columns(running.items, items, 50),
        aggregate_by_user_and(np.arange(len(log.items))),
    ]
    for name, table in {"item": log.items, "user": log.users, "context": log.contexts}.items():
        group = getattr(encoder, name)
        tokens = np.concatenate([*tokenize_in_chunks(group, table, np.arange(len(table)))])
        first_column = 1  # Column 0 is the id.
        for feature in group.group.features:
            for member in range(feature.slots):
                column = tokens[:, first_column + member]
                if feature.kind == "date":
                    dates = column[targets[name]]
                    ages = targets["cut"] / MINUTE - dates
                    yield np.where(dates == NO_TOKEN, np.nan, ages), False
                    continue
                distinct, values = np.unique(column, return_inverse=True)
                if len(distinct) <= _MAX_CATEGORIES:  # A number's bins are in order.
                    yield values[targets[name]], feature.kind != "number"
                if name == "item" and member < 2:
                    by_value = running.compute_columns(values[running.items], values[items])
                    aggregates += [by_value, aggregate_by_user_and(values)]
            first_column += feature.token_count
    for columns in aggregates:
        yield from ((column, False) for column in columns)
