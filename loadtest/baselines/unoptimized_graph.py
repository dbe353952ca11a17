"""What the baseline servers run: the unmodified model, with an fp32 table, as one ONNX graph."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import openvino as ov
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ccformer.export.reference import make_synthetic_request
from ccformer.features.encoder import EncodedRequest
from ccformer.loadtest.baselines.model import INPUTS, get_graph_inputs
from ccformer.model.base import Events, Query
from ccformer.runtime.engines.openvino.quantization import measure_ranges, quantize_model
from ccformer.training.trainable_model import TrainableModel

_HISTORY_LAYERS = re.compile("w_sv|sequence_blocks")


class UnoptimizedGraph(nn.Module):
    def __init__(self, trained: TrainableModel, is_batched: bool = False) -> None:
        super().__init__()
        self._is_batched = is_batched
        table = trained.table.to_int8_table()
        vectors = table.dequantize_rows(np.arange(len(table.scales), dtype=np.int32))
        self.table = nn.Embedding.from_pretrained(torch.from_numpy(vectors))
        self.model, self._encoder = trained.model, trained.encoder
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        batch = inputs if self._is_batched else [x[None] for x in inputs]
        rows, actions, gaps, ages, mask, user, context, candidates, counters = batch
        events = Events(self.table(rows).sum(2), actions, gaps, ages, mask)
        embeddings = self.table(user), self.table(candidates), self.table(context)[:, None]
        logits_BCT: Tensor = self.model(events, Query(*embeddings, ages, mask, counters))
        return logits_BCT if self._is_batched else logits_BCT[0]

    def write_onnx(self, path: Path) -> None:
        row_axes: dict[str, tuple[str, ...]] = dict.fromkeys(("user", "context"), ())
        row_axes |= dict.fromkeys(INPUTS[:5], ("positions",))
        row_axes |= dict.fromkeys(("candidates", "counters", "logits"), ("candidates",))
        batch_axes = ("requests",) if self._is_batched else ()
        axes = {name: dict(enumerate((*batch_axes, *own))) for name, own in row_axes.items()}
        with warnings.catch_warnings(action="ignore"):  # Every run checks this graph's scores.
            torch.onnx.export(
                self,
                self.make_example(5),
                path,
                input_names=list(INPUTS),
                output_names=["logits"],
                dynamic_axes=axes,
                dynamo=False,
            )

    @torch.no_grad()
    def count_flops(self, candidate_count: int) -> int:
        """Of the matrix products, for a full history. The counter misses fused attention."""
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self(*self.make_example(candidate_count))
        return int(counter.get_total_flops())

    def make_example(self, candidate_count: int) -> tuple[Tensor, ...]:
        sizes = self.model.config.history - 1, candidate_count, self.model.alignment
        request = make_synthetic_request(self._encoder, *sizes)
        tensors = map(torch.tensor, (*request.history, *request[1:]))
        return tuple(torch.stack([x, x]) if self._is_batched else x for x in tensors)


def write_int8_graph(graph: Path, requests: Sequence[EncodedRequest], path: Path) -> None:
    """For the tuned baseline: the history's products in INT8, as in our OpenVINO engine."""
    core = ov.Core()
    model = core.read_model(graph)
    ranges = measure_ranges(core, model, map(get_graph_inputs, requests))
    quantize_model(model, {name: x for name, x in ranges.items() if _HISTORY_LAYERS.search(name)})
    ov.save_model(model, path, compress_to_fp16=False)
