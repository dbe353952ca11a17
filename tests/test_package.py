"""What an installed copy contains and imports."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ccformer.cli import main as cli
from ccformer.common.errors import NoNewDataError

ROOT = Path(__file__).parents[1]
NOT_SHIPPED = {"tests", "docs", "docker", ".ci"}


def run_command(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def test_the_wheel_contains_every_file_of_every_package(tmp_path):
    tracked = [Path(name) for name in run_command("git", "ls-files", cwd=ROOT).splitlines()]
    for path in tracked:
        (tmp_path / "source" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, tmp_path / "source" / path)
    run_command(
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "-o",
        tmp_path,
        tmp_path / "source",
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if name.startswith("ccformer/")}
    code = [path for path in tracked if len(path.parts) > 1 and path.parts[0] not in NOT_SHIPPED]
    assert shipped == {f"ccformer/{path}" for path in (*code, "__init__.py", "py.typed")}


def test_help_loads_no_heavy_library(tmp_path):
    script = "import sys, ccformer.cli.main as cli; cli.build_app(); print(*sys.modules)"
    loaded = set(run_command(sys.executable, "-c", script, cwd=tmp_path).split())
    assert not loaded & {"torch", "numpy", "fastapi", "duckdb", "openvino", "onnxruntime"}


def test_a_missing_extra_is_named(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from ccformer.cli.main import main; main()"
    command = [sys.executable, "-c", script, "export", "ccformer"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1
    assert "`train` extra" in result.stderr
    assert "Traceback" not in result.stderr


def test_nothing_new_has_the_exit_status_that_the_chart_expects(monkeypatch):
    def raise_no_new_data():
        raise NoNewDataError("there are no new events")

    monkeypatch.setattr(cli, "build_app", lambda: raise_no_new_data)
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 3
