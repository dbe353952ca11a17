"""Served rankings are buffered in memory, and written to the store once a second."""

from ccformer.common.time_utils import get_current_time
from ccformer.service.background import BufferedWriter
from ccformer.service.metrics import Metrics
from ccformer.service.ranking.result import RankResult
from ccformer.store import Ranking, Store

_LOGGED_ITEM_COUNT = 20
MAX_BUFFERED_RANKINGS = 20_000
_WRITE_BATCH_SIZE = 512


class RankingLog:
    """The store omits erased users, in the transaction that writes the others."""

    def __init__(self, store: Store, metrics: Metrics, max_rankings: int) -> None:
        self._store, self._max_rankings = store, max_rankings
        counter = metrics.create_counter("ranking_log", "Rankings sent to the log.", "result")
        self._written_counter, self._dropped_counter = (
            counter.labels("written"),
            counter.labels("dropped"),
        )
        self._writer = BufferedWriter(
            "ranking_log",
            self._write_rankings,
            max_pending=MAX_BUFFERED_RANKINGS,
            batch_size=_WRITE_BATCH_SIZE,
        )

    def add_ranking(
        self,
        user_id: str | None,
        result: RankResult,
        experiment: str | None = None,
        variant: str | None = None,
    ) -> None:
        # A view would keep all of a large request's scores alive.
        items = result.item_ids[:_LOGGED_ITEM_COUNT], result.score[:_LOGGED_ITEM_COUNT].copy()
        header = result.request_id, user_id, get_current_time(), result.model, result.version
        if not self._writer.add(Ranking._make((*header, *items, experiment, variant))):
            self._dropped_counter.inc()

    def close(self) -> None:
        self._writer.close()

    def _write_rankings(self, rankings: list[Ranking]) -> None:
        self._store.log_rankings(rankings, self._max_rankings)
        self._written_counter.inc(len(rankings))
