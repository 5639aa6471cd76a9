"""Loads Pocket TTS from a checkpoint in transformers' layout, and its codec from a checkpoint of its own."""

import attrs
import torch
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.kernels.linear import Linear, linear
from omnirun.models.api import LatentLayout, Model, Speech
from omnirun.models.families.pocket_tts.codec import PocketDecoder, PocketEncoder
from omnirun.models.families.pocket_tts.ending import STOP, Ending
from omnirun.models.families.pocket_tts.flow import load_flow
from omnirun.models.families.pocket_tts.prompt import Cloner, PocketPrompter
from omnirun.models.families.pocket_tts.spec import CodecSpec, GenerationSpec, PocketSpec, ProcessorSpec
from omnirun.models.families.pocket_tts.voices import load_voices
from omnirun.models.layers.decoder import load_backbone
from omnirun.models.layers.decoder_layer import DecoderFeatures
from omnirun.models.loading.backend import HOST, Rows
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.context import LoadContext
from omnirun.models.loading.reader import Reader
from omnirun.models.text.generation import read_generation
from omnirun.models.text.speech_text import PlainTokenizer
from omnirun.request.prepared import ABSENT
from omnirun.request.request import Request

_DEFAULT_LEN = 2048  # it holds a minute of reference and a segment many times over
_MAX_TEXT_TOKENS = 50  # as in transformers' `split_text`
_MAX_LETTERS = 3 * _MAX_TEXT_TOKENS  # a token has about three
_WHOLE_CHUNK = 16  # frames; with the CPU kernels, larger chunks gain nothing more
_ONLY_FOR_TRAINING = ["loss_weighting.*", "latent_stats_num_updates"]


@attrs.frozen(kw_only=True)
class RowEmbedding:
    """A row's embedding is that of its text id, or else the projection of its normalized latent."""

    layout: LatentLayout
    table: Tensor  # [vocab, width]
    projection: Linear
    mean: Tensor  # [latent_dim]
    deviation: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        text_ids = rows[:, -1]
        audio = linear((self.layout.gather(rows) - self.mean) / self.deviation, self.projection)
        return torch.where((text_ids == ABSENT)[:, None], audio.to(self.table.dtype), self.table[text_ids])


def _embed_rows(embedding: RowEmbedding, rows: Rows) -> tuple[Tensor]:
    return (embedding(rows),)


def default_codec(checkpoint: Checkpoint) -> str:
    return _read_processor(checkpoint).audio_tokenizer.audio_tokenizer_name_or_path


def load(context: LoadContext) -> Model:
    checkpoint = context.checkpoint
    backend = context.backend
    if backend.shard:
        raise ConfigError("Pocket TTS's voices are KV caches, which cannot reach other ranks. Set ranks.count=1.")
    spec = checkpoint.read("config", PocketSpec)
    if max(spec.audio_bos_token_id, spec.audio_prompt_bos_token_id) >= spec.vocab_size:
        raise ConfigError("config.json names an audio token beyond its vocab_size, so it describes no Pocket TTS.")
    generation = read_generation(checkpoint, GenerationSpec)
    processor = _read_processor(checkpoint)
    most = spec.max_position_embeddings
    max_len = context.chosen_len(default=min(_DEFAULT_LEN, most), most=most)
    codec, encoder = _load_codec(context, spec, processor, max_len)
    prompter = PocketPrompter(
        spec=spec,
        tokenizer=PlainTokenizer(checkpoint),
        ending=Ending(generation, processor, backend.device),
        voices=load_voices(checkpoint, spec.backbone, backend.dtype),
    )

    weights = checkpoint.weights(published_dtype=torch.float32)
    reader = Reader(weights, backend)
    reader.places.refusal = "Pocket TTS's voices are made from its weights, so those cannot be updated. Load it again."
    embed = _load_embedding(spec, reader)
    voice_projection = Reader(weights, HOST).tensor("model.audio_prompt_proj.weight", spec.hidden_size, spec.latent_dim)
    speech = Speech(
        codec=codec,
        layout=embed.layout,
        tokenize=prompter.tokenizer,
        flow=load_flow(spec, reader / "flow_head", generation.num_flow_steps, embed.mean, embed.deviation),
        allows_fused_decode=True,
        min_whole_chunk=_WHOLE_CHUNK if backend.kernels.fuses else 1,
        conditioner=Cloner(prompter, encoder, voice_projection) if encoder else None,
        voices=tuple(prompter.voices),
        is_own_voice=prompter.is_own_voice,
        max_letters=_MAX_LETTERS,
        max_text_tokens=_MAX_TEXT_TOKENS if checkpoint.folder else None,  # Without files, each byte is a token.
        task_type="Base" if encoder else "CustomVoice",
    )
    features = DecoderFeatures(layer_norm=True, gelu_mlp=spec.hidden_act)
    embed_rows = backend.compile(_embed_rows, is_fixed=True)  # Its dozen small ops would be a visible part of a frame.
    # With a float32 bias the logit is not rounded again, so it is the same whether or not the head is compiled.
    eos_head = reader.with_backend(dtype=torch.float32, matrix_dtype=backend.dtype, quantizer=None) / "eos_head"
    model = Model(
        prompter=prompter,
        embed=lambda rows, positions: embed_rows(embed, rows)[0],
        backbone=load_backbone(spec.backbone, features, reader / "model", max_len),
        head=eos_head.linear(1, spec.hidden_size, bias=True),
        token_rule=prompter.ending,
        max_len=max_len,
        eos_token_ids=frozenset({STOP}),
        speech=speech,
        blank_row=(prompter.ending.long_text_token, *[0] * spec.latent_dim, ABSENT),
        defaults=Request(temperature=(generation.temperature or 1.0) if generation.do_sample else 0.0),
    )
    weights.finish(unused=_ONLY_FOR_TRAINING)
    return model


def _read_processor(checkpoint: Checkpoint) -> ProcessorSpec:
    checkpoint.fetch("processor_config.json")
    return checkpoint.read("processor_config", ProcessorSpec, optional=True)


def _load_embedding(spec: PocketSpec, reader: Reader) -> RowEmbedding:
    exact = reader.with_backend(dtype=torch.float32, quantizer=None)
    projection = (exact / "model.audio_latent_proj").linear(spec.hidden_size, spec.latent_dim)
    table = reader.tensor("model.embed_tokens.weight", spec.vocab_size, spec.hidden_size)
    # The position that opens the audio holds a learned latent, in the place of its token's embedding.
    table[spec.audio_bos_token_id] = linear(exact.tensor("model.bos_latent", spec.latent_dim)[None], projection)[0]
    return RowEmbedding(
        layout=LatentLayout(latent_dim=spec.latent_dim),
        table=table,
        projection=projection,
        mean=exact.tensor("latent_mean", spec.latent_dim),
        deviation=exact.tensor("latent_std", spec.latent_dim),
    )


def _load_codec(
    context: LoadContext, talker: PocketSpec, processor: ProcessorSpec, max_len: int
) -> tuple[PocketDecoder, PocketEncoder | None]:
    checkpoint = context.codec_checkpoint(default=processor.audio_tokenizer.audio_tokenizer_name_or_path)
    spec = checkpoint.read("config", CodecSpec)
    if spec.latent_dim != talker.latent_dim:
        raise ConfigError(
            f"the codec '{checkpoint.name}' takes latents of {spec.latent_dim} numbers, and this talker's have "
            f"{talker.latent_dim}. Set model.codec_path to the codec that it was trained with."
        )
    weights = checkpoint.weights(published_dtype=torch.float32)
    decoder = PocketDecoder(spec, Reader(weights, context.codec_backend), max_len, processor.fade_in_duration)
    encoder = None
    if spec.encoder_config is not None:
        encoder = PocketEncoder(spec, Reader(weights, HOST) / "encoder", processor.feature_extractor)
    weights.finish(unused=[] if encoder else ["encoder.*"])
    return decoder, encoder
