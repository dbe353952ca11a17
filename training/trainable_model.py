"""The result of training: the dense model, its embedding table and the encoder."""

import copy
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import nn

from ccformer.common.errors import UserError
from ccformer.features.encoder import Encoder
from ccformer.features.spec import FeatureSpec
from ccformer.features.vocabulary import Vocabulary
from ccformer.model.base import RankingModel
from ccformer.model.config import ModelConfig
from ccformer.model.layers import EventTokens
from ccformer.model.registry import build_model
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.factorization import factorize_events
from ccformer.training.dataset.feature_spec import build_feature_spec
from ccformer.training.dataset.statistics import EventStatistics
from ccformer.training.dataset.timeline import Period, Timeline
from ccformer.training.dataset.vocabulary import build_initial_rows, extend_vocabulary
from ccformer.training.distributed import ProcessGroup
from ccformer.training.embedding import ROW_BATCH_SIZE, EmbeddingTable


@dataclass
class TrainableModel:
    model: RankingModel
    encoder: Encoder
    table: EmbeddingTable

    @classmethod
    def initialize(
        cls,
        timeline: Timeline,
        period: Period,
        statistics: EventStatistics,
        config: TrainingConfig,
        parent: Self | None = None,
    ) -> Self:
        """Return a new model or a copy of `parent`, with a vocabulary that covers `period`."""
        torch.manual_seed(config.seed)
        if parent is None:
            statistics.require_both_classes(timeline)
            spec = build_feature_spec(timeline, period, statistics, config)
            parent = cls.create(spec, len(timeline.tasks), config)
            rates = (
                torch.tensor([*statistics.action_counts.values()]) / statistics.item_counts.sum()
            )
            for layer in parent.model.modules():
                if isinstance(layer, EventTokens):
                    layer.scale_rare_action_weights(rates)
        encoder = extend_vocabulary(parent.encoder, timeline, statistics)
        table = parent.table.add_rows(encoder.table_row_count)
        rows, vectors = build_initial_rows(encoder, timeline, statistics, table.values.shape[1])
        is_new = rows >= len(parent.table.values)
        table.write_rows(rows[is_new].to(parent.device), vectors[is_new].to(parent.device))
        return cls(copy.deepcopy(parent.model), encoder, table)

    @classmethod
    def create(cls, spec: FeatureSpec, task_count: int, config: TrainingConfig) -> Self:
        """Return a model with random weights and an empty vocabulary."""
        encoder = Encoder(spec)
        model_config = config.build_model_config(
            tasks=task_count,
            actions=len(spec.history.actions),
            item_slots=encoder.item.column_count,
            user_slots=encoder.user.column_count,
            context_slots=encoder.context.column_count,
            counter_count=encoder.counter_count,
        )
        table = EmbeddingTable.create_empty(model_config.width, config.table == "int8")
        return cls(build_model(model_config), encoder, table)

    @property
    def device(self) -> torch.device:
        return self.table.values.device

    def to(self, name: str) -> Self:
        try:
            device = torch.empty(0, device=name).device
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"cannot use the device {name!r}: {error}") from error
        return type(self)(self.model.to(device), self.encoder, self.table.to(device))

    def state_dict(self) -> dict[str, Any]:
        """The tensors share memory with this object."""
        vocabulary = self.encoder.vocabulary
        return {
            "config": asdict(self.model.config),
            "spec": self.encoder.spec.model_dump_json(),
            "vocabulary": [torch.from_numpy(array) for array in (vocabulary.keys, vocabulary.rows)],
            "weights": self.model.state_dict(),
            "table": vars(self.table),
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        model = build_model(ModelConfig(**state["config"]))
        model.load_state_dict(state["weights"])
        vocabulary = Vocabulary(*(tensor.numpy() for tensor in state["vocabulary"]))
        encoder = Encoder(FeatureSpec.model_validate_json(state["spec"]), vocabulary)
        return cls(model, encoder, EmbeddingTable(**state["table"]))

    def add_item_factors(self, timeline: Timeline, period: Period) -> None:
        """Add collaborative structure to the rows of the items that have one of their own."""
        # On one process, because another CPU could give a singular vector the opposite sign.
        items, factors = ProcessGroup.get_current().run_on_rank_zero(
            lambda: factorize_events(timeline, period)
        )
        keys = self.encoder.item.get_id_keys(timeline.log.items.hashes[items])
        rows = torch.from_numpy(self.encoder.vocabulary.lookup_rows(keys)).long()
        rotation = nn.init.orthogonal_(torch.empty(factors.shape[1], self.model.config.width))
        for batch in (rows >= 0).nonzero()[:, 0].split(ROW_BATCH_SIZE):
            vectors = torch.from_numpy(factors)[batch] @ rotation
            self.table.write_rows(rows[batch], self.table.read_rows(rows[batch]) + vectors)
