"""The process group under torchrun. Each process has a replica of the model and the table."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Self, TypeVar, cast

import torch
from torch import Tensor, distributed

_TIMEOUT = timedelta(hours=2)  # The other ranks wait while rank 0 prepares a large log.

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @classmethod
    def get_current(cls) -> Self:
        if not distributed.is_initialized():
            return cls()
        return cls(distributed.get_rank(), distributed.get_world_size())

    def run_on_rank_zero(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and broadcast its result."""
        result = [function() if self.rank == 0 else None]
        if self.size > 1:
            distributed.broadcast_object_list(result)
        return cast(T, result[0])

    def all_reduce_dense(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.size == 1:
            return tensors
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat)
        sums = flat.split([tensor.numel() for tensor in tensors])
        return [total.view_as(tensor) for tensor, total in zip(tensors, sums, strict=True)]

    def all_reduce_sparse(self, rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """Return the union of all ranks' `rows`, and the sum of each row's gradients."""
        if self.size == 1:
            return rows, gradients
        counts = rows.new_zeros(self.size)
        counts[self.rank] = len(rows)
        distributed.all_reduce(counts)
        all_rows = rows.new_zeros(int(counts.sum()))
        all_rows.split(counts.tolist())[self.rank].copy_(rows)
        distributed.all_reduce(all_rows)
        distinct_rows = all_rows.unique()
        sums = gradients.new_zeros(len(distinct_rows), gradients.shape[1])
        sums[torch.searchsorted(distinct_rows, rows)] = gradients
        distributed.all_reduce(sums)
        return distinct_rows, sums


@contextmanager
def join_process_group(device: str) -> Iterator[ProcessGroup]:
    """Join torchrun's group, or yield a group of one outside torchrun."""
    if not distributed.is_torchelastic_launched():
        yield ProcessGroup()
        return
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo", timeout=_TIMEOUT)
    try:
        yield ProcessGroup.get_current()
    finally:
        distributed.destroy_process_group()
