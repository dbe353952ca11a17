"""Groups targets into requests, which share one history, and requests into batches."""

from typing import NamedTuple

import numpy as np

from ccformer.features.arrays import Array, Bools, Ints
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.timeline import Timeline, UserSpans, expand_counts

_MIN_REQUEST_TARGETS = 2
_HISTORY_PER_TARGET = 8
_MIN_BATCHES_PER_EPOCH = 100
_MIN_BATCH_TARGETS = 64


class BatchSchedule(NamedTuple):
    """Requests, each a run of consecutive targets, sorted so that a batch is a contiguous range."""

    first_indices: Ints
    sizes: Ints
    batches: Ints
    """[batches, 2]: the first request of each batch, and the one after its last."""

    def get_batch(self, targets: Array, index: int, multiple: int = 1) -> tuple[Array, Bools]:
        """Return targets [requests, candidates], padded with repeats, and a mask of the real ones.

        The candidate count is rounded up to a multiple of `multiple`.
        """
        requests = slice(*self.batches[index])
        first_indices, sizes = self.first_indices[requests, None], self.sizes[requests, None]
        offsets = np.arange(-(-sizes.max() // multiple) * multiple)
        return targets[first_indices + np.minimum(offsets, sizes - 1)], offsets < sizes

    def count_targets(self, index: int) -> int:
        return int(self.sizes[slice(*self.batches[index])].sum())


class _SizeRule(NamedTuple):
    """Sizes grow with depth: a short history is cheap to encode, and loses most when stale."""

    min_size: int
    max_size: int
    growth: float

    def get_size(self, depth: float) -> float:
        return min(self.min_size + depth * self.growth, self.max_size)


def schedule_epoch(
    timeline: Timeline, spans: UserSpans, config: TrainingConfig, epoch: int
) -> BatchSchedule:
    """Schedule each event once, but subsample bots. Request boundaries differ in each epoch."""
    rng = np.random.default_rng([config.seed, epoch])
    scale = config.request_scale or 1
    rule = _SizeRule(
        max(_MIN_REQUEST_TARGETS, scale),
        config.request_targets * scale,
        scale / _HISTORY_PER_TARGET,
    )
    users, depths, sizes = _split_into_requests(timeline, spans, rule, rng)
    capped_counts = spans.get_capped_counts()
    is_sampled = rng.random(len(users)) * spans.counts[users] < capped_counts[users]
    users, depths, sizes = users[is_sampled], depths[is_sampled], sizes[is_sampled]

    # Histories of similar length share a batch, to minimize padding. Each length has one batch
    # size, because CPU matrix kernels and CUDA graphs are compiled for each distinct shape.
    lengths = _bucket_lengths(depths.clip(max=config.build_model_config().history - 1))
    if scale > 1:  # The shortest histories then differ most in the size of their requests.
        lengths[(depths >= 8) & (depths < 16)] = 8
    order = rng.permutation(len(users))
    order = order[np.argsort(lengths[order], kind="stable")]
    small_log_limit = max(_MIN_BATCH_TARGETS, int(capped_counts.sum()) // _MIN_BATCHES_PER_EPOCH)
    batch_targets = min(config.batch_targets, small_log_limit)
    batches = []
    for first, end in find_runs(lengths[order]).tolist():
        # A request counts as full, so that a batch of short ones takes no more memory.
        step = max(1, round(batch_targets / rule.get_size(depths[order[first:end]].mean())))
        batches += [(start, min(start + step, end)) for start in range(first, end, step)]
    first_indices = timeline.offsets[users] + depths
    return BatchSchedule(first_indices[order], sizes[order], rng.permutation(batches))


def find_runs(values: Ints) -> Ints:
    """Return [runs, 2]: the start and end of each run of equal values."""
    edges = np.flatnonzero(np.diff(values, prepend=-1, append=-1))
    return np.column_stack([edges[:-1], edges[1:]])


def _bucket_lengths(lengths: Ints) -> Ints:
    """Round down to a multiple of 16, and from 128 on to one of four steps per power of two."""
    units = 2 ** (np.log2(lengths.clip(min=64)).astype(np.int64) - 2)
    buckets: Ints = lengths // units * units
    return buckets


def _split_into_requests(
    timeline: Timeline, spans: UserSpans, rule: _SizeRule, rng: np.random.Generator
) -> tuple[Ints, Ints, Ints]:
    """Return each request's user, its depth (that user's number of earlier events) and its size."""
    boundaries = [0]
    while (size := int(rule.get_size(boundaries[-1]))) < rule.max_size:
        boundaries.append(boundaries[-1] + size)
    # A piecewise linear map between request ordinals and depths, whose last slope is `max_size`.
    ordinals = [*range(len(boundaries)), len(boundaries) - 1 + 2**32]
    boundaries.append(boundaries[-1] + 2**32 * rule.max_size)

    users = np.flatnonzero(spans.counts)
    low = (spans.first - timeline.offsets[:-1])[users]
    high = low + spans.counts[users]
    first_ordinals = np.interp(low, boundaries, ordinals) - rng.random(len(users))
    request_counts = (np.interp(high, boundaries, ordinals) - first_ordinals).astype(np.int64) + 1
    owners, offsets = expand_counts(request_counts)
    starts, ends = (
        np.interp(first_ordinals[owners] + offset, ordinals, boundaries)
        .round()
        .astype(np.int64)
        .clip(low[owners], high[owners])
        for offset in (offsets, offsets + 1)
    )
    is_nonempty = ends > starts
    return users[owners[is_nonempty]], starts[is_nonempty], (ends - starts)[is_nonempty]
