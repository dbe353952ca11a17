"""Recall, NDCG and coverage of recommendations over the whole catalog, beside baselines."""

from typing import Any

import numpy as np

from ccformer.features.arrays import Ints
from ccformer.retrieval.arrays import select_top
from ccformer.retrieval.combiner import Combiner
from ccformer.retrieval.index import RetrievalIndex
from ccformer.retrieval.query import CANDIDATE_COUNT, COOCCURRENCE_WEIGHTS, EASE_WEIGHTS
from ccformer.training.dataset.timeline import Period
from ccformer.training.retrieval.builder import (
    ReplayedRequest,
    RetrievalBuilder,
)

DEFAULT_TOP_K = 20
_MAX_REQUESTS = 500
OUR_METHOD = "/v1/recommend"

TopKReport = dict[str, Any]


def evaluate_top_k(
    builder: RetrievalBuilder,
    combiner: Combiner,
    period: Period,
    k: int = DEFAULT_TOP_K,
) -> TopKReport | None:
    """Replay requests of `period` against an index of earlier events. None if there are none."""
    index = builder.build_index(period.start)

    def rank_batch(requests: list[ReplayedRequest]) -> list[tuple[Ints, dict[str, Ints]]]:
        candidate_sets = [
            request.query.retrieve_candidates(request.is_eligible, max(k, CANDIDATE_COUNT))
            for request in requests
        ]
        task_scores = builder.score_items(requests, [c.item_hashes for c in candidate_sets])
        results = []
        for request, candidates, scores in zip(requests, candidate_sets, task_scores, strict=True):
            best = select_top(combiner.compute_scores(candidates.features, scores), k)
            rankings = {OUR_METHOD: candidates.item_hashes[best]}
            results.append((request.relevant_hashes, rankings | _rank_baselines(index, request, k)))
        return results

    results = builder.replay_requests(rank_batch, index, period, _MAX_REQUESTS)
    if not results:
        return None
    relevant_hashes = [relevant for relevant, _ in results]
    item_count = len(index.item_hashes)
    return {
        "k": k,
        "request_count": len(relevant_hashes),
        "item_count": item_count,
        "methods": {
            name: compute_top_k_metrics(
                [rankings[name] for _, rankings in results], relevant_hashes, k, item_count
            )
            for name in results[0][1]
        },
    }


def compute_top_k_metrics(
    rankings: list[Ints], relevant_hashes: list[Ints], k: int, item_count: int
) -> dict[str, float]:
    discounts = 1 / np.log2(np.arange(k) + 2)
    recalls, ndcgs = [], []
    for ranking, relevant in zip(rankings, relevant_hashes, strict=True):
        hit_ranks = np.flatnonzero((ranking[:, None] == relevant).any(axis=1))
        recalls.append(len(hit_ranks) / len(relevant))
        ndcgs.append(discounts[hit_ranks].sum() / discounts[: len(relevant)].sum())
    return {
        "recall": float(np.mean(recalls)),
        "ndcg": float(np.mean(ndcgs)),
        "coverage": len(np.unique(np.concatenate(rankings))) / item_count,
    }


def build_top_k_rows(report: TopKReport) -> list[list[str]]:
    title = f"top {report['k']:,} of {report['item_count']:,} items"
    rows = [[title, "test requests", "recall", "NDCG", "coverage"]]
    for name, metrics in report["methods"].items():
        values = (f"{metrics[metric]:.4f}" for metric in ("recall", "ndcg", "coverage"))
        rows.append([name, f"{report['request_count']:,}", *values])
    return rows


def list_top_k_notes(report: TopKReport) -> list[str]:
    """Name the best baseline for each metric on which it beats the recommendations."""
    methods, notes = report["methods"], []
    for metric, label in (("recall", "recall"), ("ndcg", "NDCG")):
        values = {name: metrics[metric] for name, metrics in methods.items()}
        best = max(values, key=values.__getitem__)
        if values[best] > values[OUR_METHOD]:
            notes.append(
                f"The {best} baseline beats {OUR_METHOD} on {label}@{report['k']}:"
                f" {values[best]:.3f} against {values[OUR_METHOD]:.3f}."
            )
    return notes


def _rank_baselines(index: RetrievalIndex, request: ReplayedRequest, k: int) -> dict[str, Ints]:
    """Each baseline excludes seen items, and continues with popular items if it runs out."""
    depth = k + len(request.seen_hashes)
    popular = index.popular_item_hashes[:depth]
    rankings = {
        "recent popularity": popular,
        "trending": request.live_items.trending_hashes[:depth],
        "co-occurrence": request.query.rank_neighbors(COOCCURRENCE_WEIGHTS, depth),
        "EASE": request.query.rank_neighbors(EASE_WEIGHTS, depth),
    }
    for name, hashes in rankings.items():
        hashes = hashes[request.is_eligible(hashes)][:k]
        if len(hashes) < k:
            is_usable = request.is_eligible(popular) & ~np.isin(popular, hashes)
            hashes = np.concatenate([hashes, popular[is_usable]])[:k]
        rankings[name] = hashes
    return rankings
