import json

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from ccformer.cli.main import build_app
from ccformer.common.errors import UserError
from ccformer.model.registry import build_model
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.split import split_by_time
from ccformer.training.study.aggregates import RunningAggregates
from ccformer.training.study.plots import plot_study
from ccformer.training.study.report import (
    compute_relative_improvement,
    format_tables,
    summarize_results,
)
from ccformer.training.study.runs import VariantRunner, count_request_flops
from ccformer.training.study.search import StudyBudget, run_study
from ccformer.training.study.variants import (
    Variant,
    list_ablation_variants,
    list_comparison_variants,
    list_scaling_variants,
    list_sensitivity_variants,
)
from support.logs_for_training import (
    START,
    TINY,
    TINY_CHANGES,
    build_timeline,
    make_click_rows,
    write_csv,
)

SHORT_RUN = TINY.apply_overrides({"max_steps": 3})
ITEMS = [
    {"item_id": f"i{n}", "kind": f"k{n % 2}", "price": n / 2, "added": f"2023-01-{n + 1:02}"}
    for n in range(30)
]


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    return build_timeline(tmp_path_factory.mktemp("log"), make_click_rows(), ITEMS)


@pytest.fixture
def runner(timeline, tmp_path):
    return VariantRunner(timeline, split_by_time(timeline), SHORT_RUN, tmp_path)


def read_training_lines(capsys):
    return capsys.readouterr().err.splitlines()


def invoke_study(*arguments):
    tiny = [f"--set={name}={value}" for name, value in TINY_CHANGES.items()]
    arguments = ["study", *map(str, arguments), *tiny]
    return CliRunner().invoke(build_app(), arguments, catch_exceptions=False)


def test_compare_writes_accuracy_and_cost_and_then_resumes(tmp_path):
    events = write_csv(tmp_path / "events.csv", make_click_rows())
    command = ["compare", events, "--home", tmp_path, "--seeds=1", "--epochs=1"]
    first = invoke_study(*command, "--models=deepfm,lightgbm")
    output_stem = tmp_path / "studies" / "compare"
    deepfm, lightgbm = json.loads(output_stem.with_suffix(".json").read_text())["variants"]
    assert min(x["tasks"]["click"]["auc"] for x in (deepfm, lightgbm)) > 0.75
    assert min(deepfm["costs"][x] for x in ("GFLOP", "cold ms", "training samples/s")) > 0
    assert f"{100 * lightgbm['tasks']['click']['auc']:.2f}" in first.stdout
    assert output_stem.with_suffix(".md").read_text() in first.stdout
    assert output_stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")

    resumed = invoke_study(*command, "--models=deepfm,lightgbm,mimn", "--no-latency")
    assert resumed.stderr.splitlines() == ["training mimn seed=0"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "--models=hstu,bert"], "'bert' is not one of"),
        (["ablate", "--models=hstu"], "study compare --models"),
        (["compare", "--widths=32"], "belong to `study scale`"),
        (["scale", "--lengths=long"], "take integers"),
        (["scale", "--widths=16,17"], "must be a multiple"),
    ],
)
def test_invalid_arguments_fail_before_training(tmp_path, arguments, message):
    events = write_csv(tmp_path / "events.csv", make_click_rows(200))
    with pytest.raises(UserError, match=message):
        invoke_study(arguments[0], events, "--home", tmp_path, *arguments[1:])
    assert not (tmp_path / "studies" / "runs").exists()


def test_metrics_are_means_over_seeds_on_the_same_rows(runner):
    variants = list_comparison_variants(["deepfm", "dlrm"])
    results = run_study(runner, variants, StudyBudget(seeds=2), "test", None)
    by_seed = [[run.predictions for run in runs] for _, runs in results]
    assert all(p.cutoff_times.min() >= runner.split.test.start for runs in by_seed for p in runs)
    aucs = np.array([[roc_auc_score(p.labels, p.scores) for p in runs] for runs in by_seed])
    summaries = summarize_results(results, ["click"])
    other = summaries[1]["tasks"]["click"]
    assert other["auc"] == pytest.approx(aucs[1].mean())
    assert other["auc_std"] == pytest.approx(aucs[1].std(ddof=1))
    assert other["auc_std"] > 0
    assert other["lead"] == pytest.approx((aucs[0] - aucs[1]).mean())
    assert other["lead_low"] < other["lead"] < other["lead_high"]


def test_relative_improvement_matches_the_paper():
    assert compute_relative_improvement(0.7794, 0.7766) == pytest.approx(0.0101, abs=5e-5)
    assert compute_relative_improvement(0.7136, 0.7086) == pytest.approx(0.0240, abs=5e-5)
    assert compute_relative_improvement(0.7, 0.5) is None


def test_tuning_gives_each_model_the_same_trials_and_keeps_the_best_on_validation(runner, capsys):
    variants = list_comparison_variants(["deepfm", "lightgbm"])
    budget = StudyBudget(seeds=1, trials=2, trial_steps=2, fixed=["dropout"])
    results = run_study(runner, variants, budget, "test", None)
    models = [line.split()[1] for line in read_training_lines(capsys)]
    assert models == ["deepfm"] * 3 + ["lightgbm"] * 3 + ["deepfm", "lightgbm"]

    selected = results[0].variant
    assert "dropout" not in selected.overrides
    best = runner.run_variant(selected, "valid", {"max_steps": 2}).predictions
    trial_scores = [
        torch.load(path)["scores"] for path in runner.cache_directory.glob("deepfm-*.pt")
    ]
    final = results[0].runs[0].predictions.scores
    aucs = [roc_auc_score(best.labels, x) for x in trial_scores if not np.array_equal(x, final)]
    assert len(aucs) == 3
    assert roc_auc_score(best.labels, best.scores) == max(aucs) > min(aucs)

    resumed = run_study(runner, variants, budget, "test", None)
    assert [x.variant for x in resumed] == [x.variant for x in results]
    assert read_training_lines(capsys) == []


def test_a_run_is_reused_only_for_the_same_model_rows_and_settings(runner, capsys):
    plain = Variant("a", "deepfm", {})
    runner.run_variant(plain, "valid", {})
    runner.run_variant(plain._replace(name="b", overrides={"history": 16}), "valid", {"seed": 0})
    assert len(read_training_lines(capsys)) == 1
    runner.run_variant(plain, "test", {})
    runner.run_variant(plain._replace(overrides={"history": 8}), "valid", {})
    other_split = split_by_time(runner.timeline, valid_from=runner.split.valid.start - 10**9)
    VariantRunner(runner.timeline, other_split, SHORT_RUN, runner.cache_directory).run_variant(
        plain, "valid", {}
    )
    assert len(read_training_lines(capsys)) == 3


def test_each_variant_of_each_study_is_another_model():
    config = TrainingConfig()
    for variants, count in (
        (list_ablation_variants(), 8),
        (list_sensitivity_variants(config), 1 + 3 + 2 + 2),
        (list_scaling_variants(config, [], []), 4 * 3 + 2),
    ):
        configs = {
            config.apply_overrides({"model": x.model, **x.overrides}).build_model_config()
            for x in variants
        }
        assert len(configs) == count


def test_task_with_one_class_has_blank_cells_and_is_plotted(tmp_path):
    rows = [
        {**row, "$rare$": int(n < 500 and n % 2)} for n, row in enumerate(make_click_rows(1000))
    ]
    timeline = build_timeline(tmp_path, rows)
    runner = VariantRunner(timeline, split_by_time(timeline), SHORT_RUN, tmp_path)
    variants = list_scaling_variants(SHORT_RUN, [8], [16])[:2]
    summaries = summarize_results(
        run_study(runner, variants, StudyBudget(seeds=1), "valid", None), timeline.tasks
    )
    assert (
        "| ccformer history=8 |  |  |"
        in format_tables(summaries).partition("$rare$: 50 rows, 0 pos")[2]
    )
    plot_study(tmp_path / "scale.png", summaries)


def test_flops_count_attention():
    def count_flops(history):
        config = TINY.apply_overrides({"model": "sasrec", "history": history}).build_model_config()
        return count_request_flops(build_model(config).eval(), 1)

    # A second difference leaves what grows with the square of the length: Q K^T and A V.
    assert count_flops(48) - 2 * count_flops(32) + count_flops(16) == 2 * 16**2 * (
        2 * 2 * TINY_CHANGES["width"]
    )


def test_aggregates_contain_only_rows_before_the_cutoff(tmp_path):
    shown = [
        {**row, "request_id": f"r{n}", "click": 0} for n, row in enumerate(make_click_rows(300, 5))
    ]
    late = [{**row, "timestamp": row["timestamp"] + 600, "click": 1} for row in shown[::3]]
    timeline = build_timeline(tmp_path, shown + late)
    targets, ids = timeline.all_targets, timeline.log.users.get_ids()
    aggregates = RunningAggregates(timeline.log, targets)
    counts, rates = aggregates.compute_columns(aggregates.users, targets["user"].astype(np.int64))

    def count_before(rows, seconds, user=None):
        return sum(x["timestamp"] < seconds and user in (None, x["user_id"]) for x in rows)

    for target, count, rate in zip(targets, counts, rates, strict=True):
        cutoff, user = target["cut"] / 1e6, ids[target["user"]]
        prior = count_before(late, cutoff) / count_before(shown, cutoff) if cutoff > START else 0
        assert count == count_before(shown, cutoff, user)
        assert rate == pytest.approx((count_before(late, cutoff, user) + 5 * prior) / (count + 5))


def test_lightgbm_gets_the_same_sampled_negatives(tmp_path):
    rows = [
        {k: v for k, v in row.items() if k != "click"} for row in make_click_rows() if row["click"]
    ]
    timeline = build_timeline(tmp_path, rows)
    runner = VariantRunner(timeline, split_by_time(timeline), SHORT_RUN, tmp_path)
    variants = list_comparison_variants(["lightgbm", "deepfm"])
    lightgbm, neural = (runner.run_variant(x, "test", {}).predictions for x in variants)
    assert np.array_equal(lightgbm.items, neural.items)
    assert lightgbm.is_sampled_negative.any()
    assert roc_auc_score(lightgbm.labels, lightgbm.scores) > 0.6
