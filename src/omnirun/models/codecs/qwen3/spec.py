"""The codec's keys in a config.json."""

import attrs

from omnirun.models.layers.decoder_layer import DecoderSpec
from omnirun.system.checking import Positive


@attrs.frozen(kw_only=True)
class VocoderSpec(DecoderSpec):
    codebook_size: Positive
    decoder_dim: Positive
    num_quantizers: Positive
    sliding_window: Positive
    upsampling_ratios: list[Positive]
    upsample_rates: list[Positive]


@attrs.frozen(kw_only=True)
class CodecDecoderSpec(VocoderSpec):
    codebook_dim: Positive
    latent_dim: Positive


@attrs.frozen(kw_only=True)
class CodecSpec:
    decoder_config: CodecDecoderSpec
    output_sample_rate: Positive
