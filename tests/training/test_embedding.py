import numpy as np
import pytest
import torch

from ccformer.features.encoder import EncodedHistory
from ccformer.training.dataset.inputs import RequestBatch
from ccformer.training.embedding import EmbeddingLookup, EmbeddingTable


def test_lookup_and_its_gradient_equal_plain_indexing():
    rng = np.random.default_rng(0)
    shapes = (5, 8, 3), (5, 2), (5, 4, 3), (5, 4, 1)
    indices = [rng.integers(20, size=shape, dtype=np.int32) for shape in shapes]
    history = EncodedHistory(indices[0], *np.zeros((4, 5, 8), np.float32))
    counters = rng.random((5, 4, 6), np.float32)
    lookup = EmbeddingLookup.from_requests(RequestBatch(history, *indices[1:], counters))
    table = torch.randn(20, 4, dtype=torch.float64, requires_grad=True)
    items, *others = (table[rows] * torch.as_tensor(rows > 0)[..., None] for rows in indices)

    vectors = lookup.forward.sum_vectors(table.detach()[lookup.rows]).requires_grad_()
    events, query = lookup.build_model_inputs(vectors)
    assert np.array_equal(query.counters_BCN, counters)
    for actual, expected in zip((events[0], *query[:3]), (items.sum(2), *others), strict=True):
        torch.testing.assert_close(actual, expected)
        (actual.sin().sum() + expected.sin().sum()).backward(retain_graph=True)
    torch.testing.assert_close(lookup.backward.sum_vectors(vectors.grad), table.grad[lookup.rows])


def test_int8_rows_accumulate_updates_smaller_than_one_level():
    torch.manual_seed(0)
    table, rows = EmbeddingTable.create_empty(64, int8=True).add_rows(200), torch.arange(1, 200)
    before = table.read_rows(rows)
    table.squares[:] = 1e12  # So that each update is gradient * rate / 1e6.
    step = float(table.scales[rows].min()) / 10
    for _ in range(20):
        table.update_rows(rows, torch.ones(199, 64), step * 1e6)
    assert table.values.dtype == torch.int8
    assert float((before - table.read_rows(rows)).mean()) == pytest.approx(20 * step, rel=0.1)
