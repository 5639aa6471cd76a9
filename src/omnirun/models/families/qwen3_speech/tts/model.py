"""Loads Qwen3-TTS: the talker, its code predictor, its codec and, for a Base checkpoint, its encoders."""

import attrs
import torch

from omnirun.errors import ConfigError
from omnirun.models.api import FlatLayout, Model, Speech
from omnirun.models.codecs.mimi.encoder import CodecEncoder
from omnirun.models.codecs.qwen3.codec import load_codec
from omnirun.models.codecs.qwen3.spec import CodecSpec
from omnirun.models.families.qwen3_speech.prompt import TalkerPrompter
from omnirun.models.families.qwen3_speech.spec import (
    BaseCodecSpec,
    BaseSpec,
    GenerationSpec,
    Limits,
    TalkerSpec,
    TTSSpec,
)
from omnirun.models.families.qwen3_speech.talker import (
    QWEN3,
    Projection,
    RowEmbedding,
    blank_row,
    load_predictor,
    sampling_defaults,
    talker_model,
)
from omnirun.models.families.qwen3_speech.tokenizer import SpeechTokenizer
from omnirun.models.families.qwen3_speech.tts.cloner import Cloner
from omnirun.models.families.qwen3_speech.tts.speaker_encoder import SpeakerEncoder
from omnirun.models.layers.decoder import load_backbone
from omnirun.models.loading.backend import HOST
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.context import LoadContext
from omnirun.models.loading.reader import Reader
from omnirun.models.loading.weights import Weights
from omnirun.models.text.generation import read_generation
from omnirun.request.request import Request

_MIN_FRAMES = 2
_TASK_TYPES = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}


def load(context: LoadContext) -> Model:
    checkpoint = context.checkpoint
    backend = context.backend
    spec = checkpoint.read("config", TTSSpec)
    talker = spec.talker_config
    generation = read_generation(checkpoint, GenerationSpec)
    limits = checkpoint.read("omnirun", Limits, optional=True)
    codec_spec = checkpoint.read("speech_tokenizer/config", CodecSpec)
    tokenizer = SpeechTokenizer(checkpoint)
    prompter = TalkerPrompter(spec, limits, tokenizer, generation.max_new_tokens)
    max_len = context.max_len(talker)

    weights = checkpoint.weights()
    codec_weights = checkpoint.weights("speech_tokenizer", published_dtype=torch.float32)
    reader = Reader(weights, backend) / "talker"
    embed = _load_embedding(talker, reader.for_embeddings(talker.num_hidden_layers))
    backbone = load_backbone(talker, QWEN3, reader / "model", max_len)

    cloner = None
    clones = spec.tts_model_type == "base"
    if clones and backend.shard and backend.device.type == "meta":  # this rank holds only backbone layers
        weights.skip("speaker_encoder.")
    elif clones:
        row = torch.tensor([blank_row(spec)], device=backend.device)
        speaker_encoder, codec_encoder = _load_encoders(checkpoint, talker, weights, codec_weights)
        cloner = Cloner(prompter, speaker_encoder, codec_encoder, embed(row)[0])
        set_blank = cloner.set_blank
        reader.places.after_update(lambda: set_blank(embed(row)[0]))

    speech = Speech(
        mtp=load_predictor(talker, reader / "code_predictor", embed.tables),
        codec=load_codec(codec_spec, Reader(codec_weights, context.codec_backend) / "decoder", max_len),
        layout=FlatLayout(codes_per_step=talker.num_code_groups),
        tokenize=tokenizer.text,
        conditioner=cloner,
        voices=() if clones else tuple(name.lower() for name in talker.spk_id or ()),
        task_type=_TASK_TYPES[spec.tts_model_type],
    )
    model = talker_model(spec, reader, embed, backbone, speech, prompter, max_len)
    weights.finish(unused=[])
    codec_weights.finish(unused=["encoder.*", "decoder.quantizer.rvq_*.input_proj.weight"])
    return attrs.evolve(model, defaults=_defaults(generation, clones), notice=limits.notice)


def _load_embedding(talker: TalkerSpec, reader: Reader) -> RowEmbedding:
    width = talker.text_hidden_size
    table = reader.table("model.text_embedding.weight", talker.text_vocab_size, width)
    reader.places.note(f"{reader.prefix}model.text_embedding.weight", table)
    project = Projection(reader / "text_projection", width, width, talker.hidden_size)
    return RowEmbedding(talker, reader, table, project)


def _load_encoders(
    checkpoint: Checkpoint, talker: TalkerSpec, weights: Weights, codec_weights: Weights
) -> tuple[SpeakerEncoder, CodecEncoder]:
    speaker = checkpoint.read("config", BaseSpec).speaker_encoder_config
    if speaker.enc_dim != talker.hidden_size:
        raise ConfigError("config.json's enc_dim is not the talker's width. Use the config saved with these weights.")
    codec = checkpoint.read("speech_tokenizer/config", BaseCodecSpec).encoder_config
    speaker_encoder = SpeakerEncoder(speaker, Reader(weights, HOST) / "speaker_encoder")
    codec_encoder = CodecEncoder(codec, Reader(codec_weights, HOST) / "encoder", talker.num_code_groups)
    return speaker_encoder, codec_encoder


def _defaults(generation: GenerationSpec, clones: bool) -> Request:
    whole = not clones if generation.non_streaming_mode is None else generation.non_streaming_mode
    defaults = sampling_defaults(generation)
    return attrs.evolve(defaults, min_tokens=_MIN_FRAMES, text_layout="whole" if whole else "incremental")
