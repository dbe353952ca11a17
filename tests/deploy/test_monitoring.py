"""The dashboard and the alerts, against a Prometheus that scrapes a busy server."""

import json
import math
import re
from itertools import count
from string import Template

import pytest
import yaml

from ccformer.store import open_store
from support.deployment import DOCKER_DIRECTORY, run_program, run_prometheus
from support.server import Server, wait_until
from support.stores import RedisServer
from support.versions import export_random_version

DASHBOARD = json.loads((DOCKER_DIRECTORY / "grafana/dashboard.json").read_text())
MODELS = {v["name"]: v["current"]["value"] for v in DASHBOARD["templating"]["list"][1:]}
QUERIES = {
    f"{panel['title']} {target['refId']}": target
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
[GROUP] = yaml.safe_load((DOCKER_DIRECTORY / "prometheus/alerts.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for rule in GROUP["rules"]}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """Prometheus, after scraping two workers that serve two models and then lose their store."""
    home = tmp_path_factory.mktemp("home")
    numbers = count()

    def send_traffic():
        number = next(numbers)
        user = f"u{number % 5}"
        event = {"item_id": f"i{number % 200}", "request_id": str(number), "actions": ["click"]}
        bodies = {"/v1/events": {"events": [{"user_id": user, **event}]}}
        for model in MODELS.values():
            bodies[f"/v1/models/{model}/rank"] = {"user_id": user, "candidates": ["i1", "new"]}
        for path, body in bodies.items():
            server.client.post(path, json=body)

    def send_traffic_until_counted(status):
        counted = f'rate(ccformer_requests_total{{route="events", status="{status}"}}[1m]) > 0'
        wait_until(lambda: send_traffic() or run_query(api, counted))

    with RedisServer(home / "store") as redis:
        with open_store(home, redis.url) as store:
            for name in MODELS.values():
                store.promote_version(
                    name, export_random_version(home, name, name, blocks=1).version
                )
        options = "--workers", 2, "--actions", "click", "--deadline-ms", 30_000
        with (
            Server(home, *options, store=redis.url) as server,
            run_prometheus(home, [server.url]) as api,
        ):
            wait_until(lambda: run_query(api, "up == 1"))
            send_traffic()
            send_traffic_until_counted(200)
            redis.stop()
            send_traffic_until_counted(503)
            yield api


def run_query(api, expression):
    response = api.post("/api/v1/query", data={"query": expression}).json()
    assert response["status"] == "success", response
    return response["data"]["result"]


def assert_has_data(series, labels):
    assert series
    for sample in series:
        assert math.isfinite(float(sample["value"][1]))
        assert set(labels) <= sample["metric"].keys()


@pytest.mark.parametrize("name", QUERIES)
def test_a_dashboard_query_has_data_and_the_labels_of_its_legend(api, name):
    expression = Template(QUERIES[name]["expr"]).substitute(MODELS, __rate_interval="10m")
    labels = re.findall(r"{{(\w+)}}", QUERIES[name]["legendFormat"])
    series = run_query(api, expression)
    assert_has_data(series, labels)
    if "model" in labels:
        assert {sample["metric"]["model"] for sample in series} == {"ccformer", "dlrm"}


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_queries_series_that_exist(api, name):
    """An alert on a misspelled metric would never fire."""
    expression, _threshold = re.fullmatch(r"(.*) (?:>|==) ([\d.]+)", ALERTS[name]["expr"]).groups()
    labels = re.findall(r"\$labels\.(\w+)", ALERTS[name]["annotations"]["summary"])
    assert_has_data(run_query(api, expression), labels)


def test_a_store_that_is_down_raises_its_alerts(api):
    def get_active_alerts():
        return {series["metric"]["alertname"] for series in run_query(api, "ALERTS")}

    wait_until(lambda: {"CcformerStoreDown", "CcformerErrors"} <= get_active_alerts())
    assert not get_active_alerts() & {
        "CcformerNoEvents",
        "CcformerVersionRefused",
        "CcformerOverloaded",
    }


def test_promtool_accepts_the_configuration_and_every_alert_passes_its_cases():
    directory = DOCKER_DIRECTORY / "prometheus"
    run_program("promtool", "check", "config", directory / "prometheus.yml")
    run_program("promtool", "test", "rules", directory / "alerts.test.yml")
    tests = yaml.safe_load((directory / "alerts.test.yml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == ALERTS.keys()
