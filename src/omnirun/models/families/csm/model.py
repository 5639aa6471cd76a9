"""Loads CSM from a checkpoint in transformers' layout."""

import functools

import attrs
import torch
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.kernels.linear import Linear
from omnirun.models.api import FlatLayout, Model, Speech
from omnirun.models.codecs.mimi.decoder import MimiDecoder
from omnirun.models.codecs.mimi.encoder import CodecEncoder
from omnirun.models.families.csm.prompt import Cloner, CsmPrompter, is_speaker
from omnirun.models.families.csm.spec import CsmSpec, GenerationSpec
from omnirun.models.layers.decoder import Decoder, load_backbone
from omnirun.models.layers.decoder_layer import DecoderFeatures
from omnirun.models.loading.backend import HOST
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.context import LoadContext
from omnirun.models.loading.reader import Reader
from omnirun.models.text.generation import read_generation
from omnirun.models.text.speech_text import PlainTokenizer
from omnirun.request.prepared import ABSENT
from omnirun.request.request import Request

_BACKBONE_TABLE = "backbone_model.embed_tokens.embed_audio_tokens.weight"
_DEPTH_TABLE = "depth_decoder.model.embed_tokens.weight"
_LLAMA_3_IDS = {"bos_token": 128_000, "eos_token": 128_001}
# The encoder reads its tensors by itself, and a checkpoint may use fewer codebooks than Mimi has.
_NOT_THE_DECODERS = ["codec_model.encoder*", "codec_model.downsample.*", "codec_model.quantizer.*"]


@attrs.frozen(kw_only=True)
class DepthDecoder:
    """The MTPWeights."""

    decoder: Decoder
    projection: Linear
    embeddings: tuple[Tensor, ...]
    heads: tuple[Linear, ...]


@attrs.frozen(kw_only=True)
class RowEmbedding:
    """A row's embedding is that of its text id, or else the sum of those of its codes."""

    code_table: Tensor  # [codebooks, vocab, width]
    text_table: Tensor  # [text vocab, width]
    dtype: torch.dtype

    def __call__(self, rows: Tensor, positions: Tensor) -> Tensor:
        is_text = rows[:, -1:] != ABSENT  # [rows, 1]
        ids = rows.clamp(min=0)
        codebooks = torch.arange(len(self.code_table), device=rows.device)
        audio = self.code_table[codebooks, ids[:, :-1]].float().sum(1)
        return torch.where(is_text, self.text_table[ids[:, -1]], audio).to(self.dtype)


def load(context: LoadContext) -> Model:
    checkpoint = context.checkpoint
    backend = context.backend
    spec = checkpoint.read("config", CsmSpec)
    mimi = spec.codec_config
    if min(spec.vocab_size, spec.depth_decoder_config.vocab_size) < mimi.codebook_size:
        raise ConfigError("config.json's vocab_size is below its codec's codebook_size, so it describes no CSM.")
    if spec.num_codebooks <= mimi.num_semantic_quantizers:
        raise ConfigError("config.json's num_codebooks leaves the depth decoder nothing to draw.")
    max_len = context.max_len(spec)
    prompter = _load_prompter(checkpoint, spec)

    weights = checkpoint.weights(published_dtype=torch.float32)
    reader = Reader(weights, backend)
    tables_reader = reader.for_embeddings(spec.num_hidden_layers)
    backbone_table, depth_table = _load_code_tables(spec, tables_reader)
    text_table = tables_reader.table("embed_text_tokens.weight", spec.text_vocab_size, spec.hidden_size)
    holds_only_layers = backend.device.type == "meta"  # as every rank of a pipeline but the first does
    speech = Speech(
        codec=MimiDecoder(mimi, Reader(weights, context.codec_backend) / "codec_model", spec.num_codebooks, max_len),
        layout=FlatLayout(codes_per_step=spec.num_codebooks),
        tokenize=prompter.tokenizer,
        mtp=_load_depth_decoder(spec, reader / "depth_decoder", depth_table),
        conditioner=None if holds_only_layers else Cloner(prompter, _load_encoder(checkpoint, spec)),
        voices=("0", "1"),
        is_own_voice=is_speaker,
        keep_voice=prompter.keep_voice,
        # transformers stops whatever the last codebook holds.
        stop_codes=(spec.codebook_eos_token_id,) * (spec.num_codebooks - 1),
        task_type="Base",
    )
    model = Model(
        prompter=prompter,
        embed=RowEmbedding(code_table=backbone_table, text_table=text_table, dtype=backend.dtype),
        backbone=load_backbone(spec, DecoderFeatures(), reader / "backbone_model", max_len),
        head=(reader / "lm_head").linear(spec.vocab_size, spec.hidden_size),
        max_len=max_len,
        eos_token_ids=frozenset(),
        speech=speech,
        blank_row=(ABSENT,) * (spec.num_codebooks + 1),
        forbidden_token_ids=frozenset(range(mimi.codebook_size, spec.vocab_size)),
        defaults=_defaults(read_generation(checkpoint, GenerationSpec)),
    )
    weights.finish(unused=_NOT_THE_DECODERS)
    return model


def _load_prompter(checkpoint: Checkpoint, spec: CsmSpec) -> CsmPrompter:
    tokenizer = PlainTokenizer(checkpoint, reads_tags=True)
    ids = _LLAMA_3_IDS | tokenizer.special_ids
    if max(ids["bos_token"], ids["eos_token"]) >= spec.text_vocab_size:
        raise ConfigError(f"'{checkpoint.name}' must name a bos_token and an eos_token in tokenizer_config.json.")
    return CsmPrompter(spec=spec, tokenizer=tokenizer, bos_id=ids["bos_token"], eos_id=ids["eos_token"])


def _load_code_tables(spec: CsmSpec, reader: Reader) -> tuple[Tensor, Tensor]:
    """The backbone's and the depth decoder's, each [codebooks, vocab, width]. If tied, either may be saved alone."""
    names = [_BACKBONE_TABLE, _DEPTH_TABLE]
    if spec.tie_codebooks_embeddings:
        names = [name for name in names if name in reader.weights] or [_BACKBONE_TABLE]
    tables = [reader.table(name, spec.num_codebooks * spec.vocab_size, spec.hidden_size) for name in names]
    shape = spec.num_codebooks, spec.vocab_size, spec.hidden_size
    return tables[0].view(shape), tables[-1].view(shape)


def _load_depth_decoder(spec: CsmSpec, reader: Reader, table: Tensor) -> DepthDecoder:
    depth = spec.depth_decoder_config
    codebook_size = spec.codec_config.codebook_size
    read = reader.deferred("codebooks_head.weight", spec.num_codebooks - 1, depth.hidden_size, depth.vocab_size)
    heads = functools.cache(read)

    def head(index: int) -> Linear:
        """It leaves out the ids that the codec lacks, so they cannot be drawn."""
        shape = codebook_size, depth.hidden_size
        return reader.layer(f"codebooks_head.{index}", shape, lambda: heads()[index].T[:codebook_size].contiguous())

    # The decoder is read once for each codebook, and only refines the first code. Under int4, all of it takes 4 bits.
    decoder_reader = attrs.evolve(reader / "model", may_be_int4=True)
    return DepthDecoder(
        decoder=Decoder(depth, DecoderFeatures(), decoder_reader, max_len=spec.num_codebooks, paged=False),
        projection=(reader / "model.inputs_embeds_projector").linear(depth.hidden_size, spec.hidden_size),
        embeddings=table.to(reader.backend.dtype).unbind(),
        heads=tuple(head(index) for index in range(spec.num_codebooks - 1)),
    )


def _load_encoder(checkpoint: Checkpoint, spec: CsmSpec) -> CodecEncoder:
    """It opens the weights anew, because it reads the same codebooks as the decoder."""
    reader = Reader(checkpoint.weights(published_dtype=torch.float32), HOST)
    return CodecEncoder(spec.codec_config, reader / "codec_model", spec.num_codebooks)


def _defaults(generation: GenerationSpec) -> Request:
    depth_temperature = generation.depth_decoder_temperature or 1.0
    return Request(
        temperature=(generation.temperature or 1.0) if generation.do_sample else 0.0,
        top_k=generation.top_k or 0,
        top_p=generation.top_p,
        repetition_penalty=generation.repetition_penalty,
        mtp={
            "temperature": depth_temperature if generation.depth_decoder_do_sample else 0.0,
            "top_k": generation.depth_decoder_top_k or 0,
            "top_p": generation.depth_decoder_top_p or 1.0,
        },
    )
