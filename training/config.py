"""Training options. `--set` overrides any field here, or of `ModelConfig`."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from ccformer.common.errors import UserError
from ccformer.model.config import PRESETS, ModelConfig
from ccformer.model.registry import MODELS

Fraction = Annotated[float, Field(ge=0, lt=1)]

ARCHITECTURE_FIELDS = [
    field.name
    for field in dataclasses.fields(ModelConfig)
    if field.default is not dataclasses.MISSING and field.name not in ("model", "counter_count")
]
PER_RUN_SETTINGS = ("epochs", "max_steps", "device", "precision")
"""A continual run does not inherit these from its parent."""


class TrainingConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = "ccformer"
    preset: str = "small"
    architecture: dict[str, Any] = {}
    """Fields of `ModelConfig` that differ from the preset's."""

    epochs: PositiveInt | None = None
    """By default, fewer for a larger log."""
    recent_fraction: Fraction = 0.1
    """After the epochs, one more pass covers this newest fraction of the training events."""
    max_steps: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    batch_targets: PositiveInt = 1024
    """Events to predict in one step, over all processes. A small log gets smaller batches."""
    request_targets: PositiveInt = 16
    """The maximum number of events to predict from one encoding of a history."""
    request_scale: PositiveInt | None = None
    """Multiplies the size of requests. By default, 4 for a large log, or else 1."""
    negatives: PositiveInt = 3
    """Items sampled for each event of an action log."""

    optimizer: Literal["muon", "adamw"] = "muon"
    """For the hidden matrices. The other dense weights always use AdamW."""
    learning_rate: PositiveFloat = 2e-3
    weight_decay: NonNegativeFloat = 0.01
    table_learning_rate: PositiveFloat = 0.03

    item_dropout: Fraction | None = None
    """The probability that an item's id becomes "unknown". By default, the rate of new items."""
    user_dropout: Fraction = 0.5
    feature_dropout: Fraction = 0.03

    table: Literal["fp32", "int8"] = "fp32"
    """The embedding table's data type in training. It is always served as INT8."""
    hash_above: PositiveInt = 1_000_000
    """With more items or users than this, all but the most frequent share rows."""

    device: str = "auto"
    cuda_graphs: bool = False
    """Run each step on a single GPU as a CUDA graph."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    evaluation_rows: PositiveInt = 200_000
    """A held-out period with more events than this is evaluated on a sample of its users."""
    checkpoint_seconds: NonNegativeFloat = 30

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a validated copy with these fields changed. Values may be strings."""
        names = [*ARCHITECTURE_FIELDS, *(f for f in type(self).model_fields if f != "architecture")]
        fields = self.model_dump()
        for name, value in overrides.items():
            if name not in names:
                raise UserError(f"there is no setting {name!r}: choose from {', '.join(names)}")
            (fields["architecture"] if name in ARCHITECTURE_FIELDS else fields)[name] = value
        for name, choices in (("model", MODELS), ("preset", PRESETS)):
            if fields[name] not in choices:
                raise UserError(f"{name} {fields[name]!r} is not one of {', '.join(choices)}")
        try:
            config = self.model_validate(fields)
            config.build_model_config()
        except ValidationError as error:
            detail = error.errors()[0]
            raise UserError(": ".join([*map(str, detail["loc"]), detail["msg"]])) from error
        return config

    def derive_fine_tuning_config(self) -> Self:
        """One pass by default, at a quarter of `learning_rate` to limit catastrophic forgetting."""
        fields = {"epochs": self.epochs or 1, "learning_rate": self.learning_rate / 4}
        return self.model_copy(update={**fields, "recent_fraction": 0.0})

    def build_model_config(self, **sizes: int) -> ModelConfig:
        """`sizes` are the fields that depend on the log. Each defaults to 1."""
        placeholders = dict.fromkeys(
            ("tasks", "actions", "item_slots", "user_slots", "context_slots"), 1
        )
        fields = {**PRESETS[self.preset], **self.architecture, **placeholders, **sizes}
        return TypeAdapter(ModelConfig).validate_python({**fields, "model": self.model})
