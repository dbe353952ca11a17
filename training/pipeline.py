"""One run on a split log: train, evaluate, compare with the parent, and refit."""

from pathlib import Path
from typing import NamedTuple

from ccformer.common.errors import UserError
from ccformer.common.time_utils import format_time
from ccformer.retrieval.combiner import Combiner
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.inputs import LogEncoder
from ccformer.training.dataset.split import Split, require_events
from ccformer.training.dataset.statistics import EventStatistics
from ccformer.training.dataset.timeline import Period, Timeline
from ccformer.training.distributed import ProcessGroup
from ccformer.training.evaluation.evaluator import Evaluator, compare_predictions
from ccformer.training.evaluation.metrics import Predictions, summarize_predictions
from ccformer.training.evaluation.report import Report
from ccformer.training.evaluation.top_k import evaluate_top_k
from ccformer.training.retrieval.builder import RetrievalBuilder
from ccformer.training.retrieval.combiner_trainer import fit_combiner
from ccformer.training.run_directory import FIT_CHECKPOINT, REFIT_CHECKPOINT
from ccformer.training.trainable_model import TrainableModel
from ccformer.training.trainer import FitResult, train_model

_HELD_OUT_SECTIONS = ("valid", "test", "top_k", "details", "curve", "training")


class ParentModel(NamedTuple):
    """The version that a continual run starts from."""

    version: str
    ranker: TrainableModel
    combiner: Combiner | None


class TrainingResult(NamedTuple):
    fit: FitResult
    trained_through: int
    report: Report
    test_predictions: Predictions
    combiner: Combiner


def run_training(
    timeline: Timeline,
    split: Split,
    config: TrainingConfig,
    run_directory: Path,
    parent: ParentModel | None = None,
    refit: bool = False,
) -> TrainingResult | None:
    """Checkpoints go in `run_directory`. Under torchrun, only rank 0 gets a result."""
    is_rank_zero = ProcessGroup.get_current().rank == 0
    if refit:
        require_events(timeline, "held-out", split.rest, "their feedback is not in; drop --refit")
    if parent:
        _require_both_outcomes(timeline, split.train)
    fit = train_model(
        timeline,
        split.train,
        config,
        valid=split.valid,
        start=parent.ranker if parent else None,
        checkpoint=run_directory / FIT_CHECKPOINT,
        progress=is_rank_zero,
    )
    result = _evaluate_fit(fit, split, config, parent) if is_rank_zero else None
    if not refit:
        return result

    fit = train_model(
        timeline,
        split.rest,
        config.model_copy(update={"epochs": 1}),
        start=fit.ranker,
        checkpoint=run_directory / REFIT_CHECKPOINT,
        progress=is_rank_zero,
    )
    if result is None:
        return None
    report = result.report
    report["before_refit"] = {name: report.pop(name) for name in _HELD_OUT_SECTIONS}
    report["training"] = fit.statistics
    report["notes"].append(
        "These metrics are from before the refit. The version then trained on the held-out"
        " events, so it has no test metrics of its own."
    )
    return result._replace(fit=fit, trained_through=split.rest.end)


def _require_both_outcomes(timeline: Timeline, period: Period) -> None:
    """Events of one class would degrade the model, and leave no AUC to reject it by."""
    statistics = EventStatistics.from_period(timeline, period)
    events = f"the {statistics.item_counts.sum():,} new training events"
    if not statistics.positive_counts.any():
        raise UserError(f"none of {events} has {' or '.join(timeline.tasks)}: is feedback logged?")
    if timeline.needs_negatives or statistics.ignored_count:
        return
    earlier = Period(timeline.log.info.valid_time_range[0], period.start)
    if EventStatistics.from_period(timeline, earlier).ignored_count:
        raise UserError(f"all of {events} have actions: log what was shown and ignored, as before")


def _evaluate_fit(
    fit: FitResult, split: Split, config: TrainingConfig, parent: ParentModel | None
) -> TrainingResult:
    timeline, row_limit = fit.inputs.timeline, config.evaluation_rows
    evaluator = Evaluator(fit.ranker, fit.inputs, row_limit, progress=True)
    valid_predictions = evaluator.predict_period(split.valid, "validating")
    report, test_predictions = evaluator.evaluate_test_period(split.test, fit.event_statistics)
    retrieval_builder = RetrievalBuilder(fit.ranker, fit.inputs)
    combiner = fit_combiner(retrieval_builder, split.valid, parent.combiner if parent else None)
    boundaries = {
        "train_from": split.train.start,
        "valid_from": split.valid.start,
        "test_from": split.test.start,
        "test_until": split.test.end,
    }
    report |= {
        "valid": summarize_predictions(valid_predictions, timeline.tasks),
        "top_k": evaluate_top_k(retrieval_builder, combiner, split.test),
        "split": {name: format_time(time) for name, time in boundaries.items()},
        "curve": fit.curve,
        "training": fit.statistics,
        "settings": config.model_dump(),
    }
    if parent:
        ranker = parent.ranker.to(str(fit.ranker.device))
        log_encoder = LogEncoder(timeline, ranker.encoder, ranker.model.alignment)
        evaluator = Evaluator(ranker, log_encoder, row_limit, progress=True)
        parent_predictions = evaluator.predict_period(split.test, "comparing", is_exact=True)
        comparison = compare_predictions(parent_predictions, test_predictions, timeline.tasks)
        report["comparison"] = {"against": parent.version, **comparison}
    return TrainingResult(fit, split.train.end, report, test_predictions, combiner)
