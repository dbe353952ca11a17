"""From `ccformer train` or `ccformer export` to a recommendation."""

import json
import tarfile
from pathlib import Path

import pytest

from ccformer.common.errors import UserError
from ccformer.common.time_utils import get_current_time
from ccformer.service.ranker import Ranker
from ccformer.service.schemas import RecommendRequest
from ccformer.store import Event
from support.logs_for_training import TINY_CHANGES, write_csv
from support.retrieval import make_sequence_rows
from support.server import invoke_cli

FORMAT_1_ARCHIVE = Path(__file__).parents[2] / "fixtures" / "format_1_home.tar.xz"


def test_a_trained_version_reports_top_k_and_follows_a_new_event(tmp_path):
    events, home = write_csv(tmp_path / "log.csv", make_sequence_rows("actions")), tmp_path / "home"
    settings = [
        f"--set={name}={value}" for name, value in (TINY_CHANGES | {"max_steps": 2}).items()
    ]
    output = invoke_cli("train", events, "--home", home, "--report", tmp_path / "a.json", *settings)
    assert "top 20 of 300 items" in output
    assert "co-occurrence" in next((home / "reports").iterdir()).read_text()

    def evaluate_recall(top_k):
        invoke_cli("evaluate", "--home", home, "--top-k", top_k, "--report", tmp_path / "b.json")
        return read_recall(tmp_path / "b.json")

    def read_recall(path):
        return json.loads(path.read_text())["top_k"]["methods"]["/v1/recommend"]["recall"]

    assert (
        evaluate_recall(2) < evaluate_recall(20) == pytest.approx(read_recall(tmp_path / "a.json"))
    )

    with Ranker.open(home) as ranker:
        request = RecommendRequest(user_id="visitor", top_k=3)
        assert len(ranker.recommend(request).item_ids) == 3
        actions = ranker.store.list_actions()
        ranker.store.add_events([Event("visitor", "i100", get_current_time() - 1, actions)])
        assert set(ranker.recommend(request).item_ids) <= {f"i{n}" for n in range(101, 108)}


def test_export_adds_retrieval_to_a_format_1_version(tmp_path):
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    home = tmp_path / "home"
    with Ranker.open(home) as ranker:
        with pytest.raises(UserError, match="run `ccformer export`"):
            ranker.recommend(RecommendRequest(top_k=5))
        version = invoke_cli("export", "--home", home).split()[-1]
        ranker.store.promote_version("ccformer", version)
        ranker.refresh()
        result = ranker.recommend(RecommendRequest(top_k=5))
    assert (result.version, len(result.item_ids)) == (version, 5)
