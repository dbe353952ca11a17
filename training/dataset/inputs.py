"""Turns a log's events into model inputs, through the encoder that serving uses."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ccformer.data.preparation.prepared_log import FeatureTable
from ccformer.features.arrays import Array, Floats, TableRows
from ccformer.features.encoder import EncodedHistory, EncodedRequest, Encoder, get_padded_length
from ccformer.features.group_encoder import GroupEncoder
from ccformer.features.item_counts import ItemCounts, get_period_limit
from ccformer.training.dataset import kernels
from ccformer.training.dataset.histories import HistoryIndex
from ccformer.training.dataset.item_counts import build_item_counts
from ccformer.training.dataset.timeline import Timeline, expand_counts, spill_to_disk
from ccformer.training.dataset.vocabulary import tokenize_in_chunks


class RequestBatch(NamedTuple):
    """Encoded requests, stacked. Unlike in serving, each candidate has its own context."""

    history: EncodedHistory
    user_BF: TableRows
    candidates_BCF: TableRows
    context_BCF: TableRows
    counters_BCN: Floats

    def get_request(self, index: int) -> EncodedRequest:
        """For a request whose candidates share one context."""
        return EncodedRequest(
            EncodedHistory._make(array[index] for array in self.history),
            self.user_BF[index],
            self.context_BCF[index, 0],
            self.candidates_BCF[index],
            self.counters_BCN[index],
        )


class LogEncoder:
    """Thread-safe. Its kernels release the GIL."""

    def __init__(self, timeline: Timeline, encoder: Encoder, alignment: int) -> None:
        log = timeline.log
        self.timeline, self.encoder, self.alignment = timeline, encoder, alignment
        self.histories = HistoryIndex(log, encoder.spec.history)
        self._version_feature_ids = _encode_table(encoder.item, log.item_versions)
        self.item_feature_ids = self._version_feature_ids[: len(log.items)]
        """Of each item's newest version."""
        self.user_feature_ids = _encode_table(encoder.user, log.users)
        self.context_feature_ids = _encode_table(encoder.context, log.contexts)
        row_items = (
            log.items.find_indices(log.rows["item"][span]).astype(np.int32)
            for span, _ in log.iter_chunks()
        )
        self._row_items = spill_to_disk(row_items, np.dtype(np.int32), log.directory)
        self._count_arrays = self.item_counts.arrays if encoder.counters else ItemCounts().arrays

    @cached_property
    def item_counts(self) -> ItemCounts:
        return build_item_counts(self.timeline.log)

    def encode_requests(self, targets_BC: Array) -> RequestBatch:
        """Each row of `targets_BC` is one user's request, and starts with its earliest cutoff.

        The history ends at that cutoff. Counters and candidate features are as of each target's.
        """
        encoder, log = self.encoder, self.timeline.log
        users, cutoffs_BC = targets_BC["user"][:, 0], np.ascontiguousarray(targets_BC["cut"])
        cutoffs = np.ascontiguousarray(cutoffs_BC[:, 0])
        if (cutoffs_BC < cutoffs[:, None]).any():
            raise ValueError("each row of targets_BC must start with its earliest cutoff")
        ranges = self.histories.find_ranges(users, cutoffs, cutoffs_BC.max(1))
        row_counts = ranges[:, kernels.END] - ranges[:, kernels.START]
        requests, offsets = expand_counts(row_counts)
        row_items = self._row_items[ranges[requests, kernels.START] + offsets].astype(np.int64)
        # As in serving, history items have the features that they have at the time of the request.
        features = log.find_item_versions(row_items, cutoffs[requests]), self._version_feature_ids
        candidate_versions = log.find_item_versions(targets_BC["item"], cutoffs_BC)
        candidate_ids = self._version_feature_ids[candidate_versions]

        rule, column_count = encoder.spec.history, encoder.item.column_count
        buffers = (
            np.empty(rule.length, np.int64),
            np.empty(rule.length, np.int64),
            np.empty((rule.length, len(rule.actions)), np.bool_),
            np.empty((rule.length, column_count), np.int32),
        )
        scratch = np.empty((4, int(row_counts.max())), np.int64)
        arguments = self.histories.arrays, ranges, features, buffers, scratch

        max_event_count = int(ranges[:, kernels.EVENT_COUNT].max())
        shape = len(users), get_padded_length(max_event_count, self.alignment)
        history = EncodedHistory(
            np.zeros((*shape, column_count), np.int32),
            np.zeros((*shape, len(rule.actions)), np.float32),
            *np.zeros((3, *shape), np.float32),
        )
        kernels.encode_histories(*arguments, cutoffs, encoder.item.date_bins, *history)

        counters_BCN = np.empty((*targets_BC.shape, encoder.counter_count), np.float32)
        if encoder.counters:
            order = np.arange(len(users))[:, None], cutoffs_BC.argsort(kind="stable")
            sorted_cutoffs = cutoffs_BC[order]
            sorted_counters = np.empty_like(counters_BCN)
            kernels.compute_counters(
                *arguments,
                encoder.counters.create_state(
                    min(rule.length, scratch.shape[1]), targets_BC.shape[1]
                ),
                encoder.counters.get_layout(log.info.actions),
                self._count_arrays,
                sorted_cutoffs,
                get_period_limit(sorted_cutoffs),
                log.items.hashes[targets_BC["item"][order]],
                candidate_ids[order],
                sorted_counters,
            )
            counters_BCN[order] = sorted_counters

        context_ids = self.context_feature_ids[targets_BC["context"]]
        return RequestBatch(
            history,
            encoder.user.get_embedding_indices(self.user_feature_ids[users], cutoffs),
            encoder.item.get_embedding_indices(candidate_ids, cutoffs_BC),
            encoder.context.get_embedding_indices(context_ids, cutoffs_BC),
            counters_BCN,
        )


def _encode_table(group: GroupEncoder, table: FeatureTable) -> TableRows:
    chunks = tokenize_in_chunks(group, table, np.arange(len(table)))
    return np.concatenate([group.lookup_feature_ids(tokens) for tokens in chunks])
