import sys
from concurrent.futures import ThreadPoolExecutor

import prometheus_client as prometheus

from ccformer.service.metrics import ProcessMetrics, merge_snapshots


def get_values(families, prefix):
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, *s.labels.values()): s.value for s in samples if s.name.startswith(prefix)}


def test_histogram_matches_prometheus_client_under_concurrent_observations():
    metrics, buckets, values = ProcessMetrics(), [0, 1, 4], [0, 0.5, 1, 4, 9] * 4000
    actual = metrics.create_histogram("size", "Size.", "model", buckets=buckets)
    expected = prometheus.Histogram(
        "ccformer_size", "Size.", ["model"], buckets=buckets, registry=None
    )

    def observe_all(histogram):
        for value in values:
            histogram.labels("a").observe(value)

    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as executor:
            list(executor.map(observe_all, [actual] * 4 + [expected] * 4))
    finally:
        sys.setswitchinterval(switch_interval)
    assert get_values(actual.collect(), "ccformer") == get_values(expected.collect(), "ccformer")


def test_snapshots_merge_by_each_metrics_function():
    def take_snapshot(value):
        metrics = ProcessMetrics()
        metrics.create_counter("events", "Events.").inc(value)
        metrics.create_gauge("bytes", "Bytes.").set(value)
        metrics.create_gauge("up", "Up.", merge=min).set(value)
        return metrics.take_snapshot()

    merged = merge_snapshots([take_snapshot(2), take_snapshot(3), take_snapshot(1).drop_gauges()])
    assert get_values(merged.families, "ccformer") == {
        ("ccformer_events_total",): 6,
        ("ccformer_bytes",): 5,
        ("ccformer_up",): 2,
    }
