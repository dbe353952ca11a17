"""The inputs of the history and score graphs, for export to trace on and for engines to run on.

Embeddings are passed as INT8 with their scales, column by column, so that a graph multiplies and
adds them in one pass. The input names are part of the version format.
"""

import numpy as np

from ccformer.features.arrays import Array
from ccformer.features.encoder import EncodedHistory, EncodedRequest
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.artifacts.manifest import GraphSpec

HISTORY_GRAPH = "history"
SCORE_GRAPH = "score"
STATE_PREFIX = "memory"
"""Of the history graph's outputs, which are the score graph's last inputs."""
CARRY = "carry"
RANGES_FILE = "history_ranges.npz"
"""The activation ranges of the history graph, for OpenVINO to run it in INT8."""

GraphInputs = dict[str, Array]


def build_chunk_inputs(table: Int8Table, history: EncodedHistory) -> GraphInputs:
    values, scales = table.gather_rows(history.rows.T)
    return {
        "item_values": values,
        "item_scales": scales,
        "actions": history.actions,
        "gaps": history.gaps,
        "ages": history.ages,
        "mask": history.mask,
    }


def build_history_inputs(table: Int8Table, history: EncodedHistory, spec: GraphSpec) -> GraphInputs:
    """For the graph as exported: in fp32, and from position 0."""
    carry = {CARRY: np.zeros(spec.carry_shape, np.float32)} if spec.carry_shape else {}
    return build_chunk_inputs(table, history) | carry


def build_score_inputs(table: Int8Table, request: EncodedRequest) -> GraphInputs:
    values, scales = table.gather_rows(request.candidates.T)
    inputs: GraphInputs = {
        "request": table.dequantize_rows(np.concatenate([request.user, request.context])),
        "candidate_values": values,
        "candidate_scales": scales,
        "ages": request.history.ages,
        "mask": request.history.mask,
    }
    return inputs | ({"candidate_counters": request.counters} if request.counters.size else {})


def list_state_names(count: int) -> list[str]:
    return [f"{STATE_PREFIX}_{index}" for index in range(count)]
