import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ccformer.common.errors import UserError
from ccformer.runtime.artifacts.repository import VersionRepository, write_manifest
from ccformer.service.ranker import Ranker
from ccformer.service.schemas import RankRequest
from ccformer.store import open_store
from support.rankings import ITEM_IDS, have_equal_scores, make_events
from support.server import invoke_cli, run_ccformer, wait_until
from support.versions import copy_version


@pytest.fixture(scope="module")
def running_server(serve, new_home):
    with serve(new_home(), "--deadline-ms", 60_000) as server:
        yield server


def promote_and_wait(server, version):
    with open_store(server.home) as store:
        store.promote_version("ccformer", version)
    wait_until(lambda: server.get_live_versions()["ccformer"] == version)


def test_swaps_under_load_fail_no_request(running_server, exported):
    running_server.post_events(make_events("u1", 40))
    request = {"user_id": "u1", "candidates": ITEM_IDS}
    expected = {}
    for version in (exported.second, exported.first):
        promote_and_wait(running_server, version)
        expected[version] = running_server.rank(**request)
    assert list(expected[exported.second]["items"][0]["scores"]) == ["like", "click"]
    stopping = threading.Event()

    def rank_until_stopped():
        served_versions = set()
        while not stopping.wait(0.005):
            response = running_server.rank(**request)
            assert have_equal_scores(response, expected[response["version"]])
            served_versions.add(response["version"])
        return served_versions

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(rank_until_stopped) for _ in range(2)]
        try:
            for version in (exported.second, exported.first) * 2:
                promote_and_wait(running_server, version)
        finally:
            stopping.set()
    assert set.union(*(caller.result() for caller in callers)) == set(expected)
    assert running_server.get_metric("ccformer_model_info") == 1


CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "altered": lambda path: path.write_bytes(path.read_bytes()[:-9] + b"123456789"),
    "half-copied": lambda path: path.unlink(),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_version_fails_to_load_while_the_old_one_serves(
    running_server, exported, corruption
):
    promote_and_wait(running_server, exported.first)
    table = copy_version(running_server.home, exported.second, corruption) / "table_values.npy"
    original_bytes = table.read_bytes()
    CORRUPTIONS[corruption](table)
    failure_count = running_server.get_metric("ccformer_version_refusals_total")
    with open_store(running_server.home) as store:
        store.promote_version("ccformer", corruption)
    wait_until(lambda: running_server.get_metric("ccformer_version_refused", model="ccformer") == 1)
    assert running_server.get_metric("ccformer_version_refusals_total") > failure_count
    assert running_server.rank(candidates=ITEM_IDS)["version"] == exported.first
    wait_until(lambda: f"failed to load version {corruption}" in running_server.read_log())

    table.write_bytes(original_bytes)
    wait_until(lambda: running_server.get_metric("ccformer_version_refused", model="ccformer") == 0)
    assert running_server.rank(candidates=ITEM_IDS)["version"] == corruption


def test_promote_reaches_a_running_server(running_server, exported):
    output = invoke_cli("promote", "dlrm", "--default", "--home", running_server.home)
    assert output.startswith(f"dlrm {exported.dlrm} is live at /v1/rank, ")
    assert str(running_server.home / "store.db") in output
    wait_until(lambda: running_server.rank(candidates=ITEM_IDS)["model"] == "dlrm")
    with open_store(running_server.home) as store:
        store.promote_version("ccformer", exported.first, default=True)
    wait_until(lambda: running_server.rank(candidates=ITEM_IDS)["model"] == "ccformer")


def test_a_model_can_be_removed_once_nothing_uses_it(running_server, exported):
    def run_command(*arguments):
        return invoke_cli(*arguments, "--home", running_server.home)

    run_command("promote", "dlrm")
    wait_until(lambda: "dlrm" in running_server.get_live_versions())
    run_command("experiment", "start", "dlrm", "--shadow")
    for name, reason in (("ccformer", "/v1/rank"), ("dlrm", "shadow"), ("x", "no live")):
        with pytest.raises(UserError, match=reason):
            run_command("models", "remove", name)
    assert VersionRepository(running_server.home).list_names() == ["ccformer", "dlrm"]

    run_command("experiment", "stop", "--shadow")
    run_command("models", "remove", "dlrm")
    wait_until(lambda: list(running_server.get_live_versions()) == ["ccformer"])
    assert VersionRepository(running_server.home).list_names() == ["ccformer"]


def test_a_live_version_whose_directory_is_deleted_is_listed(new_home, exported):
    home = new_home(with_dlrm=True)
    shutil.rmtree(home / "models/dlrm")
    last_line = invoke_cli("models", "--home", home).splitlines()[-1]
    assert last_line.split() == ["dlrm", exported.dlrm, "live,", "unreadable"]


def test_a_backup_of_a_running_server_gives_the_same_scores(running_server, exported, tmp_path):
    promote_and_wait(running_server, exported.first)
    running_server.post_events(make_events("u2", 40))
    request = {"user_id": "u2", "candidates": ITEM_IDS}
    invoke_cli("backup", tmp_path / "copy", "--home", running_server.home)
    with Ranker.open(tmp_path / "copy") as ranker:
        restored = json.loads(ranker.rank(RankRequest(**request)).to_json())
    assert restored["history_length"] == 40
    assert have_equal_scores(restored, running_server.rank(**request))

    for directory, home, reason in (
        ("copy", running_server.home, "exists"),
        ("new", tmp_path, "no store"),
    ):
        with pytest.raises(UserError, match=reason):
            invoke_cli("backup", tmp_path / directory, "--home", home)
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


def test_promote_rejects_a_corrupt_or_clearly_worse_version(new_home, exported):
    home = new_home()
    CORRUPTIONS["altered"](copy_version(home, exported.first, "corrupt") / "table_values.npy")
    comparison = {
        "against": exported.first,
        "clearly_worse": ["click"],
        "tasks": {"click": {"old_auc": 0.8, "new_auc": 0.7}},
    }
    manifest = VersionRepository(home).read_manifest("ccformer", exported.first)
    worse = manifest.model_copy(update={"report": {"comparison": comparison}})
    write_manifest(copy_version(home, exported.first, "worse"), worse)

    with open_store(home) as store:
        for version, reason in (("corrupt", "checksum"), ("worse", "0.8000 -> 0.7000")):
            with pytest.raises(UserError, match=reason):
                invoke_cli("promote", "ccformer", version, "--home", home)
        assert store.get_routing().live["ccformer"] == exported.first
        invoke_cli("promote", "ccformer", "--force", "--home", home)
        assert store.get_routing().live["ccformer"] == "worse"


def test_prune_deletes_the_partial_output_of_a_killed_export(new_home):
    home = new_home(with_dlrm=True)
    directory = home / "models" / "ccformer"
    before = set(directory.iterdir())
    for name in ("killed.1a2b.partial", "killed.checkpoint", "gone.removed"):
        (directory / name).mkdir()
        os.utime(directory / name, (0, 0))
    in_progress = {directory / "new.3c4d.partial", directory / "new.checkpoint"}
    for path in in_progress:
        path.mkdir()
    invoke_cli("models", "--home", home, "prune", "--keep", 9)
    assert set(directory.iterdir()) == before | in_progress


@pytest.mark.parametrize("command", ["models", "models prune", "models remove a", "promote a"])
def test_a_mistyped_home_is_an_error_and_creates_nothing(tmp_path, command):
    for home, reason in ((tmp_path / "typo", "no home directory"), (tmp_path, "no store")):
        with pytest.raises(UserError, match=reason):
            invoke_cli(*command.split(), "--home", home)
    assert list(tmp_path.iterdir()) == []


def test_prune_keeps_the_newest_and_the_live(new_home, exported):
    home = new_home(with_dlrm=True)
    copy_version(home, exported.first, "newest")
    output = invoke_cli("models", "--home", home, "prune", "--keep", 1)
    assert output == f"Removed ccformer {exported.second}\n"
    rows = [line.split()[:4] for line in invoke_cli("models", "--home", home).splitlines()[1:]]
    assert rows == [
        ["ccformer", exported.first, "live,", "default"],
        ["ccformer", "newest", "1970-01-01T00:00"],
        ["dlrm", exported.dlrm, "live", "1970-01-01T00:00"],
    ]


def test_a_server_does_not_start_on_a_corrupt_default(new_home, exported):
    home = new_home()
    CORRUPTIONS["truncated"](home / "models/ccformer" / exported.first / "table_scales.npy")
    result = run_ccformer("serve", "--home", home, "--port", 0)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "table_scales.npy" in result.stderr


def test_a_server_starts_without_another_model_that_is_corrupt(new_home, serve, exported):
    home = new_home(with_dlrm=True)
    CORRUPTIONS["truncated"](home / "models/dlrm" / exported.dlrm / "table_scales.npy")
    with serve(home) as server:
        assert server.get_live_versions() == {"ccformer": exported.first}
        assert server.get_metric("ccformer_version_refused", model="dlrm") == 1
        invoke_cli("models", "remove", "dlrm", "--home", home)
        wait_until(lambda: server.get_metric("ccformer_version_refused") == 0)
