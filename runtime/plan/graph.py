"""A plan's graph, its validation and its files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ccformer.features.arrays import Floats
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.plan.operators import MAX_WIDTH, Embed, Operator, Size
from ccformer.runtime.plan.tensors import (
    CANDIDATES,
    HISTORY,
    SINGLE_ROW,
    PlanError,
    TensorType,
    require,
)

PLAN_FILE = "plan.json"
_WEIGHTS_FILE = "plan_weights.npz"

HISTORY_INPUTS = ("items", "actions", "gaps")
SCORING_INPUTS = ("ages", "user", "context", "candidates", "counters")


class Node(BaseModel):
    """An operator applied to named tensors. The node's name is its output's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    operator: Operator
    inputs: tuple[str, ...]


class InputSizes(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    max_length: Annotated[int, Field(ge=1, le=2**20)]
    table_width: Size
    item_columns: Size
    user_columns: Size
    context_columns: Size
    action_count: Size
    counter_count: Annotated[int, Field(ge=0, le=MAX_WIDTH)]

    def get_types(self) -> dict[str, TensorType]:
        return {
            "items": TensorType(HISTORY, self.item_columns, "indices"),
            "actions": TensorType(HISTORY, self.action_count),
            "gaps": TensorType(HISTORY, 1),
            "ages": TensorType(HISTORY, 1),
            "user": TensorType(SINGLE_ROW, self.user_columns, "indices"),
            "context": TensorType(SINGLE_ROW, self.context_columns, "indices"),
            "candidates": TensorType(CANDIDATES, self.item_columns, "indices"),
            "counters": TensorType(CANDIDATES, self.counter_count),
        }


class Graph(BaseModel):
    """Nodes in execution order. The last scoring node gives the probabilities."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    sizes: InputSizes
    history: tuple[Node, ...]
    """These depend on HISTORY_INPUTS alone, so their outputs can be cached."""
    scoring: tuple[Node, ...]

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.history + self.scoring

    def list_cached_tensors(self) -> list[str]:
        """Return the history's tensors that scoring reads."""
        names = {name for node in self.scoring for name in node.inputs}
        return [node.name for node in self.history if node.name in names]

    def infer_types(self) -> dict[str, TensorType]:
        """Return the type of every tensor. Raise PlanError for an invalid graph."""
        types = self.sizes.get_types()
        available = set(HISTORY_INPUTS)
        for index, node in enumerate(self.nodes):
            if index == len(self.history):
                available = available.difference(HISTORY_INPUTS).union(SCORING_INPUTS)
            try:
                require(node.name not in types, "its name is a duplicate")
                require(node.inputs and available.issuperset(node.inputs), "an input is missing")
                inputs = [types[name] for name in node.inputs]
                types[node.name] = output = node.operator.infer_type(inputs)
                widths = [x.width for x in (*inputs, output)]
                require(all(0 < x <= MAX_WIDTH for x in widths), f"a width of {widths} is invalid")
                require(output.rows.size <= 2**20, "its stride is too large")
                if isinstance(node.operator, Embed):
                    require(node.operator.width == self.sizes.table_width, "wrong table width")
            except ValueError as error:
                input_types = {name: types.get(name) for name in node.inputs}
                raise PlanError(
                    f"node {node.name!r} is invalid: {error} (operator={node.operator!r},"
                    f" inputs={input_types})"
                ) from error
            available.add(node.name)
        output_type = types[self.scoring[-1].name] if self.scoring else None
        require(output_type and output_type.rows == CANDIDATES, "the output is not per candidate")
        return types


class Plan(NamedTuple):
    graph: Graph
    weights: Mapping[str, Floats]
    """Keyed by "NODE.ROLE", where the roles are those of the operator's `get_weight_shapes`."""

    def get_node_weights(self, node: Node) -> dict[str, Floats]:
        prefix = f"{node.name}."
        return {k.removeprefix(prefix): x for k, x in self.weights.items() if k.startswith(prefix)}

    def validate(self, table: Int8Table | None = None) -> None:
        """Raise PlanError unless the graph is valid and fits these weights and `table`."""
        if table:
            values, scales = table
            require(
                (values.dtype.name, scales.dtype.name, scales.ndim) == ("int8", "float32", 1)
                and values.shape == (len(scales), self.graph.sizes.table_width),
                f"the table has shape {values.shape}, and the plan reads rows of"
                f" {self.graph.sizes.table_width} int8 values",
            )
        types = self.graph.infer_types()
        expected = {
            f"{node.name}.{role}": shape
            for node in self.graph.nodes
            for role, shape in node.operator.get_weight_shapes(
                [types[name] for name in node.inputs]
            ).items()
        }
        actual = {name: array.shape for name, array in self.weights.items()}
        for name in sorted(expected.keys() | actual.keys()):
            require(
                expected.get(name) == actual.get(name),
                f"weight {name!r} has shape {actual.get(name)}, expected {expected.get(name)}",
            )
            array = self.weights[name]
            is_finite = array.dtype == np.float32 and np.isfinite(array).all()
            require(is_finite, f"weight {name!r} is not finite float32")

    def save(self, directory: Path) -> None:
        (directory / PLAN_FILE).write_text(self.graph.model_dump_json(indent=1), encoding="utf-8")
        np.savez(directory / _WEIGHTS_FILE, allow_pickle=False, **self.weights)

    @classmethod
    def load(cls, directory: Path) -> Self:
        graph = Graph.model_validate_json((directory / PLAN_FILE).read_bytes())
        with np.load(directory / _WEIGHTS_FILE) as archive:
            return cls(graph, dict(archive))
