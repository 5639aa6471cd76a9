"""Rotary position embeddings and their scalings."""

import math
from typing import Literal

import attrs
import torch
from torch import Tensor

from omnirun.errors import ConfigError

RopeType = Literal["default", "linear", "dynamic", "llama3", "yarn"]


@attrs.frozen(kw_only=True)
class RopeSpec:
    """`rope_scaling` or `rope_parameters` in a config.json."""

    rope_type: RopeType | None = None
    type: RopeType | None = None  # the older name
    rope_theta: float | None = None
    factor: float = 1.0
    original_max_position_embeddings: int | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    mscale: None = None  # DeepSeek's variant of YaRN is refused

    @property
    def kind(self) -> RopeType:
        return self.rope_type or self.type or "default"


def rope_table(spec: RopeSpec, theta: float, dim: int, trained_len: int, length: int) -> Tensor:
    """[length, 2, dim / 2]: each position's cosines and sines, in float32."""
    if dim % 2:
        raise ConfigError(f"config.json gives the odd head size {dim}, which rotary embeddings cannot have.")
    theta = spec.rope_theta or theta
    original = spec.original_max_position_embeddings or trained_len
    inv_freq = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)  # [dim / 2], radians per position
    gain = 1.0
    # "dynamic" needs no branch: it scales only past max_position_embeddings, which is as far as an engine goes.
    if spec.kind == "linear":
        inv_freq = inv_freq / spec.factor
    elif spec.kind == "llama3":
        rotations = original / (2 * math.pi / inv_freq)  # within the original context length
        unscaled = ((rotations - spec.low_freq_factor) / (spec.high_freq_factor - spec.low_freq_factor)).clamp(0, 1)
        inv_freq = (1 - unscaled) * inv_freq / spec.factor + unscaled * inv_freq
    elif spec.kind == "yarn":
        # The indices of the frequencies that make beta_fast and beta_slow rotations within the original context length.
        low = dim / 2 * math.log(original / (2 * math.pi * spec.beta_fast), theta)
        high = dim / 2 * math.log(original / (2 * math.pi * spec.beta_slow), theta)
        if spec.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, dim - 1)
        ramp_length = (high - low) or 1e-3
        scaled = ((torch.arange(dim // 2, dtype=torch.float32) - low) / ramp_length).clamp(0, 1)
        inv_freq = scaled * inv_freq / spec.factor + (1 - scaled) * inv_freq
        gain = spec.attention_factor or (1 + 0.1 * math.log(max(spec.factor, 1)))
    angles = torch.arange(length, dtype=torch.float32)[:, None] * inv_freq  # [length, dim / 2]
    return gain * torch.stack([angles.cos(), angles.sin()], 1)
