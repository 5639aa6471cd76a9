"""Loads the talker and Code2Wav. They are Qwen3-TTS's parts, with experts, and with the thinker's embeddings."""

import attrs
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.models.api import FlatLayout, Model, Speech, ThinkerLink
from omnirun.models.codecs.qwen3.codec import Codec
from omnirun.models.codecs.qwen3.spec import VocoderSpec
from omnirun.models.codecs.qwen3.vocoder import load_vocoder
from omnirun.models.families.qwen3_speech.omni.spec import OmniSpec, SpeakingSpec, TalkerGenerationSpec
from omnirun.models.families.qwen3_speech.prompt import TalkerPrompter
from omnirun.models.families.qwen3_speech.spec import GenerationSpec, Limits, TalkerSpec, TTSSpec
from omnirun.models.families.qwen3_speech.talker import (
    Projection,
    RowEmbedding,
    load_predictor,
    sampling_defaults,
    talker_model,
)
from omnirun.models.families.qwen3_speech.tokenizer import SpeechTokenizer
from omnirun.models.layers.conv import History
from omnirun.models.layers.decoder import load_backbone
from omnirun.models.layers.decoder_layer import DecoderFeatures
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.context import LoadContext
from omnirun.models.loading.reader import Reader
from omnirun.request.request import Request

_SAMPLE_RATE = 24_000
_DEFAULT_VOICE = "ethan"


class _MeanOfCodes:
    """Code2Wav's entry: the mean of a frame's code embeddings."""

    tail_channels = 0
    output_proj = None

    def __init__(self, spec: VocoderSpec, reader: Reader) -> None:
        table = reader.tensor("code_embedding.weight", spec.num_quantizers * spec.codebook_size, spec.hidden_size)
        self.vectors = table.unflatten(0, (spec.num_quantizers, -1))

    def __call__(self, vectors: Tensor, history: History) -> Tensor:
        return vectors.mean(2)


def has_talker(checkpoint: Checkpoint) -> bool:
    return checkpoint.read("config", OmniSpec).enable_audio_output


def load(context: LoadContext) -> Model:
    checkpoint = context.checkpoint
    if not has_talker(checkpoint):
        raise ConfigError(f"'{checkpoint.name}' has no talker. Use it as a text model, or use Qwen3-Omni Instruct.")
    omni = checkpoint.read("config", SpeakingSpec)
    generation = checkpoint.read("generation_config", TalkerGenerationSpec, optional=True)
    spec = _as_tts(omni)
    talker = spec.talker_config
    tokenizer = SpeechTokenizer(checkpoint, optional=True)
    role = [omni.im_start_token_id, omni.assistant_token_id]
    prompter = TalkerPrompter(spec, Limits(), tokenizer, generation.talker_max_new_tokens, role=role)
    max_len = context.max_len(talker)

    weights = checkpoint.weights()
    reader = Reader(weights, context.backend) / "talker"
    widths = talker.text_hidden_size, talker.intermediate_size, talker.hidden_size
    embeddings = Reader(weights, context.backend).for_embeddings(talker.num_hidden_layers)
    table = embeddings.table("thinker.model.embed_tokens.weight", talker.text_vocab_size, talker.text_hidden_size)
    project_text = Projection(embeddings / "talker.text_projection", *widths)
    embed = RowEmbedding(talker, embeddings / "talker", table, project_text)
    project_hidden = Projection(reader / "hidden_projection", *widths)
    features = DecoderFeatures(qk_norm=True, experts=True, shared_expert=True)
    backbone = load_backbone(talker, features, reader / "model", max_len)

    speech = Speech(
        mtp=load_predictor(talker, reader / "code_predictor", embed.tables),
        codec=_load_code2wav(omni.code2wav_config, Reader(weights, context.codec_backend) / "code2wav", max_len),
        layout=FlatLayout(codes_per_step=talker.num_code_groups),
        tokenize=tokenizer.text,
        voices=tuple(talker.spk_id or ()),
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
    return attrs.evolve(model, defaults=_defaults(generation), encoder=lambda hidden, length: project_hidden(hidden))


def _load_code2wav(spec: VocoderSpec, reader: Reader, max_frames: int) -> Codec:
    vocoder = load_vocoder(spec, reader, spec.hidden_size, trims=True)
    return Codec(spec, reader, _MeanOfCodes(spec, reader), vocoder, _SAMPLE_RATE, max_frames)


def _defaults(given: TalkerGenerationSpec) -> Request:
    generation = GenerationSpec(
        **{name.removeprefix("talker_"): value for name, value in attrs.asdict(given).items()},
        subtalker_dosample=given.talker_do_sample,
        subtalker_temperature=1.0,
        subtalker_top_p=0.8,
    )
    return attrs.evolve(sampling_defaults(generation), text_layout="incremental")


def _as_tts(omni: SpeakingSpec) -> TTSSpec:
    """The talker's config as Qwen3-TTS spells it, which is what the shared code reads."""
    own = omni.talker_config
    thinker = omni.thinker_config.text_config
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
