"""Options that every command takes."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_HOME = Path("ccformer-home")

Home = Annotated[
    Path, typer.Option(envvar="CCFORMER_HOME", help="The directory that contains all state.")
]
StoreUrl = Annotated[
    str | None,
    typer.Option(
        "--store",
        envvar="CCFORMER_STORE",
        metavar="URL",
        help="A redis://, redis+cluster:// or redis+sentinel:// URL, in place of SQLite.",
    ),
]


def split_names(text: str | None) -> list[str]:
    """Read a comma-separated option."""
    return [name for part in (text or "").split(",") if (name := part.strip())]
