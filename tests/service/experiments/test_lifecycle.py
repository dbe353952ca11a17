import json

import pytest

from ccformer.common.errors import UserError
from ccformer.runtime.artifacts.repository import VersionRepository, read_manifest, write_manifest
from ccformer.service.experiments.config import is_sampled, read_experiment_config
from ccformer.service.releases import prune_versions
from ccformer.store import open_store
from support.server import invoke_cli, wait_until
from support.versions import copy_version

USERS = [f"u{n}" for n in range(60)]
ITEMS = [f"i{n}" for n in range(30)]


def run_experiment_command(home, *arguments):
    return invoke_cli("experiment", *arguments, "--home", home)


def list_users_served_by(server, model, field="model"):
    return {u for u in USERS if server.rank(user_id=u, candidates=["i1"])[field] == model}


def read_ranking_log(home):
    with open_store(home) as store:
        return {r.request_id: r for rankings in store.scan_rankings() for r in rankings}


def test_assignment_is_even_stable_and_independent_between_experiments():
    def sample_keys(salt, fraction):
        return {n for n in range(20_000) if is_sampled(salt, str(n), fraction)}

    tenth, half = sample_keys("a", 0.1), sample_keys("a", 0.5)
    assert tenth < half
    assert len(tenth) == pytest.approx(2000, rel=0.06)
    assert len(half & sample_keys("b", 0.5)) == pytest.approx(5000, rel=0.04)
    # A release that changed these would move users in the middle of an experiment.
    assert sorted(tenth)[:5] == [2, 5, 14, 25, 38]


def test_an_experiment_from_start_to_report(new_home, serve):
    home = new_home(with_dlrm=True)

    def list_treated_users(fraction):
        return {user for user in USERS if is_sampled("trial", user, fraction)}

    with serve(home) as server:
        run_experiment_command(home, "start", "dlrm", "--share", "20%", "--name", "trial")
        wait_until(lambda: list_users_served_by(server, "dlrm") == list_treated_users(0.2))
        run_experiment_command(home, "raise", "0.6")
        wait_until(lambda: list_users_served_by(server, "dlrm") == list_treated_users(0.6))
        assert set() < list_treated_users(0.2) < list_treated_users(0.6)

        user = min(list_treated_users(0.6))
        response = server.rank(user_id=user, candidates=ITEMS)
        named = server.rank("dlrm", user_id=user, candidates=ITEMS)
        anonymous = server.rank(candidates=ITEMS)
        assert anonymous["model"] == "ccformer"
        recommended = server.client.post("/v1/recommend", json={"user_id": user}).json()
        click = {"user_id": user, "item_id": "i1", "actions": ["click"]}
        server.post_events([click | {"request_id": response["request_id"]}])
        erased = min(set(USERS) - list_treated_users(0.6))
        server.client.delete(f"/v1/users/{erased}")
        assert server.rank(user_id=erased, candidates=ITEMS)["items"]

    log = read_ranking_log(home)
    entry, top = log[response["request_id"]], response["items"][:20]
    assert (entry.user_id, entry.experiment, entry.variant) == (user, "trial", "treatment")
    assert (entry.model, entry.version) == ("dlrm", response["version"])
    assert entry.items == [item["item_id"] for item in top]
    assert entry.scores == [item["score"] for item in top]
    entry = log[recommended["request_id"]]
    assert (entry.model, entry.variant) == ("dlrm", "treatment")
    assert entry.items == [item["item_id"] for item in recommended["items"]]
    assert log[named["request_id"]].experiment is log[anonymous["request_id"]].experiment is None
    assert erased not in {entry.user_id for entry in log.values()}

    with serve(home, "--ranking-log", 0) as restarted:
        assert list_users_served_by(restarted, "dlrm") == list_treated_users(0.6)
        assert "dlrm, 60% of users" in run_experiment_command(home, "status")
        run_experiment_command(home, "stop")
        wait_until(lambda: not list_users_served_by(restarted, "dlrm"))
    assert read_ranking_log(home).keys() == log.keys()

    report = json.loads(run_experiment_command(home, "report", "trial", "--json"))
    assert report["treatment"]["users"] == len(list_treated_users(0.6))
    assert report["control"]["users"] == len(USERS) - len(list_treated_users(0.6)) - 1
    assert report["metrics"][1]["treatment"] == pytest.approx(1 / len(list_treated_users(0.6)))
    assert "too little data" in run_experiment_command(home, "report")


def test_a_version_that_is_not_live_can_be_tested_and_is_not_pruned(new_home, serve, exported):
    home = new_home()
    with open_store(home) as store:
        store.promote_version("ccformer", copy_version(home, exported.first, "copy").name)
        store.promote_version("dlrm", exported.dlrm)
        run_experiment_command(home, "start", f"ccformer@{exported.first}", "--name", "old")
        assert prune_versions(VersionRepository(home), store, keep=0) == [
            ("ccformer", exported.second)
        ]
    with serve(home) as server:
        expected = {user for user in USERS if is_sampled("old", user, 0.5)}
        assert list_users_served_by(server, exported.first, "version") == expected


def test_a_shadow_is_measured_but_never_serves(new_home, serve):
    home = new_home(with_dlrm=True)
    with serve(home) as server:

        def run_shadow(model, path, **fields):
            def poll_summary():
                body = {"user_id": "u1", "top_k": 15, **fields}
                assert server.client.post(path, json=body).json()["model"] == "ccformer"
                shadow = server.client.get("/v1/experiment").json()["shadow"]
                return shadow["scored"] >= 3 and shadow

            run_experiment_command(home, "start", model, "--shadow", "--share", "100%")
            return wait_until(poll_summary)

        recommending = run_shadow("ccformer", "/v1/recommend")
        same, other = (run_shadow(m, "/v1/rank", candidates=ITEMS) for m in ("ccformer", "dlrm"))
        assert same["same_first"] == same["top_overlap"] == same["same_pairs"] == 1
        assert other["same_pairs"] < 0.9
        assert recommending["same_first"] == recommending["top_overlap"] == 1
        assert 0 < other["p50_ms"] <= other["p99_ms"]
        assert server.get_metric("ccformer_shadow_total", model="dlrm", result="scored") >= 3
        assert server.get_metric("ccformer_candidates_total", model="dlrm") == 0
        assert server.get_metric("ccformer_ranking_log_total", result="written") > 0
    assert "agreement" in run_experiment_command(home, "status")
    run_experiment_command(home, "stop", "--shadow")
    assert "No experiment or shadow" in run_experiment_command(home, "status")


def test_recommendations_are_outside_an_experiment_whose_variant_has_no_index(new_home, serve):
    home = new_home(with_dlrm=True)
    (directory,) = (home / "models/dlrm").iterdir()
    for path in directory.glob("retrieval_*"):
        path.unlink()
    write_manifest(directory, read_manifest(directory))
    run_experiment_command(home, "start", "dlrm")
    with serve(home) as server:
        responses = [server.client.post("/v1/recommend", json={"user_id": u}) for u in USERS[:10]]
        assert {response.json()["model"] for response in responses} == {"ccformer"}
    assert [ranking.experiment for ranking in read_ranking_log(home).values()] == [None] * 10


def test_a_promotion_cannot_change_the_tasks_of_a_variant(new_home, exported):
    home = new_home(with_dlrm=True)
    run_experiment_command(home, "start", "dlrm")
    with pytest.raises(UserError, match="is in the running test"):
        invoke_cli("promote", "ccformer", exported.second, "--home", home)
    assert "is live" in invoke_cli(
        "promote", "ccformer", exported.second, "--force", "--home", home
    )


def test_both_variants_must_rank_by_the_same_task(new_home, exported):
    home = new_home()
    with open_store(home) as store:
        store.promote_version("ccformer", exported.second)
    with pytest.raises(UserError, match="ranks by click and ccformer by like"):
        run_experiment_command(home, "start", f"ccformer@{exported.first}")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["start absent"], "The live models are: ccformer, dlrm"),
        (["start dlrm@absent"], "no version absent"),
        (["start dlrm --share 10"], "write a tenth as 10% or 0.1"),
        (["start dlrm --share nan"], "not a fraction"),
        (["start dlrm --share 100%"], "no control group"),
        (["start dlrm --goal sing"], "one of the actions"),
        (["start dlrm --name a/b"], "not a valid name"),
        (["start ccformer@{second}"], "does not predict share"),
        (["start dlrm --shadow --control ccformer"], "takes no --control"),
        (["start dlrm", "start dlrm"], "is running"),
        (["start dlrm", "raise 10%"], "can only increase"),
        (["start dlrm --name a", "stop", "start dlrm --name a"], "choose another"),
        (["start dlrm --name a", "report b"], "The experiments are: a"),
        (["start dlrm --shadow", "stop"], "stop --shadow"),
        (["stop --shadow"], "no shadow"),
        (["report"], "no experiment"),
        (["simulate"], "not a demo's home directory"),
    ],
)
def test_invalid_commands_are_rejected_and_change_nothing(new_home, exported, steps, message):
    home = new_home(with_dlrm=True)
    *earlier, last = (step.format(second=exported.second).split() for step in steps)
    for step in earlier:
        run_experiment_command(home, *step)
    with open_store(home) as store:
        config = read_experiment_config(store)
        with pytest.raises(UserError, match=message):
            run_experiment_command(home, *last)
        assert read_experiment_config(store) == config
