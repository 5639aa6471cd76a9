"""Builds what every text model has around its backbone: embeddings, head, tokenizer and sampling defaults."""

from collections.abc import Callable

import attrs
from torch import Tensor

from omnirun.kernels.linear import Linear
from omnirun.models.api import Model
from omnirun.models.layers.backbone import Backbone, Dimensions
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.weights import Reader
from omnirun.models.text.prompt import TextPrompter
from omnirun.models.text.vocabulary import load_vocabulary
from omnirun.request.request import Request

Embed = Callable[[Tensor, Tensor], Tensor]


@attrs.frozen(kw_only=True)
class _Generation:
    """generation_config.json"""

    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None
    eos_token_id: int | list[int] | None = None


def load_embeddings(
    reader: Reader, body: Reader, spec: Dimensions, vocab_size: int, *, tied: bool, needs_head: bool = True
) -> tuple[Embed, Linear | None]:
    """A Model's `embed` from `embed_tokens` under `body`, and its head from `lm_head` under `reader`.

    If `tied`, the head is the embedding table, unless the checkpoint has one.
    """
    shape = vocab_size, spec.hidden_size
    dtype = reader.backend.dtype
    has_own_head = f"{reader.prefix}lm_head.weight" in reader.weights
    tied = tied and not has_own_head
    table = body.for_embeddings(spec.num_hidden_layers, also_here=tied).stored("embed_tokens.weight", *shape)

    def embed(rows: Tensor, positions: Tensor) -> Tensor:
        return table.index_select(0, rows[:, 0].clamp(min=0)).to(dtype)

    if tied:
        return embed, reader.layer("lm_head", shape, lambda: table)
    return embed, (reader / "lm_head").linear(*shape) if has_own_head or needs_head else None


def text_model(
    checkpoint: Checkpoint,
    embed: Embed,
    backbone: Backbone,
    head: Linear | None,
    vocab_size: int,
    max_len: int,
    eos: int | list[int] | None,
) -> Model:
    """`eos` is from config.json."""
    generation = checkpoint.read("generation_config", _Generation, optional=True)
    if generation.eos_token_id is not None:
        eos = generation.eos_token_id
    listed = [eos] if isinstance(eos, int) else eos or []
    eos_token_ids = frozenset(token_id for token_id in listed if 0 <= token_id < vocab_size)
    vocabulary = load_vocabulary(checkpoint, vocab_size, eos_token_ids)
    return Model(
        prompter=TextPrompter(vocabulary, vocab_size),
        embed=embed,
        backbone=backbone,
        head=head,
        max_len=max_len,
        eos_token_ids=vocabulary.eos_token_ids if vocabulary else eos_token_ids,
        vocabulary=vocabulary,
        defaults=Request(
            temperature=generation.temperature if generation.do_sample else 0.0,
            top_k=generation.top_k,
            top_p=generation.top_p,
            min_p=generation.min_p,
            repetition_penalty=generation.repetition_penalty,
            max_tokens=generation.max_new_tokens if head else 0,
        ),
    )
