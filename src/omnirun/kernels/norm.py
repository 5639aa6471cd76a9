"""Normalization, rounded as transformers rounds it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS normalization over the last dimension, rounded as transformers rounds it."""
    x_float = x.float()
    variance = x_float.square().mean(-1, keepdim=True)
    return weight * (x_float * torch.rsqrt(variance + eps)).to(x.dtype)


def normalize(x: Tensor, norm: Tensor, eps: float) -> Tensor:
    """`norm` is the weight [width] of an RMS norm, or the weight and the bias [2, width] of a LayerNorm."""
    if norm.dim() == 1:
        return rms_norm(x, norm, eps)
    weight, bias = norm.float().unbind()
    return F.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)
