"""`ccformer train`, and the options that other commands share with it."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ccformer.cli.log_options import add_log_options, make_time_option
from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl
from ccformer.common.errors import UserError
from ccformer.data.source import LogSource

app = typer.Typer()


def _make_option(help: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, **options)


ValidFrom = Annotated[int | None, make_time_option("Validate on events from this time on.")]
TestFrom = Annotated[int | None, make_time_option("Test on events from this time on.")]
Device = Annotated[
    str | None, _make_option("auto (the default: a GPU if there is one), cpu or cuda.")
]
Preset = Annotated[str | None, _make_option("small (the default), standard or paper.")]
Assignments = Annotated[
    list[str] | None,
    _make_option(
        "Change any setting, as in recency_bias=false. Repeatable.", "--set", metavar="A=B"
    ),
]
ReportFile = Annotated[Path | None, _make_option("Write the metrics here, as JSON.", metavar="F")]
PredictionsFile = Annotated[
    Path | None,
    _make_option("Write the test rows' scores here, as CSV or as .parquet.", metavar="F"),
]
HtmlFile = Annotated[Path | None, _make_option("Write the HTML report here.", metavar="F")]


def parse_overrides(assignments: list[str] | None, **flags: object) -> dict[str, Any]:
    """Merge `--set` assignments over the flags that were given."""
    overrides: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes NAME=VALUE, not {assignment!r}")
        overrides[name.strip().replace("-", "_")] = value.strip()
    return overrides


@app.command()
@add_log_options
def train(
    source: LogSource,
    model: Annotated[
        str | None, _make_option("ccformer (the default), dlrm or another baseline.")
    ] = None,
    name: Annotated[str | None, _make_option("The model's name. By default, its --model.")] = None,
    preset: Preset = None,
    epochs: Annotated[int | None, _make_option("By default 1 to 3, by the log's size.")] = None,
    max_steps: Annotated[int | None, _make_option("Finish within this many steps.")] = None,
    seed: Annotated[int | None, _make_option("The same seed gives the same weights.")] = None,
    assignments: Assignments = None,
    valid_from: ValidFrom = None,
    test_from: TestFrom = None,
    refit: Annotated[
        bool, _make_option("Then train on the held-out events too.", "--refit")
    ] = False,
    parent: Annotated[
        str | None,
        _make_option(
            "Continue this model, with the store's events.", "--from", metavar="NAME[/VERSION]"
        ),
    ] = None,
    feedback_minutes: Annotated[
        int | None,
        _make_option(
            "Events younger than this wait for the next run. By default, measured.", min=0
        ),
    ] = None,
    imports: Annotated[
        bool | None,
        _make_option(
            "Load the files into the store. By default yes, except under a new name beside live"
            " models.",
            "--import/--no-import",
        ),
    ] = None,
    device: Device = None,
    report: ReportFile = None,
    predictions: PredictionsFile = None,
    html: HtmlFile = None,
    home: Home = DEFAULT_HOME,
    store_url: StoreUrl = None,
) -> None:
    """Train a model on a log, evaluate it, export a version, and load the log into the store."""
    from ccformer.common.time_utils import MINUTE
    from ccformer.export.publishing.pipeline import TrainingJob, train_and_publish
    from ccformer.store import open_store
    from ccformer.training.evaluation.report import OutputPaths

    job = TrainingJob(
        source=source,
        changes=parse_overrides(
            assignments,
            model=model,
            preset=preset,
            epochs=epochs,
            max_steps=max_steps,
            seed=seed,
            device=device,
        ),
        name=name,
        parent=parent,
        valid_from=valid_from,
        test_from=test_from,
        feedback_delay=None if feedback_minutes is None else feedback_minutes * MINUTE,
        refit=refit,
        imports=imports,
        outputs=OutputPaths(report, predictions, html),
    )
    with open_store(home, store_url, create=parent is None) as store:
        train_and_publish(job, home, store)
