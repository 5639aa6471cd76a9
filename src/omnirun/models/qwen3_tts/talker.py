"""Loads the talker, its code predictor, its codec and, for a Base checkpoint, its encoders."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.kernels.linear import linear
from omnirun.models.backend import Backend
from omnirun.models.checkpoint import Checkpoint, ModelConfig
from omnirun.models.decoder import Decoder, Family
from omnirun.models.model import CodePredictor, Model, Speech, longest_sequence
from omnirun.models.qwen3_tts.cloner import Cloner
from omnirun.models.qwen3_tts.codec import Codec
from omnirun.models.qwen3_tts.codec_encoder import CodecEncoder
from omnirun.models.qwen3_tts.prompt import TalkerPrompter
from omnirun.models.qwen3_tts.speaker_encoder import SpeakerEncoder
from omnirun.models.qwen3_tts.spec import (
    BaseCodecSpec,
    BaseSpec,
    CodecSpec,
    GenerationSpec,
    Limits,
    TalkerSpec,
    TTSSpec,
)
from omnirun.models.qwen3_tts.tokenizer import SpeechTokenizer
from omnirun.models.weights import Reader, Weights
from omnirun.request.prepared import ABSENT
from omnirun.request.request import Request

_QWEN3 = Family(qk_norm=True)
_CONTROL_IDS = 1024  # the end of the talker's vocabulary: speakers, languages and markers, none of them audio
_MIN_FRAMES = 2


class _RowEmbedding:
    """An input row's embedding: the sum of its codes' embeddings and its projected text embedding."""

    def __init__(self, spec: TalkerSpec, reader: Reader) -> None:
        width, text_width = spec.hidden_size, spec.text_hidden_size
        self._text = reader.stored("model.text_embedding.weight", spec.text_vocab_size, text_width)
        self._widen = (reader / "text_projection.linear_fc1").linear(text_width, text_width, bias=True)
        self._narrow = (reader / "text_projection.linear_fc2").linear(width, text_width, bias=True)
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
        return audio + linear(F.silu(linear(self._text[text].to(audio.dtype), self._widen)), self._narrow)


def load_talker(checkpoint: Checkpoint, backend: Backend, config: ModelConfig) -> Model:
    spec = checkpoint.read("config", TTSSpec)
    talker = spec.talker_config
    generation = checkpoint.read("generation_config", GenerationSpec, optional=True)
    limits = checkpoint.read("omnirun", Limits, optional=True)
    codec_spec = checkpoint.read("speech_tokenizer/config", CodecSpec)
    tokenizer, clones = SpeechTokenizer(checkpoint), spec.tts_model_type == "base"
    max_len = longest_sequence(config.max_len, talker.max_position_embeddings)

    weights, codec_weights = checkpoint.weights(), checkpoint.weights("speech_tokenizer")
    reader = Reader(weights, backend) / "talker"
    embed = _RowEmbedding(talker, reader)
    backbone = Decoder(talker, _QWEN3, reader / "model", max_len)
    head = (reader / "codec_head").linear(talker.vocab_size, talker.hidden_size)
    predictor = _load_predictor(talker, reader / "code_predictor", embed.tables)
    codec_backend = _codec_backend(config, backend)
    codec = Codec(codec_spec, Reader(codec_weights, codec_backend) / "decoder", max_len)
    blank_row = (ABSENT,) * talker.num_code_groups + (spec.tts_pad_token_id,)
    cloner = None
    if clones:
        blank = embed(torch.tensor([blank_row], device=backend.device))[0]
        cloner = _load_cloner(checkpoint, talker, weights, codec_weights, blank)
    weights.finish(unused=[])
    codec_weights.finish(unused=["encoder.*", "decoder.quantizer.rvq_*.input_proj.weight"])

    eos = frozenset({talker.codec_eos_token_id})
    return Model(
        embed=embed,
        backbone=backbone,
        head=head,
        speech=Speech(
            predictor=predictor,
            codec=codec,
            codec_dtype=codec_backend.matrix_dtype or codec_backend.dtype,
            kind=spec.tts_model_type,
            tokenize=tokenizer.text,
            voices=tuple(name.lower() for name in talker.spk_id or ()),
            cloner=cloner,
        ),
        max_len=max_len,
        blank_row=blank_row,
        eos_token_ids=eos,
        forbidden_token_ids=frozenset(range(talker.vocab_size - _CONTROL_IDS, talker.vocab_size)) - eos,
        defaults=_defaults(generation, clones),
        prompter=TalkerPrompter(spec, limits, tokenizer, generation.max_new_tokens),
        vocabulary=None,
        notice=limits.notice,
    )


def _codec_backend(config: ModelConfig, backend: Backend) -> Backend:
    """The codec's signals stay in float32. Only what goes through its matrix products may be narrower."""
    narrow = config.codec_dtype == "bfloat16" or (config.codec_dtype == "auto" and backend.dtype == torch.bfloat16)
    return attrs.evolve(backend, dtype=torch.float32, matrix_dtype=torch.bfloat16 if narrow else None, quantizer=None)


def _load_predictor(talker: TalkerSpec, reader: Reader, embeddings: tuple[Tensor, ...]) -> CodePredictor:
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


def _defaults(generation: GenerationSpec, clones: bool) -> Request:
    whole = not clones if generation.non_streaming_mode is None else generation.non_streaming_mode
    return Request(
        temperature=generation.temperature if generation.do_sample else 0.0,
        top_k=generation.top_k,
        top_p=generation.top_p,
        repetition_penalty=generation.repetition_penalty,
        min_tokens=_MIN_FRAMES,
        mtp={
            "temperature": generation.subtalker_temperature if generation.subtalker_dosample else 0.0,
            "top_k": generation.subtalker_top_k,
            "top_p": generation.subtalker_top_p,
        },
        text_layout="whole" if whole else "incremental",
    )
