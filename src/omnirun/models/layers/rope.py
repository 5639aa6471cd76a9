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
    speeds = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    gain = 1.0
    # "dynamic" scales only past max_position_embeddings, which is as far as an engine goes.
    if spec.kind == "linear":
        speeds = speeds / spec.factor
    elif spec.kind == "llama3":
        turns = original / (2 * math.pi / speeds)
        kept = ((turns - spec.low_freq_factor) / (spec.high_freq_factor - spec.low_freq_factor)).clamp(0, 1)
        speeds = (1 - kept) * speeds / spec.factor + kept * speeds
    elif spec.kind == "yarn":
        low, high = (dim / 2 * math.log(original / (2 * math.pi * n), theta) for n in (spec.beta_fast, spec.beta_slow))
        if spec.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        slowed = ((torch.arange(dim // 2, dtype=torch.float32) - low) / (high - low or 1e-3)).clamp(0, 1)
        speeds = slowed * speeds / spec.factor + (1 - slowed) * speeds
        gain = spec.attention_factor or 1 + 0.1 * math.log(max(spec.factor, 1))
    angles = torch.arange(length, dtype=torch.float32)[:, None] * speeds
    return gain * torch.stack([angles.cos(), angles.sin()], 1)
