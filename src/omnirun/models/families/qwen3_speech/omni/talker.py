"""Loads the talker and Code2Wav. They are Qwen3-TTS's parts, with experts, and with the thinker's embeddings."""

import attrs
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.models.api import Model, Speech, ThinkerLink, longest_sequence
from omnirun.models.codecs.qwen3.codec import Codec
from omnirun.models.codecs.qwen3.vocoder import History, load_vocoder
from omnirun.models.families.qwen3_speech.omni.spec import OmniSpec, SpeakingSpec, TalkerGenerationSpec
from omnirun.models.families.qwen3_speech.prompt import TalkerPrompter
from omnirun.models.families.qwen3_speech.spec import GenerationSpec, Limits, TalkerSpec, TTSSpec, VocoderSpec
from omnirun.models.families.qwen3_speech.talker import (
    Projection,
    RowEmbedding,
    codec_backend,
    load_predictor,
    sampling_defaults,
    talker_model,
)
from omnirun.models.families.qwen3_speech.tokenizer import SpeechTokenizer
from omnirun.models.layers.decoder import DecoderFeatures, load_backbone
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.checkpoint import Checkpoint, ModelConfig
from omnirun.models.loading.weights import Reader

_SAMPLE_RATE = 24_000
_DEFAULT_VOICE = "ethan"


class _MeanOfCodes:
    tail_channels, leave = 0, None

    def __init__(self, spec: VocoderSpec, reader: Reader) -> None:
        table = reader.tensor("code_embedding.weight", spec.num_quantizers * spec.codebook_size, spec.hidden_size)
        self.vectors = table.unflatten(0, (spec.num_quantizers, -1))

    def __call__(self, vectors: Tensor, history: History) -> Tensor:
        return vectors.mean(2)


def load_omni_talker(checkpoint: Checkpoint, backend: Backend, config: ModelConfig) -> Model:
    if not checkpoint.read("config", OmniSpec).enable_audio_output:
        raise ConfigError(f"'{checkpoint.name}' has no talker. Use it as a text model, or use Qwen3-Omni Instruct.")
    omni = checkpoint.read("config", SpeakingSpec)
    spec, given = _as_tts(omni), checkpoint.read("generation_config", TalkerGenerationSpec, optional=True)
    talker, tokenizer = spec.talker_config, SpeechTokenizer(checkpoint, optional=True)
    max_len = longest_sequence(config.max_len, talker)

    weights = checkpoint.weights()
    reader, sizes = (
        Reader(weights, backend) / "talker",
        (talker.text_hidden_size, talker.intermediate_size, talker.hidden_size),
    )
    early = Reader(weights, backend).for_embeddings(talker.num_hidden_layers)
    table = early.stored("thinker.model.embed_tokens.weight", talker.text_vocab_size, sizes[0])
    embed = RowEmbedding(talker, early / "talker", table, Projection(early / "talker.text_projection", *sizes))
    project = Projection(reader / "hidden_projection", *sizes)
    backbone = load_backbone(
        talker, DecoderFeatures(qk_norm=True, experts=True, shared_expert=True), reader / "model", max_len
    )

    wav, wav_reader = omni.code2wav_config, Reader(weights, codec_backend(config, backend)) / "code2wav"
    vocoder = load_vocoder(wav, wav_reader, wav.hidden_size, trims=True)
    role = [omni.im_start_token_id, omni.assistant_token_id]
    prompter = TalkerPrompter(spec, Limits(), tokenizer, given.talker_max_new_tokens, role=role)
    speech = Speech(
        predictor=load_predictor(talker, reader / "code_predictor", embed.tables),
        codec=Codec(wav, wav_reader, _MeanOfCodes(wav, wav_reader), vocoder, _SAMPLE_RATE, max_len),
        kind=spec.tts_model_type,
        tokenize=tokenizer.text,
        voices=tuple(talker.spk_id or ()),
        cloner=None,
        link=ThinkerLink(
            layer=omni.talker_config.accept_hidden_layer,
            width=talker.text_hidden_size,
            vocab_size=talker.text_vocab_size,
            turn_id=omni.im_start_token_id,
            user_id=omni.user_token_id,
            assistant_id=omni.assistant_token_id,
            open=prompter.open,
        ),
    )
    model = talker_model(spec, reader, embed, backbone, speech, prompter, max_len)
    weights.finish(unused=["thinker.*"])
    generation = GenerationSpec(
        **{name.removeprefix("talker_"): value for name, value in attrs.asdict(given).items()},
        subtalker_dosample=given.talker_do_sample,
        subtalker_temperature=1.0,
        subtalker_top_p=0.8,
    )
    defaults = attrs.evolve(sampling_defaults(generation), text_layout="incremental")
    return attrs.evolve(model, defaults=defaults, encoder=lambda hidden, length: project(hidden))


def _as_tts(omni: SpeakingSpec) -> TTSSpec:
    own, thinker = omni.talker_config, omni.thinker_config.text_config
    voices = {name.lower(): token_id for name, token_id in own.speaker_id.items()}
    marks = {name: value for name, value in attrs.asdict(own).items() if name.startswith("codec_")}
    talker = TalkerSpec(
        **attrs.asdict(own.text_config, recurse=False),
        **marks,
        code_predictor_config=own.code_predictor_config,
        text_vocab_size=thinker.vocab_size,
        text_hidden_size=own.thinker_hidden_size,
        num_code_groups=own.num_code_groups,
        codec_think_id=own.codec_nothink_id,  # it has no languages to announce
        codec_language_id={},
        spk_id=dict(sorted(voices.items(), key=lambda voice: voice[0] != _DEFAULT_VOICE)),
    )
    return TTSSpec(
        talker_config=talker,
        tts_model_type="custom_voice",
        tts_model_size="omni",
        tts_pad_token_id=omni.tts_pad_token_id,
        tts_bos_token_id=omni.tts_bos_token_id,
        tts_eos_token_id=omni.tts_eos_token_id,
    )
