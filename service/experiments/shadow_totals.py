"""A shadow's latency and agreement. All replicas add to one document in the store."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from ccformer.service.experiments.config import Shadow
from ccformer.store import Store

OVERLAP_TOP_K = 10

_MAX_PAIRED_ITEMS = 100
_LATENCY_BUCKET_RATIO = 1.05
_DOCUMENT_NAME = "shadow"


class ShadowSummary(BaseModel):
    model: str
    share: float
    scored: int
    dropped: int
    failed: int
    p50_ms: float | None
    p99_ms: float | None
    same_first: float | None
    top_overlap: float | None
    same_pairs: float | None


def measure_agreement(
    served_ids: Sequence[str], shadow_ids: Sequence[str], seconds: float
) -> dict[str, float]:
    """Return one request's increments of the totals.

    A served item that the shadow did not return ranks below all that it did. A pair of two such
    items has no order, and is not counted.
    """
    shadow_ranks = {item_id: rank for rank, item_id in enumerate(shadow_ids)}
    ranks = np.array([shadow_ranks.get(i, math.inf) for i in served_ids[:_MAX_PAIRED_ITEMS]])
    top_ranks = ranks[:OVERLAP_TOP_K]
    return {
        "same_first": float(ranks[0] == 0),
        "top_overlap": float((top_ranks < len(top_ranks)).mean()),
        "pairs": int(np.triu(ranks[:, None] != ranks).sum()),
        "same_pairs": int(np.triu(ranks[:, None] < ranks).sum()),
        f"ms/{math.ceil(math.log(seconds * 1000, _LATENCY_BUCKET_RATIO))}": 1,
    }


def add_totals(store: Store, start_time: int, increments: Mapping[str, float]) -> None:
    """`start_time` identifies the shadow. A newer shadow resets the totals."""

    def add_increments(document: dict[str, Any] | None) -> dict[str, Any]:
        if document and document["started"] > start_time:
            return document
        totals = _get_totals(document, start_time)
        totals.update(increments)
        return {"started": start_time, "totals": dict(totals)}

    store.update_document(_DOCUMENT_NAME, add_increments)


def summarize_shadow(store: Store, shadow: Shadow) -> ShadowSummary:
    totals = _get_totals(store.get_document(_DOCUMENT_NAME), shadow.started)
    buckets = {int(name[3:]): count for name, count in totals.items() if name.startswith("ms/")}

    def get_latency_ms(quantile: float) -> float | None:
        if not buckets:
            return None
        weights = list(buckets.values())
        bucket = np.quantile(list(buckets), quantile, weights=weights, method="inverted_cdf")
        return float(_LATENCY_BUCKET_RATIO**bucket)

    def get_ratio(numerator: str, denominator: str) -> float | None:
        return totals[numerator] / totals[denominator] if totals[denominator] else None

    return ShadowSummary(
        model=str(shadow.target),
        share=shadow.share,
        scored=totals["scored"],
        dropped=totals["dropped"],
        failed=totals["failed"],
        p50_ms=get_latency_ms(0.5),
        p99_ms=get_latency_ms(0.99),
        same_first=get_ratio("same_first", "scored"),
        top_overlap=get_ratio("top_overlap", "scored"),
        same_pairs=get_ratio("same_pairs", "pairs"),
    )


def _get_totals(document: dict[str, Any] | None, start_time: int) -> Counter[str]:
    return Counter(document["totals"] if document and document["started"] == start_time else {})
