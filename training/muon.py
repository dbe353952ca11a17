"""Muon (Jordan et al., 2024): momentum whose singular values are all set to about 1.

torch.optim.Muon iterates over matrices one by one in bf16, which most CPUs only emulate. Here
matrices of one shape are one fp32 batch.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

_MIN_SIZE = 32
_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.1
_UPDATE_RMS = 0.4
"""Of an update's elements, in units of the learning rate. AdamW's is about 0.2."""
_NEWTON_SCHULZ_STEPS = 5
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315


def is_hidden_matrix(parameter: Tensor) -> bool:
    """Input and output layers with few features are better left to AdamW."""
    return parameter.ndim == 2 and min(parameter.shape) >= _MIN_SIZE


class Muon:
    """For matrices of one shape."""

    def __init__(self, matrices: list[Tensor]) -> None:
        self._matrices = matrices
        self.momentum = matrices[0].new_zeros(len(matrices), *matrices[0].shape)

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor) -> None:
        gradients = torch.stack([cast(Tensor, matrix.grad) for matrix in self._matrices])
        self.momentum.lerp_(gradients, 1 - _MOMENTUM)
        updates = orthogonalize_matrices(gradients.lerp_(self.momentum, _MOMENTUM))
        updates *= learning_rate * (_UPDATE_RMS * max(updates.shape[1:]) ** 0.5)
        torch._foreach_mul_(self._matrices, 1 - learning_rate * _WEIGHT_DECAY)
        torch._foreach_sub_(self._matrices, updates.unbind())


def create_muon_optimizers(matrices: Sequence[Tensor]) -> list[Muon]:
    shapes = dict.fromkeys(matrix.shape for matrix in matrices)
    return [Muon([x for x in matrices if x.shape == shape]) for shape in shapes]


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration, which leaves most singular values between 0.7 and 1.2."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    x: Tensor = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        x = torch.baddbmm(x, polynomial, x, beta=_LINEAR)
    return x
