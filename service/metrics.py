"""Prometheus metrics. No label value comes from the text of a request."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from itertools import accumulate
from typing import NamedTuple

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample
from prometheus_client.utils import floatToGoString

MergeFunction = Callable[[Iterable[float]], float]

_LATENCY_BUCKETS = [
    round(unit * 10.0**power, 5) for power in range(-5, 1) for unit in (1, 1.5, 2, 3, 5, 7)
][4:-1]
_HISTORY_LENGTH_BUCKETS = [0, 1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096]


class HistogramSeries:
    """prometheus_client's `observe` takes two locks and scans the buckets: 10 times this cost."""

    __slots__ = ("_bounds", "bucket_counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.bucket_counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        # CPython switches threads only at calls and loops, so neither increment needs a lock.
        self.bucket_counts[bisect_left(self._bounds, value)] += 1
        self.total += value


class Histogram(Collector):
    def __init__(
        self, name: str, description: str, label_names: Sequence[str], bounds: Sequence[float]
    ) -> None:
        self._name, self._description, self._label_names = name, description, label_names
        self._bounds = bounds
        self._series: dict[tuple[str, ...], HistogramSeries] = {}

    def labels(self, *values: str) -> HistogramSeries:
        series = self._series.get(values)
        return series or self._series.setdefault(values, HistogramSeries(self._bounds))

    def remove_oldest(self, max_series_count: int) -> None:
        for values in list(self._series)[:-max_series_count]:
            del self._series[values]

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._description, labels=self._label_names)
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        for values, series in self._series.copy().items():
            buckets = list(zip(bounds, accumulate(series.bucket_counts), strict=True))
            family.add_metric(values, buckets, series.total)
        yield family


class RequestMetrics(Collector):
    """The metrics of the process that accepts connections. Call it from the event loop only."""

    _MAX_VERSION_SERIES = 32

    def __init__(self) -> None:
        self._request_counts: defaultdict[tuple[str, str, int], int] = defaultdict(int)
        self._request_seconds = Histogram(
            "ccformer_request_seconds",
            "Latency of successful requests.",
            ("route", "model"),
            _LATENCY_BUCKETS,
        )
        self._version_seconds = Histogram(
            "ccformer_version_request_seconds",
            "Latency of successful rankings, by model version.",
            ("model", "version"),
            _LATENCY_BUCKETS,
        )

    def record_request(
        self, route: str, model: str, version: str, status: int, seconds: float
    ) -> None:
        self._request_counts[route, model, status] += 1
        if status < 400:  # Fast rejections would bias the latency downward.
            self._request_seconds.labels(route, model).observe(seconds)
            if version:
                self._version_seconds.labels(model, version).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "ccformer_requests", "Completed requests.", labels=("route", "model", "status")
        )
        for (route, model, status), count in self._request_counts.items():
            requests.add_metric((route, model, str(status)), count)
        yield requests
        yield from self._request_seconds.collect()
        self._version_seconds.remove_oldest(self._MAX_VERSION_SERIES)
        yield from self._version_seconds.collect()


class MetricsSnapshot(NamedTuple):
    """The metrics of one process, in a form that can be pickled."""

    families: list[Metric]
    merge_functions: dict[str, MergeFunction]
    """By family name. The default is `sum`."""

    def collect(self) -> list[Metric]:
        return self.families

    def drop_gauges(self) -> "MetricsSnapshot":
        return self._replace(families=[f for f in self.families if f.type != "gauge"])


def merge_snapshots(snapshots: Sequence[MetricsSnapshot]) -> MetricsSnapshot:
    """Combine the metrics of several processes into those of one server."""
    merge_functions = {k: v for snapshot in snapshots for k, v in snapshot.merge_functions.items()}
    families: dict[str, Metric] = {}
    values: defaultdict[str, defaultdict[tuple[str, tuple[tuple[str, str], ...]], list[float]]]
    values = defaultdict(lambda: defaultdict(list))
    for snapshot in snapshots:
        for family in snapshot.families:
            families[family.name] = copy(family)
            for sample in family.samples:
                values[family.name][sample.name, tuple(sample.labels.items())].append(sample.value)
    for name, family in families.items():
        merge = merge_functions.get(name, sum)
        family.samples = [
            Sample(sample_name, dict(labels), merge(sample_values))
            for (sample_name, labels), sample_values in values[name].items()
        ]
    return MetricsSnapshot(list(families.values()), merge_functions)


class ProcessMetrics:
    """A registry with the standard `process_*` metrics, and factories for `ccformer_*` ones."""

    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        self._merge_functions: dict[str, MergeFunction] = {
            "process_start_time_seconds": min,
            "process_max_fds": min,
        }

    def create_counter(self, name: str, description: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(name, description, labels, "ccformer", registry=self.registry)

    def create_gauge(
        self, name: str, description: str, *labels: str, merge: MergeFunction = sum
    ) -> prometheus.Gauge:
        """`merge` combines the values of several worker processes."""
        self._merge_functions[f"ccformer_{name}"] = merge
        return prometheus.Gauge(name, description, labels, "ccformer", registry=self.registry)

    def create_histogram(
        self, name: str, description: str, *labels: str, buckets: Sequence[float] = _LATENCY_BUCKETS
    ) -> Histogram:
        histogram = Histogram(f"ccformer_{name}", description, labels, buckets)
        self.registry.register(histogram)
        return histogram

    def take_snapshot(self) -> MetricsSnapshot:
        return MetricsSnapshot(list(self.registry.collect()), self._merge_functions)


class Metrics(ProcessMetrics):
    """The metrics of a process that ranks."""

    def __init__(self) -> None:
        super().__init__()
        counter, gauge, histogram = self.create_counter, self.create_gauge, self.create_histogram

        stages = histogram("stage_seconds", "Time in each stage of a ranking.", "model", "stage")
        self.stage_seconds = stages.labels
        self.candidates = counter("candidates", "Candidates scored.", "model")
        self.history_length = histogram(
            "history_length", "History events used.", "model", buckets=_HISTORY_LENGTH_BUCKETS
        )
        feature = ("model", "group", "feature")
        self.feature_values = counter("feature_values", "Feature values looked up.", *feature)
        self.feature_gaps = counter("feature_gaps", "Missing or unseen values.", *feature, "kind")
        self.cache_lookups = counter("cache_lookups", "History cache lookups.", "model", "result")
        self.cache_bytes = gauge("cache_bytes", "Size of the history cache.")
        self.queue_depth = gauge("queue_depth", "Requests waiting for a thread.", "queue")
        self.shed = counter("shed", "Requests rejected under load.", "queue", "reason")
        self.events_written = counter("events_written", "Events acknowledged.")
        self.store_up = gauge("store_up", "1 if the last store health check passed.", merge=min)

        version = ("model", "version", "engine", "precision")
        self.model_info = gauge("model_info", "1 for each live version.", *version, merge=max)
        self.trained_through = gauge(
            "model_trained_through_seconds",
            "The end of the live version's training log.",
            "model",
            merge=min,
        )
        self.version_load_failures = counter(
            "version_refusals", "Failed attempts to load a version.", "model"
        )
        self.version_load_failed = gauge(
            "version_refused", "1 while a promoted version fails to load.", "model", merge=max
        )
