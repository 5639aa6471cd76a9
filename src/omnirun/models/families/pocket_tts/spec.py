"""The keys of Pocket TTS's JSON files. The defaults are those of transformers, and of the published checkpoint."""

from typing import Annotated, Literal

import attrs
from msgspec import Meta

from omnirun.models.codecs.mimi.spec import MimiLayersSpec
from omnirun.models.layers.decoder_layer import DecoderSpec
from omnirun.models.layers.rope import RopeSpec
from omnirun.system.checking import Count, Positive

Seconds = Annotated[float, Meta(ge=0, le=10)]
FewFrames = Annotated[int, Meta(ge=0, le=250)]


@attrs.frozen(kw_only=True)
class FlowSpec:
    hidden_size: Positive = 512
    num_hidden_layers: Positive = 6
    frequency_embedding_size: Positive = 256
    hidden_act: Literal["silu"] = "silu"
    layer_norm_eps: float = 1e-6
    rms_norm_eps: float = 1e-5
    flow_type: Literal["lsd", "drifting"] = "lsd"


@attrs.frozen(kw_only=True)
class PocketSpec:
    """config.json"""

    flow_head_config: FlowSpec = attrs.Factory(FlowSpec)
    vocab_size: Positive = 4004
    hidden_size: Positive = 1024
    intermediate_size: Positive = 4096
    num_hidden_layers: Positive = 6
    num_attention_heads: Positive = 16
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    hidden_act: Literal["gelu", "gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-5
    attention_bias: bool = False
    max_position_embeddings: Positive = 8192
    rope_parameters: RopeSpec | None = None
    latent_dim: Positive = 32
    audio_prompt_bos_token_id: Count = 4002
    audio_bos_token_id: Count = 4003
    frame_rate: float = 12.5

    @property
    def backbone(self) -> DecoderSpec:
        return DecoderSpec(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_hidden_layers=self.num_hidden_layers,
            num_attention_heads=self.num_attention_heads,
            num_key_value_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            max_position_embeddings=self.max_position_embeddings,
            rms_norm_eps=self.layer_norm_eps,
            attention_bias=self.attention_bias,
            rope_parameters=self.rope_parameters,
        )


@attrs.frozen(kw_only=True)
class CodecSpec(MimiLayersSpec):
    """The codec's config.json."""

    model_type: Literal["pocket_tts_audio_tokenizer"]
    latent_dim: Positive
    latent_stride: Positive
    encoder_config: dict[str, object] | None = attrs.Factory(dict)  # null if it was saved without its encoder


@attrs.frozen(kw_only=True)
class GenerationSpec:
    """generation_config.json"""

    do_sample: bool | None = None
    temperature: float | None = None
    num_flow_steps: Positive = 1
    eos_threshold: float = -4.0
    min_frames_before_eos: FewFrames = 6


@attrs.frozen(kw_only=True)
class PauseSpec:
    """How a recording is made to end on a short pause."""

    end_on_pause: bool = True
    pause_duration: Seconds = 0.08
    fade_out_duration: Seconds = 0.02
    silence_floor_db: Annotated[float, Meta(gt=0)] = 35.0
    analysis_frame_duration: Seconds = 0.02


@attrs.frozen(kw_only=True)
class CodecName:
    audio_tokenizer_name_or_path: str = "eustlb/pocket-tts-audio-tokenizer"


@attrs.frozen(kw_only=True)
class ProcessorSpec:
    """processor_config.json"""

    audio_tokenizer: CodecName = attrs.Factory(CodecName)
    feature_extractor: PauseSpec = attrs.Factory(PauseSpec)
    short_text_max_words: Count = 4
    frames_after_eos_short_text: FewFrames = 4
    frames_after_eos: FewFrames = 2
    fade_in_duration: Seconds = 0.005
