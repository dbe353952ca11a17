"""Symbolic tensors, which record operators when a model's Python code computes with them.

A symbol stands for one request's tensor, so its batch dimension is 1. An operation that a symbol
does not support raises AttributeError, TypeError or ValueError.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from ccformer.features.arrays import Floats
from ccformer.runtime.plan.graph import Graph, InputSizes, Node, Plan
from ccformer.runtime.plan.operators import (
    Elementwise,
    Embed,
    Operator,
    PackKeyValues,
    Pool,
    Reduce,
    SplitRow,
)
from ccformer.runtime.plan.tensors import Rows, TensorType, require


class LoweringError(Exception):
    """A model uses an operation that the plan's operators cannot express."""


class Tracer:
    def __init__(self, sizes: InputSizes, rules: Mapping[Any, Callable[..., Any]]) -> None:
        self.sizes, self.rules, self.types = sizes, rules, sizes.get_types()
        self._history: list[Node] = []
        self._scoring: list[Node] = []
        self._nodes = self._history
        self._weights: dict[str, Floats] = {}
        self._weightless: dict[tuple[Operator, tuple[str, ...]], Symbol] = {}

    def begin_scoring(self) -> None:
        self._nodes = self._scoring

    def emit(self, operator: Operator, inputs: Sequence["Symbol"], **weights: Tensor) -> "Symbol":
        names = tuple(symbol.name for symbol in inputs)
        if not weights and (operator, names) in self._weightless:
            return self._weightless[operator, names]
        node = Node(name=f"{operator.op}_{len(self.types)}", operator=operator, inputs=names)
        self.types[node.name] = operator.infer_type([symbol.type for symbol in inputs])
        producers = [index for index, other in enumerate(self._history) if other.name in names]
        if isinstance(operator, PackKeyValues) and len(producers) == len(set(names)):
            self._history.insert(max(producers) + 1, node)  # The packed form is what is cached.
        else:
            self._nodes.append(node)
        for role, weight in weights.items():
            self._weights[f"{node.name}.{role}"] = weight.detach().float().numpy().copy()
        output = Symbol(self, node.name)
        if not weights:
            self._weightless[operator, names] = output
        return output

    def build_plan(self) -> Plan:
        graph = Graph(sizes=self.sizes, history=tuple(self._history), scoring=tuple(self._scoring))
        return Plan(graph, self._weights)


class Traceable:
    """Sends torch functions to the tracer's rules."""

    tracer: Tracer

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        flat = (x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg]))
        rules = next(x for x in flat if isinstance(x, Traceable)).tracer.rules
        require(function in rules, f"{function.__name__} has no lowering rule")
        return rules[function](*args, **(kwargs or {}))

    def type_as(self, other: object) -> Self:
        return self


@dataclass(frozen=True)
class Symbol(Traceable):
    """[1, rows, width], or [1, rows] where the model drops a width of 1."""

    tracer: Tracer
    name: str

    shape = (1,)

    @property
    def type(self) -> TensorType:
        return self.tracer.types[self.name]

    def __add__(self, other: "Symbol") -> "Symbol":
        return self.tracer.emit(Elementwise(function="add"), [self, other])

    def __mul__(self, other: "Symbol | Mask | float") -> "Symbol":
        if isinstance(other, Mask):  # A plan has no padded rows to clear.
            return self
        if isinstance(other, Symbol):
            return self.tracer.emit(Elementwise(function="multiply"), [self, other])
        return self.tracer.emit(Elementwise(function="scale", factor=other), [self])

    def __getitem__(self, index: tuple[Any, ...]) -> Self:
        require(all(x in (None, ..., slice(None)) for x in index), "a tensor cannot be sliced")
        return self

    def mean(self, dim: int, keepdim: bool) -> "Symbol":
        require(dim == 1 and self.type.rows.axis == "fixed", "only fixed rows have a plain mean")
        return self.tracer.emit(Reduce(function="mean"), [self])

    def reshape(self, *shape: int) -> "Symbol | RowGroups":
        if self.type.rows.axis == "history":
            require(shape[:2] == (1, -1) and len(shape) == 3, "history rows cannot be reshaped")
            return RowGroups(self, shape[2])
        require(shape[0] == -1 and np.prod(shape[1:]) == self.type.width, "invalid reshape")
        return self.tracer.emit(SplitRow(row_count=shape[1]), [self])

    def new_zeros(self, *shape: int) -> None:
        """Zeros are only a convolution's left padding, which a plan implies."""


@dataclass(frozen=True)
class Mask(Traceable):
    """The padding mask of the history, or a bias made from it. It becomes no operator."""

    tracer: Tracer
    is_strided: bool = False

    shape = (1,)

    def __getitem__(self, index: object) -> Self:
        return self

    def __add__(self, bias: "RecencyTerms") -> "RecencyTerms":
        return bias

    def reshape(self, *shape: int) -> Self:
        return replace(self, is_strided=True)

    def sum(self, dim: int) -> Symbol:
        require(not self.is_strided, "a strided mask cannot be summed")
        return self.tracer.emit(Reduce(function="count"), [Symbol(self.tracer, "gaps")])


@dataclass(frozen=True)
class RecencyTerms:
    ages: Symbol
    slopes: Tensor


@dataclass(frozen=True)
class RowGroups:
    """A column of the history, reshaped to [1, rows / stride, stride]."""

    column: Symbol
    stride: int

    def sum(self, dim: int) -> Symbol:
        require(dim == -1, "groups can be summed only over their members")
        return self.column.tracer.emit(Pool(function="sum", stride=self.stride), [self.column])

    def __getitem__(self, index: object) -> Symbol:
        require(index == (..., -1), "only the last member of a group can be selected")
        return self.column.tracer.emit(Pool(function="last", stride=self.stride), [self.column])


class Embeddings(Traceable):
    """[1, rows, columns, width]: `factor` times the table's rows for `indices`."""

    def __init__(self, indices: Symbol, factor: float = 1) -> None:
        self.tracer, self._indices, self._factor = indices.tracer, indices, factor

    def __mul__(self, factor: float) -> "Embeddings":
        return Embeddings(self._indices, self._factor * factor)

    def sum(self, dim: int) -> Symbol:
        require(dim == (1 if self._indices.name == "user" else 2), "only columns can be summed")
        return self.look_up(is_summed=True)

    def look_up(self, is_summed: bool) -> Symbol:
        operator = Embed(width=self.tracer.sizes.table_width, is_summed=is_summed)
        vectors = self.tracer.emit(operator, [self._indices])
        return vectors if self._factor == 1 else vectors * self._factor


@dataclass(frozen=True)
class ColumnConcatenation:
    """Tensors side by side, which only a linear layer can read."""

    parts: Sequence[Symbol]


@dataclass(frozen=True)
class RowConcatenation:
    """Fixed rows followed by others, which attention processes separately."""

    first: Symbol
    second: Symbol

    def __getitem__(self, index: tuple[slice, slice]) -> Symbol:
        rows = index[1]
        boundary = Rows("fixed", rows.start or rows.stop)
        require(self.first.type.rows == boundary, "the slice is not one of the concatenated parts")
        return self.first if rows.start is None else self.second
