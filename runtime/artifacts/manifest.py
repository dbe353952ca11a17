"""The metadata of a version. Field names are part of the version format."""

from typing import Any

from pydantic import BaseModel

from ccformer.features.spec import FeatureSpec

FORMAT_VERSION = 2


class GraphSpec(BaseModel):
    """The input shapes of a version's two graphs."""

    alignment: int
    """Histories are padded to a multiple of this length."""
    memory_strides: list[int] | None = None
    """History positions per token of each state tensor, if a history can be encoded in chunks."""
    carry_shape: tuple[int, ...] | None = None
    """Of the tensor that one chunk passes to the next."""


class ParityResult(BaseModel):
    """What export measured for one engine, precision and device."""

    error: float
    """The largest difference of a probability from PyTorch's, on the same table."""
    auc_loss: float | None = None
    """Against the trained model, for the task that loses most."""
    real_row_count: int = 0
    passed: bool = True

    @property
    def is_verified(self) -> bool:
        """Whether real rows were checked. Format 1 shows that only by an AUC loss."""
        return self.real_row_count > 0 or self.auc_loss is not None


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    name: str
    version: str
    created: int
    model: str
    architecture: dict[str, Any]
    tasks: list[str]
    spec: FeatureSpec
    graphs: GraphSpec
    trained_through: int
    """The model has learned from no row at or after this time."""
    report: dict[str, Any]
    """`report["test"][task]` contains auc, gauc and logloss, except after a refit."""
    parity: dict[str, ParityResult] = {}
    """Keyed by "ENGINE PRECISION DEVICE"."""
    refused_precisions: list[str] = []
    """Format 1's record of the precisions that failed the parity check."""
    checksums: dict[str, str] = {}
