"""`ccformer data`: check, export, fetch and simulate logs."""

import shlex
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from ccformer.cli.log_options import add_log_options
from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl
from ccformer.data.source import LogSource, make_directory_source

app = typer.Typer(name="data", help="Check, export, fetch and simulate logs.", no_args_is_help=True)

OutputDirectory = Annotated[
    Path, typer.Argument(metavar="DIRECTORY", help="Where to write the events, items and users.")
]


class DatasetName(StrEnum):
    kuairec = "kuairec"
    kuairand = "kuairand"
    taobao = "taobao"
    movielens = "movielens"


@app.command("check")
@add_log_options
def check_log(source: LogSource, home: Home = DEFAULT_HOME, store_url: StoreUrl = None) -> None:
    """Read a log as `train` would, and print a summary."""
    from ccformer.data.preparation.pipeline import prepare_log
    from ccformer.data.preparation.summary import format_summary
    from ccformer.data.store_import import prepare_for_store
    from ccformer.store import StoreNotFoundError, open_store

    try:
        store = open_store(home, store_url, create=False)
    except StoreNotFoundError:
        # A check usually precedes the first import, so this is not an error.
        typer.echo("No store exists yet: checking the files alone.", err=True)
        with TemporaryDirectory(prefix="ccformer-") as temporary_home:
            typer.echo(format_summary(prepare_log(source, Path(temporary_home))))
    else:
        with store:
            typer.echo(format_summary(prepare_for_store(source, home, store)))


@app.command("export")
def export_log(
    output_directory: OutputDirectory, home: Home = DEFAULT_HOME, store_url: StoreUrl = None
) -> None:
    """Write the store's events, items and users as files that `train` and `import` read."""
    from ccformer.data.store_export import export_store
    from ccformer.store import open_store

    with open_store(home, store_url, create=False) as store:
        export_store(store, output_directory)
    _print_train_command(make_directory_source(output_directory))


@app.command("get")
def get_dataset(
    name: DatasetName,
    output_directory: Annotated[
        Path | None,
        typer.Argument(metavar="[DIRECTORY]", help="Where to write it.  [default: HOME/data/NAME]"),
    ] = None,
    local_copy: Annotated[
        Path | None,
        typer.Option("--from", help="Convert this file, archive or directory; download nothing."),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(help="What to download. movielens: 1m, 25m, 32m. kuairand: pure, 1k, 27k."),
    ] = None,
    home: Home = DEFAULT_HOME,
    store_url: StoreUrl = None,
) -> None:
    """Download a public dataset, and convert it to files that `train` reads."""
    from ccformer.data.datasets.convert import convert_dataset
    from ccformer.data.datasets.registry import DATASETS

    dataset = DATASETS[name]
    typer.echo(dataset.credit)
    if not (output_directory and local_copy):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = output_directory or home / "data" / "-".join(filter(None, (name, size)))
    _print_train_command(convert_dataset(dataset, directory, home / "downloads", local_copy, size))


@app.command("simulate")
def simulate_log(
    output_directory: OutputDirectory,
    users: Annotated[int, typer.Option(min=1)] = 2000,
    items: Annotated[int, typer.Option(min=8)] = 2000,
    min_events: Annotated[int, typer.Option(min=1, help="Per user.")] = 20,
    max_events: Annotated[int, typer.Option(min=1, help="Per user.")] = 300,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    home: Home = DEFAULT_HOME,
    store_url: StoreUrl = None,
) -> None:
    """Write a simulated log, whose users have long-term preferences and short-term moods."""
    from ccformer.data.simulator import World, write_simulated_log

    world = World(users, items, seed)
    _print_train_command(write_simulated_log(output_directory, world, (min_events, max_events)))


def _print_train_command(source: LogSource) -> None:
    options = {
        "--items": source.items,
        "--users": source.users,
        "--tasks": ",".join(source.tasks),
        "--context": ",".join(source.context),
    }
    arguments = [str(argument) for option in options.items() if option[1] for argument in option]
    command = shlex.join(["ccformer", "train", *map(str, source.events), *arguments])
    typer.echo(f"Written. To train on it:\n  {command}")
