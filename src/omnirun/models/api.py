"""What a model gives the engine and the runner. They know nothing else about it, not even its family."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import torch
from torch import Tensor

from omnirun.audio.voices import Voice
from omnirun.kernels.linear import Linear, linear
from omnirun.models.layers.backbone import Backbone
from omnirun.models.layers.decoder import Decoder
from omnirun.models.loading.places import WeightPlaces
from omnirun.models.text.bad_words import TokenTable
from omnirun.models.text.pooling import Pooling
from omnirun.models.text.vocabulary import Vocabulary
from omnirun.request.prepared import ABSENT, Feature, PreparedRequest, Prompt
from omnirun.request.request import Request
from omnirun.request.spoken_text import LONGEST_UNSPLIT, spoken_length

NO_HEAD = "this checkpoint has no language-model head, so it has no logits."


class PromptFeed(Protocol):
    """Builds the prompt of one open request, whose input arrives in pieces."""

    def __call__(self, request: Request, /, *, started: bool, last: bool) -> Prompt | None:
        """Take one more piece. Returns None if the model has nothing new to read yet. Raises RequestError.

        `started` says whether an earlier call has returned a prompt. A talker returns its whole prompt so far, whose
        `length` must not change between calls. A text model returns the new rows, marked with `continues`.

        A piece may have no input: the `last` one often has none. Until then, a talker sets `num_ready_rows` to the rows
        whose text is known, so that it waits there. With the last piece it returns a prompt without that limit.
        """


class Prompter(Protocol):
    """Turns a request's fields into input rows. It runs in callers' threads, several at a time."""

    @property
    def ignored_fields(self) -> frozenset[str]:
        """The request fields that mean nothing to this model. A request that gives one is refused."""

    def __call__(self, request: Request, /) -> Prompt:
        """The request has one of `text`, `messages` and `token_ids`. Raises RequestError for what cannot be read.

        That includes an id beyond the model's tables. Nothing else checks it, and it would fail the whole step.
        """

    def default_max_tokens(self, length: int, /) -> int:
        """The output limit for `length` positions of `prompt_embeds`, if the request sets none."""

    def open(self) -> PromptFeed:
        """Start a prompt that arrives in pieces. Raises RequestError if the model cannot take one."""


class CodecBatch(NamedTuple):
    """The next frames of some requests."""

    # [batch, frames + lookahead, codebooks], or float32 latents. A frame past the end of the audio is all ABSENT.
    codes: Tensor
    slots: Tensor  # [batch]: where the state of each request lies
    starts: Tensor  # [batch]: the index of each request's first frame here; at 0, its slot holds stale state
    seeds: Tensor  # [batch]: each request's seed, for a codec that adds noise


class CodecState(Protocol):
    """What a codec remembers from one chunk to the next, for every slot."""

    def per_slot(self) -> Sequence[Tensor]:
        """The tensors [slots, ...] that move with a request when it is preempted and later gets another slot."""


class StreamingCodec(Protocol):
    """Turns frames into samples, in chunks that add up to one decode of the whole utterance."""

    @property
    def sample_rate(self) -> int: ...

    @property
    def samples_per_frame(self) -> int: ...

    @property
    def lookahead(self) -> int:
        """How many later frames a frame's samples depend on. It is 0 for a causal codec."""

    @property
    def delay(self) -> int:
        """How many samples at the start of an utterance are not part of it. The audio streamer drops them."""

    def new_state(self, slots: int, max_chunk: int, /) -> CodecState:
        """The state of this many slots. No call of `decode` will have more than `max_chunk` frames."""

    def prefill(self, batch: CodecBatch, state: Any, /) -> None:
        """Bring the state to where it is after a reference recording's frames, however many they are.

        It is called only for prompts that have `num_reference_rows`. As in `decode`, the batch ends with `lookahead`
        frames that come again. A reference that is no longer than those goes to `decode` alone. The state is shared by
        requests with the same reference, so their seeds are all 0 here.
        """

    def decode(self, batch: CodecBatch, state: Any, /) -> Tensor:
        """Float32 samples [batch, frames * samples_per_frame]. The lookahead frames come again in the next call.

        It updates `state` in place. It runs inside a captured unit, so it may not read a tensor's values in Python.
        Padding rows share a spare slot, and all their codes are ABSENT. Without lookahead, the last frame may hold a
        stop token: its samples are dropped, but its id must not raise.
        """


class FrameLayout(Protocol):
    """How the codes that steps sample make up the frames that a codec decodes."""

    @property
    def codes_per_step(self) -> int:
        """The sampler draws a step's first code. If there are more, the MTP head draws them."""

    @property
    def steps_per_frame(self) -> int: ...

    @property
    def delay_steps(self) -> int:
        """How many steps the last codebook lags behind the first.

        So many steps, from the one that draws the stop token on, are still needed to complete the last frame.
        An output that ends at its limit gets no more steps, and loses the frames that are not complete.
        """

    def gather(self, steps: Tensor, /) -> Tensor:
        """[batch, frames * steps_per_frame + delay_steps, codes_per_step] -> [batch, frames, codebooks]

        It runs inside a captured unit.
        """


@attrs.frozen(kw_only=True)
class FlatLayout:
    """The FrameLayout in which a frame is the codes of `steps_per_frame` steps, one after another."""

    codes_per_step: int = 1
    steps_per_frame: int = 1
    delay_steps = 0

    def gather(self, steps: Tensor, /) -> Tensor:
        return steps.reshape(len(steps), -1, self.steps_per_frame * self.codes_per_step)


@attrs.frozen(kw_only=True)
class LatentLayout:
    """The FrameLayout of a talker whose frames are continuous: each step makes one latent of `latent_dim` floats.

    A step's first code is the sampler's token, which only says whether the speech goes on. The others are the bits of
    the latent in float32. So whatever keeps, hashes or replays a request's rows does the same for its latents, exactly.
    """

    latent_dim: int
    steps_per_frame = 1
    delay_steps = 0

    @property
    def codes_per_step(self) -> int:
        return 1 + self.latent_dim

    def pack(self, tokens: Tensor, latents: Tensor) -> Tensor:
        """Tokens [batch] and latents [batch, latent_dim] -> steps [batch, codes_per_step]"""
        return torch.cat([tokens[:, None], latents.float().view(torch.int32).to(tokens.dtype)], 1)

    def gather(self, steps: Tensor, /) -> Tensor:
        """Steps or input rows [..., at least codes_per_step] -> their latents [..., latent_dim], in float32."""
        return steps[..., 1 : self.codes_per_step].int().contiguous().view(torch.float32)


class Flow(Protocol):
    """What the default MTP head runs for a talker with a LatentLayout."""

    def __call__(self, hidden: Tensor, noise: Tensor, /) -> Tensor:
        """Hidden states [batch, width] and float32 noise [batch, latent_dim] -> latents [batch, latent_dim].

        The noise is normal, and its variance is the request's temperature. It runs inside a captured unit.
        """


class MTPWeights(Protocol):
    """What the default MTP head runs: a small decoder that reads the talker's hidden state, then one code a pass."""

    @property
    def decoder(self) -> Decoder: ...

    @property
    def projection(self) -> Linear | None:
        """From the talker's width to the decoder's, if the two differ."""

    @property
    def embeddings(self) -> Sequence[Tensor]:
        """A table [codes, the talker's width] for each codebook."""

    @property
    def heads(self) -> Sequence[Linear]:
        """An output layer for each codebook but the first."""


class VoiceConditioner(Protocol):
    """Clones voices. It runs in callers' threads, several at a time."""

    def __call__(self, voice: Voice, /, *, in_context: bool) -> Prompter:
        """A prompter whose prompts speak in this voice. Raises RequestError.

        `in_context` asks that the speech continue the recording, whose words are then in `voice.text`.
        """


class TokenRule(Protocol):
    """For a model that can draw only certain tokens after certain others. Its head may then leave out the rest."""

    @property
    def vocab_size(self) -> int: ...

    def __call__(self, outputs: Tensor, fed: Tensor, /) -> Tensor:
        """The head's outputs [rows, head.outputs] and the input rows that led to them -> logits [rows, vocab_size].

        A token that cannot come next gets -inf. It must not read a tensor's values in Python.
        """


class Conversation(NamedTuple):
    """What a talker reads from its thinker's prompt: the user's turns, and the opening of the assistant's."""

    token_ids: list[int]
    features: tuple[Feature, ...]  # the thinker's hidden states where it heard audio


@attrs.frozen(kw_only=True)
class ThinkerLink:
    """How a talker that was trained with a thinker follows it."""

    layer: int  # the thinker's hidden state that the talker reads
    width: int
    vocab_size: int
    turn_id: int  # the token that begins a turn; a role's token follows it
    user_id: int
    assistant_id: int
    open: Callable[[Conversation], PromptFeed]


@attrs.frozen(kw_only=True)
class Speech:
    """What a talker has beyond a text model. An engine speaks if and only if its model has this."""

    codec: StreamingCodec
    layout: FrameLayout
    tokenize: Callable[[str], list[int]]  # to size a text up, and to report usage
    mtp: MTPWeights | None = None
    flow: Flow | None = None  # in the place of `mtp`, if the layout is a LatentLayout
    # Whether a CPU may compile a continuous talker's whole decode step as one call. All of the model must then be
    # traceable, and nothing that it holds may be replaced after loading.
    allows_fused_decode: bool = False
    # A request that is not streamed has chunks of at least so many frames, after its first. It is for a codec so small
    # that its calls cost much beside its work.
    min_whole_chunk: int = 1
    conditioner: VoiceConditioner | None = None  # None if it cannot clone
    voices: tuple[str, ...] = ()  # the names of the checkpoint's own
    # With a conditioner, a `voice` is a saved one, unless this says that the prompter knows it.
    is_own_voice: Callable[[str], bool] = lambda name: False
    # For a prompt and the codes [steps, codes_per_step] that it led to, this gives a prompter that goes on in the same
    # voice. With it, one request can set the voice of later ones that name none.
    keep_voice: Callable[[Prompt, Tensor], Prompter] | None = None
    max_letters: int | None = None  # the longest text that it reads well in one go, if that is under 600 letters
    # The same in tokens. `max_letters` is then only for a clause that has more, and a text that is still being written.
    max_text_tokens: int | None = None
    stop_codes: tuple[int, ...] = ()  # a step that begins with all of these ends the speech, as an EOS token does
    task_type: str = "CustomVoice"  # the value of the server's field `task_type` that it accepts
    link: ThinkerLink | None = None

    @property
    def is_continuous(self) -> bool:
        """Whether its frames are latents, and not codes."""
        return isinstance(self.layout, LatentLayout)

    def reads_in_one_go(self, text: str) -> bool:
        if self.max_text_tokens is None:
            return spoken_length(text) <= (self.max_letters or LONGEST_UNSPLIT)
        return spoken_length(text) <= LONGEST_UNSPLIT and len(self.tokenize(text.strip())) <= self.max_text_tokens


@attrs.frozen(kw_only=True)
class Model:
    """A loaded model. A step runs `embed`, `backbone` and `head`, in that order."""

    prompter: Prompter
    # Input rows [rows, channels] and their positions [rows] -> [rows, width]. It runs inside a captured unit.
    embed: Callable[[Tensor, Tensor], Tensor]
    backbone: Backbone
    head: Linear | None  # None for a base model, which can only export hidden states
    max_len: int
    eos_token_ids: frozenset[int]
    speech: Speech | None = None
    transform_logits: Callable[[Tensor], Tensor] | None = None  # what follows the head, such as a soft cap
    token_rule: TokenRule | None = None
    vocabulary: Vocabulary | None = None  # turns the output into text; None for a talker, or without a tokenizer
    pooling: Pooling = attrs.Factory(Pooling)  # for the server's embeddings
    encoder: Callable[[Tensor, int], Tensor] | None = None  # a Feature's data and length -> [length, width]
    # What `embed` gets in each channel of a row that is ABSENT there. Its length is every row's number of channels.
    blank_row: tuple[int, ...] = (ABSENT,)
    forbidden_token_ids: frozenset[int] = frozenset()  # the sampler never draws these
    # The checkpoint's own. It is called as the runner's logits processors are, and before them.
    logits_processor: Callable[[Tensor, Tensor, PreparedRequest], Tensor] | None = None
    default_len: int | None = None  # a request without `max_tokens` ends at this length, if its prompt is shorter
    defaults: Request = attrs.Factory(Request)  # for the fields that neither a request nor the engine's config sets
    notice: str | None = None  # a line to log when the engine starts
    has_talker: bool = False  # it is a thinker that was trained with a talker
    # The backbone looks the tokens up itself. `embed` then gives it their ids, and no request can give embeddings.
    backbone_takes_ids: bool = False
    # Loads a text model's multi-token prediction layers, for a drafter. Each is a backbone whose input row is a token's
    # embedding beside a hidden state, [rows, 2 * width], and whose output goes through `head`.
    load_mtp_layers: Callable[[], Sequence[Backbone]] | None = None
    weight_places: WeightPlaces | None = None  # for `engine.update_weights`; the registry sets it, and not a loader

    @property
    def vocab_size(self) -> int:
        """The number of logits."""
        if self.token_rule:
            return self.token_rule.vocab_size
        return self.head.outputs if self.head else 1

    @functools.cached_property
    def token_table(self) -> TokenTable:
        """Only for a model with a vocabulary. It is made for the first request that bans a string."""
        assert self.vocabulary
        token_ids = range(self.vocab_size)
        try:
            return TokenTable([self.vocabulary.token_bytes(token_id) for token_id in token_ids])
        except ValueError:  # llguidance, which knows a token's bytes, does not read every kind of tokenizer.
            return TokenTable([self.vocabulary.decode([token_id]).encode() for token_id in token_ids])

    def unembed(self, hidden: Tensor) -> Tensor:
        """Hidden states after the final norm [rows, width] -> logits [rows, head.outputs], before any token rule."""
        if self.head is None:  # nothing is ever sampled, so there are no rows
            return hidden[:, :1]
        logits = linear(hidden, self.head)
        return self.transform_logits(logits) if self.transform_logits else logits
