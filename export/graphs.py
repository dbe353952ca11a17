"""A model's two halves as graphs for one request, written as ONNX and as TorchScript."""

import io
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ccformer.export.rewrites import rewrite_model
from ccformer.features.encoder import EncodedRequest
from ccformer.model.base import Events, HistoryTensors, Query, RankingModel
from ccformer.model.ccformer import CCFormer
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.artifacts.manifest import GraphSpec
from ccformer.runtime.engines.graph_inputs import (
    HISTORY_GRAPH,
    SCORE_GRAPH,
    GraphInputs,
    build_history_inputs,
    build_score_inputs,
    list_state_names,
)

_OPSET = 18
_DYNAMIC_AXES = {
    "item_values": {1: "positions"},
    "item_scales": {1: "positions"},
    "actions": {0: "positions"},
    "gaps": {0: "positions"},
    "ages": {0: "positions"},
    "mask": {0: "positions"},
    "candidate_values": {1: "candidates"},
    "candidate_scales": {1: "candidates"},
    "candidate_counters": {0: "candidates"},
}


def _dequantize_columns(values_FND: Tensor, scales_FN: Tensor) -> list[Tensor]:
    columns = zip(values_FND.split(1), scales_FN[..., None].split(1), strict=True)
    return [values.type_as(scales) * scales for values, scales in columns]


def _build_events(values: Tensor, scales: Tensor, *per_position: Tensor) -> Events:
    first, *others = _dequantize_columns(values, scales)
    return Events(sum(others, first), *(x[None] for x in per_position))


class HistoryGraph(nn.Module):
    def __init__(self, model: RankingModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> HistoryTensors:
        return self.model.encode_history(_build_events(*inputs))


class ChunkGraph(nn.Module):
    """Encodes a history from any aligned position on, given the carry at that position.

    Its last output contains the carry at the end of each aligned block.
    """

    def __init__(self, model: CCFormer) -> None:
        super().__init__()
        self.model = model
        self.overlap = model.config.kernel - model.config.stride
        self.strides = [model.stride**block for block in range(model.config.blocks)]
        self.carry_shape = (len(model.compressions), self.overlap, model.config.width)

    def forward(self, *inputs: Tensor) -> HistoryTensors:
        *per_position, carry = inputs
        memory, uncompressed = self.model.encode_chunk(_build_events(*per_position), carry.split(1))
        block_sizes = (self.model.alignment // stride for stride in self.strides)
        ends = [
            s[:, offset::block_size]
            for s, block_size in zip(uncompressed, block_sizes, strict=False)
            for offset in range(block_size - self.overlap, block_size)
        ]
        return (*memory, torch.cat(ends, 2).reshape(1, -1, *self.carry_shape))


class ScoreGraph(nn.Module):
    def __init__(self, model: RankingModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, request_FD: Tensor, values: Tensor, scales: Tensor, *rest: Tensor) -> Tensor:
        ages_L, mask_L, *memory = rest
        counters = [memory.pop(0)[None]] if self.model.config.counter_count else []
        user_FD, context_FD = request_FD.split(
            [self.model.config.user_slots, self.model.config.context_slots]
        )
        columns = _dequantize_columns(values, scales)
        if isinstance(self.model, CCFormer):  # It only adds the columns up, which needs no copy.
            columns = [sum(columns[1:], columns[0])]
        candidates = torch.stack(columns, 2)
        query = Query(
            user_FD[None], candidates, context_FD[None, None], ages_L[None], mask_L[None], *counters
        )
        # Nothing may follow the last layer: an engine then writes its sums unrounded, in fp32.
        return self.model.score_candidates(query, tuple(memory))


@torch.no_grad()
def write_graphs(
    directory: Path, model: RankingModel, table: Int8Table, examples: Sequence[EncodedRequest]
) -> GraphSpec:
    """Trace on the first example. A second, of another length, shows which axes are dynamic."""
    model = rewrite_model(model)
    history: nn.Module = HistoryGraph(model)
    graphs = GraphSpec(alignment=model.alignment)
    if isinstance(model, CCFormer) and model.extendable:
        history = chunks = ChunkGraph(model)
        graphs.memory_strides = [stride for stride in chunks.strides for _ in "kv"]
        graphs.carry_shape = chunks.carry_shape

    history_inputs = [build_history_inputs(table, one.history, graphs) for one in examples]
    memory, other = (history(*map(torch.tensor, inputs.values())) for inputs in history_inputs)
    names = list_state_names(len(memory))
    axes = _DYNAMIC_AXES | {
        name: {a: f"{name}_{a}" for a in range(one.ndim) if one.shape[a] != two.shape[a]}
        for name, one, two in zip(names, memory, other, strict=True)
    }
    _write_graph(directory / HISTORY_GRAPH, history, history_inputs[0], names, axes)

    score_inputs = build_score_inputs(table, examples[0])
    state_count = len(graphs.memory_strides or names)
    score_inputs |= {name: x.numpy() for name, x in zip(names[:state_count], memory, strict=False)}
    axes["logits"] = {1: "candidates"}
    _write_graph(directory / SCORE_GRAPH, ScoreGraph(model), score_inputs, ["logits"], axes)
    return graphs


def _write_graph(
    stem: Path,
    graph: nn.Module,
    example: GraphInputs,
    outputs: list[str],
    axes: dict[str, dict[int, str]],
) -> None:
    inputs = tuple(map(torch.tensor, example.values()))
    with warnings.catch_warnings():
        # Tracing is deprecated, yet it is the only way to TorchScript, and ten times faster
        # to ONNX. The parity check measures what the tracer's other warnings are about.
        warnings.simplefilter("ignore")
        _save_torchscript(torch.jit.trace(graph.eval(), inputs, check_trace=False), stem)
        torch.onnx.export(
            graph,
            inputs,
            serialized := io.BytesIO(),  # type: ignore[arg-type]
            input_names=list(example),
            output_names=outputs,
            dynamic_axes={name: axes[name] for name in (*example, *outputs) if axes.get(name)},
            opset_version=_OPSET,
            dynamo=False,
        )
    stem.with_suffix(".onnx").write_bytes(serialized.getvalue())


def _save_torchscript(module: torch.jit.ScriptModule, stem: Path) -> None:
    """Omit the debug records, which contain this machine's source paths.

    Serializing to memory also avoids torch's file writer, which aborts on a full disk.
    """
    torch.jit.save(module, serialized := io.BytesIO())
    with (
        zipfile.ZipFile(serialized) as source,
        zipfile.ZipFile(stem.with_suffix(".pt"), "w") as destination,
    ):
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                destination.writestr(name, source.read(name))
