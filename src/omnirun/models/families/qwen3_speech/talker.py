"""The pieces of a talker that Qwen3-TTS and Qwen3-Omni share."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.linear import Linear, linear
from omnirun.models.api import Model, Speech
from omnirun.models.families.qwen3_speech.prompt import TalkerPrompter
from omnirun.models.families.qwen3_speech.spec import GenerationSpec, TalkerSpec, TTSSpec
from omnirun.models.layers.decoder import Decoder
from omnirun.models.layers.decoder_layer import DecoderFeatures
from omnirun.models.loading.reader import Reader
from omnirun.request.prepared import ABSENT
from omnirun.request.request import Request

QWEN3 = DecoderFeatures(qk_norm=True)
_CONTROL_IDS = 1024  # the end of the talker's vocabulary: speakers, languages and markers, none of them audio


@attrs.frozen(kw_only=True)
class CodePredictor:
    """The talker's MTPWeights."""

    decoder: Decoder
    projection: Linear | None
    embeddings: tuple[Tensor, ...]
    heads: tuple[Linear, ...]


class Projection:
    """A two-layer MLP, from the text's width to the talker's."""

    def __init__(self, reader: Reader, inputs: int, inner: int, outputs: int) -> None:
        self._fc1 = (reader / "linear_fc1").linear(inner, inputs, bias=True)
        self._fc2 = (reader / "linear_fc2").linear(outputs, inner, bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        return linear(F.silu(linear(x, self._fc1)), self._fc2)


class RowEmbedding:
    """An input row is a frame's codes and then a text id. Its embedding is the sum of all of theirs."""

    def __init__(self, spec: TalkerSpec, reader: Reader, text_table: Tensor, project: Projection) -> None:
        self._text_table = text_table
        self._project = project
        codebook_size = spec.code_predictor_config.vocab_size
        lengths = {"model.codec_embedding.weight": spec.vocab_size}
        for i in range(spec.num_code_groups - 1):
            lengths[f"code_predictor.model.codec_embedding.{i}.weight"] = codebook_size
        tables = [reader.tensor(name, length, spec.hidden_size) for name, length in lengths.items()]
        # All codebooks lie in one table, so that one lookup serves a whole frame.
        sizes = [len(table) for table in tables]
        self._code_table = torch.cat(tables)
        self._offsets = torch.tensor([0, *sizes[:-1]]).cumsum(0).to(reader.backend.device)
        self.tables = self._code_table.split(sizes)
        for name, table in zip(lengths, self.tables, strict=True):
            reader.places.note(reader.prefix + name, table)

    def __call__(self, rows: Tensor, positions: Tensor | None = None) -> Tensor:
        codes = rows[:, :-1]  # [rows, codebooks]
        vectors = self._code_table[codes.clamp(min=0) + self._offsets]  # [rows, codebooks, width]
        audio = (vectors * (codes != ABSENT)[..., None]).sum(1)
        return audio + self._project(self._text_table[rows[:, -1]].to(audio.dtype))


def talker_model(
    spec: TTSSpec,
    reader: Reader,
    embed: RowEmbedding,
    backbone: Decoder,
    speech: Speech,
    prompter: TalkerPrompter,
    max_len: int,
) -> Model:
    vocab_size = spec.talker_config.vocab_size
    eos = frozenset({spec.talker_config.codec_eos_token_id})
    return Model(
        prompter=prompter,
        embed=embed,
        backbone=backbone,
        head=(reader / "codec_head").linear(vocab_size, backbone.spec.hidden_size),
        max_len=max_len,
        eos_token_ids=eos,
        speech=speech,
        blank_row=blank_row(spec),
        forbidden_token_ids=frozenset(range(max(vocab_size - _CONTROL_IDS, 0), vocab_size)) - eos,
    )


def blank_row(spec: TTSSpec) -> tuple[int, ...]:
    return (ABSENT,) * spec.talker_config.num_code_groups + (spec.tts_pad_token_id,)


def load_predictor(talker: TalkerSpec, reader: Reader, embeddings: tuple[Tensor, ...]) -> CodePredictor:
    spec = talker.code_predictor_config
    codebooks = talker.num_code_groups
    if reader.backend.dtype == torch.float16:  # the published head's activations overflow it
        reader = reader.with_backend(dtype=torch.float32)
    # The decoder is read once for each codebook, and only refines the first code. Under int4, all of it takes 4 bits.
    decoder_reader = attrs.evolve(reader / "model", may_be_int4=True)
    projection = None
    if spec.hidden_size != talker.hidden_size:
        projection = (reader / "small_to_mtp_projection").linear(spec.hidden_size, talker.hidden_size, bias=True)
    return CodePredictor(
        decoder=Decoder(spec, QWEN3, decoder_reader, max_len=codebooks, paged=False),
        projection=projection,
        embeddings=embeddings,
        heads=tuple((reader / f"lm_head.{i}").linear(spec.vocab_size, spec.hidden_size) for i in range(codebooks - 1)),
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
