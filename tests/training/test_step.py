import pytest
import torch

from ccformer.common.errors import UserError
from ccformer.training import devices, trainer
from ccformer.training.cuda_graph_step import CudaGraphStepper
from ccformer.training.dataset.timeline import Period
from ccformer.training.trainer import DivergenceError, train_model
from support.logs_for_training import TINY, build_timeline, flatten_weights, make_click_rows

ALL_TIME = Period(0, 2**62)
NO_DROPOUT = TINY.apply_overrides(
    dict.fromkeys(("dropout", "item_dropout", "user_dropout", "feature_dropout"), 0)
    | {"device": "cpu"}
)


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    items = [{"item_id": f"i{n}", "tags": "|".join("abcd"[: n % 5])} for n in range(30)]
    return build_timeline(tmp_path_factory.mktemp("log"), make_click_rows(800, users=20), items)


@pytest.fixture(scope="module")
def expected_weights(timeline):
    return train_weights(timeline, NO_DROPOUT)


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(devices, "count_allowed_cores", lambda: 3)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def train_weights(timeline, config):
    return flatten_weights(train_model(timeline, ALL_TIME, config).ranker).cpu()


def test_worker_threads_train_the_same_model_as_one_thread(
    timeline, expected_weights, three_threads
):
    actual = train_weights(timeline, NO_DROPOUT)
    torch.testing.assert_close(actual, expected_weights, atol=1e-3, rtol=0)
    assert torch.get_num_threads() == 3


def test_worker_threads_are_deterministic_with_dropout(timeline, three_threads):
    config = TINY.apply_overrides({"dropout": 0.3, "table": "int8", "device": "cpu"})
    assert torch.equal(train_weights(timeline, config), train_weights(timeline, config))


def test_thread_count_is_capped_by_allowed_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    torch.set_num_threads(3)
    with devices.WorkerPool() as pool:
        assert (pool.worker_count, pool.submit(torch.get_num_threads).result()) == (1, 1)


def test_static_shape_step_trains_the_same_model(timeline, expected_weights, monkeypatch):
    monkeypatch.setattr(trainer, "ShardedStepper", CudaGraphStepper)
    actual = train_weights(timeline, NO_DROPOUT)
    torch.testing.assert_close(actual, expected_weights, atol=1e-3, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_gpu_trains_the_same_model(timeline, expected_weights, cuda_graphs):
    config = NO_DROPOUT.apply_overrides({"device": "auto", "cuda_graphs": cuda_graphs})
    actual = train_weights(timeline, config)
    torch.testing.assert_close(actual, expected_weights, atol=2e-3, rtol=0)


def test_auto_device_is_a_gpu_only_if_there_is_one():
    assert devices.resolve_device("auto") == ("cuda" if torch.cuda.is_available() else "cpu")
    with pytest.raises(UserError, match="cannot use the device 'abacus'"):
        devices.resolve_device("abacus")


def test_divergence_names_the_learning_rate(timeline):
    with pytest.raises(DivergenceError, match="lower learning_rate"):
        train_weights(timeline, TINY.apply_overrides({"learning_rate": 1e30}))
