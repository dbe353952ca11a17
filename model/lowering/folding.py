"""A graph pass that moves the projections of an attention from its many queries to its few keys."""

from collections import Counter

import numpy as np

from ccformer.runtime.plan.graph import Node, Plan
from ccformer.runtime.plan.operators import (
    MAX_FOLDED_KEYS,
    Attention,
    FoldedAttention,
    Linear,
    PackKeyValues,
)
from ccformer.runtime.plan.tensors import CANDIDATES


def fold_attentions(plan: Plan) -> Plan:
    """Rewrite linear([..., attention(linear(x), keys, values)]) wherever the keys are few."""
    for node in plan.graph.scoring:
        plan = _fold_last_source(plan, node) or plan
    return plan


def _fold_last_source(plan: Plan, consumer: Node) -> Plan | None:
    graph, outer = plan.graph, consumer.operator
    if not isinstance(outer, Linear) or outer.activation or outer.has_multiplier:
        return None
    nodes, types = {node.name: node for node in graph.scoring}, graph.infer_types()
    index = outer.count_sources(len(consumer.inputs)) - 1
    attention = nodes.get(consumer.inputs[index])
    if not (index and attention and isinstance(attention.operator, Attention)):
        return None
    query, packed = (nodes.get(name) for name in attention.inputs[:2])
    if not (query and packed and isinstance(packed.operator, PackKeyValues)):
        return None
    inner, keys = query.operator, types[packed.name].rows
    removed = {attention.name, query.name, packed.name}
    use_counts = Counter(name for node in graph.nodes for name in node.inputs)
    if not (
        isinstance(inner, Linear)
        and (len(query.inputs), len(attention.inputs), inner.activation) == (1, 2, None)
        and not np.any(plan.weights[f"{query.name}.bias"])
        and types[query.name].rows == types[consumer.inputs[0]].rows == CANDIDATES
        and keys.axis == "fixed"
        and keys.size <= MAX_FOLDED_KEYS
        and all(use_counts[name] == 1 for name in removed)
    ):
        return None

    other_inputs = consumer.inputs[:index] + consumer.inputs[index + 1 :]
    remainder = Node(name=f"{consumer.name}_remainder", operator=outer, inputs=other_inputs)
    operator = FoldedAttention(
        width=outer.width,
        heads=packed.operator.heads,
        scale=attention.operator.scale,
        normalize=inner.normalize,
        has_addend=True,
    )
    inputs = *query.inputs, *packed.inputs, remainder.name
    replacements = dict.fromkeys(removed, ()) | {
        consumer.name: (remainder, Node(name=consumer.name, operator=operator, inputs=inputs))
    }
    scoring = tuple(new for old in graph.scoring for new in replacements.get(old.name, (old,)))

    weights = {k: x for k, x in plan.weights.items() if k.partition(".")[0] not in replacements}
    kept, out = np.hsplit(plan.weights[f"{consumer.name}.weight"], [-inner.width])
    weights |= {
        f"{remainder.name}.weight": kept,
        f"{remainder.name}.bias": plan.weights[f"{consumer.name}.bias"],
        f"{consumer.name}.query": plan.weights[f"{query.name}.weight"],
        f"{consumer.name}.out": out,
    }
    return Plan(graph.model_copy(update={"scoring": scoring}), weights)
