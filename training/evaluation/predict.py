"""Scores for held-out events, each from the exact history that the server would have had."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np

from ccformer.features.arrays import Array, Bools, Ints, mark_run_starts
from ccformer.training.dataset.batch_sampler import BatchSchedule, find_runs
from ccformer.training.dataset.inputs import LogEncoder, RequestBatch
from ccformer.training.dataset.negatives import sample_evaluation_negatives
from ccformer.training.dataset.timeline import Period, Timeline
from ccformer.training.devices import WorkerPool
from ccformer.training.evaluation.metrics import Predictions
from ccformer.training.evaluation.scorers import create_fast_scorer, score_requests
from ccformer.training.trainable_model import TrainableModel

NEGATIVES_PER_EVENT = 3
_MAX_CANDIDATES = 64
_SMALL_REQUEST_CANDIDATES = 4
_TOKENS_PER_CANDIDATE = 4
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 16_384, 131_072


def predict_period(
    ranker: TrainableModel, timeline: Timeline, period: Period, limit: int | None = None
) -> Predictions:
    log_encoder = LogEncoder(timeline, ranker.encoder, ranker.model.alignment)
    return predict_targets(ranker, log_encoder, *select_evaluation_targets(timeline, period, limit))


def select_evaluation_targets(
    timeline: Timeline, period: Period, limit: int | None
) -> tuple[Array, Bools]:
    """Return the rows to evaluate, the same for every model, and a mask of sampled negatives."""
    targets = timeline.select_targets(period, limit)
    if not timeline.needs_negatives:
        return targets, np.zeros(len(targets), np.bool_)
    negatives = sample_evaluation_negatives(targets, len(timeline.log.items), NEGATIVES_PER_EVENT)
    targets = np.repeat(targets, 1 + NEGATIVES_PER_EVENT)
    is_negative = np.arange(len(targets)) % (1 + NEGATIVES_PER_EVENT) > 0
    targets["item"][is_negative] = negatives.ravel()
    targets["actions"][is_negative] = 0
    return targets, is_negative


def predict_targets(
    ranker: TrainableModel,
    log_encoder: LogEncoder,
    targets: Array,
    is_sampled_negative: Bools,
    on_progress: Callable[[int], None] = lambda row_count: None,
    pool: WorkerPool | None = None,
    is_exact: bool = False,
) -> Predictions:
    """Scores come from the INT8 table that is served. `is_exact` computes them in fp32."""
    score_batch = (
        partial(score_requests, ranker) if is_exact else create_fast_scorer(ranker, len(targets))
    )
    labels = log_encoder.timeline.get_labels(targets)
    scores, lengths = np.zeros(labels.shape, np.float32), np.zeros(len(targets), np.int64)

    def predict_batch(indices_BC: Ints) -> int:
        requests = log_encoder.encode_requests(targets[indices_BC])
        scores[indices_BC] = score_batch(requests)
        lengths[indices_BC] = requests.history.mask.sum(1, keepdims=True) - 1
        return len(np.unique(indices_BC))

    batch_tokens = _CPU_BATCH_TOKENS if ranker.device.type == "cpu" else _GPU_BATCH_TOKENS
    with nullcontext(pool) if pool else WorkerPool() as pool:
        for row_count in pool.map(predict_batch, _plan_batches(log_encoder, targets, batch_tokens)):
            on_progress(row_count)
    is_known = ranker.encoder.item.is_known(log_encoder.item_feature_ids[targets["item"]])
    columns = (targets[name].astype(np.int64) for name in ("user", "item", "time", "cut"))
    users, items, times, cutoff_times = columns
    return Predictions(
        users, items, times, cutoff_times, labels, scores, lengths, is_known, is_sampled_negative
    )


def iterate_request_batches(
    log_encoder: LogEncoder, targets: Array
) -> Iterator[tuple[Ints, RequestBatch]]:
    """Yield each candidate's index in `targets`, where a repeat is padding, and the requests."""
    for indices_BC in _plan_batches(log_encoder, targets, _CPU_BATCH_TOKENS):
        yield indices_BC, log_encoder.encode_requests(targets[indices_BC])


def _plan_batches(log_encoder: LogEncoder, targets: Array, batch_tokens: int) -> Iterator[Ints]:
    """Requests of similar shape share a batch, and stay in order so that they share prefixes."""
    is_first = mark_run_starts(targets["user"], targets["cut"], targets["context"])
    is_first[::_MAX_CANDIDATES] = True
    first_indices = np.flatnonzero(is_first)
    sizes = np.diff(first_indices, append=len(targets))
    firsts = targets[first_indices]
    lengths = log_encoder.histories.get_lengths(firsts["user"], firsts["cut"])
    order = np.lexsort((lengths // log_encoder.alignment, sizes > _SMALL_REQUEST_CANDIDATES))
    tokens = lengths + log_encoder.alignment + _TOKENS_PER_CANDIDATE * sizes
    # The offset starts a new batch where the large requests begin.
    batch_ids = np.cumsum(tokens[order]) // batch_tokens + (
        sizes[order] > _SMALL_REQUEST_CANDIDATES
    )
    schedule = BatchSchedule(first_indices[order], sizes[order], find_runs(batch_ids))
    indices = np.arange(len(targets))
    return (schedule.get_batch(indices, index)[0] for index in range(len(schedule.batches)))
