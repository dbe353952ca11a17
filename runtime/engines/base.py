"""The interface that every engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from ccformer.common.errors import UserError
from ccformer.features.arrays import Floats
from ccformer.features.encoder import EncodedHistory, EncodedRequest
from ccformer.runtime.artifacts.repository import Version


class EngineUnavailableError(UserError):
    """This machine cannot run a version with the requested engine, precision and device."""


class EngineConfig(NamedTuple):
    engine: str
    precision: str
    device: str

    def __str__(self) -> str:
        return " ".join(self)


@dataclass
class HistoryState(ABC):
    """An encoded history (the KV cache), with the inputs that it was computed from."""

    history: EncodedHistory

    @property
    @abstractmethod
    def nbytes(self) -> int: ...


State = TypeVar("State", bound=HistoryState)


class Engine(ABC, Generic[State]):
    """Runs one version for one caller at a time."""

    max_batch_size = 8
    is_batch_invariant = False
    """Whether equal candidates get bit-identical scores, whatever their position."""

    def __init__(self, version: Version, config: EngineConfig) -> None:
        """Raise EngineUnavailableError if this machine cannot run `version` with `config`."""
        self.version, self.config = version, config

    @classmethod
    def is_preferred(cls, config: EngineConfig) -> bool:
        """Whether `config` is worth selecting on this machine when the precision is `auto`."""
        return True

    def clone(self) -> Self:
        """Return an engine for another thread, which can use this engine's states."""
        return type(self)(self.version, self.config)

    @abstractmethod
    def get_padded_length(self, event_count: int) -> int:
        """Return the sequence length to encode a history of `event_count` events with."""

    @abstractmethod
    def encode_histories(
        self, histories: Sequence[EncodedHistory], previous: Sequence[State | None]
    ) -> list[State]:
        """Reuse only the prefix of each previous state whose inputs are equal, so none is stale.

        A previous state is extended in place, and must not be used again.
        """

    @abstractmethod
    def score_candidates(
        self, states: Sequence[State], requests: Sequence[EncodedRequest]
    ) -> list[Floats]:
        """Return each request's probabilities, [candidates, tasks]."""

    def warm_up_buckets(self, example: EncodedRequest) -> None:
        """Run every shape whose first call would be much slower than its second."""

    def score_request(self, request: EncodedRequest) -> Floats:
        """Score one request, whose history may have any padding."""
        event_count = np.count_nonzero(request.history.mask) - 1
        history = request.history.resize(self.get_padded_length(int(event_count)))
        return self.score_candidates(self.encode_histories([history], [None]), [request])[0]


def count_equal_positions(new: EncodedHistory, old: EncodedHistory) -> int:
    """Return the length of the common prefix. Ages follow from gaps, and masks from rows."""
    count = min(len(new.mask), len(old.mask))
    for one, other in ((new.rows, old.rows), (new.actions, old.actions), (new.gaps, old.gaps)):
        differs = (one[:count] != other[:count]).ravel()
        if len(differs) and differs[first := int(differs.argmax())]:
            count = first // (len(differs) // count)
    return count
