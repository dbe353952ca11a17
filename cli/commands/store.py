"""`ccformer store`"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl

app = typer.Typer(name="store", help="Manage the store.", no_args_is_help=True)


@app.command()
def migrate(
    target: Annotated[
        str,
        typer.Option(
            "--to",
            envvar="CCFORMER_TARGET_STORE",
            metavar="URL_OR_HOME",
            help="The URL of an empty Redis store, or a home directory for a new SQLite store.",
        ),
    ],
    home: Home = DEFAULT_HOME,
    store_url: StoreUrl = None,
) -> None:
    """Copy the whole store to SQLite, Redis or Redis Cluster. Stop its writers first."""
    from ccformer.store import allow_volatile_store
    from ccformer.store.migration import migrate_store
    from ccformer.store.store import open_backend

    target_home, target_url = (home, target) if "://" in target else (Path(target), None)
    # Migration is the way off a volatile Redis, so only the target must be durable.
    with (
        closing(open_backend(home, allow_volatile_store(store_url), create=False)) as source,
        closing(open_backend(target_home, target_url, create=not target_url)) as destination,
    ):
        counts = migrate_store(source, destination)
    typer.echo(
        f"Copied {source.location} to {destination.location}: the events of {counts['heads']:,}"
        f" users, and the features of {counts['items']:,} items and {counts['users']:,} users."
        f" Model versions stay in {home / 'models'}."
    )
