"""The whole training step as one CUDA graph per batch shape.

An eager step spends most of its time launching about a thousand small kernels. Here the embedding
lookup, both passes and the optimizers have static shapes, and stay on the device. Worker threads
encode the next batches meanwhile, with the encoder that serving uses.
"""

import math
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from torch import Tensor

from ccformer.features.group_encoder import PADDING_ROW
from ccformer.model.base import Events, Query
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.batches import Batch, EpochDataset
from ccformer.training.devices import WorkerPool
from ccformer.training.step import Gradients, Stepper
from ccformer.training.trainable_model import TrainableModel

_PREFETCH_BATCHES = 8
_CANDIDATE_MULTIPLE = 8
"""Limits the number of distinct shapes."""


@dataclass
class _GraphEntry:
    inputs: list[Tensor]
    graph: "torch.cuda.CUDAGraph | None" = None


class CudaGraphStepper(Stepper):
    """Runs a shape eagerly the first time, which warms up its kernels, and captures it the second.

    On another device every step is eager.
    """

    def __init__(self, ranker: TrainableModel, config: TrainingConfig, pool: WorkerPool) -> None:
        super().__init__(ranker, config, pool)
        self._model = self._create_replica()
        self._entries: dict[tuple[torch.Size, ...], _GraphEntry] = {}
        self._loss = torch.zeros((), device=ranker.device)
        self._dataset: EpochDataset | None = None
        self._prefetched: deque[Future[Batch]] = deque()
        is_cuda = ranker.device.type == "cuda"
        # Capture needs a side stream, and the warm-up must run on the same one.
        self._stream = torch.cuda.Stream(ranker.device) if is_cuda else None
        # No graph reads what another allocated, so all can share one memory pool.
        self._memory_pool = torch.cuda.graph_pool_handle() if is_cuda else None

    def run_step(self, dataset: EpochDataset, index: int, step: int, rate_scale: float) -> float:
        start_time = time.perf_counter()
        requests, *labels = self._get_batch(dataset, index)
        self.data_seconds = time.perf_counter() - start_time
        scalars = torch.tensor([dataset.schedule.count_targets(index), rate_scale])
        arrays = (*labels, *requests.history, *requests[1:])
        inputs = [scalars, *map(torch.from_numpy, arrays)]
        if self._stream is None:
            self._train_on_batch(*inputs)
            return float(self._loss)
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            torch.cuda.manual_seed(self._derive_seed(step, 0))
            self._run_graph(inputs)
            return float(self._loss)

    def _run_graph(self, inputs: list[Tensor]) -> None:
        shapes = tuple(tensor.shape for tensor in inputs)
        if (entry := self._entries.get(shapes)) is None:
            entry = self._entries[shapes] = _GraphEntry([tensor.cuda() for tensor in inputs])
            self._train_on_batch(*entry.inputs)
            return
        for destination, source in zip(entry.inputs, inputs, strict=True):
            destination.copy_(source, non_blocking=True)
        if entry.graph is None:
            entry.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(entry.graph, self._memory_pool, self._stream):
                self._train_on_batch(*entry.inputs)
        entry.graph.replay()

    def _get_batch(self, dataset: EpochDataset, index: int) -> Batch:
        """Within one dataset, batches are requested in consecutive order."""
        if dataset is not self._dataset:
            self._dataset, self._prefetched = dataset, deque()
        end = min(index + _PREFETCH_BATCHES, len(dataset))
        for next_index in range(index + len(self._prefetched), end):
            self._prefetched.append(
                self.pool.submit(dataset.load_batch, next_index, 0, 1, _CANDIDATE_MULTIPLE)
            )
        return self._prefetched.popleft().result()

    def _train_on_batch(self, scalars: Tensor, *inputs: Tensor) -> None:
        labels, (history_BLF, *event_inputs) = inputs[:3], inputs[3:8]
        *query_rows, counters_BCN = inputs[8:]
        row_tensors = [history_BLF, *query_rows]
        rows = torch.cat([tensor.flatten() for tensor in row_tensors]).long()
        embeddings = self.ranker.table.read_rows(rows).requires_grad_()
        items, user, candidates, context = (
            chunk.unflatten(0, tensor.shape)
            for chunk, tensor in zip(
                embeddings.split([math.prod(tensor.shape) for tensor in row_tensors]),
                row_tensors,
                strict=True,
            )
        )
        events = Events(items.sum(2), *event_inputs)
        query = Query(user, candidates, context, events.ages_BL, events.mask_BL, counters_BCN)
        loss, dense, gradients = self._backpropagate(
            self._model, (events, query), embeddings, labels
        )
        total = Gradients(loss, dense, *_sum_by_row(rows, gradients))
        loss, updates = self._prepare_updates(total, *scalars)
        for update in updates:
            update()
        self._loss.copy_(loss)


def _sum_by_row(rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """`unique` with a static shape: unused outputs are the padding row, with a zero gradient."""
    sorted_rows, order = rows.sort()
    segments = (sorted_rows.diff(prepend=sorted_rows[:1]) != 0).cumsum(0)
    distinct_rows = torch.full_like(rows, PADDING_ROW).scatter_(0, segments, sorted_rows)
    destinations = torch.empty_like(rows).scatter_(0, order, segments)
    sums = torch.zeros_like(gradients).index_add_(0, destinations, gradients)
    return distinct_rows, sums * (distinct_rows != PADDING_ROW)[:, None]
