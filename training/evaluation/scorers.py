"""Probabilities for a batch of encoded requests, from PyTorch or from the fused engine."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ccformer.features.arrays import Floats, Ints
from ccformer.features.encoder import EncodedHistory
from ccformer.model.base import Events, HistoryTensors, Query
from ccformer.model.ccformer import CCFormer
from ccformer.model.lowering import LoweringError, lower_model
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.engines.base import EngineUnavailableError
from ccformer.runtime.engines.fused.engine import get_host_target
from ccformer.runtime.engines.fused.runner import PlanRunner
from ccformer.training.dataset.inputs import RequestBatch
from ccformer.training.embedding import EmbeddingLookup
from ccformer.training.evaluation.shared_prefixes import encode_suffixes, find_shared_prefixes
from ccformer.training.trainable_model import TrainableModel

Scorer = Callable[[RequestBatch], Floats]
"""Returns probabilities [B, C, T]. Thread-safe."""

_MIN_FUSED_ROWS = 500
"""For fewer, compiling the kernels takes longer than scoring in PyTorch."""


def create_fast_scorer(ranker: TrainableModel, row_count: int) -> Scorer:
    """The fused engine in int16 where it applies, which is within about 1e-3 of PyTorch."""
    if ranker.device.type == "cpu" and row_count >= _MIN_FUSED_ROWS:
        with suppress(EngineUnavailableError, LoweringError):
            return FusedScorer(ranker)
    return partial(score_requests, ranker)


class FusedScorer:
    """A request extends the history state of the one before it, if they share a prefix."""

    def __init__(self, ranker: TrainableModel) -> None:
        target, plan = get_host_target("int16"), lower_model(ranker.model)
        self._runner = PlanRunner(plan, ranker.table.to_int8_table(), target)
        self._local = threading.local()

    def __call__(self, requests: RequestBatch) -> Floats:
        if not hasattr(self._local, "runner"):
            self._local.runner = self._runner.clone()
        runner, state, scores = self._local.runner, None, []
        for index in range(len(requests.user_BF)):
            request = requests.get_request(index)
            state = runner.encode_history(request.history, state)
            scores.append(runner.score_candidates(state, request))
        return np.stack(scores)


@torch.no_grad()
def score_requests(ranker: TrainableModel, requests: RequestBatch, served: bool = True) -> Floats:
    """Return probabilities [B, C, T] in fp32, from the trained table or from its INT8 form."""
    # cuDNN's default is TF32, whose error is above the parity limit of fp32.
    torch.backends.cudnn.allow_tf32 = False
    model = ranker.model.eval()
    history_tensors: HistoryTensors
    if isinstance(model, CCFormer) and model.extendable:
        prefixes = find_shared_prefixes(requests.history, model.alignment)
        suffix_requests = requests._replace(history=prefixes.suffixes)
        suffix_events, query = _embed_requests(ranker, suffix_requests, served)
        base_events = _embed_histories(ranker, requests, prefixes.base_requests, served)
        history_tensors = encode_suffixes(model, prefixes, base_events, suffix_events)
        ages_BL, mask_BL = (
            torch.as_tensor(array, device=ranker.device)
            for array in (requests.history.ages, requests.history.mask)
        )
        query = query._replace(ages_BL=ages_BL, mask_BL=mask_BL)
    else:
        events, query = _embed_requests(ranker, requests, served)
        history_tensors = model.encode_history(events)
    probabilities: Floats = model.score_candidates(query, history_tensors).sigmoid().cpu().numpy()
    return probabilities


def _embed_histories(
    ranker: TrainableModel, requests: RequestBatch, indices: Ints, served: bool
) -> Events:
    history = EncodedHistory._make(array[indices] for array in requests.history)
    return _embed_requests(ranker, requests._replace(history=history), served)[0]


def _embed_requests(
    ranker: TrainableModel, requests: RequestBatch, served: bool
) -> tuple[Events, Query]:
    lookup, table = EmbeddingLookup.from_requests(requests), ranker.table
    rows: Tensor = table.read_rows(torch.as_tensor(lookup.rows, device=ranker.device))
    if served and table.scales is None:
        quantized = Int8Table.quantize(rows.cpu().numpy())
        dequantized = quantized.dequantize_rows(np.arange(len(rows), dtype=np.int32))
        rows = torch.as_tensor(dequantized, device=ranker.device)
    return lookup.build_model_inputs(lookup.forward.sum_vectors(rows))
