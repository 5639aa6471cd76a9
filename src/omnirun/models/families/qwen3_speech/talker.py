"""Loads the talker, its code predictor, its codec and, for a Base checkpoint, its encoders."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.kernels.linear import linear
from omnirun.models.api import CodePredictor, Model, Speech, longest_sequence
from omnirun.models.codecs.mimi.encoder import CodecEncoder
from omnirun.models.codecs.qwen3.codec import load_codec
from omnirun.models.families.qwen3_speech.prompt import TalkerPrompter
from omnirun.models.families.qwen3_speech.spec import (
    BaseCodecSpec,
    BaseSpec,
    CodecSpec,
    GenerationSpec,
    Limits,
    TalkerSpec,
    TTSSpec,
)
from omnirun.models.families.qwen3_speech.tokenizer import SpeechTokenizer
from omnirun.models.families.qwen3_speech.tts.cloner import Cloner
from omnirun.models.families.qwen3_speech.tts.speaker_encoder import SpeakerEncoder
from omnirun.models.layers.decoder import Decoder, DecoderFeatures, load_backbone
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.checkpoint import Checkpoint, ModelConfig
from omnirun.models.loading.weights import Reader, Weights
from omnirun.request.prepared import ABSENT
from omnirun.request.request import Request, TextLayout

_QWEN3 = DecoderFeatures(qk_norm=True)
_CONTROL_IDS = 1024  # the end of the talker's vocabulary: speakers, languages and markers, none of them audio
_MIN_FRAMES = 2


class Projection:
    def __init__(self, reader: Reader, inputs: int, inner: int, outputs: int) -> None:
        self._widen = (reader / "linear_fc1").linear(inner, inputs, bias=True)
        self._narrow = (reader / "linear_fc2").linear(outputs, inner, bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        return linear(F.silu(linear(x, self._widen)), self._narrow)


class RowEmbedding:
    """An input row's embedding: the sum of its codes' embeddings and its projected text embedding."""

    def __init__(self, spec: TalkerSpec, reader: Reader, text: Tensor, project: Projection) -> None:
        self._text, self._project, width = text, project, spec.hidden_size
        codebook = spec.code_predictor_config.vocab_size
        tables = [reader.tensor("model.codec_embedding.weight", spec.vocab_size, width)] + [
            reader.tensor(f"code_predictor.model.codec_embedding.{i}.weight", codebook, width)
            for i in range(spec.num_code_groups - 1)
        ]
        sizes = [len(table) for table in tables]
        self._codes = torch.cat(tables)
        self._starts = torch.tensor([0, *sizes[:-1]]).cumsum(0).to(reader.backend.device)
        self.tables = self._codes.split(sizes)

    def __call__(self, rows: Tensor) -> Tensor:
        codes, text = rows[:, :-1], rows[:, -1]
        audio = (self._codes[codes.clamp(min=0) + self._starts] * (codes != ABSENT)[..., None]).sum(1)
        return audio + self._project(self._text[text].to(audio.dtype))


def load_talker(checkpoint: Checkpoint, backend: Backend, config: ModelConfig) -> Model:
    spec = checkpoint.read("config", TTSSpec)
    talker = spec.talker_config
    generation = checkpoint.read("generation_config", GenerationSpec, optional=True)
    limits = checkpoint.read("omnirun", Limits, optional=True)
    codec_spec = checkpoint.read("speech_tokenizer/config", CodecSpec)
    tokenizer, clones = SpeechTokenizer(checkpoint), spec.tts_model_type == "base"
    max_len = longest_sequence(config.max_len, talker)

    weights, codec_weights = checkpoint.weights(), checkpoint.weights("speech_tokenizer")
    reader, text_width = Reader(weights, backend) / "talker", talker.text_hidden_size
    early = reader.for_embeddings(talker.num_hidden_layers)
    table = early.stored("model.text_embedding.weight", talker.text_vocab_size, text_width)
    project = Projection(early / "text_projection", text_width, text_width, talker.hidden_size)
    embed = RowEmbedding(talker, early, table, project)
    backbone = load_backbone(talker, _QWEN3, reader / "model", max_len)
    cloner = None
    if clones and backend.shard and backend.device.type == "meta":  # a rank that holds only backbone layers
        weights.skip("speaker_encoder.")
    elif clones:
        blank = embed(torch.tensor([_blank_row(spec)], device=backend.device))[0]
        cloner = _load_cloner(checkpoint, talker, weights, codec_weights, blank)
    speech = Speech(
        predictor=load_predictor(talker, reader / "code_predictor", embed.tables),
        codec=load_codec(codec_spec, Reader(codec_weights, codec_backend(config, backend)) / "decoder", max_len),
        kind=spec.tts_model_type,
        tokenize=tokenizer.text,
        voices=tuple(name.lower() for name in talker.spk_id or ()),
        cloner=cloner,
        link=None,
    )
    prompter = TalkerPrompter(spec, limits, tokenizer, generation.max_new_tokens)
    model = talker_model(spec, reader, embed, backbone, speech, prompter, max_len)
    weights.finish(unused=[])
    codec_weights.finish(unused=["encoder.*", "decoder.quantizer.rvq_*.input_proj.weight"])
    whole = not clones if generation.non_streaming_mode is None else generation.non_streaming_mode
    layout: TextLayout = "whole" if whole else "incremental"
    defaults = attrs.evolve(sampling_defaults(generation), min_tokens=_MIN_FRAMES, text_layout=layout)
    return attrs.evolve(model, defaults=defaults, notice=limits.notice)


def talker_model(
    spec: TTSSpec,
    reader: Reader,
    embed: RowEmbedding,
    backbone: Decoder,
    speech: Speech,
    prompter: TalkerPrompter,
    max_len: int,
) -> Model:
    size, eos = spec.talker_config.vocab_size, frozenset({spec.talker_config.codec_eos_token_id})
    return Model(
        embed=embed,
        encoder=None,
        backbone=backbone,
        head=(reader / "codec_head").linear(size, backbone.spec.hidden_size),
        speech=speech,
        max_len=max_len,
        blank_row=_blank_row(spec),
        eos_token_ids=eos,
        forbidden_token_ids=frozenset(range(max(size - _CONTROL_IDS, 0), size)) - eos,
        defaults=Request(),
        prompter=prompter,
        vocabulary=None,
        notice=None,
    )


def _blank_row(spec: TTSSpec) -> tuple[int, ...]:
    return (ABSENT,) * spec.talker_config.num_code_groups + (spec.tts_pad_token_id,)


def codec_backend(config: ModelConfig, backend: Backend) -> Backend:
    """The codec's signals stay in float32. Only what goes through its matrix products may be narrower."""
    narrow = config.codec_dtype == "bfloat16" or (config.codec_dtype == "auto" and backend.dtype == torch.bfloat16)
    return attrs.evolve(backend, dtype=torch.float32, matrix_dtype=torch.bfloat16 if narrow else None, quantizer=None)


def load_predictor(talker: TalkerSpec, reader: Reader, embeddings: tuple[Tensor, ...]) -> CodePredictor:
    spec, codebooks = talker.code_predictor_config, talker.num_code_groups
    if reader.backend.dtype == torch.float16:  # the published head's activations overflow it
        reader = attrs.evolve(reader, backend=attrs.evolve(reader.backend, dtype=torch.float32))
    projection = None
    if spec.hidden_size != talker.hidden_size:
        projection = (reader / "small_to_mtp_projection").linear(spec.hidden_size, talker.hidden_size, bias=True)
    return CodePredictor(
        decoder=Decoder(spec, _QWEN3, reader / "model", max_len=codebooks, paged=False),
        projection=projection,
        embeddings=embeddings,
        heads=tuple((reader / f"lm_head.{i}").linear(spec.vocab_size, spec.hidden_size) for i in range(codebooks - 1)),
    )


def _load_cloner(
    checkpoint: Checkpoint, talker: TalkerSpec, weights: Weights, codec_weights: Weights, blank: Tensor
) -> Cloner:
    speaker = checkpoint.read("config", BaseSpec).speaker_encoder_config
    if speaker.enc_dim != talker.hidden_size:
        raise ConfigError("config.json's enc_dim is not the talker's width. Use the config saved with these weights.")
    codec = checkpoint.read("speech_tokenizer/config", BaseCodecSpec).encoder_config
    host = Backend(device=torch.device("cpu"), dtype=torch.float32)
    return Cloner(
        SpeakerEncoder(speaker, Reader(weights, host) / "speaker_encoder"),
        CodecEncoder(codec, Reader(codec_weights, host) / "encoder", talker.num_code_groups),
        blank,
    )


def sampling_defaults(generation: GenerationSpec) -> Request:
    return Request(
        temperature=generation.temperature if generation.do_sample else 0.0,
        top_k=generation.top_k,
        top_p=generation.top_p,
        repetition_penalty=generation.repetition_penalty,
        mtp={
            "temperature": generation.subtalker_temperature if generation.subtalker_dosample else 0.0,
            "top_k": generation.subtalker_top_k,
            "top_p": generation.subtalker_top_p,
        },
    )
