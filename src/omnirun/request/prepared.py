"""A request as the scheduler and the runner see it: tokenized, checked, every default filled in."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt
from torch import Tensor

from omnirun.request.payload import digest, raw_bytes
from omnirun.request.request import ExportPositions
from omnirun.request.tools import ToolUse

ABSENT = -1
"""In an input row, a channel that holds no id."""
ALL_LAYERS = sys.maxsize  # the depth of a request that needs the whole backbone
MAX_BAD_PHRASES = 512  # a phrase is a bad word of more than one token
MAX_PHRASE_TOKENS = 16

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
    """A request's input: a row of integers for each position that is known so far.

    A row's first channels hold what a step samples: one token id, or a talker's codes. A family may add more, as
    Qwen3-TTS adds a text id. A channel that is not known yet, or whose position is given as an embedding, is ABSENT.
    Rows past `length` hold the text that a talker reads as it speaks, and the output of a request that has run before.
    """

    rows: InputRows = attrs.field(repr=False)  # [at least length, channels]
    length: int
    max_tokens: int  # the output limit for a request that sets none
    may_fill_room: bool = False  # such a request may go past that limit, as far as there is room
    # Embeddings [rows, width] that replace those of some rows, each with its first position.
    embeds: tuple[tuple[int, Tensor], ...] = attrs.field(default=(), repr=False)
    embeds_key: bytes = attrs.field(default=b"", repr=False)  # a cache key for them that float rounding cannot change
    features: tuple[Feature, ...] = ()  # in order
    # The keys and values of the first positions, as `cache_views` orders them: [2 * layers, positions, kv_heads, dim].
    # Those positions are never fed, but their rows must tell this KV from any other, since they key the caches.
    kv: Tensor | None = attrs.field(default=None, repr=False)
    num_reference_rows: int = 0  # the prompt ends with this many rows of a recording, which the audio continues
    has_voice: bool = False  # the prompt says who speaks, so every text in this voice sounds alike
    num_ready_rows: int = sys.maxsize  # a talker must wait for more text before it feeds any later row
    continues: bool = False  # these rows are to follow a text model's earlier ones
    is_chat: bool = False  # the output is an answer, and not more of the prompt's own text
    opens_reasoning: bool = False  # it ends inside a <think> block
    warning: str | None = None  # about its text; it is logged, and reaches the caller in `Result.warnings`

    @property
    def num_kv_rows(self) -> int:
        return 0 if self.kv is None else self.kv.shape[1]

    def num_unread_rows(self, num_steps: int) -> int:
        """The rows of text that a talker has yet to read, after this many steps."""
        return max(len(self.rows) - self.length - num_steps, 0)

    def has_text_left(self, num_steps: int) -> bool:
        """Whether a talker has text that is unread or still to come, after this many steps."""
        return self.num_ready_rows != sys.maxsize or self.num_unread_rows(num_steps) > 0

    def embeds_within(self, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        """The parts of `embeds` at these positions, each with its first position."""
        for first, embeds in self.embeds:
            if first < stop and start < first + len(embeds):
                yield max(first, start), embeds[max(start - first, 0) : stop - first]

    def features_within(self, start: int, stop: int) -> list[Feature]:
        return [feature for feature in self.features if feature.start < stop and start < feature.end]

    def embeds_bytes(self, start: int, stop: int) -> bytes:
        """The bytes that decide these positions' embeddings, apart from their rows."""
        encoded = (b"%d %b" % (feature.start, feature.digest) for feature in self.features_within(start, stop))
        return b"".join([*(raw_bytes(embeds) for _, embeds in self.embeds_within(start, stop)), *encoded])


@attrs.frozen(kw_only=True)
class DrawSettings:
    """How one token or code is drawn from its logits."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 or less keeps every token
    top_p: float


@attrs.frozen(kw_only=True)
class SamplingParams:
    """A request's sampling fields, with every default filled in."""

    draw: DrawSettings  # for the sampler
    mtp: DrawSettings  # for the MTP head
    seed: int
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    min_tokens: int
    logprobs: int | None  # how many of the best tokens to report beside the sampled one
    prompt_logprobs: int | None = None  # the same for each token of the prompt
    processed_logprobs: bool = False  # whether `logprobs` are those of the distribution that is drawn from
    stop_token_ids: frozenset[int] = attrs.field(repr=False)  # they end the output; forbidden before `min_tokens`
    asked_stop_ids: frozenset[int] = attrs.field(default=frozenset(), repr=False)  # those that the request itself lists
    stop_codes: tuple[int, ...] = attrs.field(default=(), repr=False)  # see `ends_speech`
    stop: tuple[str, ...] = attrs.field(repr=False)
    logit_bias: Mapping[int, float] = attrs.field(repr=False)  # -inf bans a token
    allowed_token_ids: list[int] | None = attrs.field(repr=False)
    bad_phrases: list[list[int]] = attrs.field(repr=False)
    grammar: str | None = attrs.field(repr=False)  # in llguidance's form
    tools: ToolUse | None = None
    # Takes the output so far, from its latest token back. Gives the tokens that would complete a bad word's string.
    bad_strings: Callable[[Iterable[int]], list[int]] | None = attrs.field(default=None, repr=False)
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

    def ends_speech(self, num_earlier_steps: int, codes: Sequence[int]) -> bool:
        """Whether a talker's step is its stop token: by its first code, or by beginning with the `stop_codes`."""
        if codes[0] in self.stop_token_ids:
            return True
        has_stop_codes = bool(self.stop_codes) and tuple(codes[: len(self.stop_codes)]) == self.stop_codes
        return has_stop_codes and num_earlier_steps >= self.min_tokens


@attrs.frozen(kw_only=True)
class Export:
    """The tensors that a request asks for, from its `export` and `export_positions` fields."""

    names: tuple[str, ...]
    # The states among `names`, by their index: 0 is the embeddings, and -1 is after the final norm. A sublayer's
    # output has an index beyond those of the hidden states.
    layers: dict[str, int]
    positions: ExportPositions
    extra: tuple[str, ...] = ()  # those among `names` that the exporter declared in its `extra_exports`
    sites: dict[str, int] = attrs.Factory(dict)  # the sublayers' outputs and attention patterns, each with its layer

    @property
    def by_position(self) -> bool:
        """Whether the exporter must see the request's positions as they are fed."""
        return bool(self.layers or self.extra or self.sites) or "token_ids" in self.names

    @functools.cached_property
    def patterns(self) -> dict[str, int]:
        """The attention patterns among `sites`."""
        return {name: layer for name, layer in self.sites.items() if name not in self.layers}

    @functools.cached_property
    def hidden_states(self) -> list[int]:
        """The hidden states that must be computed: those that it names, and the outputs of its sites' layers."""
        named = [index for name, index in self.layers.items() if name not in self.sites]
        return named + [layer + 1 for layer in self.sites.values()]


@attrs.frozen(kw_only=True)
class AudioParams:
    """What is done to a talker's audio after the codec."""

    speed: float
    sample_rate: int
    trim_silence: bool


@attrs.frozen(kw_only=True, eq=False)
class SteeringVectors:
    """A request's `steer` entries, folded into plans. A plan has an edit for each site of each listed layer."""

    vectors: Tensor = attrs.field(repr=False)  # [vectors, width], which the edits number from 1
    # Int64 [plans, listed layers, sites, 3]: the prompt's, the output's, and one for each position that is listed.
    plans: Tensor = attrs.field(repr=False)
    plan_of: Tensor = attrs.field(repr=False)  # [positions]; every later position has the output's plan
    is_uniform: bool  # whether all positions are edited alike
    first_position: int  # those before it are not edited
    key: bytes = attrs.field(repr=False)  # a digest of all that they do to the KV cache


@attrs.frozen(kw_only=True, eq=False)
class PreparedRequest:
    """A request as parts see it: tokenized, checked, and with every default filled in.

    A part may rely on `key`, `id`, `max_tokens`, `num_output`, `additional_information`, `max_positions`,
    `first_export`, `first_captured` and `export`, on the `rows`, `length` and `num_reference_rows` of `prompt`, and on
    the `seed`, `logit_bias`, `draw` and `mtp` of `sampling`. The rest may change.
    """

    key: int  # unique within an engine, whatever ids its users choose
    id: str = attrs.field(repr=False)
    priority: int = 0
    prompt: Prompt
    max_tokens: int
    must_end: bool = False  # it is speech, and `max_tokens` is a cap that its caller did not ask for
    sampling: SamplingParams
    export: Export
    audio: AudioParams | None = None  # only for a talker
    text: str = attrs.field(default="", repr=False)  # what a talker is to say, before its lexicon
    warnings: tuple[str, ...] = ()  # about its settings
    steering: SteeringVectors | None = None
    additional_information: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    cache_salt: bytes = attrs.field(default=b"", repr=False)  # a digest of the additional information
    is_open: bool = False  # updates may follow, which can ask for anything
    wants_whole_chunks: bool = False  # nobody waits for its audio after the first chunk
    # For a request that comes back after a preemption or an update:
    num_output: int = 0  # the rows after the prompt that it has sampled
    num_fed_before: int = 0  # the positions that it has fed before

    @functools.cached_property
    def max_positions(self) -> int:
        """The most rows that the request can feed to the model. Its last token is never fed."""
        return min(self.prompt.length + max(self.max_tokens - 1, 0), self.prompt.num_ready_rows)

    @functools.cached_property
    def first_sample(self) -> int:
        """The first position whose logits are sampled from."""
        return self.prompt.length + self.num_output - 1 if self.max_tokens else sys.maxsize

    @functools.cached_property
    def first_export(self) -> int:
        """The first position whose row is still to be exported."""
        if not self.export.by_position:
            return sys.maxsize
        wanted = {"output": self.prompt.length, "last": self.prompt.length - 1}.get(self.export.positions, 0)
        return max(wanted, self.num_fed_before)

    @functools.cached_property
    def first_read(self) -> int:
        """The first position whose hidden states are still needed, for an export or to score the prompt."""
        return self.first_export if self.sampling.prompt_logprobs is None else self.num_fed_before

    @functools.cached_property
    def depth(self) -> int:
        """How many layers its positions must pass through. The KV of the deeper ones may never be written.

        A request that reads nothing at all is there to fill a cache, and so needs every layer.
        """
        layers = self.export.hidden_states
        needs_final_state = self.max_tokens or self.sampling.prompt_logprobs is not None or -1 in layers
        return ALL_LAYERS if needs_final_state or self.is_open else max(layers, default=ALL_LAYERS)

    @property
    def starts_in_reasoning(self) -> bool:
        """Whether the output is reasoning until its first </think>. A grammar leaves no room for any."""
        return self.prompt.opens_reasoning and not self.sampling.grammar

    @property
    def steering_key(self) -> bytes:
        return self.steering.key if self.steering else b""

    def steering_key_before(self, end: int) -> bytes:
        """A digest of the steering that shapes the KV of the positions before `end`. It is empty if none does."""
        return self.steering.key if self.steering and self.steering.first_position < end else b""

    @functools.cached_property
    def first_captured(self) -> int:
        """The first position that the captured forward can feed, since that reads rows and not given embeddings."""
        given = (first + len(embeds) for first, embeds in self.prompt.embeds)
        return max([0, *given, *(feature.end for feature in self.prompt.features)])
