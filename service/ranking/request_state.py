"""The state of one request as it moves through the pipeline."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from time import perf_counter
from typing import Any, Final

from ccformer.features.arrays import Floats
from ccformer.runtime.executor import HistoryState
from ccformer.service.models.candidate_source import CandidateSource
from ccformer.service.models.loaded_model import LoadedModel
from ccformer.service.ranking.candidates import CandidateSet
from ccformer.service.ranking.filters import ItemFilter
from ccformer.service.ranking.item_catalog import CatalogView
from ccformer.service.ranking.model_inputs import ModelInputs
from ccformer.service.ranking.query import Query
from ccformer.service.ranking.result import RankResult
from ccformer.service.schemas import ScoringRequest

RankingListener = Callable[["RequestState"], None]
"""Called on the worker thread after a successful request. It must not retain the state."""


class Stage:
    """The pipeline's stages, in order. Plain integers, because they index a list per request."""

    PARSE: Final = 0
    FETCH: Final = 1
    SELECT: Final = 2
    ENCODE: Final = 3
    HISTORY: Final = 4
    SCORE: Final = 5
    BUILD_RESULT: Final = 6
    EXPLAIN: Final = 7
    SERIALIZE: Final = 8
    NOTIFY: Final = 9
    DONE: Final = 10


def generate_request_id() -> str:
    return os.urandom(12).hex()


@dataclass(slots=True, eq=False)
class RequestState:
    """Fields with `init=False` and no default exist once the stage that sets them has run."""

    request_id: str
    parse: Callable[[], ScoringRequest]
    """Decodes the body, on the worker thread."""
    serialize: Callable[[RankResult], Any] = lambda result: result
    _: KW_ONLY
    model: LoadedModel | None = None
    """None leaves the choice to the model selector. It stays None if no model is live."""
    listeners: Sequence[RankingListener] = ()
    is_shadow: bool = False
    """A shadow request is left out of the metrics."""

    # Scheduling
    stage: int = field(init=False, default=Stage.PARSE)
    """The next stage to run."""
    stage_seconds: list[float] = field(init=False, default_factory=lambda: [0.0] * Stage.DONE)
    arrival_time: float = field(init=False, default_factory=perf_counter)
    queue_seconds: float = field(init=False, default=0.0)

    # Intermediate values
    request: ScoringRequest = field(init=False)
    is_model_named: bool = field(init=False)
    catalog: CatalogView | None = field(init=False, default=None)
    cache_generation: int = field(init=False)
    query: Query = field(init=False)
    item_filter: ItemFilter | None = field(init=False, default=None)
    candidates: CandidateSet = field(init=False)
    inputs: ModelInputs = field(init=False)
    history_state: HistoryState | None = field(init=False, default=None)
    is_cache_hit: bool | None = field(init=False, default=None)
    task_scores: Floats = field(init=False)
    is_chunked: bool = field(init=False, default=False)
    scored_candidate_count: int = field(init=False, default=0)
    explanation_steps: Iterator[None] | None = field(init=False, default=None)

    # Outcome
    result: RankResult = field(init=False)
    response: Any = field(init=False, default=None)
    """What `serialize` returned."""
    error: Exception | None = field(init=False, default=None)

    @property
    def is_finished(self) -> bool:
        return self.stage == Stage.DONE

    @property
    def candidate_source(self) -> CandidateSource | None:
        return self.model.candidate_source if self.model else None

    @property
    def processing_seconds(self) -> float:
        """The time spent in the stages, without any wait in a queue."""
        return sum(self.stage_seconds)

    def set_error(self, error: Exception) -> None:
        self.error, self.stage = error, Stage.DONE
