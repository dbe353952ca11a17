"""The console in a real browser. These tests share one browser and its servers."""

import re
import shlex
import shutil
import tarfile
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from ccformer.common.time_utils import get_current_time
from ccformer.runtime.artifacts.repository import VersionRepository
from ccformer.service.console.versions import format_cli_options
from ccformer.service.experiments.lifecycle import (
    start_experiment,
    start_shadow,
    stop_experiment,
    stop_shadow,
)
from ccformer.store import Event, Ranking, open_store
from support.console import (
    API_KEY,
    HOSTILE_USER_ID,
    MARKUP,
    PHONE_VIEWPORT,
    open_console,
    sign_in,
)
from support.server import invoke_cli, wait_until
from support.versions import copy_version

CANDIDATES = [f"i{n}" for n in range(10, 70)]


def build_fragment(user_id, candidates=CANDIDATES):
    query = {"mode": "candidates", "user": user_id, "candidates": "\n".join(candidates)}
    return f"#rank?{urlencode(query)}"


def list_item_ids(page, side="left"):
    return page.locator(f"#{side} .item").evaluate_all("rows => rows.map((row) => row.value)")


def wait_for_result(page):
    expect(page.get_by_role("status")).to_contain_text("Select an item")


def submit_form(page):
    page.get_by_role("button", name="Rank", exact=True).click()
    wait_for_result(page)


def list_events(site, user_id):
    return [(e.item_id, list(e.actions)) for e in site.store.list_user_events(user_id, None, 99)[0]]


def test_data_requires_the_api_key(site):
    client = site.server.client
    for name in ("server", "suggestions", "history?user_id=u1", "versions", "metrics"):
        assert client.get(f"/v1/console/{name}", headers={"authorization": ""}).status_code == 401
    assert "default-src 'none'" in client.get("/").headers["content-security-policy"]
    assert client.get("/console/..%2Froutes.py").status_code == 404
    with site.open(api_key="wrong") as page:
        expect(page.get_by_role("alert")).to_contain_text("not this server")
        sign_in(page, API_KEY)
        expect(page.locator("#left .item")).to_have_count(20)
        expect(page.locator("#user")).to_have_value(HOSTILE_USER_ID)
        expect(page.locator("#history .item")).to_have_count(2)
        expect(page.locator("#history .item").first).to_contain_text(f"{MARKUP} 1")
        page.get_by_label("Show impressions").check()
        expect(page.locator("#history .item")).to_have_count(5)
        page.get_by_role("button", name="Forget API key").click()
        expect(page.get_by_label("API key")).to_be_visible()


def test_selection_inspects_and_double_click_sends_one_event(site):
    with site.open(build_fragment("u3")) as page:
        wait_for_result(page)
        initial_order = list_item_ids(page)
        page.locator("#left .item").nth(3).click()
        inspector = page.locator(".inspector")
        expect(inspector).to_contain_text("category = c")
        [item] = site.server.rank("ccformer", user_id="u3", candidates=initial_order[3:4])["items"]
        for task, score in item["scores"].items():
            expect(inspector).to_contain_text(f"{task}{score:.3f}")
        assert list_events(site, "u3") == []

        # Scores depend on the new event's age, so compare with the responses that the page got.
        page.evaluate("""() => {
            const originalFetch = fetch;
            window.rankings = {};
            window.fetch = async (path, options) => {
                const response = await originalFetch(path, options);
                if (options.body?.includes("top_k")) rankings[path] = await response.clone().json();
                return response;
            };
        }""")
        page.get_by_role("button", name="Send like").dblclick()
        expect(page.locator("#left .movement").first).to_be_visible()
        expect(page.get_by_role("button", name="like sent")).to_be_disabled()
        expect(inspector.locator(".measure", has_text=MARKUP)).to_contain_text("like")
        assert list_events(site, "u3") == [(initial_order[3], ["like"])]
        orders = [list_item_ids(page, side) for side in ("left", "right")]
        assert orders[0] != initial_order
        for order, model in zip(orders, ("ccformer", "dlrm"), strict=True):
            response = page.evaluate("rankings")[f"v1/models/{model}/rank"]
            assert (response["history_length"], sorted(order)) == (1, CANDIDATES)
            assert order == [item["item_id"] for item in response["items"]]


def test_stale_list_names_its_user_and_takes_no_feedback(site):
    def assert_stale():
        expect(page.get_by_role("status")).to_contain_text("These results are for u5")
        expect(page.locator("#left h2")).to_have_text("for u5")
        expect(feedback_button).to_be_disabled()
        feedback_button.click(force=True)

    with site.open(build_fragment("u5")) as page:
        page.locator("#left .item").first.click()
        feedback_button = page.get_by_role("button", name="Send click")
        expect(feedback_button).to_be_enabled()
        page.locator("#user").fill("u6")
        assert_stale()

        page.locator("#user").fill("x" * 600)
        page.locator("#user").press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("user_id")
        assert_stale()

        page.evaluate("""() => {
            const originalFetch = fetch;
            const released = new Promise((resolve) => (window.releaseRankings = resolve));
            window.fetch = async (path, options) => {
                if (path.endsWith("/rank")) await released;
                return originalFetch(path, options);
            };
        }""")
        page.locator("#user").fill("u6")
        page.locator("#user").press("Enter")
        expect(page.get_by_role("status")).to_contain_text("Loading")
        assert_stale()

        page.evaluate("releaseRankings()")
        expect(page.locator("#left h2")).to_have_text("for u6")
        expect(page.locator(".movement")).to_have_count(0)
        assert list_events(site, "u5") == list_events(site, "u6") == []


def test_pasted_ids_are_split_and_trimmed_and_truncation_is_stated(site):
    with site.open(build_fragment(" u7 ", [f"i{n}" for n in range(300)])) as page:
        expect(page.locator("#left .caption")).to_contain_text("top 100 of 300 candidates")
        assert page.locator("#left h2").text_content() == "for u7"
        for text, expected in (
            ('i1 \n i2\n\ni3, i4,i5\ti6\ni1\n"a, b "', [*(f"i{n}" for n in range(1, 7)), "a, b "]),
            ('["i8", "i9", "i1 i2"]', ["i8", "i9", "i1 i2"]),
        ):
            page.get_by_label("Item IDs").fill(text)
            submit_form(page)
            assert sorted(list_item_ids(page)) == sorted(expected)
            expect(page.locator("#left .badge")).to_have_text("unknown ID")


def test_feed_options_reach_the_server_and_survive_a_reload(site):
    def assert_list_matches(**fields):
        wait_for_result(page)
        body = {"user_id": "u8", **fields}
        response = site.server.client.post("/v1/models/ccformer/recommend", json=body).json()
        assert list_item_ids(page) == [item["item_id"] for item in response["items"]] != []

    with site.open("#rank?user=u8") as page:
        assert_list_matches()
        for feature, operator, value in (("price", "lte", "20"), ("category", "in", "c1, c2")):
            page.get_by_role("button", name="Add filter").click()
            page.get_by_label("Filter feature").last.fill(feature)
            page.get_by_label("Filter operator").last.select_option(operator)
            page.get_by_label("Filter value").last.fill(value)
        page.get_by_role("button", name="Add cap").click()
        page.get_by_label("Cap feature").fill("category")
        page.get_by_label("share", exact=True).fill("2.5")
        submit_form(page)
        fields = {
            "filter": {"price": {"lte": 20}, "category": {"in": ["c1", "c2"]}},
            "max_per": {"category": 3},
            "weights": {"share": 2.5},
        }
        assert_list_matches(**fields)
        expect(page.locator("#left .caption")).to_contain_text("6 items, by 2.5 \u00d7 share")

        item_id = list_item_ids(page)[0]
        page.locator("#left .item").first.click()
        expect(page.locator(".inspector")).to_contain_text("Retrieved by")
        page.get_by_role("button", name="Related items").click()
        expect(page.locator("#left .caption")).to_contain_text(f"related to {item_id}")
        page.reload()
        assert_list_matches(related_to=[item_id], **fields)
        page.go_back()
        expect(page.locator("#left .caption")).to_contain_text("6 items, by")
        assert_list_matches(**fields)


def test_keyboard_focus_survives_feedback(site):
    with site.open("#rank?user=u9") as page:
        wait_for_result(page)
        item_id = list_item_ids(page)[2]
        page.locator("#left .item").nth(2).press("Enter")
        expect(page.locator("#left .item").nth(2)).to_be_focused()
        page.keyboard.press("Tab")
        expect(page.get_by_role("button", name="Send click")).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator("#history .item")).to_have_count(1)
        assert item_id not in list_item_ids(page)
        expect(page.locator("#left .item").nth(2)).to_be_focused()


def test_experiment_view_states_its_time_its_check_and_simulated_data(site):
    repository = VersionRepository(site.home)
    experiment = start_experiment(repository, site.store, "dlrm", name="ab", simulated=True)
    start_shadow(repository, site.store, "dlrm", 0.1)
    variants = {f"v{n}": experiment.assign_variant(f"v{n}") for n in range(400)}
    time = get_current_time()
    site.store.log_rankings(
        [
            Ranking(u, u, time, "m", "v", ["a"], [0], "ab", variant)
            for u, variant in variants.items()
        ]
    )
    site.store.add_events(
        [
            Event(user_id, "a", time, ["click"] * (n % 4 < (3 if v == "treatment" else 1)), user_id)
            for n, (user_id, v) in enumerate(variants.items())
        ]
    )
    with site.open("#experiment") as page:
        view = page.locator("#experiment-view")
        expect(view).to_contain_text("dlrm has a higher click rate than ccformer")
        expect(view).to_contain_text(re.compile(r"as of [\d-]+ \d\d:\d\d:\d\d UTC"))
        expect(view).to_contain_text("Sample ratio checkpassed")
        expect(view).to_contain_text("Shadow dlrm")
        expect(view.locator(".interval.good i").first).to_be_visible()
        expect(page.get_by_text("simulated data")).to_be_visible()
        page.set_viewport_size(PHONE_VIEWPORT)
        assert_fits_viewport(page)
    stop_experiment(site.store)
    stop_shadow(site.store)


def assert_fits_viewport(page):
    overflowing = page.locator("main :is(td, dd, p, code, input, .card):visible").evaluate_all(
        """elements => elements
            .filter((element) => element.getBoundingClientRect().right > innerWidth)
            .map((element) => element.outerHTML)"""
    )
    assert overflowing == []


def test_phone_width_shows_metrics_and_errors(site):
    with site.open(build_fragment("u1"), viewport=PHONE_VIEWPORT) as page:
        wait_for_result(page)
        assert_fits_viewport(page)
        page.locator("#user").fill("x" * 600)
        page.locator("#user").press("Enter")
        page.locator("#history").scroll_into_view_if_needed()
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
        for view, text in (("Versions", "Roll back|Promote it"), ("Traffic", "ccformer@")):
            page.get_by_role("link", name=view).click()
            expect(page.locator(f"#{view.lower()}-view")).to_contain_text(re.compile(text))
            assert_fits_viewport(page)


def test_versions_show_loaded_states_and_working_commands_and_traffic(site, exported):
    def find_version(version):
        return page.locator(".version").filter(has=page.get_by_text(version, exact=True))

    def run_command(version):
        invoke_cli(*shlex.split(find_version(version).locator(".command").inner_text())[1:])

    def rank_on_every_replica(version):
        for server in site.servers:
            wait_until(lambda server=server: server.get_live_versions()["ccformer"] == version)
            for model in ("ccformer", "dlrm"):
                server.rank(model, candidates=["i1"])

    repository, newer, corrupt = VersionRepository(site.home), "30000101-a", "30000101-b"
    copy_version(site.home, exported.first, newer)
    next(copy_version(site.home, exported.first, corrupt).glob("*.npy")).write_bytes(b"")
    rank_on_every_replica(exported.first)
    with site.open("#versions") as page:
        expect(page.locator("#versions-view")).to_contain_text("AUC within each user")
        start_experiment(repository, site.store, f"ccformer@{newer}")
        start_shadow(repository, site.store, "dlrm", 0.1)
        site.store.promote_version("ccformer", corrupt)
        expect(find_version(corrupt).locator(".badge")).to_have_text(["refused"])
        expect(find_version(corrupt)).to_contain_text(".npy")
        expect(find_version(newer).locator(".badge")).to_have_text(["treatment"])
        expect(find_version(exported.first).locator(".badge")).to_have_text(["default", "control"])
        expect(find_version(exported.dlrm).locator(".badge")).to_have_text(["live", "shadow"])
        stop_experiment(site.store)
        stop_shadow(site.store)

        run_command(newer)
        rank_on_every_replica(newer)
        expect(find_version(newer).locator(".badge")).to_have_text(["default"])
        expect(find_version(exported.first)).to_contain_text("Roll back")
        run_command(exported.first)
        rank_on_every_replica(exported.first)

        page.get_by_role("link", name="Traffic").click()
        for model, version in (
            ("ccformer", exported.first),
            ("ccformer", newer),
            ("dlrm", exported.dlrm),
        ):
            metric_name = "ccformer_version_request_seconds_count"
            total = sum(
                s.get_metric(metric_name, model=model, version=version) for s in site.servers
            )
            cells = page.locator("#traffic-view tr", has_text=f"{model}@{version}").locator("td")
            expect(cells.last).to_have_text(f"{total:.0f}")
            expect(cells.nth(3)).to_have_text(re.compile(r"\d\.\d"))
        expect(page.locator(".comparison")).to_have_text(re.compile(r"^ccformer[\d,]+dlrm[\d,]+$"))


def test_empty_home_updates_when_a_model_goes_live(browser, serve, exported, tmp_path):
    home = tmp_path / "my home"
    with serve(home) as server, open_console(browser, server.url, api_key=None) as page:
        expect(page.locator("#left .command")).to_have_text(
            f"ccformer train events.csv --home '{home}'"
        )
        expect(page.get_by_text("simulated data")).to_be_hidden()
        shutil.copytree(exported.home / "models", home / "models", dirs_exist_ok=True)
        with open_store(home) as store:
            store.add_actions(["click"])
            store.put_items([("i1", {"price": 1}), ("i2", {"price": 2})])
            store.add_events([Event("u1", "i1", 1, ["click"])])
            store.promote_version("ccformer", exported.first)
        expect(page.locator("#left h2")).to_have_text("for u1")
        assert "i2" in list_item_ids(page)
        page.get_by_role("link", name="Experiment").click()
        expect(page.locator("#experiment-view")).to_contain_text("No experiment yet")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_version_without_retrieval_index_opens_on_candidates(browser, serve, tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "fixtures/format_1_home.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with (
        serve(tmp_path / "home") as server,
        open_console(browser, server.url, api_key=None) as page,
    ):
        expect(page.locator("#left .item").first).to_be_visible()
        expect(page.get_by_label("Candidates")).to_be_checked()
        page.get_by_label("Feed").check()
        expect(page.locator("#left")).to_contain_text("no retrieval index")


def test_server_without_api_key_says_so(browser, serve, tmp_path):
    with (
        serve(tmp_path, "--rank-key", "rank-key") as server,
        open_console(browser, server.url, api_key=None) as page,
    ):
        expect(page.get_by_text("Restart it with --api-key")).to_be_visible()
        expect(page.get_by_label("API key")).to_be_hidden()


@pytest.mark.parametrize("url", ["redis://:secret@host/0", "redis://host/0?password=secret"])
def test_suggested_commands_omit_the_store_password(tmp_path, url):
    assert format_cli_options(tmp_path, url) == f'--home {tmp_path} --store "${{CCFORMER_STORE:?}}"'
