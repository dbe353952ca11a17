"""Runs a study: every variant gets the same rows, tuning budget and seeds."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

from ccformer.common.errors import UserError
from ccformer.training.evaluation.metrics import compute_auc
from ccformer.training.study.runs import LatencyTimer, PeriodName, RunResult, VariantRunner
from ccformer.training.study.variants import LIGHTGBM, Variant
from ccformer.training.trainer import DivergenceError

_RANDOM_TRIAL_COUNT = 4
_NEURAL_SPACE: dict[str, BaseDistribution] = {
    "learning_rate": FloatDistribution(5e-4, 1e-2, log=True),
    "table_learning_rate": FloatDistribution(5e-3, 0.2, log=True),
    "dropout": FloatDistribution(0, 0.3),
}
_LIGHTGBM_SPACE: dict[str, BaseDistribution] = {
    "learning_rate": FloatDistribution(0.02, 0.2, log=True),
    "num_leaves": IntDistribution(7, 255, log=True),
    "min_data_in_leaf": IntDistribution(20, 2000, log=True),
}


@dataclass(frozen=True, kw_only=True)
class StudyBudget:
    seeds: int = 3
    trials: int = 0
    """How many configs TPE tries for each variant, besides the defaults."""
    trial_steps: int | None = None
    """The maximum steps of a trial. By default it is as long as a final run."""
    fixed: Collection[str] = ()
    """Settings that the user chose, which are not tuned."""


class VariantResult(NamedTuple):
    variant: Variant
    """With the overrides that tuning selected."""
    runs: list[RunResult]
    """One for each seed."""


def run_study(
    runner: VariantRunner,
    variants: Sequence[Variant],
    budget: StudyBudget,
    period_name: PeriodName,
    timer: LatencyTimer | None,
) -> list[VariantResult]:
    for variant in variants:
        runner.build_config(variant)  # An invalid size must fail before hours of training.
    results = [VariantResult(_tune_variant(runner, variant, budget), []) for variant in variants]
    # Seeds are the outer loop, so that an interrupted study has a run of every variant.
    for index in range(budget.seeds):
        seed = {"seed": runner.config.seed + index}
        for variant, runs in results:
            runs.append(runner.run_variant(variant, period_name, seed))
    if timer:  # Last and uncached, so that all are timed under the same load.
        for variant, runs in results:
            runs[0].costs.update(runner.measure_latency(variant, timer))
    return results


def _tune_variant(runner: VariantRunner, variant: Variant, budget: StudyBudget) -> Variant:
    """Maximize validation AUC. The sampler is seeded, so a resumed search hits the cache."""
    space = {name: x for name, x in _NEURAL_SPACE.items() if name not in budget.fixed}
    space = _LIGHTGBM_SPACE if variant.model == LIGHTGBM else space
    if not budget.trials or not space:
        return variant
    step_limits = filter(None, (budget.trial_steps, runner.config.max_steps))
    trial_overrides = {"max_steps": min(step_limits, default=None)}

    def apply_parameters(parameters: dict[str, Any]) -> Variant:
        rounded = {name: type(x)(float(f"{x:.2g}")) for name, x in parameters.items()}
        return variant._replace(overrides=variant.overrides | rounded)

    def compute_mean_auc(parameters: dict[str, Any]) -> float:
        run = runner.run_variant(apply_parameters(parameters), "valid", trial_overrides)
        aucs = map(compute_auc, run.predictions.labels.T, run.predictions.scores.T)
        if not (defined_aucs := [auc for auc in aucs if auc is not None]):
            raise UserError("no task has both classes in the validation rows: move --valid-from")
        return float(np.mean(defined_aucs))

    default_auc = compute_mean_auc({})
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=_RANDOM_TRIAL_COUNT, seed=runner.config.seed
    )
    search = optuna.create_study(direction="maximize", sampler=sampler)
    for _ in range(budget.trials):
        trial = search.ask(space)
        try:
            search.tell(trial, compute_mean_auc(trial.params))
        except DivergenceError:
            search.tell(trial, 0)
    return apply_parameters(search.best_params) if search.best_value > default_auc else variant
