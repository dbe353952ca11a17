import pytest

from ccformer.runtime.engines import EngineOptions
from ccformer.service.ranker import Ranker


@pytest.fixture(scope="module")
def ranker(new_home):
    with Ranker.open(new_home(with_dlrm=True), options=EngineOptions("onnxruntime")) as opened:
        yield opened
