"""Training batches. Each is a function of the seed and its index, so a run can resume anywhere."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ccformer.features.arrays import Floats, TableRows
from ccformer.features.group_encoder import GroupEncoder
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.batch_sampler import BatchSchedule
from ccformer.training.dataset.inputs import LogEncoder, RequestBatch
from ccformer.training.dataset.negatives import NegativeSampler


class Batch(NamedTuple):
    """One shard of a batch."""

    requests: RequestBatch
    labels_BCT: Floats
    weights_BCT: Floats
    """0 for padding."""
    corrections_BC: Floats
    """To subtract from the logits."""


@dataclass(frozen=True, eq=False)
class EpochDataset:
    """The batches of one pass over the data. Several threads may load from it at once."""

    log_encoder: LogEncoder
    schedule: BatchSchedule
    epoch: int
    config: TrainingConfig
    negative_sampler: NegativeSampler | None

    def __len__(self) -> int:
        return len(self.schedule.batches)

    def load_batch(
        self, index: int, shard: int = 0, shard_count: int = 1, candidate_multiple: int = 1
    ) -> Batch:
        timeline, config = self.log_encoder.timeline, self.config
        rng = np.random.default_rng([config.seed, self.epoch, index, shard + 1])
        targets, is_real = self.schedule.get_batch(timeline.all_targets, index, candidate_multiple)
        if shard < len(targets):
            targets, is_real = targets[shard::shard_count], is_real[shard::shard_count]
        else:  # A shard without a request still takes part in the gradient reduction.
            targets, is_real = targets[:1], np.zeros_like(is_real[:1])

        labels = timeline.get_labels(targets)
        weights = np.broadcast_to(is_real[..., None], labels.shape)
        corrections = np.zeros(targets.shape, np.float32)
        if sampler := self.negative_sampler:
            # Each task's positives are contrasted only with their own negatives: otherwise the
            # sampling probability of a negative is unknown, and cannot be corrected for.
            weights = np.tile(weights & labels, (1, 1 + config.negatives, 1))
            targets = np.hstack([targets, sampler.sample_negatives(targets, config.negatives, rng)])
            labels = timeline.get_labels(targets)
            corrections = sampler.get_logit_corrections(targets["item"])
        requests = self._apply_dropout(self.log_encoder.encode_requests(targets), rng)
        return Batch(requests, labels.astype(np.float32), weights.astype(np.float32), corrections)

    def _apply_dropout(self, requests: RequestBatch, rng: np.random.Generator) -> RequestBatch:
        encoder, config = self.log_encoder.encoder, self.config
        item_rate = config.item_dropout or 0

        def drop_fields(group: GroupEncoder, rows: TableRows, id_rate: float) -> TableRows:
            """Drop each field independently, and sometimes all at once, as for an unknown id."""
            field_count = len(group.field_names)
            rates = np.array([id_rate] + [config.feature_dropout] * field_count, np.float32)
            is_dropped = rng.random((*rows.shape[:-1], field_count + 1), np.float32) < rates
            is_dropped = is_dropped.take(group.column_fields, -1) | is_dropped[..., -1:]
            return np.where(is_dropped, group.unknown_rows, rows)

        event_rows = requests.history.rows[:, 1:]
        is_real = requests.history.mask[:, 1:, None] > 0
        dropped_rows = drop_fields(encoder.item, event_rows, item_rate)
        np.copyto(event_rows, dropped_rows, where=is_real)
        if encoder.counters:  # As on a server that starts long after the log ends.
            is_stale_B11 = rng.random((len(event_rows), 1, 1)) < config.feature_dropout
            np.copyto(
                requests.counters_BCN, 0, where=is_stale_B11 & encoder.counters.decays_with_time
            )
        return requests._replace(
            user_BF=drop_fields(encoder.user, requests.user_BF, config.user_dropout),
            candidates_BCF=drop_fields(encoder.item, requests.candidates_BCF, item_rate),
            context_BCF=drop_fields(encoder.context, requests.context_BCF, 0),
        )
