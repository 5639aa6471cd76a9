"""Builds what every text model has around its backbone: embeddings, head, tokenizer and sampling defaults."""

from collections.abc import Callable

from torch import Tensor

from omnirun.kernels.linear import Linear
from omnirun.models.api import Model
from omnirun.models.layers.backbone import Backbone, Dimensions
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.places import Source
from omnirun.models.loading.reader import Reader
from omnirun.models.text.generation import TextGeneration, read_generation
from omnirun.models.text.pooling import read_pooling
from omnirun.models.text.prompt import TextPrompter
from omnirun.models.text.vocabulary import load_vocabulary

Embed = Callable[[Tensor, Tensor], Tensor]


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
    table = body.for_embeddings(spec.num_hidden_layers, also_here=tied).table("embed_tokens.weight", *shape)
    table_name = f"{body.prefix}embed_tokens.weight"
    reader.places.note(table_name, table)

    def embed(rows: Tensor, positions: Tensor) -> Tensor:
        return table.index_select(0, rows[:, 0].clamp(min=0)).to(dtype)

    if tied:
        head = reader.layer("lm_head", shape, lambda: table)
        reader.places.note_matrix(head.weight, shape, [Source(table_name, shape, arrange=lambda x: x.to(dtype))])
        reader.places.aliases[f"{reader.prefix}lm_head.weight"] = table_name
        return embed, head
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
    # A model without a head generates nothing, so no key can change its output.
    generation = read_generation(checkpoint, TextGeneration) if head else TextGeneration(max_new_tokens=0)
    if generation.eos_token_id is not None:
        eos = generation.eos_token_id
    listed = [eos] if isinstance(eos, int) else eos or []
    eos_token_ids = frozenset(token_id for token_id in listed if 0 <= token_id < vocab_size)
    vocabulary = load_vocabulary(checkpoint, vocab_size, eos_token_ids)
    if vocabulary:
        eos_token_ids = vocabulary.eos_token_ids
    return Model(
        prompter=TextPrompter(vocabulary, vocab_size),
        embed=embed,
        backbone=backbone,
        head=head,
        max_len=max_len,
        eos_token_ids=eos_token_ids,
        vocabulary=vocabulary,
        pooling=read_pooling(checkpoint),
        forbidden_token_ids=generation.forbidden_token_ids(vocab_size, eos_token_ids),
        logits_processor=generation.context_rules(vocab_size, eos_token_ids),
        defaults=generation.defaults(),
        default_len=generation.default_len,
    )
