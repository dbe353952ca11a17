"""`ccformer demo`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ccformer.common.errors import UserError

if TYPE_CHECKING:
    from ccformer.store import Store

app = typer.Typer()

_MODELS = ("ccformer", "dlrm")
_NOTE = "These figures come from simulated data."


@app.command()
def demo(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    users: Annotated[int, typer.Option(help="Users to simulate.", min=20)] = 1000,
    # Neither reads its CCFORMER_ variable, which would lead to the user's real data.
    home: Annotated[Path, typer.Option(help="The demo's own directory.")] = Path("ccformer-demo"),
    store_url: Annotated[
        str | None, typer.Option("--store", metavar="URL", help="An empty Redis database.")
    ] = None,
) -> None:
    """Simulate a log, train CCFormer and the DLRM on it once, and serve them."""
    from ccformer.service.server.main import serve
    from ccformer.service.settings import ServerSettings
    from ccformer.store import open_store

    with open_store(home, store_url) as store:
        if not (home / "simulated").exists() and (store.list_actions() or store.get_routing().live):
            raise UserError(
                f"{store.location} contains real data: give the demo a --home of its own"
            )
        if missing := [name for name in _MODELS if name not in store.get_routing().live]:
            _train_models(missing, users, home, store)
    serve(ServerSettings(home=home, store=store_url, host=host, port=port), on_ready=_print_welcome)


def _train_models(models: list[str], users: int, home: Path, store: "Store") -> None:
    from ccformer.data.simulator import TASKS, World, write_simulated_log
    from ccformer.data.source import get_log_paths, make_directory_source
    from ccformer.export.publishing.pipeline import TrainingJob, train_and_publish

    print(f"Training {' and '.join(models)} on a simulated log. This happens once.", flush=True)
    directory = home / "simulated"
    if not get_log_paths(directory)["events"].exists():  # An interrupted demo reuses its log.
        write_simulated_log(directory, World(users=users, items=users))
    source = make_directory_source(directory, TASKS, context=("tab",))
    for model in models:
        changes = {"model": model, "epochs": 2}
        job = TrainingJob(
            source=source, changes=changes, imports=model == _MODELS[0], notes=(_NOTE,)
        )
        train_and_publish(job, home, store)


def _print_welcome(url: str) -> None:
    body = json.dumps({"user_id": "u1", "top_k": 5})
    print(
        f"\nGet a feed for a simulated user:\n"
        f"  curl {url}/v1/recommend -H 'content-type: application/json' -d '{body}'\n"
        f"The same from the DLRM: {url}/v1/models/dlrm/recommend\n"
        f"Console: {url}/",
        flush=True,
    )
