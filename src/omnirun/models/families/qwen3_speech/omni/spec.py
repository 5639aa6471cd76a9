"""The JSON files of a Qwen3-Omni checkpoint."""

from typing import Literal

import attrs

from omnirun.models.codecs.qwen3.spec import VocoderSpec
from omnirun.models.families.qwen3_speech.spec import PredictorSpec
from omnirun.models.layers.decoder_layer import DecoderSpec
from omnirun.system.checking import Count, Positive


@attrs.frozen(kw_only=True)
class TextSpec(DecoderSpec):
    vocab_size: Positive


@attrs.frozen(kw_only=True)
class AudioEncoderSpec:
    num_mel_bins: Positive
    d_model: Positive
    encoder_layers: Positive
    encoder_attention_heads: Positive
    encoder_ffn_dim: Positive
    downsample_hidden_size: Positive
    output_dim: Positive
    n_window: Positive  # half the mel frames that are convolved together
    n_window_infer: Positive  # the mel frames that attend to each other
    activation_function: Literal["gelu"] = "gelu"


@attrs.frozen(kw_only=True)
class MelSpec:
    """preprocessor_config.json"""

    sampling_rate: Positive = 16_000
    hop_length: Positive = 160
    n_fft: Positive = 400


@attrs.frozen(kw_only=True)
class ThinkerSpec:
    text_config: TextSpec
    audio_config: AudioEncoderSpec
    audio_token_id: int
    image_token_id: int
    video_token_id: int
    tie_word_embeddings: bool = False


@attrs.frozen(kw_only=True)
class OmniTalkerSpec:
    text_config: TextSpec
    code_predictor_config: PredictorSpec
    num_code_groups: Positive
    thinker_hidden_size: Positive
    accept_hidden_layer: Count
    speaker_id: dict[str, int]
    codec_pad_id: int
    codec_bos_id: int
    codec_eos_token_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int


@attrs.frozen(kw_only=True)
class OmniSpec:
    thinker_config: ThinkerSpec
    im_start_token_id: int
    im_end_token_id: int
    user_token_id: int
    assistant_token_id: int
    enable_audio_output: bool = True


@attrs.frozen(kw_only=True)
class SpeakingSpec(OmniSpec):
    """The Thinking and Captioner checkpoints lack these keys."""

    talker_config: OmniTalkerSpec
    code2wav_config: VocoderSpec
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int


@attrs.frozen(kw_only=True)
class TalkerGenerationSpec:
    talker_do_sample: bool = True
    talker_temperature: float = 0.9
    talker_top_k: int = 50
    talker_top_p: float = 1.0
    talker_repetition_penalty: float = 1.05
    talker_max_new_tokens: Positive = 4096
