"""The JSON files of a Qwen3-TTS checkpoint."""

from typing import Literal

import attrs

from omnirun.models.codecs.mimi.spec import MimiSpec
from omnirun.models.layers.decoder_layer import DecoderSpec
from omnirun.request.request import TextLayout
from omnirun.system.checking import Positive


@attrs.frozen(kw_only=True)
class PredictorSpec(DecoderSpec):
    vocab_size: Positive


@attrs.frozen(kw_only=True)
class TalkerSpec(DecoderSpec):
    code_predictor_config: PredictorSpec
    vocab_size: Positive
    text_vocab_size: Positive
    text_hidden_size: Positive
    num_code_groups: Positive
    codec_pad_id: int
    codec_bos_id: int
    codec_eos_token_id: int
    codec_think_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int
    codec_language_id: dict[str, int]
    spk_id: dict[str, int] | None = None
    spk_is_dialect: dict[str, str | bool] | None = None


@attrs.frozen(kw_only=True)
class TTSSpec:
    talker_config: TalkerSpec
    tokenizer_type: Literal["qwen3_tts_tokenizer_12hz"] = "qwen3_tts_tokenizer_12hz"
    tts_model_type: Literal["custom_voice", "voice_design", "base"]
    tts_model_size: str
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int


@attrs.frozen(kw_only=True)
class SpeakerEncoderSpec:
    enc_dim: Positive = 1024
    sample_rate: Positive = 24_000
    mel_dim: Positive = 128
    enc_channels: tuple[Positive, ...] = (512, 512, 512, 512, 1536)
    enc_kernel_sizes: tuple[Positive, ...] = (5, 3, 3, 3, 1)
    enc_dilations: tuple[Positive, ...] = (1, 2, 3, 4, 1)
    enc_attention_channels: Positive = 128
    enc_res2net_scale: Positive = 8
    enc_se_channels: Positive = 128


@attrs.frozen(kw_only=True)
class BaseSpec:
    """What only a Base checkpoint's config.json is read for. A fine-tuned one keeps the key without the weights."""

    speaker_encoder_config: SpeakerEncoderSpec


@attrs.frozen(kw_only=True)
class GenerationSpec:
    do_sample: bool = True
    temperature: float = 0.9
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.05
    subtalker_dosample: bool = True
    subtalker_temperature: float = 0.9
    subtalker_top_k: int = 50
    subtalker_top_p: float = 1.0
    max_new_tokens: Positive = 8192
    non_streaming_mode: bool | None = None  # None: true, except for a Base checkpoint


@attrs.frozen(kw_only=True)
class BaseCodecSpec:
    encoder_config: MimiSpec


@attrs.frozen(kw_only=True)
class Limits:
    """omnirun.json, in which a small voice says what it cannot do."""

    notice: str | None = None
    only_layout: TextLayout | None = None
    silent_characters: str | None = None  # a regular expression
