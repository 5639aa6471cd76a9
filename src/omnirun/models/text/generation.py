"""Reads generation_config.json. Each key that changes a model's output in transformers is obeyed or refused."""

import logging
import math
from typing import Annotated, Any, TypeVar

import attrs
from msgspec import Meta
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.request.prepared import ABSENT, PreparedRequest
from omnirun.request.request import Request
from omnirun.system.checking import Count

logger = logging.getLogger(__name__)

T = TypeVar("T", bound=attrs.AttrsInstance)
Phrase = Annotated[list[Count], Meta(min_length=1)]

# Keys that not every model obeys, each with the value that turns it off. So do null and an empty list.
_OFF = {
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time")),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    "penalty_alpha": 0,
    "token_healing": False,
}
_OFF_WHEN_SAMPLING = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_PLACEHOLDER_MAX_LENGTH = 20  # transformers' own default, which older versions saved whether or not anyone chose it


def read_generation(checkpoint: Checkpoint, schema: type[T]) -> T:
    """The keys that a model obeys, as `schema`. Raises ConfigError if another key would change the output."""
    generation = checkpoint.read("generation_config", schema, optional=True)
    given = checkpoint.read("generation_config", dict[str, Any], optional=True)
    off = _OFF | _OFF_WHEN_SAMPLING if given.get("do_sample") else _OFF
    unread = off.keys() - attrs.fields_dict(schema).keys()
    if names := ", ".join(sorted(key for key in unread if given.get(key) not in (None, [], off[key]))):
        problem = f"the generation_config.json of '{checkpoint.name}' sets {names}, which omnirun cannot apply to it"
        if checkpoint.strict_generation:
            raise ConfigError(f"{problem}. To run the model without that, set model.strict_generation=false.")
        logger.warning(f"{problem}. The model runs without that.")
    return generation


@attrs.frozen(kw_only=True)
class TextGeneration:
    """The keys that a text model obeys."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    max_length: int | None = None  # this and the next count the prompt too
    min_length: int | None = None
    eos_token_id: int | list[int] | None = None
    stop_strings: str | list[str] | None = None
    no_repeat_ngram_size: Count | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    bad_words_ids: list[Phrase] | None = None
    sequence_bias: list[tuple[Phrase, float]] | None = None

    def defaults(self) -> Request:
        """The keys for which a request has a field of its own."""
        return Request(
            temperature=self.temperature if self.do_sample else 0.0,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            max_tokens=self.max_new_tokens,
            min_tokens=self.min_new_tokens,
            stop=self.stop_strings or None,
        )

    @property
    def default_len(self) -> int | None:
        return None if self.max_length == _PLACEHOLDER_MAX_LENGTH else self.max_length

    def forbidden_token_ids(self, vocab_size: int, eos_token_ids: frozenset[int]) -> frozenset[int]:
        """As in transformers, EOS alone is no bad word."""
        bad_tokens = {word[0] for word in self.bad_words_ids or () if len(word) == 1} - eos_token_ids
        return frozenset(_within([*bad_tokens, *(self.suppress_tokens or ())], vocab_size))

    def context_rules(self, vocab_size: int, eos_token_ids: frozenset[int]) -> "ContextRules | None":
        """None if there are none, as is usual. They run eagerly, for one request at a time."""
        bad_phrases = [(word, -math.inf) for word in self.bad_words_ids or () if len(word) > 1]
        biases = [*(self.sequence_bias or ()), *bad_phrases]
        rules = ContextRules(
            ngram_size=self.no_repeat_ngram_size or 0,
            biases=[(phrase, bias) for phrase, bias in biases if max(phrase) < vocab_size],
            never_first=_within(self.begin_suppress_tokens or [], vocab_size),
            min_length=(self.min_length or 0) if self.min_new_tokens is None else 0,
            eos_token_ids=sorted(eos_token_ids),
        )
        return rules if rules.ngram_size or rules.biases or rules.never_first or rules.min_length else None


@attrs.frozen(kw_only=True)
class ContextRules:
    """A logits processor for the keys whose effect depends on the tokens so far, those of the prompt included."""

    ngram_size: int  # no run of so many tokens may come twice; 0 allows any
    biases: list[tuple[list[int], float]]  # each is added to a phrase's last token, where the others have just come
    never_first: list[int]
    min_length: int
    eos_token_ids: list[int]

    def __call__(self, logits: Tensor, token_ids: Tensor, request: PreparedRequest) -> Tensor:
        length = len(token_ids)
        if self.biases:
            longest = max(len(phrase) for phrase, _ in self.biases)
            recent = token_ids[-longest:].tolist()
            for (*before, last), bias in self.biases:
                if not before or recent[-len(before) :] == before:
                    logits[last] += bias
        if 0 < self.ngram_size <= length:
            ngrams = token_ids.unfold(0, self.ngram_size, 1)  # [ngrams, size]
            begun = token_ids[length - self.ngram_size + 1 :]  # [size - 1]
            # A position that was given as an embedding has no id, and so repeats nothing.
            would_repeat = (ngrams[:, :-1] == begun).all(1) & (ngrams != ABSENT).all(1)
            logits[ngrams[would_repeat, -1]] = -math.inf
        if length == request.prompt.length:
            logits[self.never_first] = -math.inf
        if length < self.min_length:
            logits[self.eos_token_ids] = -math.inf
        return logits


def _within(token_ids: list[int], vocab_size: int) -> list[int]:
    return [token_id for token_id in token_ids if 0 <= token_id < vocab_size]
