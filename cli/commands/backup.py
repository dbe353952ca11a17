"""`ccformer backup`"""

from pathlib import Path
from typing import Annotated

import typer

from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl

app = typer.Typer()


@app.command()
def backup(
    directory: Annotated[Path, typer.Argument(help="A directory that does not exist yet.")],
    home: Home = DEFAULT_HOME,
    store: StoreUrl = None,
) -> None:
    """Copy the store and the versions in use to a new home, while servers run."""
    from ccformer.export.publishing.erasure import remove_users
    from ccformer.service.backup import create_backup

    create_backup(home, store, directory, remove_users)
    typer.echo(f"Backed up to {directory}. To restore, use that directory as --home.")
