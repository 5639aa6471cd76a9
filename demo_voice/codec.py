"""Frames as 16 codes: levels (compressed band amplitudes), rotated to principal axes and product-quantized."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

GROUPS = [2, 3, 3, 4, 4, 4, 4, 5, 5, 5, 6, 6, 7, 7, 7, 8]  # principal axes per code, strongest first
AXES = sum(GROUPS)
CODEBOOK = 256
KNOTS, SHARPNESS = torch.arange(4.0), 4.0
SLOPES = 3.0**KNOTS / SHARPNESS


def expand(level: Tensor) -> Tensor:
    """A roughly exponential curve made of four GELUs, so that a ConvNeXt block can compute it."""
    return F.gelu(SHARPNESS * (level[..., None] - KNOTS)) @ SLOPES


def compress(amplitude: Tensor) -> Tensor:
    """The inverse of `expand`."""
    levels = torch.linspace(0, 6, 2000)
    return torch.from_numpy(np.interp(amplitude, expand(levels), levels)).float()


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    """[n, axes], [CODEBOOK, axes] -> [n]"""
    return torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)


def kmeans(points: Tensor) -> Tensor:
    """[n, axes] -> [CODEBOOK, axes]"""
    distinct = points.unique(dim=0)  # silence repeats
    if len(distinct) < CODEBOOK:
        raise ValueError(
            f"the recordings have {len(distinct)} distinct frames, and {CODEBOOK} are needed. Record more."
        )
    centres: Tensor = distinct[torch.randperm(len(distinct))[:CODEBOOK]]
    for _ in range(20):
        owners = nearest(points, centres)[:, None].expand_as(points)
        centres = centres.scatter_reduce(0, owners, points, "mean", include_self=False)
    return centres


class Codec(NamedTuple):
    mean: Tensor  # [STEPS * BANDS]
    axes: Tensor  # [STEPS * BANDS, AXES]
    centres: list[Tensor]  # per code [CODEBOOK, its axes]

    @classmethod
    def fit(cls, levels: Tensor) -> Self:
        """From levels [frames, STEPS * BANDS]."""
        mean = levels.mean(0)
        axes = torch.linalg.svd(levels - mean, full_matrices=False).Vh[:AXES].T.contiguous()
        return cls(mean, axes, [kmeans(part) for part in ((levels - mean) @ axes).split(GROUPS, 1)])

    def project(self, levels: Tensor) -> Tensor:
        """[frames, STEPS * BANDS] -> [frames, AXES]"""
        return (levels - self.mean) @ self.axes

    def encode(self, points: Tensor) -> Tensor:
        """[frames, AXES] -> [frames, 16]"""
        return torch.stack([nearest(*pair) for pair in zip(points.split(GROUPS, 1), self.centres, strict=True)], 1)

    def codebooks(self) -> Tensor:
        """[16, CODEBOOK, AXES]; a frame's point is the sum of its codes' rows."""
        rows: Tensor = torch.block_diag(*self.centres)
        return rows.view(len(GROUPS), CODEBOOK, AXES)
