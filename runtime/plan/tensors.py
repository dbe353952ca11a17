"""The types of a plan's tensors. Every tensor is a row-major matrix for one request."""

from typing import Literal, NamedTuple, Self

Axis = Literal["history", "candidates", "fixed"]


class PlanError(ValueError):
    """A plan is inconsistent with itself or with its weights."""


class Rows(NamedTuple):
    axis: Axis
    size: int = 1
    """History positions per row on the history axis, and the row count on a fixed axis."""

    def downsample(self, stride: int) -> Self:
        require(stride == 1 or self.axis == "history", "only history rows can be strided")
        return self._replace(size=self.size * stride)


HISTORY, CANDIDATES, SINGLE_ROW = Rows("history"), Rows("candidates"), Rows("fixed")


class TensorType(NamedTuple):
    rows: Rows
    width: int
    content: Literal["floats", "indices", "key_values"] = "floats"
    """`indices` are rows of the embedding table. `key_values` are packed for attention."""
    heads: int = 0
    """Of `key_values`."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise PlanError(message)


def broadcast_rows(*types: TensorType) -> Rows:
    """Return the common rows of float tensors, where a single row repeats."""
    require(all(type_.content == "floats" for type_ in types), "an input is not a float tensor")
    distinct = {type_.rows for type_ in types} - {SINGLE_ROW}
    require(len(distinct) <= 1, f"inputs have different rows: {sorted(distinct)}")
    return distinct.pop() if distinct else SINGLE_ROW
