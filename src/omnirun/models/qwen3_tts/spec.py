"""The JSON files of a Qwen3-TTS checkpoint."""

from typing import Literal

import attrs

from omnirun.checking import Positive
from omnirun.models.decoder import DecoderSpec
from omnirun.request.request import TextLayout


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
    non_streaming_mode: bool = True


@attrs.frozen(kw_only=True)
class CodecDecoderSpec(DecoderSpec):
    codebook_size: Positive
    codebook_dim: Positive
    latent_dim: Positive
    decoder_dim: Positive
    num_quantizers: Positive
    sliding_window: Positive
    upsampling_ratios: list[Positive]
    upsample_rates: list[Positive]


@attrs.frozen(kw_only=True)
class CodecSpec:
    decoder_config: CodecDecoderSpec
    output_sample_rate: Positive


@attrs.frozen(kw_only=True)
class Limits:
    """omnirun.json, in which a small voice says what it cannot do."""

    notice: str | None = None
    only_layout: TextLayout | None = None
    silent_characters: str | None = None  # a regular expression
