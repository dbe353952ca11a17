"""Where a program's tensors live: in a thread's scratch memory, or in a history's state.

A state has the tensors that scoring reads, and the last rows (the tail) of each tensor that an
extension reads before its first recomputed row. The size arithmetic here runs on Python integers,
on NumPy arrays and on run-time values alike, so allocation and native code cannot disagree.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ccformer.runtime.engines.fused import vector_math
from ccformer.runtime.engines.fused.kernels.base import Kernel
from ccformer.runtime.engines.fused.kernels.key_values import KeyValueLayout
from ccformer.runtime.engines.fused.simd import LANES, VECTOR_BYTES, Value
from ccformer.runtime.plan.graph import HISTORY_INPUTS, Graph, Node
from ccformer.runtime.plan.operators import Attention, Reduce
from ccformer.runtime.plan.tensors import CANDIDATES

CANDIDATE_CHUNK = 256
"""Candidates pass through all operators in chunks, so that their tensors stay in the L2 cache."""
_MIN_REWIND = 32


class RowRanges(NamedTuple):
    """For an extension from some position, by tensor name."""

    first_computed: dict[str, Any]
    first_read: dict[str, Any]


class MemoryLayout:
    def __init__(self, graph: Graph, kernels: Mapping[str, Kernel[Any]]) -> None:
        self._graph, self._kernels, self.types = graph, kernels, graph.infer_types()
        self.max_length = graph.sizes.max_length
        self.candidate_nodes = [n for n in graph.scoring if self.types[n.name].rows == CANDIDATES]
        self.request_nodes = [n for n in graph.scoring if self.types[n.name].rows != CANDIDATES]
        self.cached = graph.list_cached_tensors()

        self.is_extendable = not any(
            isinstance(node.operator, Attention | Reduce) for node in graph.history
        )
        self.max_rewind = max(_MIN_REWIND, self.max_length // 16)
        """How many of a history's last events may change without a complete re-encoding."""
        self.tail_rows = self._measure_tails() if self.is_extendable else {}

        self.scratch_offsets: dict[str, int] = {}
        self.scratch_bytes = 0
        self._allocate_scratch([*graph.history, *self.request_nodes, *self.candidate_nodes])

    def get_row_bytes(self, name: str) -> int:
        type_ = self.types[name]
        return KeyValueLayout(type_).row_bytes if type_.content == "key_values" else 4 * type_.width

    def count_rows(self, name: str, length: Any, candidate_count: Any = CANDIDATE_CHUNK) -> Any:
        axis, size = self.types[name].rows
        if axis == "history":
            return (length + size - 1) // size
        return candidate_count if axis == "candidates" else size

    def get_capacity(self, name: str, max_length: Any) -> Any:
        return _round_to_vectors(self.count_rows(name, max_length))

    def get_state_offsets(self, capacity: Any) -> tuple[dict[str, Any], Any]:
        """Return each cached tensor's or tail's byte offset, and the size of the state."""
        offsets, size = {}, 0
        for name in (*self.cached, *self.tail_rows):
            row_count = self.get_capacity(name, capacity)
            if name in self.tail_rows:
                row_count = _minimum(row_count, self.tail_rows[name])
            offsets[name], size = size, size + row_count * self.get_row_bytes(name)
        return offsets, size

    def get_row_ranges(self, first_changed_position: Any) -> RowRanges:
        computed = dict.fromkeys(HISTORY_INPUTS, first_changed_position)
        read: dict[str, Any] = {}
        for node in self._graph.history:
            kernel = self._kernels[node.name]
            # Inputs after the first have the output's rows, even where the first is strided.
            first, *others = (computed[name] for name in node.inputs)
            stride = self.types[node.name].rows.size // self.types[node.inputs[0]].rows.size
            changed = reduce(_minimum, [row * stride for row in others], first)
            read[node.name] = computed[node.name] = start = kernel.get_first_output_row(changed)
            for index, name in enumerate(node.inputs):
                if name in read:
                    first_row = _maximum(kernel.get_first_input_row(index, start), 0)
                    read[name] = _minimum(read[name], first_row)
        return RowRanges(computed, read)

    def _measure_tails(self) -> dict[str, int]:
        positions = np.arange(self.max_length + 1)
        computed, read = self.get_row_ranges(positions)
        oldest = np.maximum(positions - self.max_rewind, 0)
        return {
            name: int(_round_to_vectors((self.count_rows(name, positions) - rows[oldest]).max()))
            for name, rows in read.items()
            if name not in self.cached and (rows < computed[name]).any()
        }

    def _allocate_scratch(self, nodes: list[Node]) -> None:
        """First fit by liveness, so that most tensors reuse memory that is still in a cache."""
        last_use = {name: index for index, node in enumerate(nodes) for name in node.inputs}
        for node in self.candidate_nodes:  # Every chunk reads the request's tensors again.
            last_use |= {n: len(nodes) for n in node.inputs if self.types[n].rows != CANDIDATES}
        live: dict[str, range] = {}
        for index, node in enumerate(nodes):
            live = {name: span for name, span in live.items() if last_use.get(name, -1) >= index}
            if node.name in self.cached:
                continue
            size = self.get_capacity(node.name, self.max_length) * self.get_row_bytes(node.name)
            size += 5 * VECTOR_BYTES  # Keeps equal rows of two tensors in different cache sets.
            offset = 0
            for span in sorted(live.values(), key=lambda span: span.start):
                if offset + size > span.start:
                    offset = span.stop
            live[node.name] = range(offset, offset + size)
            self.scratch_offsets[node.name] = offset
            self.scratch_bytes = max(self.scratch_bytes, offset + size)


def _round_to_vectors(row_count: Any) -> Any:
    return (row_count + LANES - 1) // LANES * LANES


def _minimum(first: Any, second: Any) -> Any:
    return (vector_math.minimum if isinstance(first, Value) else np.minimum)(first, second)


def _maximum(first: Any, second: Any) -> Any:
    return (vector_math.maximum if isinstance(first, Value) else np.maximum)(first, second)
