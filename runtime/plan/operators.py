"""The operators of a plan, with their shape rules. Field names are part of the version format.

History rows beyond a request's length do not exist, and an operator that would read one reads
zeros. That replaces the model's padding mask.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from ccformer.runtime.plan.tensors import SINGLE_ROW, Rows, TensorType, broadcast_rows, require

MAX_WIDTH = 32_768
"""Of any tensor. The kernels' overflow bounds assume it."""
MAX_FOLDED_KEYS = 16
RMS_EPSILON = 1e-6

Size = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
Types = Sequence[TensorType]
Shapes = dict[str, tuple[int, ...]]


class BaseOperator(BaseModel, ABC):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @abstractmethod
    def infer_type(self, inputs: Types) -> TensorType:
        """Return the output's type. Raise ValueError if `inputs` are invalid."""

    def get_weight_shapes(self, inputs: Types) -> Shapes:
        return {}


class FusingOperator(BaseOperator):
    """An operator that can absorb an RMSNorm before it and a residual addition after it."""

    normalize: bool = False
    """Apply RMSNorm to the first input."""
    has_addend: bool = False
    """Add the last input to the result."""

    def _check_epilogue(self, output: TensorType, operands: Types) -> TensorType:
        require(broadcast_rows(output, *operands) == output.rows, "an operand has more rows")
        require(all(x.width == output.width for x in operands), "an operand has another width")
        return output


class Embed(BaseOperator):
    """The embedding table's rows for each row of indices: summed, or concatenated."""

    op: Literal["embed"] = "embed"
    width: Size
    is_summed: bool

    def infer_type(self, inputs: Types) -> TensorType:
        (indices,) = inputs
        require(indices.content == "indices", "the input is not an index tensor")
        return TensorType(indices.rows, self.width * (1 if self.is_summed else indices.width))


class Elementwise(BaseOperator):
    op: Literal["elementwise"] = "elementwise"
    function: Literal["add", "multiply", "scale", "silu", "relu", "sigmoid", "log1p"]
    factor: float = 1.0
    """Of `scale`."""

    def infer_type(self, inputs: Types) -> TensorType:
        require(len(inputs) == 1 + (self.function in ("add", "multiply")), "wrong input count")
        (width,) = {input_.width for input_ in inputs}
        return TensorType(broadcast_rows(*inputs), width)


class Normalize(BaseOperator):
    """RMSNorm of each row, without a gain."""

    op: Literal["normalize"] = "normalize"

    def infer_type(self, inputs: Types) -> TensorType:
        (input_,) = inputs
        return TensorType(broadcast_rows(input_), input_.width)


class Linear(FusingOperator):
    """activation((x W + bias) * multiplier + addend), where x concatenates the leading inputs.

    With a `window`, x concatenates that many consecutive rows instead: a convolution that is
    padded with `window - stride` rows on the left.
    """

    op: Literal["linear"] = "linear"
    width: Size
    window: Size = 1
    stride: Size = 1
    has_multiplier: bool = False
    activation: Literal["silu", "relu"] | None = None
    allows_int8: bool = True

    def count_sources(self, input_count: int) -> int:
        return input_count - self.has_multiplier - self.has_addend

    def infer_type(self, inputs: Types) -> TensorType:
        count = self.count_sources(len(inputs))
        require(count == 1 or (count > 1 and self.window == 1), "wrong input count")
        require(not self.normalize or count == self.window == 1, "only one row can be normalized")
        require(self.stride <= self.window, "stride exceeds window")
        rows = broadcast_rows(*inputs[:count])
        require(self.window == 1 or rows.axis == "history", "only history rows have a window")
        require(self.get_weight_shapes(inputs)["weight"][1] <= MAX_WIDTH, "x is too wide")
        output = TensorType(rows.downsample(self.stride), self.width)
        return self._check_epilogue(output, inputs[count:])

    def get_weight_shapes(self, inputs: Types) -> Shapes:
        source_width = sum(x.width for x in inputs[: self.count_sources(len(inputs))])
        return {"weight": (self.width, self.window * source_width), "bias": (self.width,)}


class SwiGLU(FusingOperator):
    """(SiLU(x Wgate) * (x Wvalue)) Wout + addend.

    x is a block of `group_rows` rows by one of `subspaces` column ranges, and each range has its
    own weights. With both at 1 this is a feed-forward layer, and otherwise grouped token mixing.
    """

    op: Literal["swiglu"] = "swiglu"
    hidden_width: Size
    group_rows: Size = 1
    subspaces: Size = 1
    allows_int8: bool = True

    def infer_type(self, inputs: Types) -> TensorType:
        require(len(inputs) == 1 + self.has_addend, "wrong input count")
        output = TensorType(broadcast_rows(inputs[0]), inputs[0].width)
        require(output.width % self.subspaces == 0, "width is not a multiple of subspaces")
        require(self.group_rows == 1 or output.rows.axis == "history", "only history is grouped")
        require(self.get_weight_shapes(inputs)["gate"][2] <= MAX_WIDTH, "x is too wide")
        return self._check_epilogue(output, inputs[1:])

    def get_weight_shapes(self, inputs: Types) -> Shapes:
        block_size = self.group_rows * inputs[0].width // self.subspaces
        inner = self.subspaces, self.hidden_width, block_size
        return {"gate": inner, "value": inner, "out": (inner[0], block_size, self.hidden_width)}


class TemporalMixing(FusingOperator):
    """(alpha * beta ** (distance ** gamma) + position) x + addend, within each group of rows.

    The second input is each row's gap to the previous row. `decay` is (alpha, ln beta, gamma).
    """

    op: Literal["temporal_mixing"] = "temporal_mixing"
    group_rows: Annotated[int, Field(ge=1, le=128)]
    min_distance: Annotated[float, Field(gt=0)]

    def infer_type(self, inputs: Types) -> TensorType:
        require(len(inputs) == 2 + self.has_addend, "wrong input count")
        output = TensorType(broadcast_rows(inputs[0]), inputs[0].width)
        require(output.rows.axis == "history", "only history is grouped")
        require(inputs[1] == TensorType(output.rows, 1), "gaps do not match the rows")
        return self._check_epilogue(output, inputs[2:])

    def get_weight_shapes(self, inputs: Types) -> Shapes:
        return {"decay": (3,), "position": (self.group_rows, self.group_rows)}


class PackKeyValues(BaseOperator):
    """Keys and values in the layout that attention reads."""

    op: Literal["pack_key_values"] = "pack_key_values"
    heads: Size

    def infer_type(self, inputs: Types) -> TensorType:
        keys, values = inputs
        require(keys == values and keys.width % self.heads == 0, "keys and values do not match")
        require(keys.rows.axis != "candidates", "candidates must not attend to each other")
        return TensorType(broadcast_rows(keys), keys.width, "key_values", self.heads)


class Attention(BaseOperator):
    """Multi-head softmax attention of queries over packed keys and values.

    A third input gives each key's age, and subtracts from its logit
    slopes[0] * log1p(later keys) + slopes[1] * log1p(age).
    """

    op: Literal["attention"] = "attention"
    scale: Annotated[float, Field(gt=0)]

    def infer_type(self, inputs: Types) -> TensorType:
        queries, key_values, *ages = inputs
        require(key_values.content == "key_values", "keys and values are not packed")
        require(queries.width == key_values.width, "queries and keys have different widths")
        require(ages in ([], [TensorType(key_values.rows, 1)]), "ages do not match the keys")
        return TensorType(broadcast_rows(queries), queries.width)

    def get_weight_shapes(self, inputs: Types) -> Shapes:
        return {"slopes": (2, inputs[1].heads)} if len(inputs) == 3 else {}


class FoldedAttention(FusingOperator):
    """attention(x Wquery, keys, values) Wout + addend, for a few keys.

    Both weights are applied to the keys and values once, in place of to every row of x.
    """

    op: Literal["folded_attention"] = "folded_attention"
    width: Size
    heads: Size
    scale: Annotated[float, Field(gt=0)]

    def infer_type(self, inputs: Types) -> TensorType:
        require(len(inputs) == 3 + self.has_addend, "wrong input count")
        source, keys, values = inputs[:3]
        require(keys == values and keys.width % self.heads == 0, "keys and values do not match")
        axis, key_count = broadcast_rows(keys)
        require(axis == "fixed" and key_count <= MAX_FOLDED_KEYS, "there are too many keys")
        return self._check_epilogue(TensorType(broadcast_rows(source), self.width), inputs[3:])

    def get_weight_shapes(self, inputs: Types) -> Shapes:
        return {"query": (inputs[1].width, inputs[0].width), "out": (self.width, inputs[1].width)}


class Pool(BaseOperator):
    """The sum, or the last, of each `stride` history rows."""

    op: Literal["pool"] = "pool"
    function: Literal["sum", "last"]
    stride: Size

    def infer_type(self, inputs: Types) -> TensorType:
        (input_,) = inputs
        require(input_.width == 1, "the input has more than one column")
        return TensorType(broadcast_rows(input_).downsample(self.stride), 1)


class Reduce(BaseOperator):
    """The mean of all rows, or their count."""

    op: Literal["reduce"] = "reduce"
    function: Literal["mean", "count"]

    def infer_type(self, inputs: Types) -> TensorType:
        (input_,) = inputs
        require(broadcast_rows(input_).axis != "candidates", "candidates must stay independent")
        return TensorType(SINGLE_ROW, input_.width if self.function == "mean" else 1)


class SplitRow(BaseOperator):
    """One row, reshaped to `row_count` rows."""

    op: Literal["split_row"] = "split_row"
    row_count: Size

    def infer_type(self, inputs: Types) -> TensorType:
        (input_,) = inputs
        require(broadcast_rows(input_) == SINGLE_ROW, "the input has more than one row")
        require(input_.width % self.row_count == 0, "width is not a multiple of row_count")
        return TensorType(Rows("fixed", self.row_count), input_.width // self.row_count)


class DotInteraction(BaseOperator):
    """The dot products of all pairs i < j of fields. Each input row is one or more fields."""

    op: Literal["dot_interaction"] = "dot_interaction"
    field_width: Size

    def infer_type(self, inputs: Types) -> TensorType:
        require(all(x.width % self.field_width == 0 for x in inputs), "a field is incomplete")
        count = sum(input_.width for input_ in inputs) // self.field_width
        return TensorType(broadcast_rows(*inputs), count * (count - 1) // 2)


Operator = Annotated[
    Embed
    | Elementwise
    | Normalize
    | Linear
    | SwiGLU
    | TemporalMixing
    | PackKeyValues
    | Attention
    | FoldedAttention
    | Pool
    | Reduce
    | SplitRow
    | DotInteraction,
    Field(discriminator="op"),
]
