"""An engine over two exported graphs: one encodes a history, the other scores candidates."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ccformer.features.arrays import Array, Floats
from ccformer.features.encoder import EncodedHistory, EncodedRequest, get_padded_length
from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.buckets import (
    MAX_PASS_CANDIDATES,
    SMALL_COUNTS,
    LengthBuckets,
    pad_candidate_count,
)
from ccformer.runtime.engines.base import Engine, EngineConfig, HistoryState, count_equal_positions
from ccformer.runtime.engines.graph_inputs import (
    CARRY,
    HISTORY_GRAPH,
    SCORE_GRAPH,
    GraphInputs,
    build_chunk_inputs,
    build_score_inputs,
    list_state_names,
)


@dataclass
class GraphState(HistoryState):
    arrays: list[Array]
    device_tensors: dict[str, Any]
    """The arrays that the score graph reads, in the engine's own tensor type."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.history, *self.arrays))


class GraphEngine(Engine[GraphState]):
    compiles_shapes = False
    """Whether the first call with each input shape is slow."""

    def __init__(self, version: Version, config: EngineConfig) -> None:
        super().__init__(version, config)
        self._spec = spec = version.manifest.graphs
        self._buckets = LengthBuckets(spec.alignment, version.manifest.spec.history.length)
        # NumPy has no bf16, so a float16 array carries its bits.
        dtype = np.float32 if config.precision == "fp32" else np.float16
        self._initial_carry = np.zeros(spec.carry_shape, dtype) if spec.carry_shape else None

    @abstractmethod
    def run_graph(self, graph: str, inputs: Mapping[str, Any]) -> list[Array]:
        """The outputs are valid until the next call. Inputs that `graph` lacks are ignored."""

    @abstractmethod
    def copy_to_device(self, array: Array) -> Any:
        """Return a history graph's output in the form that is fastest to pass as an input."""

    def run_history_graph(self, inputs: Mapping[str, Any]) -> tuple[list[Array], list[Any]]:
        """Return outputs that the caller owns, as arrays and as device tensors."""
        arrays = [output.copy() for output in self.run_graph(HISTORY_GRAPH, inputs)]
        return arrays, [*map(self.copy_to_device, arrays)]

    def get_padded_length(self, event_count: int) -> int:
        return self._buckets.select_bucket(event_count + 1)

    def encode_histories(
        self, histories: Sequence[EncodedHistory], previous: Sequence[GraphState | None]
    ) -> list[GraphState]:
        return [*map(self._encode_history, histories, previous)]

    def score_candidates(
        self, states: Sequence[GraphState], requests: Sequence[EncodedRequest]
    ) -> list[Floats]:
        return [
            np.concatenate(
                [
                    self._score_chunk(state, request, start)
                    for start in range(0, len(request.candidates), MAX_PASS_CANDIDATES)
                ]
            )
            for state, request in zip(states, requests, strict=True)
        ]

    def warm_up_buckets(self, example: EncodedRequest) -> None:
        if not self.compiles_shapes:
            return
        for length in self._buckets.lengths:
            history = example.history.resize(length)._replace(mask=np.ones(length, np.float32))
            state = self._encode_history(history, None)
            for count in SMALL_COUNTS:
                self._score_chunk(state, example.select_candidates(np.zeros(count, np.intp)), 0)

    def _score_chunk(self, state: GraphState, request: EncodedRequest, start: int) -> Floats:
        count = min(len(request.candidates) - start, MAX_PASS_CANDIDATES)
        indices = start + np.minimum(np.arange(pad_candidate_count(count)), count - 1)
        padded = request.select_candidates(indices)._replace(history=state.history)
        inputs = build_score_inputs(self.version.table, padded) | state.device_tensors
        logits = self.run_graph(SCORE_GRAPH, inputs)[0][0, :count]
        # The sigmoid is computed here: bf16 would round probabilities to steps of 0.004.
        probabilities: Floats = 1 / (1 + np.exp(np.minimum(-logits, 80, dtype=np.float32)))
        return probabilities

    def _encode_history(self, history: EncodedHistory, previous: GraphState | None) -> GraphState:
        equal_count = count_equal_positions(history, previous.history) if previous else 0
        if previous and equal_count == len(history.mask) == len(previous.history.mask):
            return replace(previous, history=history)
        strides, alignment = self._spec.memory_strides, self._spec.alignment
        end = get_padded_length(int(history.mask.sum()) - 1, alignment)
        start = min(equal_count // alignment * alignment, end)
        if not strides or (start == 0 and self._buckets.is_nearly_full(end, len(history.mask))):
            inputs = self._build_inputs(history, self._initial_carry)
            arrays, tensors = self.run_history_graph(inputs)
        else:
            arrays = self._extend_history(history, previous, start, end, [*strides, alignment])
            tensors = [*map(self.copy_to_device, arrays[:-1])]
        names = list_state_names(len(strides or arrays))
        return GraphState(history, arrays, dict(zip(names, tensors, strict=False)))

    def _extend_history(
        self,
        history: EncodedHistory,
        previous: GraphState | None,
        start: int,
        end: int,
        strides: list[int],
    ) -> list[Array]:
        """Reuse the outputs for positions before `start`, and encode up to `end` in chunks."""
        alignment, length = self._spec.alignment, len(history.mask)
        # Stale outputs beyond `end` are masked, like any padding.
        in_place = previous is not None and len(previous.history.mask) == length
        arrays = previous.arrays if previous and in_place else []

        def write_outputs(outputs: list[Array], span: slice) -> None:
            if not arrays:
                for output, stride in zip(outputs, strides, strict=True):
                    arrays.append(np.empty((1, length // stride, *output.shape[2:]), output.dtype))
                    arrays[-1][:, end // stride :] = 0
            for array, output, stride in zip(arrays, outputs, strides, strict=True):
                first, last = span.start // stride, span.stop // stride
                array[:, first:last] = output[:, : last - first]

        if previous and start and not in_place:
            write_outputs(previous.arrays, slice(0, start))
        for span in self._buckets.split_span(start, end, length):
            block = span.start // alignment
            carry = arrays[-1][0, block - 1] if block else self._initial_carry
            inputs = self._build_inputs(EncodedHistory._make(x[span] for x in history), carry)
            write_outputs(self.run_graph(HISTORY_GRAPH, inputs), span)
        return arrays

    def _build_inputs(self, history: EncodedHistory, carry: Array | None) -> GraphInputs:
        inputs = build_chunk_inputs(self.version.table, history)
        return inputs if carry is None else inputs | {CARRY: self.copy_to_device(carry)}
