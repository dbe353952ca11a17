"""`ccformer recommend`"""

from pathlib import Path
from typing import Annotated

import typer

from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl

app = typer.Typer()


@app.command()
def recommend(
    output: Annotated[Path, typer.Option(metavar="FILE.parquet", help="Replaced when complete.")],
    top_k: Annotated[int, typer.Option(min=1, help="Items per user.")] = 20,
    user_ids: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="One id per line, or CSV or Parquet with a user_id column. Default: every user.",
        ),
    ] = None,
    request: Annotated[
        str, typer.Option(metavar="JSON", help="More fields of /v1/recommend, such as a filter.")
    ] = "{}",
    name: Annotated[str | None, typer.Option(help="Default: the default model.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Processes. Default: one per core.")
    ] = None,
    home: Home = DEFAULT_HOME,
    store: StoreUrl = None,
) -> None:
    """Write each user's recommendations to a Parquet file, without a server."""
    from ccformer.cli.batch_recommendation import (
        BatchJob,
        parse_request_template,
        read_user_ids,
        write_recommendations,
    )
    from ccformer.common.errors import UserError
    from ccformer.common.system import count_allowed_cores
    from ccformer.store import open_store

    if output.suffix.lower() != ".parquet":
        raise UserError(f"--output {output} must end in .parquet")
    template = parse_request_template(request, top_k)
    with open_store(home, store, create=False) as opened_store:
        routing = opened_store.get_routing()
        if (name := name or routing.default) not in routing.live:
            names = ", ".join(routing.live) or "none"
            raise UserError(f"no live model is named {name!r}. The live models are: {names}")
        if user_ids:
            selected_ids = read_user_ids(user_ids)
        else:
            selected_ids = [user_id for page in opened_store.scan_user_ids() for user_id in page]
    if not selected_ids:
        raise UserError(f"{user_ids or 'the store'} has no users")

    job = BatchJob(home, store, name, template)
    summary = write_recommendations(job, selected_ids, output, workers or count_allowed_cores())
    print(f"Wrote {summary.row_count:,} rows for {len(selected_ids):,} users to {output}.")
    if summary.cold_user_count:
        print(f"Users without events, who got popular items: {summary.cold_user_count:,}.")
