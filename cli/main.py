"""The `ccformer` command."""

import importlib
import pkgutil
import signal
import sys
from io import TextIOWrapper

import typer

from ccformer.cli import commands
from ccformer.common.errors import NoNewDataError, UserError

_EXTRAS = {
    "cpu": ("onnxruntime", "openvino"),
    "data": ("duckdb", "filelock", "pyarrow"),
    "train": ("torch", "onnx", "jinja2", "matplotlib"),
    "grpc": ("grpc", "google", "google.protobuf"),
    "study": ("optuna", "lightgbm"),
    "loadtest": ("locust", "psutil", "pybase64"),
}


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Train a long-history ranking model on your log, and serve it.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
        app.add_typer(importlib.import_module(module.name).app)
    return app


def main() -> None:
    # Unwinding removes temporary copies of the log, and stops child processes.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    # An id that the terminal's encoding lacks must not stop a run.
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build_app()()
    except NoNewDataError as error:
        print(error, file=sys.stderr)
        sys.exit(3)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        for extra, modules in _EXTRAS.items():
            if error.name in modules:
                sys.exit(
                    f"error: this command needs {error.name}: install ccformer with its"
                    f" `{extra}` extra, as in pip install '.[{extra}]'"
                    + (", or with `train` to train as well" if extra == "data" else "")
                )
        raise
