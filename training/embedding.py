"""The embedding table in training (fp32 or INT8 rows, row-wise Adagrad), and a batch's lookups.

A step reads and writes only the rows of its batch, so its cost does not depend on the table size.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ccformer.features.arrays import Array, Floats, Ints, mark_run_starts
from ccformer.features.group_encoder import PADDING_ROW
from ccformer.model.base import Events, Query
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.training.dataset.inputs import RequestBatch

_INITIAL_STD = 0.02
_INITIAL_SQUARES = 0.1
"""Keeps a rare id's first updates proportional to its gradient, which limits memorization."""
ROW_BATCH_SIZE = 65_536


@dataclass
class EmbeddingTable:
    values: Tensor
    scales: Tensor | None
    """One per row, if `values` is INT8."""
    squares: Tensor
    """Adagrad's state: per row, the sum of its gradients' mean squares."""

    @classmethod
    def create_empty(cls, width: int, int8: bool) -> Self:
        """Return a table with only the padding row."""
        values = torch.zeros(PADDING_ROW + 1, width, dtype=torch.int8 if int8 else torch.float32)
        return cls(values, torch.zeros(len(values)) if int8 else None, torch.ones(len(values)))

    def add_rows(self, row_count: int) -> Self:
        """Return a copy that is extended to `row_count` rows with small random vectors."""
        old_count, width = self.values.shape
        values = self.values.new_empty(row_count, width)
        values[:old_count] = self.values
        added = self.squares.new_full((row_count - old_count,), _INITIAL_SQUARES)
        scales = None if self.scales is None else torch.cat([self.scales, added])
        table = type(self)(values, scales, torch.cat([self.squares, added]))
        for rows in torch.arange(old_count, row_count, device=values.device).split(ROW_BATCH_SIZE):
            vectors = torch.randn(len(rows), width, device=values.device)
            table.write_rows(rows, _INITIAL_STD * vectors)
        return table

    def to(self, device: torch.device) -> Self:
        scales = None if self.scales is None else self.scales.to(device)
        return type(self)(self.values.to(device), scales, self.squares.to(device))

    def read_rows(self, rows: Tensor) -> Tensor:
        values = self.values.index_select(0, rows)
        return values if self.scales is None else values * self.scales[rows, None]

    def write_rows(self, rows: Tensor, vectors: Tensor) -> None:
        if self.scales is not None:
            self.scales[rows] = scales = vectors.abs().amax(1).clamp(min=1e-30) / 127
            # Stochastic rounding preserves, on average, updates smaller than one level.
            levels = vectors / scales[:, None] + torch.rand_like(vectors)
            vectors = levels.floor_().clamp_(-127, 127).to(torch.int8)
        self.values.index_copy_(0, rows, vectors)

    def update_rows(self, rows: Tensor, gradients: Tensor, rate: float | Tensor) -> None:
        """Apply one Adagrad step. `rows` must be distinct."""
        self.squares[rows] = squares = self.squares[rows] + gradients.square().mean(1)
        steps = gradients * (-rate * squares.rsqrt())[:, None]
        self.write_rows(rows, steps.add_(self.read_rows(rows)))

    def to_int8_table(self) -> Int8Table:
        if self.scales is None:
            return Int8Table.quantize(self.values.cpu().numpy())
        return Int8Table(self.values.cpu().numpy(), self.scales.cpu().numpy())


class EmbeddingBags(NamedTuple):
    members: Array
    starts: Array

    def sum_vectors(self, vectors: Tensor) -> Tensor:
        members, starts = (torch.as_tensor(array, device=vectors.device) for array in self)
        return functional.embedding_bag(members, vectors, starts, mode="sum")


class EmbeddingLookup(NamedTuple):
    """A batch's embedding lookup, and its transpose, which sums gradients by table row.

    Each vector that a model reads is a bag of rows: all columns of a history item, or one column of
    a user, candidate or context. Each direction is then one `embedding_bag` call.
    """

    rows: Ints
    """The distinct table rows that the batch reads, sorted, without the padding row."""
    forward: EmbeddingBags
    backward: EmbeddingBags
    shapes: list[tuple[int, ...]]
    events: tuple[Floats, ...]
    """The other fields of the histories: actions, gaps, ages and mask."""
    counters_BCN: Floats

    @classmethod
    def from_requests(cls, requests: RequestBatch) -> Self:
        columns = requests.user_BF, requests.candidates_BCF, requests.context_BCF
        bags = [requests.history.rows, *(np.expand_dims(rows, -1) for rows in columns)]
        sizes = np.concatenate([np.count_nonzero(rows, axis=-1).ravel() for rows in bags])
        entries = np.concatenate([rows[rows != PADDING_ROW] for rows in bags]).astype(np.int64)
        # One sort of packed pairs is several times faster than a stable argsort.
        packed = np.sort(entries << 32 | np.arange(len(entries)))
        sorted_rows, order = packed >> 32, packed & 0xFFFFFFFF
        is_first = mark_run_starts(sorted_rows)
        inverse = np.empty(len(entries), np.int32)
        inverse[order] = np.cumsum(is_first, dtype=np.int32) - 1
        bag_indices = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        return cls(
            sorted_rows[is_first],
            EmbeddingBags(inverse, (np.cumsum(sizes) - sizes).astype(np.int32)),
            EmbeddingBags(bag_indices[order], np.flatnonzero(is_first).astype(np.int32)),
            [rows.shape[:-1] for rows in bags],
            requests.history[1:],
            requests.counters_BCN,
        )

    def build_model_inputs(self, vectors: Tensor) -> tuple[Events, Query]:
        """Split `vectors`, the sums of the forward bags, into the model's inputs."""
        chunks = vectors.split([int(np.prod(shape)) for shape in self.shapes])
        items, user, candidates, context = (
            chunk.unflatten(0, shape) for chunk, shape in zip(chunks, self.shapes, strict=True)
        )
        counters, *event_fields = (
            torch.as_tensor(array, device=vectors.device)
            for array in (self.counters_BCN, *self.events)
        )
        events = Events(items, *event_fields)
        return events, Query(user, candidates, context, events.ages_BL, events.mask_BL, counters)
