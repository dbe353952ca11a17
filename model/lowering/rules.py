"""The operator that each primitive layer or function becomes. Other layers are traced through."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccformer.model import cross_field, layers, sequence
from ccformer.model.baselines import dlrm
from ccformer.model.lowering.symbols import (
    ColumnConcatenation,
    Embeddings,
    Mask,
    RecencyTerms,
    RowConcatenation,
    Symbol,
)
from ccformer.runtime.plan import operators
from ccformer.runtime.plan.tensors import require


def _lower_linear(
    x: Symbol | ColumnConcatenation, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Symbol:
    inputs = x.parts if isinstance(x, ColumnConcatenation) else [x]
    bias = torch.zeros(len(weight)) if bias is None else bias
    operator = operators.Linear(width=len(weight), **options)
    return inputs[0].tracer.emit(operator, inputs, weight=weight, bias=bias)


def _lower_compression(layer: sequence.Compression, s: Symbol, padding: None) -> Symbol:
    (window,), (stride,) = layer.conv.kernel_size, layer.conv.stride
    return _lower_linear(s, layer.conv.weight.mT.flatten(1), window=window, stride=stride)


def _lower_swiglu(layer: layers.SwiGLU, x: Symbol) -> Symbol:
    weights = {role: getattr(layer, role).weight[None] for role in ("gate", "value", "out")}
    return x.tracer.emit(operators.SwiGLU(hidden_width=layer.gate.out_features), [x], **weights)


def _lower_subspace_mixing(layer: sequence.SubspaceMixing, s: Symbol, mask: Mask) -> Symbol:
    operator = operators.SwiGLU(
        hidden_width=layer.w_gate.shape[-1], group_rows=layer.m, subspaces=layer.subspaces
    )
    weights = {role: getattr(layer, f"w_{role}").mT for role in ("gate", "value", "out")}
    return s.tracer.emit(operator, [s], **weights)


def _lower_temporal(layer: sequence.TemporalPositionalEncoding, s: Symbol, gaps: Symbol) -> Symbol:
    operator = operators.TemporalMixing(group_rows=layer.m, min_distance=sequence.MIN_GAP_HOURS)
    position = layer.w[layer.offsets].reshape(layer.m, layer.m)
    return s.tracer.emit(
        operator, [s, gaps], decay=torch.stack(layer.get_decay()), position=position
    )


def _emit_attention(
    heads: int, queries: Symbol, keys: Symbol, values: Symbol, bias: Mask | RecencyTerms | None
) -> Symbol:
    packed = keys.tracer.emit(operators.PackKeyValues(heads=heads), [keys, values])
    operator = operators.Attention(scale=(queries.type.width // heads) ** -0.5)
    if isinstance(bias, RecencyTerms):
        return keys.tracer.emit(operator, [queries, packed, bias.ages], slopes=bias.slopes)
    require(bias is None or isinstance(bias, Mask), "the attention bias is not supported")
    return keys.tracer.emit(operator, [queries, packed])


def _lower_cross_attention(
    layer: cross_field.CrossAttention, queries: Symbol | RowConcatenation, *rest: Any
) -> Symbol | RowConcatenation:
    if isinstance(queries, Symbol):
        return _emit_attention(layer.heads, queries, *rest)
    parts = queries.first, queries.second
    return RowConcatenation(*(_emit_attention(layer.heads, part, *rest) for part in parts))


def _lower_self_attention(layer: sequence.SelfAttentionMixing, s: Symbol, mask: Mask) -> Any:
    queries, keys, values = (_lower_linear(s, weight) for weight in layer.w_qkv.weight.chunk(3))
    return layer.w_out(_emit_attention(layer.config.heads, queries, keys, values, mask))


def _lower_recency(layer: cross_field.RecencyBias, ages: Symbol, mask: Mask) -> RecencyTerms:
    return RecencyTerms(ages, torch.stack([layer.a, layer.b]))


def _lower_interaction(
    layer: dlrm.DotInteraction, history: Sequence[Symbol], *embeddings: Embeddings
) -> Symbol:
    fields = [*history, *(x.look_up(is_summed=False) for x in embeddings)]
    tracer = fields[0].tracer
    return tracer.emit(operators.DotInteraction(field_width=tracer.sizes.table_width), fields)


def _lower_cat(parts: Sequence[Symbol], dim: int) -> ColumnConcatenation | RowConcatenation:
    require(dim in (1, -1), "tensors can be concatenated only by rows or by columns")
    return ColumnConcatenation(parts) if dim == -1 else RowConcatenation(*parts)


def _lower_activation(function: Any, x: Symbol, inplace: bool = False) -> Symbol:
    return x.tracer.emit(operators.Elementwise(function=function), [x])


MODULE_RULES: dict[type[nn.Module], Callable[..., Any]] = {
    nn.Dropout: lambda layer, x: x,
    nn.Linear: lambda layer, x: _lower_linear(x, layer.weight, layer.bias),
    cross_field.CrossAttention: _lower_cross_attention,
    cross_field.RecencyBias: _lower_recency,
    dlrm.DotInteraction: _lower_interaction,
    layers.SwiGLU: _lower_swiglu,
    sequence.Compression: _lower_compression,
    sequence.SelfAttentionMixing: _lower_self_attention,
    sequence.SubspaceMixing: _lower_subspace_mixing,
    sequence.TemporalPositionalEncoding: _lower_temporal,
}
FUNCTION_RULES: dict[Any, Callable[..., Any]] = {
    functional.linear: _lower_linear,
    functional.relu: partial(_lower_activation, "relu"),
    functional.silu: partial(_lower_activation, "silu"),
    torch.cat: _lower_cat,
    torch.log1p: partial(_lower_activation, "log1p"),
    layers.build_padding_bias: lambda mask: mask,
    layers.concatenate_columns: ColumnConcatenation,
    layers.masked_mean: lambda x, mask: x.tracer.emit(operators.Reduce(function="mean"), [x]),
    layers.rms_norm: lambda x: x.tracer.emit(operators.Normalize(), [x]),
}
