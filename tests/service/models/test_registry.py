import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.runtime.engines import EngineOptions
from ccformer.service.ranker import Ranker
from ccformer.service.schemas import RankRequest


@pytest.fixture
def ranker(new_home):
    with Ranker.open(new_home(with_dlrm=True), options=EngineOptions("onnxruntime")) as opened:
        yield opened


@contextmanager
def pause_loading(ranker, monkeypatch):
    """Refresh `ranker` on another thread, and pause its first load until the block ends."""
    is_loading, is_released = threading.Event(), threading.Event()
    open_version = VersionRepository.open

    def open_when_released(*arguments):
        is_loading.set()
        is_released.wait()
        return open_version(*arguments)

    monkeypatch.setattr(VersionRepository, "open", open_when_released)
    with ThreadPoolExecutor(1) as pool:
        refresh = pool.submit(ranker.refresh)
        try:
            assert is_loading.wait(60)
            yield
        finally:
            is_released.set()
        refresh.result()


def test_version_withdrawn_during_its_load_never_serves(ranker, exported, monkeypatch, caplog):
    caplog.set_level("INFO", "ccformer")
    ranker.store.promote_version("ccformer", exported.second)
    with pause_loading(ranker, monkeypatch):
        ranker.store.promote_version("ccformer", exported.first)
    assert ranker.rank(RankRequest(candidates=["i1"])).version == exported.first
    assert ("ccformer", exported.second) not in ranker.models.loaded
    assert exported.second not in caplog.text


def test_routing_change_does_not_wait_for_a_load(ranker, exported, monkeypatch):
    ranker.store.promote_version("ccformer", exported.second)
    with pause_loading(ranker, monkeypatch):
        ranker.store.promote_version("dlrm", exported.dlrm, default=True)
        ranker.poll_routing()
        assert ranker.rank(RankRequest(candidates=["i1"])).model == "dlrm"
        assert ranker.models.live["ccformer"].version == exported.first
    assert ranker.models.live["ccformer"].version == exported.second


def test_failed_version_is_reported_until_it_is_withdrawn(ranker, exported):
    ranker.store.promote_version("ccformer", "missing")
    ranker.refresh()
    assert list(ranker.models.failed_versions) == [("ccformer", "missing")]
    assert ranker.models.default.version == exported.first
    ranker.store.promote_version("ccformer", exported.first)
    ranker.poll_routing()
    assert ranker.models.failed_versions == {}


def test_unloading_is_logged(ranker, exported, caplog):
    caplog.set_level("INFO", "ccformer")
    ranker.store.retire_model("dlrm")
    ranker.poll_routing()
    assert caplog.messages[0] == f"unloaded version {exported.dlrm} of dlrm"
    assert list(ranker.models.live) == ["ccformer"]


def test_retired_executor_is_freed_by_a_refresh_and_not_by_its_last_request(ranker, exported):
    model_in_use = ranker.models.default
    executor = weakref.ref(model_in_use.executor)
    ranker.store.promote_version("ccformer", exported.second)
    ranker.refresh()
    del model_in_use
    assert executor() is not None
    ranker.refresh()
    assert executor() is None
