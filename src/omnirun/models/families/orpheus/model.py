"""Loads Orpheus: a checkpoint that is saved as any Llama is, and SNAC from a checkpoint of its own."""

from collections.abc import Callable

import attrs
import msgspec
import torch
from torch import Tensor

from omnirun import models

from . import tokens
from .prompt import OrpheusPrompter
from .snac import Snac
from .snac_weights import SnacSpec, load_snac

SNAC = "hubertsiuzdak/snac_24khz"
_ENGLISH = "canopylabs/orpheus-3b-0.1-ft"
_ENGLISH_VOICES = "tara", "leah", "jess", "leo", "dan", "mia", "zac", "zoe"
_MAX_LETTERS = 200  # they take about 1,100 tokens, and its makers stop at 1,200
_MAX_ADDED_TOKENS = 1024  # after the codes: the published checkpoints have two, and a fine-tune may add more
_MAKERS_SAMPLING = models.Request(temperature=0.6, top_p=0.8, repetition_penalty=1.3)


@attrs.frozen(kw_only=True)
class _Vocabulary:
    vocab_size: int = 0


@attrs.frozen(kw_only=True)
class _Spec(models.DecoderSpec):
    vocab_size: int
    tie_word_embeddings: bool = False


class _Voices(msgspec.Struct, forbid_unknown_fields=True):
    """omnirun.json, in which a fine-tune can list its voices."""

    voices: tuple[str, ...] | None = None


def default_codec(checkpoint: models.Checkpoint) -> str:
    return SNAC


def is_orpheus(checkpoint: models.Checkpoint) -> bool:
    """Only the size of its vocabulary tells it from other Llamas."""
    return 0 <= checkpoint.read("config", _Vocabulary).vocab_size - tokens.END_OF_CODES <= _MAX_ADDED_TOKENS


def load(context: models.LoadContext) -> models.Model:
    checkpoint = context.checkpoint
    device = context.backend.device
    spec = checkpoint.read("config", _Spec)
    if spec.vocab_size < tokens.END_OF_CODES:
        raise models.ConfigError(
            f"'{checkpoint.name}' has {spec.vocab_size:,} tokens, and Orpheus has at least {tokens.END_OF_CODES:,}. "
            "To run it as a text model, set model.codec_path=null."
        )
    max_len = context.max_len(spec)
    listed = checkpoint.read("omnirun", _Voices, optional=True).voices
    voices = _ENGLISH_VOICES if listed is None else listed
    is_fine_tune = checkpoint.name != _ENGLISH or checkpoint.adapter is not None
    tokenizer = models.PlainTokenizer(checkpoint, reads_tags=True)
    prompter = OrpheusPrompter(
        tokenizer=tokenizer,
        voices=voices,
        takes_any_voice=not checkpoint.strict_voices,
        is_fine_tune=is_fine_tune,
        vocab_size=spec.vocab_size,
    )
    codec = _load_codec(context)

    weights = checkpoint.weights(published_dtype=torch.float32)
    reader = models.Reader(weights, context.backend)
    backbone = models.load_backbone(spec, models.DecoderFeatures(), reader / "model", max_len)
    shape = spec.vocab_size, spec.hidden_size
    table = reader.for_embeddings(spec.num_hidden_layers).table("model.embed_tokens.weight", *shape)
    is_tied = spec.tie_word_embeddings and "lm_head.weight" not in weights
    drawn: Callable[[], Tensor]
    if is_tied:
        drawn = table[tokens.DRAWN].clone
    else:  # Only the rows that can be drawn are read, and they reach the device in its dtype.
        host = reader.with_backend(device=torch.device("cpu"))
        drawn = host.deferred("lm_head.weight", *shape, rows=tokens.DRAWN)
    head = reader.layer("speech_head", (tokens.DRAWN.stop - tokens.DRAWN.start, spec.hidden_size), drawn)
    weights.finish(unused=["*.rotary_emb.inv_freq"])

    def embed(rows: Tensor, positions: Tensor) -> Tensor:
        return table[rows[:, 0].clamp(min=0)].to(backbone.dtype)

    return models.Model(
        prompter=prompter,
        embed=embed,
        backbone=backbone,
        head=head,
        token_rule=tokens.FrameRule(spec.vocab_size, device),
        max_len=max_len,
        eos_token_ids=frozenset({tokens.END_OF_SPEECH}),
        speech=models.Speech(
            codec=codec,
            layout=tokens.CodeLayout(device),
            tokenize=prompter.tokenize,
            voices=voices,
            max_letters=_MAX_LETTERS,
        ),
        defaults=_MAKERS_SAMPLING,
    )


def _load_codec(context: models.LoadContext) -> Snac:
    checkpoint = context.codec_checkpoint(default=SNAC)
    spec = checkpoint.read("config", SnacSpec)
    is_24khz_kind = spec.depthwise and spec.attn_window_size is None and spec.vq_strides == (4, 2, 1)
    if not is_24khz_kind or spec.codebook_size != tokens.CODEBOOK_SIZE:
        raise models.ConfigError(
            f"'{checkpoint.name}' is not the SNAC that Orpheus writes codes for. Set model.codec_path={SNAC}."
        )
    weights = checkpoint.weights(published_dtype=torch.float32)
    decoder = load_snac(spec, models.Reader(weights, context.codec_backend))
    weights.finish(unused=["encoder.*", "quantizer.*.in_proj.*"])
    return Snac(spec, decoder, context.codec_backend)
