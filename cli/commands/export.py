"""`ccformer export`."""

from typing import Annotated

import typer

from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl

app = typer.Typer()


@app.command()
def export(
    name: Annotated[
        str | None, typer.Argument(help="By default, the model behind /v1/rank.")
    ] = None,
    version: Annotated[str | None, typer.Argument(help="By default, the live one.")] = None,
    home: Home = DEFAULT_HOME,
    store_url: StoreUrl = None,
) -> None:
    """Export a version's checkpoint again, as a new version: ONNX, TorchScript and INT8 tables."""
    from ccformer.export.publishing.reexport import reexport_version
    from ccformer.export.publishing.versions import PublishedVersion
    from ccformer.runtime.artifacts.repository import VersionRepository
    from ccformer.store import open_store

    versions = VersionRepository(home)
    with open_store(home, store_url, create=False) as store:
        published = PublishedVersion.find(versions, store, name, version)
        new = reexport_version(published, home, store)
    print(f"Wrote {versions.get_directory(new.name, new.version)}")
    print(f"To make it live: ccformer promote {new.name} {new.version}")
