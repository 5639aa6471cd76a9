"""A request as the scheduler and the runner see it: tokenized, checked, every default filled in."""

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt
from torch import Tensor

from omnirun.request.payload import digest, raw_bytes
from omnirun.request.request import ExportPositions, Request

ABSENT = -1
MAX_BAD_PHRASES, MAX_PHRASE_TOKENS = 512, 16  # a phrase is a bad word of more than one token

InputRows = npt.NDArray[np.int32]
TokenIds = npt.NDArray[np.int32]


@attrs.frozen(eq=False)
class Feature:
    """Input that the model's encoder turns into the embeddings of some positions: vLLM's `mm_features`."""

    start: int
    length: int
    data: Tensor = attrs.field(repr=False)  # on the host
    digest: bytes = attrs.field(repr=False)  # of the length and the data

    @classmethod
    def of(cls, start: int, length: int, data: Tensor) -> "Feature":
        data = data.contiguous()
        return cls(start, length, data, digest({"data": data, "length": length}))

    @property
    def end(self) -> int:
        return self.start + self.length


@attrs.frozen(kw_only=True, eq=False)
class Prompt:
    """The input rows that are known so far.

    A text model's row is one token id. A talker's row is a frame's codes followed by a text id. What is not known,
    or is given as an embedding, is ABSENT. Rows past `length` hold the text that a talker reads beside its frames,
    and the output of a request that has run before.
    """

    rows: InputRows = attrs.field(repr=False)  # [at least length, channels]
    length: int
    max_tokens: int  # the output limit for a request that sets none
    embeds: tuple[tuple[int, Tensor], ...] = attrs.field(default=(), repr=False)  # first positions, [rows, width]
    embeds_origin: bytes = attrs.field(default=b"", repr=False)  # names them where machines may round them apart
    features: tuple[Feature, ...] = ()  # in order
    primed: int = 0  # the prompt's last rows that are frames of a reference, which the talker's audio continues
    voiced: bool = False  # it says who speaks, so that other prompts can have the same voice
    readable: int = sys.maxsize  # a talker must wait for more text before it feeds this position
    continues: bool = False  # these rows are to follow a text model's earlier ones
    is_chat: bool = False  # the output is an answer, and not more of the prompt's own text
    warning: str | None = None

    def embeds_within(self, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        for first, embeds in self.embeds:
            if first < stop and start < first + len(embeds):
                yield max(first, start), embeds[max(start - first, 0) : stop - first]

    def features_within(self, start: int, stop: int) -> list[Feature]:
        return [feature for feature in self.features if feature.start < stop and start < feature.end]

    def embeds_bytes(self, start: int, stop: int) -> bytes:
        """What decides these positions' embeddings, beside their rows."""
        encoded = (b"%d %b" % (feature.start, feature.digest) for feature in self.features_within(start, stop))
        return b"".join([*(raw_bytes(embeds) for _, embeds in self.embeds_within(start, stop)), *encoded])


@attrs.frozen(kw_only=True)
class DrawSettings:
    temperature: float  # 0 is greedy
    top_k: int  # 0 or less keeps every token
    top_p: float


@attrs.frozen(kw_only=True)
class SamplingParams:
    draw: DrawSettings
    mtp: DrawSettings
    seed: int
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    min_tokens: int
    logprobs: int | None  # how many of the best tokens to report beside the sampled one
    stop_token_ids: frozenset[int] = attrs.field(repr=False)  # they end the output; forbidden before `min_tokens`
    stop: tuple[str, ...] = attrs.field(repr=False)
    logit_bias: Mapping[int, float] = attrs.field(repr=False)  # -inf bans a token
    allowed_token_ids: list[int] | None = attrs.field(repr=False)
    bad_phrases: list[list[int]] = attrs.field(repr=False)
    grammar: str | None = attrs.field(repr=False)  # in llguidance's form
    # The same lists as arrays. They are made with the request, since a long list is too slow to convert within a step.
    stop_ids: TokenIds = attrs.field(init=False, repr=False, eq=False)
    allowed_ids: TokenIds = attrs.field(init=False, repr=False, eq=False)
    biased_ids: TokenIds = attrs.field(init=False, repr=False, eq=False)
    biases: npt.NDArray[np.float64] = attrs.field(init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "stop_ids", np.fromiter(self.stop_token_ids, np.int32))
        object.__setattr__(self, "allowed_ids", np.fromiter(self.allowed_token_ids or (), np.int32))
        object.__setattr__(self, "biased_ids", np.fromiter(self.logit_bias, np.int32))
        object.__setattr__(self, "biases", np.fromiter(self.logit_bias.values(), np.float64))


@attrs.frozen(kw_only=True)
class Export:
    names: tuple[str, ...]
    layers: dict[str, int]  # the hidden states among `names`: 0 is the embeddings, -1 is after the final norm
    positions: ExportPositions

    @property
    def by_position(self) -> bool:
        return bool(self.layers) or "token_ids" in self.names


@attrs.frozen(kw_only=True, eq=False)
class PreparedRequest:
    key: int  # unique within an engine, whatever ids its users choose
    id: str = attrs.field(repr=False)
    priority: int = 0
    prompt: Prompt
    max_tokens: int
    sampling: SamplingParams
    export: Export
    additional_information: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    salt: bytes = attrs.field(default=b"", repr=False)  # a digest of the additional information
    talker: Request | None = attrs.field(default=None, repr=False)  # how a pipeline is to speak its answer
    # For a request that comes back after a preemption or an update:
    num_output: int = 0  # the rows after the prompt that it has sampled
    num_exported: int = 0  # the positions that it has fed before

    @functools.cached_property
    def max_positions(self) -> int:
        """The most rows that it can feed to the model: the last token is never fed."""
        return min(self.prompt.length + max(self.max_tokens - 1, 0), self.prompt.readable)

    @functools.cached_property
    def first_sample(self) -> int:
        """The first position whose logits are sampled from."""
        return self.prompt.length + self.num_output - 1 if self.max_tokens else sys.maxsize

    @functools.cached_property
    def first_export(self) -> int:
        """The first position whose row is still to be exported, and so cannot come from the prefix cache."""
        if not self.export.by_position:
            return sys.maxsize
        wanted = {"output": self.prompt.length, "last": self.prompt.length - 1}.get(self.export.positions, 0)
        return max(wanted, self.num_exported)

    @functools.cached_property
    def first_captured(self) -> int:
        """The first position that the captured forward can feed: the store holds no embeddings."""
        given = (first + len(embeds) for first, embeds in self.prompt.embeds)
        return max([0, *given, *(feature.end for feature in self.prompt.features)])
