"""What can be checked of the images, compose and the chart without a container engine."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

from ccformer.cli.main import build_app
from support.deployment import DOCKER_DIRECTORY, run_program
from support.programs import require_program
from support.server import Server

DOCKERFILE = (DOCKER_DIRECTORY / "Dockerfile").read_text()
PROJECT = tomllib.loads((DOCKER_DIRECTORY.parent / "pyproject.toml").read_text())
CLI = typer.main.get_command(build_app())
VARIABLES = {option.envvar for option in CLI.commands["serve"].params}

SECRETS = {"CCFORMER_API_KEY": "a", "VALKEY_PASSWORD": "b", "GRAFANA_PASSWORD": "c"}
COMPOSE = (
    "--file",
    DOCKER_DIRECTORY / "compose.yaml",
    "--env-file",
    os.devnull,
    "--profile",
    "cli",
)
REQUIRED_VALUES = {"image": "ccformer:cpu", "secret": "keys", "homeClaim": "home"}
ALL_FEATURE_OPTIONS = (
    "--set=monitoring.enabled=true,monitoring.labels.release=metrics",
    f"--set-file=monitoring.alerts={DOCKER_DIRECTORY}/prometheus/alerts.yml",
    "--set=retraining.enabled=true,retraining.image=ccformer:train",
    "--set=grpc.enabled=true",
    "--set=retraining.options={--epochs,1}",
)


def format_set_options(values):
    return [f"--set={name}={value}" for name, value in values.items()]


def render_chart(*options):
    text = run_program(
        "helm",
        "template",
        "ranker",
        DOCKER_DIRECTORY / "helm",
        *format_set_options(REQUIRED_VALUES),
        *options,
    )
    return {resource["kind"]: resource for resource in yaml.safe_load_all(text)}


def run_failing_program(program, *arguments, **options):
    result = subprocess.run(
        [require_program(program), *arguments], capture_output=True, text=True, **options
    )
    assert result.returncode != 0
    return result.stderr


@pytest.fixture(scope="module")
def chart():
    return render_chart(*ALL_FEATURE_OPTIONS)


@pytest.fixture(scope="module")
def services():
    text = run_program("docker-compose", *COMPOSE, "config", "--format=json", env=SECRETS)
    return json.loads(text)["services"]


def test_the_build_context_contains_the_package_and_nothing_else():
    lines = (DOCKER_DIRECTORY.parent / ".dockerignore").read_text().splitlines()
    directories = {name.split(".")[1] for name in PROJECT["tool"]["setuptools"]["packages"][1:]}
    files = {"pyproject.toml", PROJECT["project"]["readme"], "__init__.py", "py.typed"}
    assert "*" in lines
    assert {line[1:] for line in lines if line.startswith("!")} == directories | files


def test_the_images_install_extras_that_exist():
    extras = ",".join(re.findall(r"'\.\[(.*?)\]'", DOCKERFILE)).split(",")
    assert (
        {"cpu", "gpu", "grpc", "train"}
        == set(extras)
        <= PROJECT["project"]["optional-dependencies"].keys()
    )


def test_the_health_check_passes_only_while_the_server_responds(tmp_path):
    _python, *arguments = json.loads(re.search(r"HEALTHCHECK .*\n +CMD (.*)", DOCKERFILE)[1])
    with Server(tmp_path, "--workers", 1, "--api-key", "a-key-that-the-check-lacks") as server:
        env = {"CCFORMER_PORT": server.url.rpartition(":")[2]}
        run_program(sys.executable, *arguments, env=env)
    assert "ConnectionRefusedError" in run_failing_program(sys.executable, *arguments, env=env)


def test_every_variable_in_a_shipped_file_is_an_option():
    shipped = [
        path for path in DOCKER_DIRECTORY.rglob("*") if path.is_file() and path.name != ".env"
    ]
    names = {name for path in shipped for name in re.findall(r"CCFORMER_\w+", path.read_text())}
    assert {"CCFORMER_STORE"} < names <= VARIABLES


def test_compose_publishes_on_loopback_only_and_never_the_store(services):
    ports = [
        (name, port) for name, service in services.items() for port in service.get("ports", ())
    ]
    assert {name for name, _ in ports} == {"nginx", "prometheus", "grafana"}
    assert {port["host_ip"] for _, port in ports} == {"127.0.0.1"}


@pytest.mark.parametrize("secret", SECRETS)
def test_compose_has_no_default_secret(secret):
    assert secret in run_failing_program(
        "docker-compose", *COMPOSE, "config", env=SECRETS | {secret: ""}
    )


def test_compose_names_files_and_targets_that_exist(services):
    for service in services.values():
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or Path(volume["source"]).exists()
        if "build" in service:
            assert f" AS {service['build']['target']}\n" in DOCKERFILE


@pytest.mark.parametrize("config", ["nginx.conf", "prometheus/prometheus.yml"])
def test_each_replica_is_listed(services, config):
    replicas = {
        n for n, service in services.items() if service.get("build", {}).get("target") == "cpu"
    }
    assert set(re.findall(r"([\w-]+):8000", (DOCKER_DIRECTORY / config).read_text())) == replicas


def test_the_chart_passes_lint_and_has_the_package_version():
    run_program(
        "helm",
        "lint",
        "--strict",
        DOCKER_DIRECTORY / "helm",
        *format_set_options(REQUIRED_VALUES),
        *ALL_FEATURE_OPTIONS,
    )
    chart = yaml.safe_load((DOCKER_DIRECTORY / "helm/Chart.yaml").read_text())
    assert chart["appVersion"] == PROJECT["project"]["version"]


@pytest.mark.parametrize("value", REQUIRED_VALUES)
def test_the_chart_names_a_missing_value(value):
    error = run_failing_program(
        "helm",
        "template",
        DOCKER_DIRECTORY / "helm",
        *format_set_options(REQUIRED_VALUES | {value: ""}),
    )
    assert f"set {value} to" in error


def test_the_autoscaler_alone_sets_the_number_of_replicas(chart):
    assert "replicas" not in chart["Deployment"]["spec"]
    assert chart["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == "ranker"
    fixed = render_chart("--set=autoscaling.enabled=false,replicas=3")
    assert fixed.keys() == {"Deployment", "Service", "PodDisruptionBudget"}
    assert fixed["Deployment"]["spec"]["replicas"] == 3


def test_numbers_in_a_values_file_render_as_plain_digits(tmp_path):
    variables = {"CCFORMER_RANKING_LOG": 5_000_000, "CCFORMER_LOG_REQUESTS": False, "X": "a, b"}
    options = ["--users", 2_000_000, "--rate", 0.5]
    retraining = {"enabled": True, "image": "i", "options": options, "keepVersions": 1_000_000}
    (tmp_path / "values.yaml").write_text(
        yaml.safe_dump({"env": variables, "retraining": retraining})
    )
    resources = render_chart("--values", tmp_path / "values.yaml")
    [server] = resources["Deployment"]["spec"]["template"]["spec"]["containers"]
    rendered = {variable["name"]: variable.get("value") for variable in server["env"]}
    assert [rendered[name] for name in variables] == ["5000000", "false", "a, b"]
    job = resources["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    assert job["containers"][0]["args"] == ["ccformer", "--users", "2000000", "--rate", "0.5"]
    assert job["initContainers"][0]["args"][-1] == "1000000"


def test_selectors_match_the_servers_but_not_the_training_pod(chart):
    server = chart["Deployment"]["spec"]["template"]["metadata"]["labels"]
    training = chart["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["metadata"]["labels"]
    for selector in (
        chart["Service"]["spec"]["selector"],
        chart["Deployment"]["spec"]["selector"]["matchLabels"],
        chart["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
    ):
        assert selector.items() <= server.items()
        assert not selector.items() <= training.items()


def test_the_monitor_gives_the_job_name_that_the_alerts_expect(chart):
    monitor, service = chart["ServiceMonitor"]["spec"], chart["Service"]["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= service.items()
    assert service[monitor["jobLabel"]] == "ccformer"
    alerts = yaml.safe_load((DOCKER_DIRECTORY / "prometheus/alerts.yml").read_text())
    assert chart["PrometheusRule"]["spec"] == alerts
    assert chart["PrometheusRule"]["metadata"]["labels"]["release"] == "metrics"


def parse_command_name(arguments):
    """The name of the command, if its arguments parse."""
    command = CLI
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context(command.name, arguments)
    return command.name


def test_every_container_has_the_store_and_a_command_that_parses(chart):
    server = chart["Deployment"]["spec"]["template"]["spec"]
    job = chart["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    direct_containers = *server["containers"], *job["initContainers"]
    assert [parse_command_name(container["args"]) for container in direct_containers] == [
        "serve",
        "prune",
    ]
    for container in (*direct_containers, *job["containers"]):
        assert "CCFORMER_STORE" in [variable["name"] for variable in container["env"]]
    assert server["enableServiceLinks"] is job["enableServiceLinks"] is False


@pytest.mark.parametrize(
    ("train", "promote", "steps", "status"),
    [(0, 0, 2, 0), (0, 1, 2, 1), (1, 0, 1, 1), (3, 0, 1, 0)],
    ids=["promoted", "rejected", "failed", "no new events"],
)
def test_retraining_promotes_only_a_new_version(chart, tmp_path, train, promote, steps, status):
    [job] = chart["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    program = tmp_path / "ccformer"
    program.write_text(f'#!/bin/sh\necho "$@"\n[ "$1" = train ] && exit {train}\nexit {promote}\n')
    program.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    result = subprocess.run(job["command"] + job["args"], env=env, capture_output=True, text=True)
    lines = result.stdout.splitlines()
    assert lines == ["train --from ccformer --epochs 1", "promote ccformer"][:steps]
    assert [parse_command_name(line.split()) for line in lines] == ["train", "promote"][:steps]
    assert result.returncode == status
