from contextlib import contextmanager

import torch

from ccformer.runtime.engines.cuda_graphs import CapturedGraph


def test_graph_uses_a_cublas_workspace_from_its_own_pool(monkeypatch):
    """Simulates PyTorch's cache: a capture allocates a workspace only if none is cached."""
    cache, capturing_pools, workspace_pools = {"workspace": "unloaded version"}, [], []

    @contextmanager
    def capture_graph(graph, pool, capture_error_mode):
        capturing_pools.append(pool)
        yield
        capturing_pools.pop()

    def multiply_matrices():
        workspace_pools.extend(cache.setdefault("workspace", pool) for pool in capturing_pools)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", cache.clear, raising=False)
    for pool in ("old version", "new version"):
        CapturedGraph(multiply_matrices, [], pool)
    assert workspace_pools == ["old version", "new version"]
    assert not cache
