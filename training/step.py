"""One optimization step: Muon and AdamW for the dense weights, row-wise Adagrad for the table."""

import copy
import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ccformer.model.base import Events, Query
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.batches import Batch, EpochDataset
from ccformer.training.devices import WorkerPool, has_fast_bf16
from ccformer.training.distributed import ProcessGroup
from ccformer.training.embedding import EmbeddingLookup
from ccformer.training.muon import create_muon_optimizers, is_hidden_matrix
from ccformer.training.trainable_model import TrainableModel

_MAX_GRADIENT_NORM = 1.0


class Gradients(NamedTuple):
    """Sums over the events of a batch or of a shard."""

    loss: Tensor
    dense: Sequence[Tensor]
    rows: Tensor
    """Distinct rows of the embedding table. Only the padding row may repeat."""
    row_gradients: Tensor


class Stepper(ABC):
    """The loss and the parameter update. A subclass loads batches and computes `Gradients`."""

    def __init__(self, ranker: TrainableModel, config: TrainingConfig, pool: WorkerPool) -> None:
        self.ranker, self.config, self.pool = ranker, config, pool
        self.parameters = list(ranker.model.parameters())
        uses_muon = config.optimizer == "muon"
        matrices = [x for x in self.parameters if uses_muon and is_hidden_matrix(x)]
        adamw_parameters = [x for x in self.parameters if not (uses_muon and is_hidden_matrix(x))]
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in adamw_parameters if weight.ndim > 1]},
            {"params": [bias for bias in adamw_parameters if bias.ndim <= 1], "weight_decay": 0},
        ]
        self.muon_optimizers = create_muon_optimizers(matrices)
        self.optimizer = torch.optim.AdamW(
            groups,
            weight_decay=config.weight_decay,
            fused=True,
            capturable=ranker.device.type == "cuda",
        )
        self.uses_bf16 = config.precision == "bf16" or (
            config.precision == "auto" and has_fast_bf16(ranker.device)
        )
        self.data_seconds = 0.0
        """How long the last step waited for its batch."""

    @abstractmethod
    def run_step(self, dataset: EpochDataset, index: int, step: int, rate_scale: float) -> float:
        """Train on batch `index`, with both learning rates multiplied by `rate_scale`.

        Returns the loss summed over tasks and averaged over events, or NaN if training diverged.
        """

    def _create_replica(self) -> nn.Module:
        """Return a model in training mode that shares its tensors with the ranker's."""
        model = self.ranker.model
        shared = {id(tensor): tensor for tensor in (*self.parameters, *model.buffers())}
        return copy.deepcopy(model, shared).train()

    def _backpropagate(
        self,
        model: nn.Module,
        inputs: tuple[Events, Query],
        embeddings: Tensor,
        labels: Sequence[Tensor],
    ) -> tuple[Tensor, Sequence[Tensor], Tensor]:
        """Return the summed loss, and its gradients for the dense weights and for `embeddings`."""
        labels_BCT, weights_BCT, corrections_BC = labels
        with torch.autocast(embeddings.device.type, torch.bfloat16, self.uses_bf16, False):
            logits_BCT = model(*inputs)
        loss = functional.binary_cross_entropy_with_logits(
            logits_BCT.float() - corrections_BC[..., None], labels_BCT, weights_BCT, reduction="sum"
        )
        *dense, embedding_gradients = torch.autograd.grad(
            loss, [*self.parameters, embeddings], materialize_grads=True
        )
        return loss.detach(), dense, embedding_gradients

    def _prepare_updates(
        self, gradients: Gradients, event_count: float | Tensor, rate_scale: float | Tensor
    ) -> tuple[Tensor, list[Callable[[], object]]]:
        """Return the mean loss, and the optimizers' steps, which may run concurrently."""
        # The fused optimizer needs each gradient in its parameter's memory layout.
        dense = [gradient.contiguous() for gradient in gradients.dense]
        for parameter, gradient in zip(
            self.parameters, torch._foreach_div(dense, event_count), strict=True
        ):
            parameter.grad = gradient
        norm = nn.utils.clip_grad_norm_(self.parameters, _MAX_GRADIENT_NORM, foreach=True)
        rate, table_rate = (
            rate_scale * x for x in (self.config.learning_rate, self.config.table_learning_rate)
        )
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        updates: list[Callable[[], object]] = [
            *(partial(muon.step, rate) for muon in self.muon_optimizers),
            # Not averaged, so that the update of a rare id does not depend on the batch size.
            partial(
                self.ranker.table.update_rows, gradients.rows, gradients.row_gradients, table_rate
            ),
            self.optimizer.step,
        ]
        return torch.where(norm.isfinite(), gradients.loss / event_count, torch.nan), updates

    def _derive_seed(self, step: int, stream: int) -> int:
        """Reseeding at each step leaves no generator state to save in a checkpoint."""
        return hash((self.config.seed, step, stream)) % 2**63


class _SeededDropout(nn.Module):
    """Dropout with a generator per replica: threads that share PyTorch's are nondeterministic."""

    rng: np.random.Generator

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        if not self.rate:
            return x
        mask = torch.from_numpy(self.rng.random(x.shape, np.float32)).ge_(self.rate)
        return x * mask.div_(1 - self.rate).to(x.dtype)


class ShardedStepper(Stepper):
    """Data parallelism over torchrun's processes and, on a CPU, over each one's worker threads."""

    def __init__(self, ranker: TrainableModel, config: TrainingConfig, pool: WorkerPool) -> None:
        super().__init__(ranker, config, pool)
        self._process_group = ProcessGroup.get_current()
        self._is_cpu = ranker.device.type == "cpu"
        replica_count = pool.worker_count if self._is_cpu else 1
        self._replicas = [self._create_replica() for _ in range(replica_count)]
        self._dropouts = [_replace_dropout(x) if self._is_cpu else [] for x in self._replicas]

    def run_step(self, dataset: EpochDataset, index: int, step: int, rate_scale: float) -> float:
        run_shard = partial(self._run_shard, dataset, index, step)
        shards = list(self.pool.map(run_shard, range(len(self._replicas))))
        event_count = dataset.schedule.count_targets(index)
        return self.apply_gradients(shards, step, event_count, rate_scale)

    def compute_gradients(self, batch: Batch, seed: int, replica: int = 0) -> Gradients:
        rng, device = np.random.default_rng(seed), self.ranker.device
        for dropout in self._dropouts[replica]:
            dropout.rng = rng
        if not self._is_cpu:
            torch.manual_seed(seed)
        lookup = EmbeddingLookup.from_requests(batch.requests)
        rows = torch.as_tensor(lookup.rows, device=device)
        embeddings = lookup.forward.sum_vectors(self.ranker.table.read_rows(rows)).requires_grad_()
        labels = [torch.as_tensor(array, device=device) for array in batch[1:]]
        loss, dense, embedding_gradients = self._backpropagate(
            self._replicas[replica], lookup.build_model_inputs(embeddings), embeddings, labels
        )
        return Gradients(loss, dense, rows, lookup.backward.sum_vectors(embedding_gradients))

    def apply_gradients(
        self, shards: Sequence[Gradients], step: int, event_count: int, rate_scale: float
    ) -> float:
        def reduce_gradients() -> tuple[Tensor, list[Callable[[], object]]]:
            loss, dense, rows, row_gradients = _sum_gradients(shards)
            loss, *dense = self._process_group.all_reduce_dense([loss, *dense])
            sparse = self._process_group.all_reduce_sparse(rows, row_gradients)
            return self._prepare_updates(Gradients(loss, dense, *sparse), event_count, rate_scale)

        # On a worker too, or the main thread's OpenMP team would spin through the next step.
        loss, updates = self.pool.submit(reduce_gradients).result()
        if self.config.table == "int8":  # Every process must round its rows identically.
            torch.manual_seed(self._derive_seed(step, 0))
        list(self.pool.map(operator.call, updates))
        return float(loss)

    def _run_shard(self, dataset: EpochDataset, index: int, step: int, replica: int) -> Gradients:
        start_time, replica_count = time.perf_counter(), len(self._replicas)
        shard = self._process_group.rank * replica_count + replica
        batch = dataset.load_batch(index, shard, self._process_group.size * replica_count)
        self.data_seconds = time.perf_counter() - start_time
        return self.compute_gradients(batch, self._derive_seed(step, 1 + shard), replica)


def _replace_dropout(model: nn.Module) -> list[_SeededDropout]:
    replacements = []
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Dropout):
            replacements.append(_SeededDropout(module.p))
            model.set_submodule(name, replacements[-1])
    return replacements


def _sum_gradients(shards: Sequence[Gradients]) -> Gradients:
    if len(shards) == 1:
        return shards[0]
    loss, dense = shards[0].loss, shards[0].dense
    for shard in shards[1:]:
        loss, dense = loss + shard.loss, torch._foreach_add(list(dense), list(shard.dense))
    rows, indices = torch.cat([shard.rows for shard in shards]).unique(return_inverse=True)
    gradients = torch.cat([shard.row_gradients for shard in shards])
    sums = gradients.new_zeros(len(rows), gradients.shape[1]).index_add_(0, indices, gradients)
    return Gradients(loss, dense, rows, sums)
