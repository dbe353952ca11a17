import csv
import json
import operator
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from ccformer.common.errors import NoNewDataError, UserError
from ccformer.common.time_utils import format_time
from ccformer.data.source import LogSource
from ccformer.data.store_import import prepare_for_store
from ccformer.export.publishing.backfill import find_backfill_start
from ccformer.export.publishing.erasure import remove_users
from ccformer.export.publishing.versions import PublishedVersion
from ccformer.features.ids import hash_ids
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.runtime.engines import EngineOptions
from ccformer.service.ranker import Ranker
from ccformer.service.schemas import RankRequest
from ccformer.store import Event, open_store
from ccformer.training.checkpoint import load_checkpoint
from ccformer.training.trainable_model import TrainableModel
from support.logs_for_training import START, TINY_CHANGES, make_click_rows, to_timestamp, write_csv
from support.server import Server, invoke_cli

TINY = [f"--set={name}={value}" for name, value in TINY_CHANGES.items()]


def load_version(home, version=None):
    with open_store(home, None) as store:
        return PublishedVersion.find(VersionRepository(home), store, None, version)


def load_newest_version(home):
    return load_version(home, VersionRepository(home).list_versions("ccformer")[-1])


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def make_shop_rows(count, start=0, **sizes):
    """With requests of two rows, a context, a rating and late clicks."""
    rows = make_click_rows(count, start=start, seed=start, **sizes)
    for n, row in enumerate(rows):
        row |= {"user_id": rows[n - n % 2]["user_id"], "request_id": f"r{start + n // 2}"}
        row |= {"tab": "ab"[n // 2 % 2], "stars": 1 + n % 5}
    late = [row | {"click": 1, "timestamp": row["timestamp"] + 900} for row in rows[:-20:9]]
    return rows + late


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    rows = make_shop_rows(900, users=25) + make_shop_rows(100, start=900, users=30, items=40)
    items = [
        {
            "item_id": f"i{n}",
            "tags": "|".join("xyz"[: n % 4]),
            "price": n / 3,
            "margin": n,
            "added": f"2023-11-{1 + n % 15:02}",
        }
        for n in range(36)
    ]
    users = [{"user_id": f"u{n}", "city": "pq"[n % 2]} for n in range(28)]
    events, home = write_csv(directory / "events.csv", rows), directory / "home"
    with open_store(home, None) as store:
        store.erase_user("u3")
    output = invoke_cli(
        *("train", events, "--items", write_csv(directory / "items.csv", items), *TINY),
        *("--users", write_csv(directory / "users.csv", users), "--context", "tab"),
        *("--ignore", "margin", "--kinds", "price=number"),
        *(
            "--tasks",
            "click,liked=stars>=4",
            "--home",
            home,
            "--html",
            directory / "out/report.html",
        ),
        *("--report", directory / "out/report.json", "--predictions", directory / "out/scores.csv"),
    )
    report = json.loads((directory / "out/report.json").read_text())
    scores = read_csv(directory / "out/scores.csv")
    return SimpleNamespace(**locals())


@pytest.fixture
def home(trained, tmp_path):
    return shutil.copytree(trained.home, tmp_path / "home")


def find_logged_rows(trained, scored):
    key = (scored["user_id"], scored["item_id"])
    time = np.datetime64(scored["timestamp"][:-1], "s").astype(int)
    own = [row for row in trained.rows if (row["user_id"], row["item_id"]) == key]
    request = next(row["request_id"] for row in own if row["timestamp"] == time)
    return [row for row in own if row["request_id"] == request]


def test_replaying_the_test_rows_over_http_gives_the_predictions(trained):
    assert len(trained.scores) == trained.report["test"]["click"]["rows"] > 40
    known = set()
    with Server(trained.home, "--precision", "fp32") as server:
        for row in trained.scores:
            request = {"user_id": row["user_id"], "candidates": [row["item_id"]], "at": row["at"]}
            context = {"tab": find_logged_rows(trained, row)[0]["tab"]}
            (item,) = server.rank(**request, context=context)["items"]
            expected = {task: float(row[f"score_{task}"]) for task in ("click", "liked")}
            assert item["scores"] == pytest.approx(expected, abs=1e-4)
            known.add(item["known"])
    assert known == {True, False}


def test_the_report_describes_the_predictions(trained):
    labels = [any(row["click"] for row in find_logged_rows(trained, s)) for s in trained.scores]
    expected = roc_auc_score(labels, [float(row["score_click"]) for row in trained.scores])
    assert trained.report["test"]["click"]["auc"] == pytest.approx(expected)
    assert f"{expected:.4f}" in trained.output
    assert load_version(trained.home).manifest.report == trained.report
    html = (trained.directory / "out/report.html").read_text()
    assert html.count("<svg") == 3
    assert f"{expected:.4f}" in html
    assert not any(marker in html for marker in ("<script", "<link", "src=", 'href="http'))


def test_an_erased_user_is_not_learned(trained):
    users = load_version(trained.home).ranker.encoder.user
    assert users.is_known(users.encode(hash_ids(["u2", "u3"]), [{}, {}])).tolist() == [True, False]


def test_evaluate_reproduces_the_metrics_of_train(trained, home, tmp_path):
    invoke_cli("evaluate", trained.events, "--home", home, "--report", tmp_path / "report.json")
    actual = json.loads((tmp_path / "report.json").read_text())["test"]
    assert actual["liked"] == pytest.approx(trained.report["test"]["liked"], abs=1e-5)
    with pytest.raises(UserError, match="trained on events up to"):
        invoke_cli("evaluate", trained.events, "--home", home, "--test-from", START)


def test_continual_run_starts_at_the_parents_cutoff(trained, home, tmp_path):
    old = load_version(home).manifest
    events = write_csv(tmp_path / "new.csv", make_shop_rows(300, start=1000, users=25, items=50))
    output = invoke_cli("train", events, "--from", "ccformer", "--refit", "--home", home)
    new = load_newest_version(home).manifest
    assert f"ccformer promote ccformer {new.version}" in output
    assert load_version(home).manifest.version == old.version
    assert new.spec == old.spec
    assert new.report["split"]["train_from"] == old.report["split"]["valid_from"]
    assert new.report["comparison"]["against"] == old.version
    assert "test" not in new.report
    assert new.trained_through == to_timestamp(60 * 1299 - 900) + 1
    # The new file alone has about 12 events a user, so these histories came from the store.
    assert list(new.report["before_refit"]["details"]["click"]["by_history_length"]) == ["8-31"]
    with pytest.raises(NoNewDataError, match="no new events"):
        invoke_cli("train", "--from", f"ccformer/{new.version}", "--home", home)


@pytest.mark.parametrize(
    ("cells", "message"),
    [({"click": 1}, "all of the .* have actions"), ({"click": 0, "stars": 1}, "none of the")],
)
def test_continual_run_rejects_events_of_one_class(home, tmp_path, cells, message):
    rows = [row | cells for row in make_shop_rows(300, start=2000)]
    events, parent = write_csv(tmp_path / "new.csv", rows), load_version(home).manifest
    with open_store(home, None) as store:  # These were held out, and would count as new.
        store.delete_expired(to_timestamp(60 * 1500))
        store.add_events([Event("u1", "i1", parent.trained_through - 1)])
    with pytest.raises(UserError, match=message):
        invoke_cli("train", events, "--from", "ccformer", "--home", home)


def test_later_files_are_read_with_the_kinds_of_the_version(home, tmp_path):
    items = write_csv(tmp_path / "items.csv", [{"item_id": "i1", "price": "ask", "tags": "x"}])
    with pytest.raises(UserError, match="column price: 'ask' is not a plain number"):
        invoke_cli("evaluate", "--items", items, "--home", home)


def test_evaluate_requires_the_versions_features(trained, home):
    for path in home.glob("store.db*"):
        path.unlink()
    open_store(home, None).close()
    with pytest.raises(UserError, match=r"reads the items' .*price.*--items"):
        invoke_cli("evaluate", trained.events, "--home", home)


def test_action_model_is_evaluated_with_sampled_negatives_despite_impressions(tmp_path):
    rows = make_click_rows(600)
    actions = write_csv(tmp_path / "views.csv", [row | {"click": "x"} for row in rows])
    invoke_cli("train", actions, "--ignore", "click", "--max-steps", 1, "--home", tmp_path, *TINY)
    with open_store(tmp_path, None) as store:
        store.add_events([Event("u1", "i1", to_timestamp(60 * 590 + n)) for n in range(100)])
    assert "at about the same time" in invoke_cli("evaluate", "--home", tmp_path)


def test_new_name_beside_a_live_model_imports_only_on_request(home, tmp_path):
    def read_store():
        with open_store(home, None) as store:
            return store.list_user_events("u1"), store.get_item("i1")

    events = write_csv(tmp_path / "other.csv", make_click_rows(200, start=5000))
    items = write_csv(tmp_path / "items.csv", [{"item_id": "i1", "price": 999}])
    command = ["train", events, "--items", items, "--max-steps", 1, "--home", home, *TINY]
    before = read_store()
    assert "Imported nothing" in invoke_cli(*command, "--name", "trial")
    assert read_store() == before
    assert "Imported nothing" not in invoke_cli(*command, "--name", "second-trial", "--import")
    assert all(map(operator.ne, read_store(), before))


def test_continual_run_learns_backfilled_events(home, tmp_path):
    rows = make_shop_rows(100, start=500)
    rows = [row | {"item_id": "backfilled", "request_id": f"b{n}"} for n, row in enumerate(rows)]
    events = write_csv(tmp_path / "backfill.csv", rows)
    output = invoke_cli(
        "train", events, "--from", "ccformer", "--feedback-minutes", 0, "--home", home
    )
    assert "before the parent's cutoff" in output
    version = load_newest_version(home)
    assert version.manifest.report["split"]["train_from"] == format_time(to_timestamp(60 * 500))
    items = version.ranker.encoder.item
    assert items.is_known(items.encode(hash_ids(["backfilled"]), [{}])).all()


def test_backfill_is_detected_only_for_events_that_the_parent_lacked(trained, home, tmp_path):
    version = load_version(home)

    def find_start(events, manifest=version.manifest):
        source = version.inherit_source_options(LogSource(events=(events,)))
        with open_store(home, None) as store:
            log = prepare_for_store(source, home, store, with_history=True)
            return find_backfill_start(manifest, log, source, home, store)

    assert find_start(trained.events) is None
    assert find_start(trained.events, version.manifest.model_copy(update={"report": {}})) is None
    late_row = trained.rows[700] | {"item_id": "late", "user_id": "u1", "request_id": "late"}
    cumulative = write_csv(tmp_path / "cumulative.csv", [*trained.rows, late_row])
    assert find_start(cumulative) == to_timestamp(60 * 700)
    invoke_cli(
        "import", cumulative, "--tasks", "click,liked=stars>=4", "--context", "tab", "--home", home
    )
    assert find_start(cumulative) <= to_timestamp(60 * 700)


@pytest.mark.parametrize("command", [["export"], ["train", "--from", "ccformer", "--max-steps", 2]])
def test_user_erased_after_training_has_no_row_in_a_later_version(home, command):
    vector = read_user_vector(home, load_version(home).manifest.version, "u2")
    with open_store(home, None) as store:
        store.erase_user("u2")
    invoke_cli(*command, "--home", home)
    assert_user_is_absent(home, load_newest_version(home).manifest.version, "u2", vector)


def test_user_is_removed_from_a_copy_of_a_version(home):
    versions, version_id = VersionRepository(home), load_version(home).manifest.version
    vector = read_user_vector(home, version_id, "u2")
    request = RankRequest(user_id="u1", candidates=["i1", "i2"], at=START + 60 * 900)

    def get_scores():
        with Ranker.open(home, options=EngineOptions(precision="fp32")) as ranker:
            return ranker.rank(request).scores

    expected = get_scores()
    key = "ccformer", version_id
    erased = hash_ids(["u2", *(f"u{n}" for n in range(4, 30))])
    remove_users(versions.get_directory(*key), versions.get_checkpoint_directory(*key), erased)
    assert_user_is_absent(home, version_id, "u2", vector)
    np.testing.assert_array_equal(get_scores(), expected)


def read_user_vector(home, version_id, user_id):
    version = VersionRepository(home).open("ccformer", version_id)
    feature_ids = version.encoder.user.encode(hash_ids([user_id]), [{}])
    assert version.encoder.user.is_known(feature_ids).all()
    return np.array(version.table.values[feature_ids[0, 0]])


def assert_user_is_absent(home, version_id, user_id, int8_vector):
    versions = VersionRepository(home)
    version = versions.open("ccformer", version_id)
    path = versions.get_checkpoint_directory("ccformer", version_id) / "ranker.pt"
    ranker = TrainableModel.from_state_dict(load_checkpoint(path)["ranker"])
    for encoder, table in (
        (version.encoder, version.table),
        (ranker.encoder, ranker.table.to_int8_table()),
    ):
        feature_ids = encoder.user.encode(hash_ids([user_id, "u1"]), [{}, {}])
        assert encoder.user.is_known(feature_ids).tolist() == [False, True]
        assert not (table.values == int8_vector).all(1).any()


@pytest.mark.parametrize("command", [["evaluate"], ["export"], ["train", "--from", "ccformer"]])
def test_mistyped_home_is_an_error_and_is_not_created(tmp_path, command):
    with pytest.raises(UserError, match="no store"):
        invoke_cli(*command, "--home", tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_export_makes_an_equal_version(home):
    old = load_version(home).manifest
    invoke_cli("export", "--home", home)
    new = load_newest_version(home).manifest
    assert new.version != old.version
    assert new.checksums["table_values.npy"] == old.checksums["table_values.npy"]
    assert new.report == old.report
    assert all(result.real_row_count for result in new.parity.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--from", "other"], "no model named 'other'"),
        (["--from", "ccformer", "--set", "width=32"], "keeps the model"),
        (["--from", "ccformer", "--tasks", "click"], "predicts click,liked"),
        (["--tasks", "click,liked=stars>=2"], "have liked=stars>=4"),
        (["--name", "../up"], "not a valid name"),
        (["--refit", "--predictions", "scores.csv"], "no --predictions"),
        (["--report", "."], "cannot write"),
        (["--set", "width"], "NAME=VALUE"),
        (["--device", "abacus"], "cannot use the device"),
    ],
)
def test_invalid_arguments_are_named_and_publish_nothing(trained, home, arguments, message):
    with pytest.raises(UserError, match=message):
        invoke_cli("train", trained.events, "--home", home, *arguments)
    assert len(VersionRepository(home).list_versions("ccformer")) == 1
