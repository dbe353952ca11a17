"""A model's size and switches. Every model reads the fields that apply to it."""

from dataclasses import dataclass
from typing import Literal, TypedDict

_MINIMUMS = {"history": 2, "counter_count": 0, "dropout": 0}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model: str = "ccformer"

    tasks: int
    actions: int
    item_slots: int
    user_slots: int
    context_slots: int
    counter_count: int = 0
    """Dense counter inputs per candidate. Like the fields above, it follows from the log."""

    width: int = 64
    """d"""
    blocks: int = 3
    history: int = 256
    """L: the sequence length, including the start token."""
    heads: int = 4
    user_tokens: int = 8
    dropout: float = 0.0

    group_events: int = 8
    """m: neighboring events that are encoded and mixed together."""
    group_channels: int = 16
    """n: channels that are mixed together."""
    kernel: int = 3
    """k"""
    stride: int = 2
    """s"""

    temporal_encoding: bool = True
    mixing: Literal["subspace", "attention", "none"] = "subspace"
    compression: bool = True
    recency_bias: bool = True
    """Not in the paper: attention logits decrease with an event's age."""
    live_counters: bool = True
    """Not in the paper: whether a new model gets counter inputs."""
    paper_exact: bool = False
    """Selects the paper's model: overrides `recency_bias` and `live_counters` to false."""

    def __post_init__(self) -> None:
        if self.paper_exact:
            object.__setattr__(self, "recency_bias", False)
            object.__setattr__(self, "live_counters", False)
        for name, value in vars(self).items():
            if type(value) is int and value < (minimum := _MINIMUMS.get(name, 1)):
                raise ValueError(f"{name} must be at least {minimum}")
        if not 0 <= self.dropout < 1:
            raise ValueError("dropout must be at least 0 and less than 1")
        for divisor in ("heads", "group_channels"):
            if self.width % getattr(self, divisor):
                raise ValueError(f"width {self.width} must be a multiple of {divisor}")
        if self.kernel < self.stride:
            raise ValueError("kernel must be at least stride, or events would be skipped")


class Preset(TypedDict):
    width: int
    blocks: int
    history: int


PRESETS: dict[str, Preset] = {
    "small": {"width": 64, "blocks": 3, "history": 256},
    "standard": {"width": 128, "blocks": 4, "history": 1024},
    "paper": {"width": 256, "blocks": 8, "history": 1024},
}
