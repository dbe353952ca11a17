"""A plan's graph as native code: its kernels, and two entry points that call them in order."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir

from ccformer.features.arrays import Array
from ccformer.runtime.engines.fused.instruction_sets import compile_module
from ccformer.runtime.engines.fused.kernels import KERNELS
from ccformer.runtime.engines.fused.kernels.base import Kernel, Resources, Target
from ccformer.runtime.engines.fused.matrix import Matrix
from ccformer.runtime.engines.fused.memory import CANDIDATE_CHUNK, MemoryLayout
from ccformer.runtime.engines.fused.simd import (
    FLOAT,
    INDEX,
    INT32,
    POINTER,
    VECTOR_BYTES,
    Buffer,
    Function,
    Index,
    round_up,
)
from ccformer.runtime.engines.fused.vector_math import minimum
from ccformer.runtime.plan.graph import HISTORY_INPUTS, SCORING_INPUTS, Graph, Node, Plan
from ccformer.runtime.plan.operators import FoldedAttention

# Each entry point takes these, in this order. It returns 0, or 1 for an index outside the table.
_POINTERS = ("weights", "scratch", "table_values", "table_scales", "state")
_SIZES = ("table_rows", "capacity", "length")
_ENCODE_SIZES = ("first_changed", "old_rewind", "new_rewind")


class ModuleBuilder:
    """Emits the LLVM module of a graph. It depends on the weights' shapes, not their values."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.module = graph, ir.Module()
        self.kernels: dict[str, Kernel[Any]] = {}
        self.weight_offsets: dict[str, int] = {}
        self.weight_bytes = 0
        types, distinct = graph.infer_types(), dict[object, tuple[Kernel[Any], int]]()
        for node in graph.nodes:
            inputs = [types[name] for name in node.inputs]
            # Row counts are run-time arguments, so nodes that differ only in them share a kernel.
            # Only a folded attention is specialized for its key count.
            is_folded = isinstance(node.operator, FoldedAttention)
            key = node.operator, *(x if is_folded else (x.width, x.heads) for x in inputs)
            if key not in distinct:
                kernel = KERNELS[node.operator.op](node.operator, inputs, target)
                kernel.emit_function(self.module, f"{node.operator.op}_{len(distinct)}")
                shapes = node.operator.get_weight_shapes(inputs).items()
                zeros = {role: np.zeros(shape, np.float32) for role, shape in shapes}
                distinct[key] = kernel, round_up(kernel.pack_weights(zeros).size, VECTOR_BYTES)
            self.kernels[node.name], size = distinct[key]
            self.weight_offsets[node.name] = self.weight_bytes
            self.weight_bytes += size
        self.layout = MemoryLayout(graph, self.kernels)
        workspace_bytes = max(kernel.workspace_bytes for kernel in self.kernels.values())
        self.scratch_bytes = self.layout.scratch_bytes + workspace_bytes
        self._emit_encode()
        self._emit_score()

    def _emit_encode(self) -> None:
        entry = _EntryPoint(self, "encode", HISTORY_INPUTS, _ENCODE_SIZES)
        function, layout = entry.function, self.layout
        entry.check_indices()
        if layout.is_extendable:
            current, old, new = (layout.get_row_ranges(entry.arguments[x]) for x in _ENCODE_SIZES)
        for node in self.graph.history:
            name, tensor = node.name, entry.get_tensor(node.name)
            start = current.first_computed[name] if layout.is_extendable else 0
            row_bytes, rows = layout.get_row_bytes(name), Buffer(tensor.data.pointer)
            if name in layout.tail_rows:
                tail, first = entry.get_state_buffer(name), old.first_read[name]
                function.copy_bytes(rows + first * row_bytes, tail, (start - first) * row_bytes)
            entry.call_kernel(node, start)
            if name in layout.tail_rows:
                first = new.first_read[name]
                size = (tensor.row_count - first) * row_bytes
                function.copy_bytes(tail, rows + first * row_bytes, size)
        function.return_status()

    def _emit_score(self) -> None:
        entry = _EntryPoint(self, "score", (*SCORING_INPUTS, "output"), ("candidate_count",))
        function, output = entry.function, self.graph.scoring[-1].name
        entry.candidate_count = total = entry.arguments["candidate_count"]
        entry.check_indices()
        for node in self.layout.request_nodes:
            entry.call_kernel(node)
        for first in function.loop(0, total, CANDIDATE_CHUNK):
            entry.first_candidate, entry.candidate_count = (
                first,
                minimum(total - first, CANDIDATE_CHUNK),
            )
            for node in self.layout.candidate_nodes:
                entry.call_kernel(node)
            row_bytes = self.layout.get_row_bytes(output)
            destination = Buffer(entry.arguments["output"]) + first * row_bytes
            source = entry.get_tensor(output).data
            function.copy_bytes(destination, source, entry.candidate_count * row_bytes)
        function.return_status()


class _EntryPoint:
    def __init__(
        self, builder: ModuleBuilder, name: str, arrays: Sequence[str], sizes: Sequence[str]
    ) -> None:
        self._builder, self._layout = builder, builder.layout
        parameters: dict[str, Any] = {}
        for names, type_ in (
            (_POINTERS, POINTER),
            (_SIZES, INDEX),
            (arrays, POINTER),
            (sizes, INDEX),
        ):
            parameters |= dict.fromkeys(names, type_)
        self.function = Function(builder.module, name, list(parameters.values()))
        self.arguments = dict(zip(parameters, self.function.arguments, strict=True))
        self._inputs = [name for name in arrays if name in self._layout.types]
        self._state_offsets = self._layout.get_state_offsets(self.arguments["capacity"])[0]
        self.first_candidate: Index = 0
        self.candidate_count: Index = 0

    def get_state_buffer(self, name: str) -> Buffer:
        offset: Index = self._state_offsets[name]
        return Buffer(self.arguments["state"]) + offset

    def get_tensor(self, name: str) -> Matrix:
        layout, arguments, max_length = self._layout, self.arguments, self._layout.max_length
        capacity = layout.get_capacity(name, max_length)
        if name in layout.cached:
            data, capacity = (
                self.get_state_buffer(name),
                layout.get_capacity(name, arguments["capacity"]),
            )
        elif name in layout.scratch_offsets:
            data = Buffer(arguments["scratch"]) + layout.scratch_offsets[name]
        else:
            data = Buffer(arguments[name])
            if layout.types[name].rows.axis == "candidates":
                data += self.first_candidate * layout.get_row_bytes(name)
        row_count = layout.count_rows(name, arguments["length"], self.candidate_count)
        sizes = map(self.function.make_index, (row_count, capacity))
        return Matrix(data.cast(FLOAT), layout.types[name].width, *sizes)

    def check_indices(self) -> None:
        """Return 1 before any kernel runs if an index is not a row of the table."""
        for name in self._inputs:
            if self._layout.types[name].content == "indices":
                tensor = self.get_tensor(name)
                for position in self.function.loop(0, tensor.row_count * tensor.width):
                    index = tensor.data.cast(INT32)[position].convert(INDEX)
                    is_outside = (index < 0) | (index > self.arguments["table_rows"] - 1)
                    with self.function.branch_if(is_outside):
                        self.function.return_status(1)

    def call_kernel(self, node: Node, start: Index = 0) -> None:
        weights, scratch, values, scales = (Buffer(self.arguments[x]) for x in _POINTERS[:4])
        weights += self._builder.weight_offsets[node.name]
        resources = Resources(weights, scratch + self._layout.scratch_bytes, values, scales)
        tensors = [*map(self.get_tensor, (node.name, *node.inputs))]
        kernel = self._builder.kernels[node.name]
        kernel.emit_call(self.function, resources, self.function.make_index(start), tensors)


class Program:
    """Compiled code, which any number of threads can run, each with its own scratch memory."""

    def __init__(self, graph: Graph, target: Target) -> None:
        builder = ModuleBuilder(graph, target)
        self.layout, self.scratch_bytes = builder.layout, builder.scratch_bytes
        self._kernels: Mapping[str, Kernel[Any]] = builder.kernels
        self._weight_offsets, self._weight_bytes = builder.weight_offsets, builder.weight_bytes
        self._execution_engine = compile_module(builder.module)
        self.encode, self.score = (
            self._bind_entry_point(builder.module, name) for name in ("encode", "score")
        )

    def pack_weights(self, plan: Plan) -> Array:
        packed = np.zeros(max(self._weight_bytes, 1), np.uint8)
        for node in plan.graph.nodes:
            node_bytes = self._kernels[node.name].pack_weights(plan.get_node_weights(node)).ravel()
            packed[self._weight_offsets[node.name] :][: node_bytes.size] = node_bytes
        return packed

    def _bind_entry_point(self, module: Any, name: str) -> Callable[..., int]:
        """ctypes releases the GIL for the whole call."""
        parameters = module.get_global(name).function_type.args
        types = (ctypes.c_int64 if type_ == INDEX else ctypes.c_void_p for type_ in parameters)
        address = self._execution_engine.get_function_address(name)
        return ctypes.CFUNCTYPE(ctypes.c_int64, *types)(address)


@lru_cache(maxsize=8)
def compile_program(graph: Graph, target: Target) -> Program:
    """A retrained model has the same graph, so loading it compiles nothing."""
    return Program(graph, target)
