"""Runs a compiled plan, and checks every array before native code sees it."""

import copy
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from ccformer.common.shared_arrays import share_array
from ccformer.features.arrays import Array, Floats
from ccformer.features.encoder import EncodedHistory, EncodedRequest
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.engines.base import HistoryState, count_equal_positions
from ccformer.runtime.engines.fused.kernels.base import Target
from ccformer.runtime.engines.fused.program import compile_program
from ccformer.runtime.engines.fused.simd import VECTOR_BYTES, round_up
from ccformer.runtime.plan.graph import Plan

_CAPACITY_STEPS = 16
_MIN_CAPACITY_STEP = 32
_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)


@dataclass
class FusedState(HistoryState):
    program: object
    """The memory's layout is this program's."""
    memory: Array
    address: int
    capacity: int
    length: int = 0
    rewind_position: int = 0
    """The earliest position from which the state can be extended."""

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes + sum(array.nbytes for array in self.history)


class PlanRunner:
    """Serves one caller at a time."""

    def __init__(self, plan: Plan, table: Int8Table, target: Target) -> None:
        """Raise PlanError if `plan` is invalid, or does not match its weights or `table`."""
        plan.validate(table)
        self._sizes = plan.graph.sizes
        values, scales = table
        self._program = program = compile_program(plan.graph, target)
        self._task_count = program.layout.types[plan.graph.scoring[-1].name].width
        self._get_state_bytes = cache(lambda size: int(program.layout.get_state_offsets(size)[1]))
        self._weights = share_array(program.pack_weights(plan))
        self._table = Int8Table(np.ascontiguousarray(values), np.ascontiguousarray(scales))
        self._allocate_scratch()

    def clone(self) -> Self:
        """Return a runner that shares the code and weights."""
        runner = copy.copy(self)
        runner._allocate_scratch()
        return runner

    def encode_history(self, history: EncodedHistory, previous: FusedState | None) -> FusedState:
        sizes, layout, length = (
            self._sizes,
            self._program.layout,
            int(np.count_nonzero(history.mask)),
        )
        if not 1 <= length <= sizes.max_length:
            raise ValueError(f"history length {length} is outside 1..{sizes.max_length}")
        padded_length = len(history.mask)
        arrays = (
            _check_array(history.rows, _INT32, (padded_length, sizes.item_columns)),
            _check_array(history.actions, _FLOAT32, (padded_length, sizes.action_count)),
            _check_array(history.gaps, _FLOAT32, (padded_length,)),
        )
        state, first_changed, old_rewind = previous, 0, 0
        if state is None or state.program is not self._program or length > state.capacity:
            state = self._allocate_state(history, length)
        else:
            equal_count = min(count_equal_positions(history, state.history), length, state.length)
            if equal_count == length == state.length:
                state.history = history
                return state
            if layout.is_extendable and equal_count >= state.rewind_position:
                first_changed, old_rewind = equal_count, state.rewind_position
        new_rewind = max(old_rewind, length - layout.max_rewind)
        addresses = [array.ctypes.data for array in arrays]
        common = *self._addresses, state.address, len(self._table.scales), state.capacity, length
        if self._program.encode(*common, *addresses, first_changed, old_rewind, new_rewind):
            raise IndexError("a history item's index is outside the embedding table")
        state.history, state.length, state.rewind_position = history, length, new_rewind
        return state

    def score_candidates(self, state: FusedState, request: EncodedRequest) -> Floats:
        sizes, count = self._sizes, len(request.candidates)
        if state.program is not self._program:
            raise ValueError("the history state belongs to another model")
        counters = request.counters if sizes.counter_count else np.empty((count, 0), _FLOAT32)
        arrays = (
            _check_array(state.history.ages[: state.length], _FLOAT32, (state.length,)),
            _check_array(request.user, _INT32, (sizes.user_columns,)),
            _check_array(request.context, _INT32, (sizes.context_columns,)),
            _check_array(request.candidates, _INT32, (count, sizes.item_columns)),
            _check_array(counters, _FLOAT32, (count, sizes.counter_count)),
            probabilities := np.empty((count, self._task_count), _FLOAT32),
        )
        addresses = [array.ctypes.data for array in arrays]
        common = state.address, len(self._table.scales), state.capacity, state.length
        if self._program.score(*self._addresses, *common, *addresses, count):
            raise IndexError("a user, context or candidate index is outside the embedding table")
        return probabilities

    def _allocate_scratch(self) -> None:
        self._scratch = np.zeros(self._program.scratch_bytes + VECTOR_BYTES, np.uint8)
        self._addresses = (
            self._weights.ctypes.data,
            round_up(self._scratch.ctypes.data, VECTOR_BYTES),
            self._table.values.ctypes.data,
            self._table.scales.ctypes.data,
        )

    def _allocate_state(self, history: EncodedHistory, length: int) -> FusedState:
        """The capacity is the next multiple of `step` above `length`, so the state can grow."""
        max_length = self._sizes.max_length
        step = max(_MIN_CAPACITY_STEP, max_length // _CAPACITY_STEPS)
        capacity = min(round_up(length + 1, step), max_length)
        memory = np.empty(self._get_state_bytes(capacity) + VECTOR_BYTES, np.uint8)
        address = round_up(memory.ctypes.data, VECTOR_BYTES)
        return FusedState(history, self._program, memory, address, capacity)


def _check_array(array: Array, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Array:
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(f"an input is {array.dtype} {array.shape}, expected {dtype} {shape}")
    return np.ascontiguousarray(array)
