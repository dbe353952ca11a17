"""The part of experiments that is on the request path: assignment, logging and shadowing."""

from ccformer.service.experiments.config import (
    Experiment,
    Shadow,
    Target,
    Variant,
    is_sampled,
    read_experiment_config,
)
from ccformer.service.experiments.ranking_log import RankingLog
from ccformer.service.experiments.shadow import ShadowScorer
from ccformer.service.models.loaded_model import LoadedModel, ModelKey
from ccformer.service.models.registry import ModelRegistry
from ccformer.service.ranking.request_state import RequestState
from ccformer.service.schemas import RecommendRequest
from ccformer.store import Store


class VariantSelector:
    """The `ModelSelector` that follows the store's experiment config."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.experiment: Experiment | None = None
        self.shadow: Shadow | None = None

    def poll_pinned_keys(self) -> list[ModelKey]:
        config = read_experiment_config(self._store)
        self.experiment, self.shadow = config.running_experiment, config.shadow
        return config.list_pinned_versions()

    def select_model(self, models: ModelRegistry, user_id: str | None) -> LoadedModel | None:
        experiment = self.experiment
        if experiment and user_id and (variants := _get_variant_models(models, experiment)):
            return variants[experiment.assign_variant(user_id)]
        return models.default


class ExperimentListener:
    """Logs each ranking, and sends a sample to the shadow model."""

    def __init__(
        self,
        selector: VariantSelector,
        models: ModelRegistry,
        log: RankingLog | None,
        shadow_scorer: ShadowScorer,
    ) -> None:
        self._selector, self._models = selector, models
        self._log, self._shadow_scorer = log, shadow_scorer

    def __call__(self, state: RequestState) -> None:
        user_id, result = state.request.user_id, state.result
        experiment, shadow = self._selector.experiment, self._selector.shadow
        if self._log:
            if experiment and user_id and self._is_in_experiment(state, experiment):
                self._log.add_ranking(
                    user_id, result, experiment.name, experiment.assign_variant(user_id)
                )
            else:
                self._log.add_ranking(user_id, result)
        # Sampling whole users gives the shadow the cache hits that it would have if it were live.
        if (
            shadow
            and not state.is_model_named
            and is_sampled("shadow", user_id or result.request_id, shadow.share)
            and (model := _get_loaded_model(self._models, shadow.target))
        ):
            self._shadow_scorer.submit_request(shadow, model, state.request, result)

    def _is_in_experiment(self, state: RequestState, experiment: Experiment) -> bool:
        variants, user_id = _get_variant_models(self._models, experiment), state.request.user_id
        if state.is_model_named or not variants or user_id is None:
            return False
        # Logging only the variant that can recommend would bias the comparison.
        if isinstance(state.request, RecommendRequest) and not all(
            model.candidate_source.is_available for model in variants.values()
        ):
            return False
        # The config may have changed during the request, so check which model served it.
        return state.model is variants[experiment.assign_variant(user_id)]


def _get_variant_models(
    models: ModelRegistry, experiment: Experiment
) -> dict[Variant, LoadedModel] | None:
    """Return None until both are loaded, so that neither variant starts without the other."""
    control = _get_loaded_model(models, experiment.control)
    treatment = _get_loaded_model(models, experiment.treatment)
    return {"control": control, "treatment": treatment} if control and treatment else None


def _get_loaded_model(models: ModelRegistry, target: Target) -> LoadedModel | None:
    name, version = target
    return models.loaded.get((name, version)) if version else models.live.get(name)
