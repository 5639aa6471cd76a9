"""Orthogonalized momentum in float32. torch's own Muon uses bfloat16, which most processors emulate."""

from collections.abc import Sequence

import torch
from torch import Tensor

DECAY = 0.05


def orthogonalize(matrix: Tensor) -> Tensor:
    """Moves every singular value near 1, by Newton-Schulz iteration."""
    tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


class Muon:
    def __init__(self, matrices: Sequence[Tensor]) -> None:
        self._matrices, self._momenta = matrices, [torch.zeros_like(matrix) for matrix in matrices]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            assert matrix.grad is not None
            direction = orthogonalize(matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.07), 0.93))
            scale = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
            matrix.mul_(1 - DECAY * rate).sub_(direction, alpha=scale * rate)
