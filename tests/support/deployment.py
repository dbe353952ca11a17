"""The programs around the service, run on loopback with the configurations in docker/."""

import re
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import yaml

from support.programs import require_program
from support.server import wait_until

DOCKER_DIRECTORY = Path(__file__).parents[2] / "docker"


def run_program(program, *arguments, **options):
    result = subprocess.run(
        [require_program(program), *arguments], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def create_client(url, **options):
    return httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False, **options)


@contextmanager
def run_nginx(directory, replica_urls):
    """Yields its URL. Only the addresses in the shipped file are changed."""
    address = _find_free_address()
    replicas = (url.removeprefix("http://") for url in replica_urls)
    site_config = (DOCKER_DIRECTORY / "nginx.conf").read_text()
    for shipped, replacement, count in (
        (r"listen 8080;", f"listen {address};", 1),
        (r"resolver [^;]+;", "", 1),
        (r"ccformer-\d:8000( .*) resolve;", lambda m: f"{next(replicas)}{m[1]};", 2),
    ):
        site_config, change_count = re.subn(shipped, replacement, site_config)
        assert change_count == count, shipped
    temp_types = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{temp_type}_temp_path {directory / temp_type};" for temp_type in temp_types)
    (directory / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {directory}/nginx.pid; error_log stderr;"
        f"events {{}} http {{ {paths}\n{site_config} }}"
    )
    with _run_daemon(directory, address, "nginx", "-e", "stderr", "-c", directory / "nginx.conf"):
        yield f"http://{address}"


@contextmanager
def run_prometheus(directory, replica_urls):
    """Yields a client of its API. The shipped file gets these addresses and shorter intervals."""
    address = _find_free_address()
    config = yaml.safe_load((DOCKER_DIRECTORY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [
        str(DOCKER_DIRECTORY / "prometheus" / name) for name in config["rule_files"]
    ]
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": [url.removeprefix("http://") for url in replica_urls]}]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    options = (
        f"--config.file={directory}/prometheus.yml",
        f"--storage.tsdb.path={directory}/metrics",
        f"--web.listen-address={address}",
    )
    with (
        _run_daemon(directory, address, "prometheus", *options),
        create_client(f"http://{address}") as api,
    ):
        wait_until(lambda: api.get("/-/ready").is_success)
        yield api


@contextmanager
def run_valkey(directory):
    """Yields its URL. Redis reads the same file as Valkey."""
    address = _find_free_address()
    host, port = address.split(":")
    options = DOCKER_DIRECTORY / "valkey.conf", "--bind", host, "--port", port, "--dir", directory
    with _run_daemon(directory, address, "redis-server", *options):
        yield f"redis://{address}/0"


def _find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def _run_daemon(directory, address, program, *arguments):
    log = directory / f"{program}.log"
    host, port = address.split(":")

    def is_listening():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    with log.open("w") as output:
        process = subprocess.Popen(
            [require_program(program), *arguments], stdout=output, stderr=output
        )
    try:
        wait_until(is_listening)
        yield
    finally:
        process.kill()
        process.wait()
