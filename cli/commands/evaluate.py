"""`ccformer evaluate`."""

from typing import Annotated

import typer

from ccformer.cli.commands.train import HtmlFile, PredictionsFile, ReportFile, TestFrom
from ccformer.cli.log_options import add_log_options
from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl
from ccformer.data.source import LogSource

app = typer.Typer()


@app.command()
@add_log_options
def evaluate(
    source: LogSource,
    name: Annotated[str | None, typer.Option(help="By default, the model behind /v1/rank.")] = None,
    version: Annotated[str | None, typer.Option(help="By default, the live one.")] = None,
    test_from: TestFrom = None,
    top_k: Annotated[
        int, typer.Option(min=1, max=1_000, help="The list length for recall, NDCG and coverage.")
    ] = 20,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    report: ReportFile = None,
    predictions: PredictionsFile = None,
    html: HtmlFile = None,
    home: Home = DEFAULT_HOME,
    store_url: StoreUrl = None,
) -> None:
    """Evaluate a version on events that it has not trained on: a log's, or else the store's."""
    from ccformer.export.publishing.evaluation import evaluate_version
    from ccformer.export.publishing.versions import PublishedVersion
    from ccformer.runtime.artifacts.repository import VersionRepository
    from ccformer.store import open_store
    from ccformer.training.evaluation.report import OutputPaths, format_report

    outputs = OutputPaths(report, predictions, html)
    with open_store(home, store_url, create=False) as store:
        published = PublishedVersion.find(VersionRepository(home), store, name, version)
        print(
            format_report(
                evaluate_version(published, source, home, store, test_from, outputs, device, top_k)
            )
        )
