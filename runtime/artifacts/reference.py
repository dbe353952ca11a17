"""Synthetic requests and PyTorch's scores for them, by which a server checks its engine."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ccformer.features.arrays import Floats
from ccformer.features.encoder import EncodedHistory, EncodedRequest

_FILE = "reference.npz"
_HISTORY_ARRAYS, _REQUEST_ARRAYS = 5, 8


def get_tolerance(precision: str) -> float:
    """Return how far a probability may differ from PyTorch's."""
    return 1e-4 if precision == "fp32" else 1e-2


class Reference(NamedTuple):
    requests: Sequence[EncodedRequest]
    scores: Floats
    """[all candidates of all requests, tasks]"""

    def measure_error(self, score_request: Callable[[EncodedRequest], Floats]) -> float:
        return self.compute_max_error(np.concatenate([*map(score_request, self.requests)]))

    def compute_max_error(self, scores: Floats) -> float:
        """Compare the leading rows that `scores` covers. A NaN counts as an error of 1."""
        return float(np.nan_to_num(np.abs(scores - self.scores[: len(scores)]), nan=1.0).max())

    def save(self, directory: Path) -> None:
        arrays = [x for request in self.requests for x in (*request.history, *request[1:4])]
        counters = {f"counters_{n}": request.counters for n, request in enumerate(self.requests)}
        np.savez_compressed(directory / _FILE, self.scores, *arrays, allow_pickle=False, **counters)

    @classmethod
    def load(cls, directory: Path) -> Self:
        with np.load(directory / _FILE) as archive:
            stored = dict(archive)
        scores, *arrays = (array for name, array in stored.items() if name.startswith("arr_"))
        requests = []
        for index in range(len(arrays) // _REQUEST_ARRAYS):
            own = arrays[index * _REQUEST_ARRAYS : (index + 1) * _REQUEST_ARRAYS]
            history, (user, context, candidates) = own[:_HISTORY_ARRAYS], own[_HISTORY_ARRAYS:]
            counters = stored.get(f"counters_{index}", np.zeros((len(candidates), 0), np.float32))
            requests.append(
                EncodedRequest(EncodedHistory(*history), user, context, candidates, counters)
            )
        return cls(requests, scores)
