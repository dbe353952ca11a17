"""`ccformer models` and `ccformer promote`"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl
from ccformer.common.errors import UserError
from ccformer.common.time_utils import format_time

if TYPE_CHECKING:
    from ccformer.runtime.artifacts.repository import VersionRepository
    from ccformer.service.releases import VersionEntry
    from ccformer.store import Store

app = typer.Typer()
models = typer.Typer(name="models", help="List model versions, or remove old ones.")
app.add_typer(models)

Name = Annotated[str, typer.Argument(help="The model's name.")]


@models.callback(invoke_without_command=True)
def list_by_default(
    context: typer.Context, home: Home = DEFAULT_HOME, store: StoreUrl = None
) -> None:
    # Options before a subcommand must apply to it too, especially to one that removes versions.
    shared_options = {"home": home, "store": store}
    context.default_map = dict.fromkeys(("list", "prune", "remove"), shared_options)
    if context.invoked_subcommand is None:
        list_versions(home, store)


@models.command("list")
def list_versions(home: Home = DEFAULT_HOME, store: StoreUrl = None) -> None:
    """Show every version, and which are live."""
    from ccformer.service.releases import list_version_entries

    with _open_home(home, store) as (repository, opened_store):
        rows = list(map(_format_entry, list_version_entries(repository, opened_store)))
    if not rows:
        print(f"No models in {home} yet: create one with `ccformer train`.")
        return
    rows.insert(0, ("NAME", "VERSION", "STATE", "TRAINED THROUGH", "TEST AUC"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@models.command()
def prune(
    home: Home = DEFAULT_HOME,
    store: StoreUrl = None,
    keep: Annotated[int, typer.Option(min=0, help="How many of each name's newest to keep.")] = 3,
) -> None:
    """Remove old versions and their checkpoints. A version in use is always kept."""
    from ccformer.service.releases import prune_versions

    with _open_home(home, store) as (repository, opened_store):
        removed = prune_versions(repository, opened_store, keep)
    print("\n".join(f"Removed {' '.join(key)}" for key in removed) or "Nothing to remove.")


@models.command()
def remove(name: Name, home: Home = DEFAULT_HOME, store: StoreUrl = None) -> None:
    """Stop serving a model, and remove all of its versions. Running servers unload it."""
    from ccformer.service.releases import remove_model

    with _open_home(home, store) as (repository, opened_store):
        removed_count = remove_model(repository, opened_store, name)
    print(f"{name} is no longer served. Versions removed: {removed_count}")


@app.command()
def promote(
    name: Name,
    version: Annotated[str | None, typer.Argument(help="Default: the newest.")] = None,
    default: Annotated[
        bool, typer.Option("--default", help="Also make this name serve /v1/rank.")
    ] = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="Even if it is clearly worse, or invalidates a running test."),
    ] = False,
    home: Home = DEFAULT_HOME,
    store: StoreUrl = None,
) -> None:
    """Make a version live, or roll back to an older one. Running servers switch automatically."""
    from ccformer.service.releases import promote_version

    with _open_home(home, store) as (repository, opened_store):
        version = promote_version(repository, opened_store, name, version, default, force)
        is_default = opened_store.get_routing().default == name
    route = "/v1/rank" if is_default else f"/v1/models/{name}/rank"
    # The location reveals a forgotten --store, which changes a store that no server reads.
    print(f"{name} {version} is live at {route}, on servers that use {opened_store.location}")


@contextmanager
def _open_home(home: Path, store_url: str | None) -> Iterator[tuple["VersionRepository", "Store"]]:
    """Open existing state, so that a mistyped --home or --store is an error."""
    from ccformer.runtime.artifacts.repository import VersionRepository
    from ccformer.store import open_store

    if not home.is_dir():
        raise UserError(f"there is no home directory at {home.absolute()}: check --home")
    with open_store(home, store_url, create=False) as store:
        yield VersionRepository(home), store


def _format_entry(entry: "VersionEntry") -> tuple[str, ...]:
    manifest = entry.manifest
    flags = {"live": entry.is_live, "default": entry.is_default, "unreadable": manifest is None}
    state = ", ".join(flag for flag, is_set in flags.items() if is_set)
    if manifest is None:
        return entry.name, entry.version, state, "", ""
    aucs = ", ".join(
        f"{task} {metrics['auc']:.4f}"
        for task, metrics in (manifest.report.get("test") or {}).items()
        if metrics["auc"] is not None
    )
    return entry.name, entry.version, state, format_time(manifest.trained_through)[:16], aucs
