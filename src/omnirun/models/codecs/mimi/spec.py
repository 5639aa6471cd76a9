"""Mimi's keys in a config.json."""

from typing import Literal

import attrs

from omnirun.models.layers.rope import RopeSpec
from omnirun.system.checking import Positive

MIMI_STRIDE = 2  # the transformer's time steps in a frame of codes


@attrs.frozen(kw_only=True)
class MimiLayersSpec:
    """All but the quantizer."""

    sampling_rate: Positive
    num_filters: Positive
    upsampling_ratios: list[Positive]
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    head_dim: Positive
    sliding_window: Positive
    kernel_size: Positive = 7
    residual_kernel_size: Positive = 3
    last_kernel_size: Positive = 3
    compress: Positive = 2
    hidden_act: Literal["gelu", "gelu_pytorch_tanh"] = "gelu"
    norm_eps: float = 1e-5
    rope_theta: float = 10_000
    rope_parameters: RopeSpec = attrs.Factory(RopeSpec)
    # Mimi has these options, and no published checkpoint uses another value.
    audio_channels: Literal[1] = 1
    use_causal_conv: Literal[True] = True
    use_conv_shortcut: Literal[False] = False
    num_residual_layers: Literal[1] = 1
    pad_mode: Literal["constant"] = "constant"


@attrs.frozen(kw_only=True)
class MimiSpec(MimiLayersSpec):
    codebook_size: Positive
    codebook_dim: Positive
    num_semantic_quantizers: Positive = 1
