import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ccformer.cli import batch_recommendation
from ccformer.common.errors import UserError
from ccformer.common.time_utils import MINUTE
from ccformer.service.ranker import Ranker
from ccformer.service.schemas import RecommendRequest
from ccformer.store import Event, open_store
from support.server import invoke_cli


@pytest.fixture(scope="module")
def home(new_home):
    """u0..u49 have features, u40..u59 have events, and u59 is erased."""
    home = new_home()
    with open_store(home) as store:
        store.add_events([Event(f"u{n}", f"i{n}", n * MINUTE, ["click"]) for n in range(40, 60)])
        store.erase_user("u59")
    return home


def run_recommend(home, directory, *options):
    output = invoke_cli("recommend", "--home", home, "--output", directory / "a.parquet", *options)
    return output, pq.read_table(directory / "a.parquet")


def test_worker_processes_give_every_user_the_served_list(home, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_recommendation, "_USER_BATCH_SIZE", 7)
    monkeypatch.setattr(batch_recommendation, "_MIN_USERS_PER_WORKER", 1)
    output, table = run_recommend(home, tmp_path, "--top-k", 5, "--workers", 2)

    assert "Wrote 295 rows for 59 users" in output
    assert "popular items: 40." in output
    assert sorted(table["user_id"].to_pylist()) == sorted([f"u{n}" for n in range(59)] * 5)
    with Ranker.open(home) as ranker:
        expected = ranker.recommend(RecommendRequest(user_id="u45", top_k=5))
    rows = table.filter(pa.array(np.array(table["user_id"]) == "u45")).to_pydict()
    assert (rows["rank"], rows["item_id"]) == ([1, 2, 3, 4, 5], expected.item_ids)
    assert rows["score"] == pytest.approx(expected.score.tolist(), rel=1e-3)
    assert rows["score_like"] == pytest.approx(expected.scores[:, 1].tolist(), rel=1e-3)
    assert table.schema.metadata[b"version"].decode() == expected.version


def test_selected_users_keep_their_order_and_the_filter_applies(home, tmp_path):
    (tmp_path / "ids.txt").write_text("u45\nstranger\nu41\n")
    options = "--user-ids", tmp_path / "ids.txt", "--request", '{"filter": {"price": 39}}'
    _, table = run_recommend(home, tmp_path, *options)
    assert table["user_id"].to_pylist() == ["u45"] * 5 + ["stranger"] * 5 + ["u41"] * 5
    assert set(table["item_id"].to_pylist()) == {"i39", "i79", "i119", "i159", "i199"}


@pytest.mark.parametrize(
    "content",
    [
        b"007\nb,c\n\n007\n",
        b"\xef\xbb\xbfuser_id\r\n007\r\n" + b'"b,c"\r\n',
        b'country,user_id\nx,007\ny,"b,c"\nz,\n',
    ],
)
def test_user_ids_are_read_as_users_save_them(tmp_path, content):
    (tmp_path / "ids.csv").write_bytes(content)
    assert batch_recommendation.read_user_ids(tmp_path / "ids.csv") == ["007", "b,c"]


def test_user_ids_are_read_from_parquet(tmp_path):
    pq.write_table(pa.table({"user_id": [7, None, 8]}), tmp_path / "ids.parquet")
    assert batch_recommendation.read_user_ids(tmp_path / "ids.parquet") == ["7", "8"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--request", "{"], "not JSON"),
        (["--request", '{"user_id": "u1"}'], "without user_id"),
        (["--request", '{"filters": {}}'], "filters"),
        (["--request", '{"filter": {"color": "red"}}'], "color|feature"),
        (["--name", "absent"], "The live models are: ccformer"),
    ],
)
def test_a_failed_run_leaves_the_previous_output(home, tmp_path, options, message):
    (tmp_path / "a.parquet").write_text("previous")
    with pytest.raises(UserError, match=message):
        run_recommend(home, tmp_path, *options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]
