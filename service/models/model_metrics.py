"""One model's metrics: stage times, cache lookups and feature drift."""

import threading
from typing import NamedTuple

import numpy as np

from ccformer.features.arrays import TableRows
from ccformer.features.encoder import Encoder
from ccformer.service.metrics import Metrics

_FLUSH_BATCH_SIZE = 64
_MAX_BUFFERED_CANDIDATES = 16_384


class RequestTrace(NamedTuple):
    stage_seconds: dict[str, float]
    history_length: int
    is_cache_hit: bool | None
    item: TableRows
    user: TableRows
    context: TableRows


class ModelMetrics:
    """Buffers requests and counts them in batches, which costs several times less per request."""

    def __init__(self, metrics: Metrics, model_name: str, encoder: Encoder) -> None:
        self._metrics, self._model_name, self._encoder = metrics, model_name, encoder
        self._traces: list[RequestTrace] = []
        self._candidate_count = 0
        self._lock = threading.Lock()

    def record_request(self, trace: RequestTrace) -> None:
        with self._lock:
            self._traces.append(trace)
            self._candidate_count += len(trace.item)
        if (
            len(self._traces) >= _FLUSH_BATCH_SIZE
            or self._candidate_count >= _MAX_BUFFERED_CANDIDATES
        ):
            self.flush()

    def flush(self) -> None:
        with self._lock:
            traces, self._traces = self._traces, []
            candidate_count, self._candidate_count = self._candidate_count, 0
        if not traces:
            return
        metrics, model_name = self._metrics, self._model_name
        history_lengths = metrics.history_length.labels(model_name)
        for trace in traces:
            history_lengths.observe(trace.history_length)
            for stage, seconds in trace.stage_seconds.items():
                metrics.stage_seconds(model_name, stage).observe(seconds)
        cache_results = [trace.is_cache_hit for trace in traces]
        metrics.cache_lookups.labels(model_name, "hit").inc(cache_results.count(True))
        metrics.cache_lookups.labels(model_name, "miss").inc(cache_results.count(False))
        metrics.candidates.labels(model_name).inc(candidate_count)
        for group in ("item", "user", "context"):
            self._count_drift(group, np.concatenate([getattr(trace, group) for trace in traces]))

    def _count_drift(self, group: str, feature_ids: TableRows) -> None:
        encoder = getattr(self._encoder, group)
        counts = encoder.count_missing_and_unseen(feature_ids)
        fields = list(zip(encoder.field_names, *counts, strict=True))
        for name, missing_count, unseen_count in fields[group == "context" :]:  # It has no id.
            labels = self._model_name, group, name
            self._metrics.feature_values.labels(*labels).inc(len(feature_ids))
            self._metrics.feature_gaps.labels(*labels, "missing").inc(int(missing_count))
            self._metrics.feature_gaps.labels(*labels, "unseen").inc(int(unseen_count))
