"""`ccformer experiment`"""

from pathlib import Path
from typing import Annotated

import typer

from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl
from ccformer.common.errors import UserError

app = typer.Typer(
    name="experiment", help="Compare models on live traffic: A/B or shadow.", no_args_is_help=True
)


@app.command()
def start(
    model: Annotated[str, typer.Argument(help="The treatment: NAME, NAME@VERSION or NAME@newest.")],
    control: Annotated[
        str | None, typer.Option(help="The control model. Default: the default model.")
    ] = None,
    share: Annotated[
        str | None, typer.Option(help="The fraction of users. Default: 50%, or 10% for a shadow.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Default: generated from the time.")] = None,
    goal: Annotated[
        str | None,
        typer.Option(help="The action whose rate is the primary metric. Default: the first task."),
    ] = None,
    shadow: Annotated[
        bool,
        typer.Option("--shadow", help="Score requests a second time, without serving the result."),
    ] = False,
    home: Home = DEFAULT_HOME,
    store: StoreUrl = None,
) -> None:
    """Serve another model to a fraction of users. Running servers apply it without a restart."""
    from ccformer.runtime.artifacts.repository import VersionRepository
    from ccformer.service.experiments.lifecycle import (
        parse_traffic_fraction,
        start_experiment,
        start_shadow,
    )
    from ccformer.service.experiments.report.formatting import format_experiment
    from ccformer.store import open_store

    if shadow and (control or name or goal):
        raise UserError("a shadow takes no --control, --name or --goal")
    fraction, repository = (
        parse_traffic_fraction(share or ("10%" if shadow else "50%")),
        VersionRepository(home),
    )
    with open_store(home, store, create=False) as opened_store:
        if shadow:
            target = start_shadow(repository, opened_store, model, fraction).target
            print(f"{target} is shadowing requests: see `ccformer experiment status`.")
        else:
            experiment = start_experiment(
                repository, opened_store, model, control, fraction, name, goal
            )
            print(format_experiment(experiment))
            print("Post events with their request_id, then run `ccformer experiment report`.")


@app.command("raise")
def raise_(
    share: Annotated[str, typer.Argument(help="The treatment's new share, as 25% or 0.25.")],
    home: Home = DEFAULT_HOME,
    store: StoreUrl = None,
) -> None:
    """Move more users to the treatment. No user moves back, and the report restarts."""
    from ccformer.service.experiments.lifecycle import (
        increase_traffic_fraction,
        parse_traffic_fraction,
    )
    from ccformer.service.experiments.report.formatting import format_experiment
    from ccformer.store import open_store

    with open_store(home, store, create=False) as opened_store:
        print(
            format_experiment(
                increase_traffic_fraction(opened_store, parse_traffic_fraction(share))
            )
        )


@app.command()
def status(home: Home = DEFAULT_HOME, store: StoreUrl = None) -> None:
    """Show the newest experiment, and the shadow's latency and agreement."""
    from ccformer.service.experiments.config import read_experiment_config
    from ccformer.service.experiments.report.formatting import (
        format_experiment,
        format_shadow_summary,
    )
    from ccformer.service.experiments.shadow_totals import summarize_shadow
    from ccformer.store import open_store

    with open_store(home, store, create=False) as opened_store:
        config = read_experiment_config(opened_store)
        sections = [format_experiment(experiment) for experiment in config.experiments[-1:]]
        if earlier := config.experiments[:-1]:
            sections.append(f"Earlier: {', '.join(experiment.name for experiment in earlier)}")
        if config.shadow:
            sections.append(format_shadow_summary(summarize_shadow(opened_store, config.shadow)))
    print("\n".join(sections) or "No experiment or shadow: see `ccformer experiment start --help`.")


@app.command()
def report(
    name: Annotated[str | None, typer.Argument(help="Default: the newest experiment.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    home: Home = DEFAULT_HOME,
    store: StoreUrl = None,
) -> None:
    """Show each metric's lift, with its interval and p-value."""
    from ccformer.service.experiments.config import read_experiment_config
    from ccformer.service.experiments.report.builder import build_report
    from ccformer.service.experiments.report.formatting import format_report
    from ccformer.store import open_store

    with open_store(home, store, create=False) as opened_store:
        result = build_report(
            opened_store, read_experiment_config(opened_store).get_experiment(name)
        )
    print(result.model_dump_json(indent=2) if as_json else format_report(result))


@app.command()
def stop(
    shadow: Annotated[bool, typer.Option("--shadow", help="Stop the shadow instead.")] = False,
    home: Home = DEFAULT_HOME,
    store: StoreUrl = None,
) -> None:
    """Serve the default model to all users again. The report stays available."""
    from ccformer.service.experiments.lifecycle import stop_experiment, stop_shadow
    from ccformer.store import open_store

    with open_store(home, store, create=False) as opened_store:
        if shadow:
            stop_shadow(opened_store)
            print("Stopped the shadow.")
        else:
            name = stop_experiment(opened_store).name
            print(f"Stopped {name}. {opened_store.get_routing().default} serves all users.")


@app.command()
def simulate(
    pages: Annotated[int, typer.Option(min=1, max=100, help="The maximum pages per user.")] = 5,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    # Neither reads its CCFORMER_ variable, which would point at the user's real data.
    home: Annotated[Path, typer.Option(help="The demo's home directory.")] = Path("ccformer-demo"),
    store: Annotated[
        str | None, typer.Option(metavar="URL", help="The demo's Redis database.")
    ] = None,
) -> None:
    """Run CCFormer against the DLRM on the simulated users of `ccformer demo`, over HTTP."""
    from ccformer.loadtest.simulated_users import simulate_experiment
    from ccformer.service.experiments.report.formatting import format_report

    print(format_report(simulate_experiment(home, store, pages, seed)))
