"""A plan's operators in PyTorch, on padded batches [requests, rows, width].

No operator reads a value on the host, so a whole pass can be captured as a CUDA graph.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.plan import operators as ops
from ccformer.runtime.plan.graph import Node, Plan
from ccformer.runtime.plan.operators import RMS_EPSILON
from ccformer.runtime.plan.tensors import TensorType

_MASKED_LOGIT = -1e4  # Finite in fp16.


class _Call(NamedTuple):
    """The arguments of one node."""

    inputs: list[Tensor]
    types: list[TensorType]
    weights: Mapping[str, Tensor]
    lengths: Tensor

    def count_rows(self, index: int) -> Tensor:
        """Return [requests, 1]: how many rows of an input are not padding."""
        axis, size = self.types[index].rows
        if axis == "history":
            return (self.lengths[:, None] + size - 1) // size
        return torch.full_like(self.lengths[:, None], self.inputs[index].shape[1])

    def count_later_rows(self, index: int) -> Tensor:
        """Return [requests, rows], which is negative for padding."""
        positions = torch.arange(self.inputs[index].shape[1], device=self.lengths.device)
        return self.count_rows(index) - 1 - positions

    def group_rows(self, x: Tensor, size: int) -> Tensor:
        """Return [requests, groups, size, width] of the first input's rows, with zero padding."""
        if self.types[0].rows.axis == "history":
            x = torch.where(self.count_later_rows(0)[..., None] >= 0, x, 0)
        output: Tensor = functional.pad(x, (0, 0, 0, -x.shape[1] % size)).unflatten(1, (-1, size))
        return output


class PlanInterpreter:
    def __init__(self, plan: Plan, table: Int8Table, device: str, dtype: torch.dtype) -> None:
        self.types, self._dtype = plan.graph.infer_types(), dtype
        self._table = [torch.tensor(array, device=device) for array in table]
        self._weights = {
            node.name: {
                role: torch.tensor(array, device=device)
                if role in ("decay", "slopes")
                else torch.tensor(array, device=device, dtype=dtype)
                for role, array in plan.get_node_weights(node).items()
            }
            for node in plan.graph.nodes
        }

    def run_nodes(self, nodes: Sequence[Node], tensors: dict[str, Tensor], lengths: Tensor) -> None:
        """Add each node's output to `tensors`. Times and probabilities stay in fp32."""
        for node in nodes:
            inputs, operator = [tensors[name] for name in node.inputs], node.operator
            if isinstance(operator, ops.FusingOperator):
                inputs[0] = inputs[0].to(self._dtype)
                inputs[0] = _apply_rms_norm(inputs[0]) if operator.normalize else inputs[0]
            types = [self.types[name] for name in node.inputs]
            run_operator: Callable[[Any, _Call], Tensor] = getattr(self, f"_run_{operator.op}")
            output = run_operator(operator, _Call(inputs, types, self._weights[node.name], lengths))
            if isinstance(operator, ops.FusingOperator) and operator.has_addend:
                output = output + inputs[-1]
            if isinstance(operator, ops.Linear) and operator.activation:
                output = getattr(functional, operator.activation)(output)
            tensors[node.name] = output

    def _run_embed(self, operator: ops.Embed, call: _Call) -> Tensor:
        values, scales = (array[call.inputs[0]] for array in self._table)
        vectors = values.to(self._dtype) * scales[..., None].to(self._dtype)
        return vectors.sum(2) if operator.is_summed else vectors.flatten(2)

    def _run_elementwise(self, operator: ops.Elementwise, call: _Call) -> Tensor:
        functions: dict[str, Callable[..., Tensor]] = {
            "add": torch.add,
            "multiply": torch.mul,
            "scale": lambda x: x * operator.factor,
            "silu": functional.silu,
            "relu": functional.relu,
            "sigmoid": lambda x: x.float().sigmoid(),
            "log1p": torch.log1p,
        }
        return functions[operator.function](*call.inputs)

    def _run_normalize(self, operator: ops.Normalize, call: _Call) -> Tensor:
        return _apply_rms_norm(call.inputs[0])

    def _run_linear(self, operator: ops.Linear, call: _Call) -> Tensor:
        count = operator.count_sources(len(call.inputs))
        x = _concatenate_columns([x.to(self._dtype) for x in call.inputs[:count]])
        if operator.window > 1:
            x = call.group_rows(x, operator.stride).flatten(1, 2)
            x = functional.pad(x, (0, 0, operator.window - operator.stride, 0))
            x = x.unfold(1, operator.window, operator.stride).mT.flatten(2)
        output = functional.linear(x, call.weights["weight"], call.weights["bias"])
        return output * call.inputs[count] if operator.has_multiplier else output

    def _run_swiglu(self, operator: ops.SwiGLU, call: _Call) -> Tensor:
        x, (gate, value, out) = (
            call.inputs[0],
            (call.weights[r].mT for r in ("gate", "value", "out")),
        )
        blocks = call.group_rows(x, operator.group_rows).unflatten(3, (operator.subspaces, -1))
        blocks = blocks.movedim(3, 0)
        flat = blocks.flatten(3).flatten(1, 2)
        mixed = (functional.silu(flat @ gate) * (flat @ value)) @ out
        output: Tensor = (
            mixed.reshape(blocks.shape).movedim(0, 3).flatten(3).flatten(1, 2)[:, : x.shape[1]]
        )
        return output

    def _run_temporal_mixing(self, operator: ops.TemporalMixing, call: _Call) -> Tensor:
        x, gaps = (call.group_rows(x, operator.group_rows) for x in call.inputs[:2])
        # Row i of `later` keeps the gaps after i, so its running sum is the distance to j > i.
        later = gaps.mT.expand(-1, -1, operator.group_rows, -1).triu(1).cumsum(-1)
        distances = (later + later.mT).clamp(min=operator.min_distance)
        alpha, log_beta, gamma = call.weights["decay"].unbind()
        mixing = (alpha * (log_beta * distances**gamma).exp()).to(x.dtype) + call.weights[
            "position"
        ]
        return (mixing @ x).flatten(1, 2)[:, : call.inputs[0].shape[1]]

    def _run_pack_key_values(self, operator: ops.PackKeyValues, call: _Call) -> Tensor:
        return torch.cat(call.inputs, -1)

    def _run_attention(self, operator: ops.Attention, call: _Call) -> Tensor:
        later_counts = call.count_later_rows(1)[:, None, None]
        bias = torch.where(later_counts >= 0, 0.0, _MASKED_LOGIT)
        if len(call.inputs) == 3:
            # Centered, because fp16 is more precise near 0 and a softmax ignores a constant.
            features = later_counts.clamp(min=0), call.inputs[2].mT[:, None]
            for slopes, feature in zip(call.weights["slopes"], features, strict=True):
                bias = bias - slopes[:, None, None] * ((feature + 1) / 32).log()
        keys, values = call.inputs[1].chunk(2, -1)
        return _compute_attention(
            call.inputs[0], keys, values, call.types[1].heads, operator.scale, bias.to(self._dtype)
        )

    def _run_folded_attention(self, operator: ops.FoldedAttention, call: _Call) -> Tensor:
        x, keys, values = call.inputs[:3]
        queries = functional.linear(x, call.weights["query"])
        attended = _compute_attention(queries, keys, values, operator.heads, operator.scale, None)
        return functional.linear(attended, call.weights["out"])

    def _run_pool(self, operator: ops.Pool, call: _Call) -> Tensor:
        groups = call.group_rows(call.inputs[0], operator.stride)
        return groups.sum(2) if operator.function == "sum" else groups[:, :, -1]

    def _run_reduce(self, operator: ops.Reduce, call: _Call) -> Tensor:
        counts = call.count_rows(0)[..., None].float()
        if operator.function == "count":
            return counts
        totals = call.group_rows(call.inputs[0], 1).sum(1, dtype=torch.float32)
        return (totals / counts).to(self._dtype)

    def _run_split_row(self, operator: ops.SplitRow, call: _Call) -> Tensor:
        output: Tensor = call.inputs[0][:, 0].unflatten(1, (operator.row_count, -1))
        return output

    def _run_dot_interaction(self, operator: ops.DotInteraction, call: _Call) -> Tensor:
        fields = _concatenate_columns(call.inputs).unflatten(2, (-1, operator.field_width))
        products = fields @ fields.mT
        return torch.cat([products[:, :, n, n + 1 :] for n in range(fields.shape[2] - 1)], -1)


def _apply_rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=RMS_EPSILON)


def _concatenate_columns(parts: Sequence[Tensor]) -> Tensor:
    """Join columns, repeating a single row."""
    row_count = max(part.shape[1] for part in parts)
    return (
        parts[0] if len(parts) == 1 else torch.cat([x.expand(-1, row_count, -1) for x in parts], -1)
    )


def _compute_attention(
    queries: Tensor, keys: Tensor, values: Tensor, heads: int, scale: float, bias: Tensor | None
) -> Tensor:
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (queries, keys, values))
    attended = functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    return attended.transpose(1, 2).flatten(2)
