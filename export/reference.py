"""The reference for every engine: PyTorch's scores, on the table that is served."""

import numpy as np
import torch

from ccformer.common.time_utils import SECOND
from ccformer.features.arrays import Floats, TableRows
from ccformer.features.encoder import EncodedRequest, Encoder, get_padded_length
from ccformer.features.group_encoder import GroupEncoder
from ccformer.features.history import History
from ccformer.model.base import Events, Query, RankingModel
from ccformer.runtime.artifacts.embedding_table import Int8Table


@torch.no_grad()
def compute_torch_scores(model: RankingModel, table: Int8Table, request: EncodedRequest) -> Floats:
    def look_up_rows(rows: TableRows) -> torch.Tensor:
        return torch.from_numpy(table.dequantize_rows(rows))[None]

    rows, *per_position = request.history
    events = Events(look_up_rows(rows).sum(2), *(torch.tensor(x)[None] for x in per_position))
    user, context, candidates = map(look_up_rows, request[1:4])
    counters = torch.tensor(request.counters)[None]
    query = Query(user, candidates, context[:, None], events.ages_BL, events.mask_BL, counters)
    scores: Floats = model(events, query)[0].sigmoid().numpy()
    return scores


def make_synthetic_request(
    encoder: Encoder, events: int, candidates: int, alignment: int, seed: int = 0
) -> EncodedRequest:
    """Random table rows, actions and times: nothing in it comes from a user."""
    random, table_rows = np.random.default_rng([seed, events, candidates]), encoder.table_row_count

    def sample_rows(group: GroupEncoder, count: int) -> TableRows:
        return random.integers(table_rows, size=(count, group.column_count), dtype=np.int32)

    times = np.cumsum(random.lognormal(5, 3, events) * SECOND).astype(np.int64)
    actions = random.random((events, len(encoder.spec.history.actions))) < 0.3
    history = History(np.zeros(events, np.int64), times, actions)
    return EncodedRequest(
        encoder.encode_history(
            history, sample_rows(encoder.item, events), get_padded_length(events, alignment)
        ),
        sample_rows(encoder.user, 1)[0],
        sample_rows(encoder.context, 1)[0],
        sample_rows(encoder.item, candidates),
        random.normal(0, 0.5, (candidates, encoder.counter_count)).astype(np.float32),
    )
