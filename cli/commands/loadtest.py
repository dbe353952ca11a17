"""`ccformer loadtest`"""

from typing import Annotated

import typer

from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl, split_names

app = typer.Typer()


@app.command()
def loadtest(
    url: Annotated[str, typer.Option(help="A running server.")] = "http://127.0.0.1:8000",
    paths: Annotated[
        str, typer.Option(help="Comma-separated rank and recommend routes.")
    ] = "/v1/rank,/v1/models/dlrm/rank",
    seconds: Annotated[int, typer.Option(min=1, help="Duration per route.")] = 10,
    users: Annotated[int, typer.Option(min=1, max=10_000, help="Concurrent clients.")] = 8,
    candidates: Annotated[int, typer.Option(min=1, max=10_000, help="Per rank request.")] = 200,
    api_key: Annotated[str | None, typer.Option(envvar="CCFORMER_API_KEY")] = None,
    home: Home = DEFAULT_HOME,
    store: StoreUrl = None,
) -> None:
    """Load a running server with locust, and show each route's QPS and latency.

    It writes no events. User and item ids come from the store, or are the demo's if there is none.
    """
    from ccformer.loadtest.harness.report import markdown
    from ccformer.loadtest.locust_runner import LoadOptions, compare_routes, sample_ids

    load_options = LoadOptions(url.rstrip("/"), seconds, users, candidates, api_key)
    print(markdown(compare_routes(split_names(paths), load_options, sample_ids(home, store))))
