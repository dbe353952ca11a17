"""Pads a batch to a bucketed shape and runs it, as a CUDA graph on a GPU."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ccformer.features.arrays import Array, Floats
from ccformer.features.encoder import EncodedHistory, EncodedRequest
from ccformer.runtime.artifacts.repository import Version
from ccformer.runtime.engines.base import Engine, EngineConfig, HistoryState, count_equal_positions
from ccformer.runtime.engines.batched.interpreter import PlanInterpreter
from ccformer.runtime.engines.cuda_graphs import CapturedGraph, require_device
from ccformer.runtime.engines.plan_loading import load_plan
from ccformer.runtime.plan.graph import HISTORY_INPUTS, SCORING_INPUTS

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_CANDIDATE_COUNTS = (64, 256, 2_048)
_MAX_BATCH_CANDIDATES = 16_384


@dataclass
class BatchedState(HistoryState):
    tensor: Tensor
    """All cached tensors, flattened, on the device."""
    length: int

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes + sum(array.nbytes for array in self.history)


class _Chunk(NamedTuple):
    state: BatchedState
    request: EncodedRequest
    output: Floats


class BatchedEngine(Engine[BatchedState]):
    """A changed history is encoded again from its start, which is cheap in a batch."""

    max_batch_size = _BATCH_SIZES[-1]

    def __init__(self, version: Version, config: EngineConfig) -> None:
        super().__init__(version, config)
        require_device(config.device)
        torch.set_num_threads(1)
        plan, self._dtype = (
            load_plan(version),
            getattr(torch, config.precision.replace("fp", "float")),
        )
        self._graph, self._max_length = plan.graph, plan.graph.sizes.max_length
        self._interpreter = PlanInterpreter(plan, version.table, config.device, self._dtype)
        self._cached_shapes: dict[str, torch.Size] = {}
        self._passes: dict[object, Callable[..., Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle() if config.device == "cuda" else None
        self._lock = threading.Lock()

    def clone(self) -> Self:
        """The clone shares the device's graphs, and the lock that serializes their use."""
        return copy.copy(self)

    def get_padded_length(self, event_count: int) -> int:
        return event_count + 1

    def encode_histories(
        self, histories: Sequence[EncodedHistory], previous: Sequence[BatchedState | None]
    ) -> list[BatchedState]:
        lengths = [int(np.count_nonzero(history.mask)) for history in histories]
        tensors = {
            index: state.tensor
            for index, (history, state) in enumerate(zip(histories, previous, strict=True))
            if state
            and lengths[index] == state.length <= count_equal_positions(history, state.history)
        }
        missing = [index for index in range(len(histories)) if index not in tensors]
        for start in range(0, len(missing), self.max_batch_size):
            batch = missing[start : start + self.max_batch_size]
            fields = zip(*(histories[index][:3] for index in batch), strict=True)
            inputs = [self._stack_rows(arrays, self._max_length) for arrays in fields]
            self._check_indices(inputs[0])
            with self._lock:
                encoded = self._run_pass(self._encode_batch, [lengths[n] for n in batch], inputs)
                tensors |= {index: row.clone() for index, row in zip(batch, encoded, strict=False)}
        return [BatchedState(x, tensors[n], lengths[n]) for n, x in enumerate(histories)]

    def score_candidates(
        self, states: Sequence[BatchedState], requests: Sequence[EncodedRequest]
    ) -> list[Floats]:
        task_count, max_count = len(self.version.manifest.tasks), _CANDIDATE_COUNTS[-1]
        outputs = [np.empty((len(x.candidates), task_count), np.float32) for x in requests]
        buckets = defaultdict(list)
        for state, request, output in zip(states, requests, outputs, strict=True):
            for start in range(0, len(output), max_count):
                span = slice(start, start + max_count)
                chunk = _Chunk(state, request.select_candidates(span), output[span])
                buckets[_select_bucket(_CANDIDATE_COUNTS, len(chunk.output))].append(chunk)
        for count, chunks in buckets.items():
            size = self._get_batch_limit(count)
            for start in range(0, len(chunks), size):
                self._score_chunks(chunks[start : start + size], count)
        return outputs

    def warm_up_buckets(self, example: EncodedRequest) -> None:
        for size in _BATCH_SIZES if self._pool else ():
            states = self.encode_histories([example.history] * size, [None] * size)
            for count in (x for x in _CANDIDATE_COUNTS if size <= self._get_batch_limit(x)):
                request = example.select_candidates(np.zeros(count, np.intp))
                self.score_candidates(states, [request] * size)

    def _get_batch_limit(self, candidate_count: int) -> int:
        return min(self.max_batch_size, _MAX_BATCH_CANDIDATES // candidate_count)

    def _score_chunks(self, chunks: Sequence[_Chunk], candidate_count: int) -> None:
        states, requests, outputs = zip(*chunks, strict=True)
        counters = [
            x.counters.reshape(len(x.candidates), self._graph.sizes.counter_count) for x in requests
        ]
        inputs = [
            self._stack_rows([state.history.ages for state in states], self._max_length),
            self._stack_rows([request.user[None] for request in requests], 1),
            self._stack_rows([request.context[None] for request in requests], 1),
            self._stack_rows([request.candidates for request in requests], candidate_count),
            self._stack_rows(counters, candidate_count),
        ]
        self._check_indices(*inputs[1:4])
        padding = [states[0].tensor] * (len(inputs[0]) - len(states))
        with self._lock:
            cached = torch.stack([*(state.tensor for state in states), *padding])
            lengths = [state.length for state in states]
            scores = self._run_pass(self._score_batch, lengths, inputs, cached).cpu().numpy()
        for output, padded in zip(outputs, scores, strict=False):
            output[:] = padded[: len(output)]

    def _stack_rows(self, arrays: Sequence[Array], row_count: int) -> Array:
        """Return [batch bucket, `row_count`, width], padded with zeros."""
        width = int(np.prod(arrays[0].shape[1:]))
        size = _select_bucket(_BATCH_SIZES, len(arrays))
        stacked = np.zeros((size, row_count, width), arrays[0].dtype)
        for rows, array in zip(stacked, arrays, strict=False):
            rows[: len(array)] = array.reshape(len(array), width)[:row_count]
        return stacked

    def _check_indices(self, *indices: Array) -> None:
        """On a GPU, an invalid index would break the whole process's CUDA context."""
        if max(x.view(np.uint32).max() for x in indices) >= len(self.version.table.scales):
            raise IndexError("an index is outside the embedding table")

    def _run_pass(
        self,
        function: Callable[..., Tensor],
        lengths: list[int],
        arrays: list[Array],
        *rest: Tensor,
    ) -> Tensor:
        padded_lengths = torch.tensor(lengths + [1] * (len(arrays[0]) - len(lengths)))
        inputs = [padded_lengths, *map(torch.from_numpy, arrays), *rest]
        key: Any = tuple(tensor.shape for tensor in inputs)
        with torch.no_grad():
            if self._pool and key not in self._passes:
                self._passes[key] = CapturedGraph(function, inputs, self._pool)
            return self._passes.get(key, function)(*inputs)

    def _encode_batch(self, lengths: Tensor, *inputs: Tensor) -> Tensor:
        tensors = dict(zip(HISTORY_INPUTS, inputs, strict=True))
        self._interpreter.run_nodes(self._graph.history, tensors, lengths)
        cached = {name: tensors[name].to(self._dtype) for name in self._graph.list_cached_tensors()}
        self._cached_shapes.update({name: tensor.shape[1:] for name, tensor in cached.items()})
        return torch.cat([tensor.flatten(1) for tensor in cached.values()], 1)

    def _score_batch(self, lengths: Tensor, *inputs: Tensor) -> Tensor:
        tensors, shapes = dict(zip(SCORING_INPUTS, inputs, strict=False)), self._cached_shapes
        parts = inputs[-1].split([shape.numel() for shape in shapes.values()], 1)
        tensors |= {
            name: x.unflatten(1, shapes[name]) for name, x in zip(shapes, parts, strict=True)
        }
        self._interpreter.run_nodes(self._graph.scoring, tensors, lengths)
        return tensors[self._graph.scoring[-1].name]


def _select_bucket(sizes: Sequence[int], size: int) -> int:
    return next(bucket for bucket in sizes if bucket >= size)
