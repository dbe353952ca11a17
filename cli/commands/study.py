"""`ccformer study`: compare models, or variants of CCFormer, on a log."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ccformer.cli.commands.train import (
    Assignments,
    Device,
    Preset,
    TestFrom,
    ValidFrom,
    parse_overrides,
)
from ccformer.cli.log_options import add_log_options
from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl, split_names
from ccformer.common.errors import UserError
from ccformer.data.source import LogSource

app = typer.Typer()


class StudyType(StrEnum):
    compare = "compare"
    ablate = "ablate"
    scale = "scale"
    sensitivity = "sensitivity"


class PeriodName(StrEnum):
    valid = "valid"
    test = "test"


def _make_count_option(help: str, minimum: int = 1) -> Any:
    return typer.Option(help=help, min=minimum, metavar="N")


def _make_list_option(help: str) -> Any:
    return typer.Option(help=help, metavar="A,B")


@app.command()
@add_log_options
def study(
    kind: Annotated[StudyType, typer.Argument(metavar="compare|ablate|scale|sensitivity")],
    source: LogSource,
    models: Annotated[
        str | None, _make_list_option("compare: by default all, and lightgbm.")
    ] = None,
    lengths: Annotated[str | None, _make_list_option("scale: by default L/4, L/2 and L.")] = None,
    widths: Annotated[str | None, _make_list_option("scale: by default d/2, d and 2d.")] = None,
    seeds: Annotated[int, _make_count_option("Runs of each model.")] = 3,
    trials: Annotated[
        int, _make_count_option("TPE trials for each model, on validation rows.", 0)
    ] = 0,
    trial_steps: Annotated[
        int | None, _make_count_option("Finish a trial within this many steps.")
    ] = None,
    preset: Preset = None,
    epochs: Annotated[
        int | None, _make_count_option("By default 1 to 3, by the log's size.")
    ] = None,
    max_steps: Annotated[
        int | None, _make_count_option("Finish a run within this many steps.")
    ] = None,
    assignments: Assignments = None,
    device: Device = None,
    valid_from: ValidFrom = None,
    test_from: TestFrom = None,
    judge_on: Annotated[
        PeriodName | None,
        typer.Option(help="By default test for compare, and valid for the others."),
    ] = None,
    latency: Annotated[bool, typer.Option(help="Export each model and time it.")] = True,
    out: Annotated[
        Path | None, typer.Option(help="For the table, plot and JSON.  [default: HOME/studies]")
    ] = None,
    home: Home = DEFAULT_HOME,
    store_url: StoreUrl = None,
) -> None:
    """Compare models on a log, or ablate, scale or vary CCFormer. Run it again to resume."""
    from ccformer.data.preparation.pipeline import prepare_log
    from ccformer.export.latency import measure_serving_latency
    from ccformer.store import open_store
    from ccformer.training.config import TrainingConfig
    from ccformer.training.dataset.split import split_by_time
    from ccformer.training.dataset.timeline import Timeline
    from ccformer.training.devices import resolve_device
    from ccformer.training.study import variants
    from ccformer.training.study.plots import plot_study
    from ccformer.training.study.report import format_tables, summarize_results
    from ccformer.training.study.runs import VariantRunner
    from ccformer.training.study.search import StudyBudget, run_study

    overrides = parse_overrides(
        assignments, preset=preset, epochs=epochs, max_steps=max_steps, device=device
    )
    if "model" in overrides or (models and kind != StudyType.compare):
        raise UserError("choose models with `study compare --models A,B`")
    if (lengths or widths) and kind != StudyType.scale:
        raise UserError("--lengths and --widths belong to `study scale`")
    config = TrainingConfig().apply_overrides(overrides)
    config = config.model_copy(update={"device": resolve_device(config.device)})
    match kind:
        case StudyType.compare:
            selected = variants.list_comparison_variants(split_names(models))
        case StudyType.ablate:
            selected = variants.list_ablation_variants()
        case StudyType.scale:
            sizes = _parse_sizes(lengths), _parse_sizes(widths)
            selected = variants.list_scaling_variants(config, *sizes)
        case StudyType.sensitivity:
            selected = variants.list_sensitivity_variants(config)
    with open_store(home, store_url) as store:
        timeline = Timeline(prepare_log(source, home, erased=store.list_erased_users()))
    output_directory = out or home / "studies"
    output_directory.mkdir(parents=True, exist_ok=True)

    split = split_by_time(timeline, valid_from, test_from)
    runner = VariantRunner(timeline, split, config, home / "studies" / "runs")
    budget = StudyBudget(seeds=seeds, trials=trials, trial_steps=trial_steps, fixed=list(overrides))
    period = judge_on or (PeriodName.test if kind == StudyType.compare else PeriodName.valid)
    timer = measure_serving_latency if latency else None
    results = run_study(runner, selected, budget, period.value, timer)

    summaries = summarize_results(results, timeline.tasks)
    method = {"judged_on": period.value, **vars(budget), "settings": config.model_dump()}
    title = f"## {kind}, on {period} rows, seeds: {seeds}, trials: {trials}"
    text, stem = f"{title}\n\n{format_tables(summaries)}", output_directory / kind
    stem.with_suffix(".json").write_text(json.dumps({**method, "variants": summaries}, indent=1))
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    plot_study(stem.with_suffix(".png"), summaries)
    typer.echo(f"{text}\nWritten: {stem}.md, .json and .png")


def _parse_sizes(text: str | None) -> list[int]:
    try:
        return [*map(int, split_names(text))]
    except ValueError:
        raise UserError(f"--lengths and --widths take integers, not {text!r}") from None
