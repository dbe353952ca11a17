"""`ccformer bench`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from ccformer.cli.options import DEFAULT_HOME, Home, split_names
from ccformer.common.errors import UserError
from ccformer.runtime.engine_options import Device

app = typer.Typer()


@app.command()
def bench(
    suite: Annotated[
        Literal["peers", "parts", "sweep", "stress", "machine"],
        typer.Argument(
            help="peers: against other servers. parts: without HTTP. sweep: small and large"
            " requests. stress: writes, overload, swaps, a soak and a large catalog."
            " machine: all cores against one, or a GPU against a batching server."
        ),
    ] = "peers",
    only: Annotated[
        str | None,
        typer.Option(help="Some targets (cold,browsing,fastapi,tuned) or stress tests."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.01, max=600, help="The length of a run.")] = 3,
    rounds: Annotated[int, typer.Option(min=1, max=100, help="Saturated runs of each.")] = 3,
    loads: Annotated[int, typer.Option(min=0, max=20, help="Open-loop runs of each.")] = 5,
    preset: Literal["small", "standard", "paper"] = "standard",
    device: Annotated[Device, typer.Option(help="cuda runs the machine suite on a GPU.")] = "cpu",
    candidates: Annotated[int, typer.Option(min=1, max=10_000)] = 200,
    items: Annotated[int, typer.Option(min=100)] = 100_000,
    users: Annotated[int, typer.Option(min=2)] = 400,
    events: Annotated[
        tuple[int, int], typer.Option(metavar="MIN MAX", help="Stored events of each user.")
    ] = (1_024, 4_096),
    swaps: Annotated[int, typer.Option(min=1, max=1000, help="For the swaps test.")] = 50,
    soak_seconds: Annotated[float, typer.Option(min=0.1, max=86_400)] = 60,
    large_items: Annotated[int, typer.Option(min=100, help="For the large test.")] = 10_000_000,
    work: Annotated[
        Path | None, typer.Option(help="Keeps set-up between runs. Default: bench in the home.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="The JSON file. Default: SUITE.json in the work directory.")
    ] = None,
    home: Home = DEFAULT_HOME,
) -> None:
    """Measure this machine on simulated data. Your own store and models are not touched."""
    from ccformer.loadtest.harness.report import Report, print_progress
    from ccformer.loadtest.harness.workspace import Workload, Workspace
    from ccformer.loadtest.suites import comparison, machine, microbenchmarks, stress, sweep
    from ccformer.service.server.process import require_cuda, tune_for_serving

    if candidates > items:
        raise UserError("--candidates cannot be more than --items")
    if device == "cuda":
        require_cuda()
        suite = "machine"
    work = work or home / "bench"
    workload = Workload(
        preset=preset, items=items, users=users, events=events, candidates=candidates
    )
    with Workspace.open(work, workload) as workspace:
        tables = Report(report or work / f"{suite}.json", asdict(workload) | {"seconds": seconds})
        if suite == "peers":
            comparison.run_suite(workspace, tables, split_names(only), seconds, rounds, loads)
        elif suite == "parts":
            tune_for_serving()
            microbenchmarks.run_suite(workspace, tables, seconds)
        elif suite == "machine":
            machine.run_suite(workspace, tables, seconds, rounds, device)
        elif suite == "sweep":
            sweep.run_suite(workspace, tables, seconds)
        else:
            sizes = stress.Sizes(seconds, swaps, soak_seconds, large_items)
            stress.run_suite(workspace, tables, split_names(only), sizes)
    print_progress(f"wrote {tables.path}")
