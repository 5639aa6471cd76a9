"""What every model declares to the engine and the runner."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import attrs
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.kernels.linear import Linear
from omnirun.models.codecs.qwen3.codec import Codec
from omnirun.models.families.qwen3_speech.tts.cloner import Cloner
from omnirun.models.layers.decoder import Decoder, DecoderSpec
from omnirun.models.text.vocabulary import Vocabulary
from omnirun.request.prepared import Feature, Prompt
from omnirun.request.request import Request


class PromptFeed(Protocol):
    def __call__(self, request: Request, *, started: bool, last: bool) -> Prompt | None:
        """Take one more piece of input. None if it gives nothing to feed yet. Raises RequestError."""


class Prompter(Protocol):
    @property
    def ignored_fields(self) -> frozenset[str]:
        """The request fields that mean nothing to this model."""

    def __call__(self, request: Request) -> Prompt:
        """Raises RequestError."""

    def default_max_tokens(self, length: int) -> int: ...

    def open(self) -> PromptFeed:
        """For one request whose input comes in pieces."""


@attrs.frozen(kw_only=True)
class CodePredictor:
    """The weights of a talker's MTP head."""

    decoder: Decoder
    projection: Linear | None  # from the talker's width, where the two differ
    embeddings: tuple[Tensor, ...]  # a table for each codebook, at the talker's width
    heads: tuple[Linear, ...]  # for codebooks 1 and up


class Conversation(NamedTuple):
    """What a talker reads before its own turn's marks: the user's turns, and the opening of the assistant's."""

    token_ids: list[int]
    features: tuple[Feature, ...]  # the thinker's hidden states where it heard audio


@attrs.frozen(kw_only=True)
class ThinkerLink:
    """How a talker that was trained with a thinker follows it."""

    layer: int  # the hidden state that it reads
    width: int
    vocab_size: int
    turn_id: int  # begins a turn, and a role's id follows
    user_id: int
    assistant_id: int
    open: Callable[[Conversation], PromptFeed]


@attrs.frozen(kw_only=True)
class Speech:
    predictor: CodePredictor
    codec: Codec
    kind: str  # custom_voice, voice_design or base
    tokenize: Callable[[str], list[int]]
    voices: tuple[str, ...]  # the checkpoint's own
    cloner: Cloner | None
    link: ThinkerLink | None


@attrs.frozen(kw_only=True)
class Model:
    embed: Callable[[Tensor], Tensor]  # [rows, channels] -> [rows, width]
    encoder: Callable[[Tensor, int], Tensor] | None  # a Feature's data and length -> [length, width]
    backbone: Decoder
    head: Linear
    speech: Speech | None
    max_len: int
    blank_row: tuple[int, ...]  # an input row of which nothing is known yet
    eos_token_ids: frozenset[int]
    forbidden_token_ids: frozenset[int]
    defaults: Request  # from the checkpoint's generation config
    prompter: Prompter
    vocabulary: Vocabulary | None  # None for a talker, and for a checkpoint without a tokenizer
    notice: str | None  # a line that the checkpoint asks to be shown
    has_talker: bool = False  # a thinker that was trained with one


def longest_sequence(asked: int | None, spec: DecoderSpec) -> int:
    """Rope scaling stretches the length that a model was trained on, and configs often keep the old length."""
    rope, stated = spec.rope, spec.max_position_embeddings
    most = stated
    if rope.kind in ("yarn", "linear"):
        most = max(stated, int(rope.factor * (rope.original_max_position_embeddings or stated)))
    if asked is not None and asked > most:
        raise ConfigError(f"model.max_len={asked} is more than the checkpoint's {most} positions. Lower it.")
    # With linear scaling, the config does not tell whether its length is the stretched one already.
    return asked or (stated if rope.kind == "linear" else most)
