"""`ccformer import`: load files into the store."""

from typing import Annotated

import typer

from ccformer.cli.log_options import add_log_options, make_time_option
from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl
from ccformer.data.source import LogSource

app = typer.Typer()


@app.command("import")
@add_log_options
def import_files(
    source: LogSource,
    as_of: Annotated[
        int | None,
        make_time_option("When the features were current. They overwrite earlier API writes."),
    ] = None,
    replace: Annotated[
        bool,
        typer.Option(
            "--replace",
            help="Delete the stored events of the log's users in the log's time range first,"
            " and overwrite features that were written through the API.",
        ),
    ] = False,
    replace_from: Annotated[
        int | None, make_time_option("The start of the range of --replace, which it implies.")
    ] = None,
    replace_until: Annotated[
        int | None, make_time_option("The inclusive end of that range.")
    ] = None,
    home: Home = DEFAULT_HOME,
    store_url: StoreUrl = None,
) -> None:
    """Load a log, items or users into the store. Repeating an import changes nothing."""
    from ccformer.data.preparation.summary import format_summary
    from ccformer.data.store_import import Replacement, import_log, prepare_for_store
    from ccformer.store import open_store

    bounds = Replacement(replace_from, replace_until)
    replacement = bounds if replace or bounds != Replacement() else None
    with open_store(home, store_url) as store:
        log = prepare_for_store(source, home, store)
        typer.echo(format_summary(log))
        typer.echo(import_log(log, store, as_of or 0, replacement))
