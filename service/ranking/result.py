"""The result of a ranking, and its JSON."""

from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from ccformer.features.arrays import Bools, Floats, Ints
from ccformer.service.ranking.item_json import serialize_items
from ccformer.service.schemas import Explanation


@dataclass(slots=True)
class RankResult:
    """The returned items, best first. The arrays are aligned with `item_ids`."""

    request_id: str
    model: str | None
    """None if no model is live. The items are then in request order, with a score of 0."""
    version: str | None
    history_length: int
    tasks: tuple[str, ...]
    item_ids: Sequence[str]
    score: Floats
    """The sort key: for `rank`, the weighted sum of the task scores."""
    scores: Floats
    """[items, tasks]"""
    known: Bools
    """Whether each item occurred in training."""
    candidate_indices: Ints
    """Each item's index among the distinct candidates that passed the filters."""
    explanations: Sequence[Explanation] = ()
    """For the first items, if the request set `explain`."""

    def to_json(self) -> bytes:
        """Return the body of a RankResponse."""
        header = orjson.dumps(
            {
                "request_id": self.request_id,
                "model": self.model,
                "version": self.version,
                "history_length": self.history_length,
                "items": [],
            }
        )
        items = serialize_items(self.item_ids, self.score, self.scores, self.known, self.tasks)
        body = b"".join((header[:-2], items, b"]}"))
        if not self.explanations:
            return body
        response = orjson.loads(body)
        for item, explanation in zip(response["items"], self.explanations, strict=False):
            item["explanation"] = explanation.model_dump()
        return orjson.dumps(response)
