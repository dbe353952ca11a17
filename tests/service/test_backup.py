import stat

import pytest

from ccformer.common.errors import UserError
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.runtime.engines import EngineOptions
from ccformer.service.ranker import Ranker
from ccformer.service.schemas import RankRequest
from ccformer.store import Event, open_store
from support.server import invoke_cli
from support.stores import RedisServer


def compute_scores(home, store_url, user_ids):
    with Ranker.open(home, store_url, EngineOptions("onnxruntime", "fp32")) as ranker:
        requests = (RankRequest(user_id=user_id, candidates=["i1", "i2"]) for user_id in user_ids)
        return [ranker.rank(request).scores.tolist() for request in requests]


def test_a_backup_of_a_redis_store_is_a_private_home_without_erased_users(new_home, tmp_path):
    backup_home = tmp_path / "backup"
    with RedisServer(tmp_path / "redis", password="secret") as server:
        home = new_home(server.url)
        with open_store(home, server.url) as store:
            store.add_events([Event("u2", f"i{n}", n, ["click"]) for n in range(40)])
            store.erase_user("u1")
            (key,) = store.get_routing().live.items()
        with pytest.raises(UserError, match="in use but missing"):
            invoke_cli("backup", backup_home, "--home", tmp_path, "--store", server.url)
        assert [path.name for path in tmp_path.iterdir()] == ["redis"]
        invoke_cli("backup", backup_home, "--home", home, "--store", server.url)
        expected = compute_scores(home, server.url, ["u1", "u2"])

    assert stat.S_IMODE(backup_home.stat().st_mode) == 0o700
    assert sorted(path.name for path in backup_home.iterdir()) == ["models", "store.db"]
    assert compute_scores(backup_home, None, ["u1", "u2"]) == expected

    original, copy = (VersionRepository(path).open(*key) for path in (home, backup_home))
    (removed_key,) = set(original.encoder.vocabulary.keys) - set(copy.encoder.vocabulary.keys)
    (row,) = original.encoder.vocabulary.rows[original.encoder.vocabulary.keys == removed_key]
    assert original.table.values[row].any()
    assert not copy.table.values[row].any()
