"""A decoder layer's matrix product, together with the norm before it and the activation or residual after it."""

import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.norm import rms_norm

# A product of this many rows is bound by reading its weight, and gpu/products.py reads the weight only once for it.
MAX_FUSED_ROWS = 8


def project(
    x: Tensor,  # [rows, inputs]
    layer: Linear,
    *,
    norm: Tensor | None = None,  # [inputs]: the weight of an RMS norm that `x` passes through first
    eps: float = 0.0,
    gated: bool = False,  # whether the layer's outputs are gates and then values, which become silu(gate) * value
    residual: Tensor | None = None,  # it has the result's shape, and is added last
) -> Tensor:  # [rows, outputs], or if gated [rows, outputs / 2]
    if norm is not None:
        x = rms_norm(x, norm, eps)
    y = linear(x, layer)
    if gated:
        gate, up = y.chunk(2, 1)
        y = F.silu(gate) * up
    return y if residual is None else residual + y
