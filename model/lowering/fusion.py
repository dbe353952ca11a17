"""Graph passes over a traced plan: operator fusion, and the choice of layers that allow int8."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ccformer.runtime.plan.graph import Node, Plan
from ccformer.runtime.plan.operators import (
    Attention,
    Elementwise,
    FusingOperator,
    Linear,
    Normalize,
    PackKeyValues,
    SwiGLU,
)

Nodes = dict[str, Node]


def fuse_operators(plan: Plan) -> Plan:
    """Absorb normalizations, residuals and activations into the operators beside them."""
    graph, types = plan.graph, plan.graph.infer_types()
    weights, nodes = dict(plan.weights), {node.name: node for node in graph.nodes}
    is_history = {node.name for node in graph.history}.__contains__
    for node in graph.nodes:
        _fuse_normalization(nodes, node)
    for node in graph.nodes:
        use_counts = Counter(name for other in nodes.values() for name in other.inputs)
        for name in reversed(node.inputs):
            is_private = use_counts[name] == 1 and is_history(name) == is_history(node.name)
            can_fuse = name in nodes and is_private and types[name] == types[node.name]
            if can_fuse and (fused := _fuse_epilogue(nodes[name], nodes[node.name])):
                nodes[node.name] = fused
                for role in plan._replace(weights=weights).get_node_weights(nodes.pop(name)):
                    weights[f"{node.name}.{role}"] = weights.pop(f"{name}.{role}")
                break

    used = {graph.scoring[-1].name}
    for node in reversed(nodes.values()):
        used.update(node.inputs if node.name in used else ())
    nodes = {name: node for name, node in nodes.items() if name in used}
    history = tuple(node for node in nodes.values() if is_history(node.name))
    scoring = tuple(node for node in nodes.values() if not is_history(node.name))
    plan = Plan(
        graph.model_copy(update={"history": history, "scoring": scoring}),
        {key: array for key, array in weights.items() if key.partition(".")[0] in used},
    )
    # The softmax magnifies the rounding errors of queries and keys.
    sensitive = {
        node.inputs[0]
        for node in nodes.values()
        if isinstance(node.operator, Attention | PackKeyValues)
    }
    return forbid_int8(plan, lambda node: node.name in sensitive)


def forbid_int8(plan: Plan, is_selected: Callable[[Node], bool]) -> Plan:
    """Return a plan whose selected layers run in int16 at every precision."""

    def update_nodes(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        return tuple(
            _update_node(node, node.name, node.inputs, allows_int8=False)
            if isinstance(node.operator, Linear | SwiGLU) and is_selected(node)
            else node
            for node in nodes
        )

    phases = {phase: update_nodes(getattr(plan.graph, phase)) for phase in ("history", "scoring")}
    return plan._replace(graph=plan.graph.model_copy(update=phases))


def _fuse_normalization(nodes: Nodes, node: Node) -> None:
    operator, (first, *others) = node.operator, node.inputs
    if isinstance(operator, Linear) and (others or operator.window > 1):
        return
    is_normalized = first in nodes and isinstance(nodes[first].operator, Normalize)
    if isinstance(operator, FusingOperator) and is_normalized:
        inputs = *nodes[first].inputs, *others
        nodes[node.name] = _update_node(node, node.name, inputs, normalize=True)


def _fuse_epilogue(producer: Node, consumer: Node) -> Node | None:
    """Return one node for both, if `consumer` can be the next step of `producer`'s epilogue."""
    operator = producer.operator
    if not isinstance(operator, FusingOperator) or not isinstance(consumer.operator, Elementwise):
        return None
    function, is_linear = consumer.operator.function, isinstance(operator, Linear)
    inputs = (*producer.inputs, *(name for name in consumer.inputs if name != producer.name))
    if isinstance(operator, Linear) and operator.activation:
        return None
    if function in ("silu", "relu") and is_linear:
        return _update_node(producer, consumer.name, inputs, activation=function)
    if function == "add" and not operator.has_addend:
        return _update_node(producer, consumer.name, inputs, has_addend=True)
    can_multiply = isinstance(operator, Linear) and not operator.has_multiplier
    if function == "multiply" and can_multiply and not operator.has_addend:
        return _update_node(producer, consumer.name, inputs, has_multiplier=True)
    return None


def _update_node(node: Node, name: str, inputs: tuple[str, ...], **fields: Any) -> Node:
    return Node(name=name, operator=node.operator.model_copy(update=fields), inputs=inputs)
