"""Checks a user's request against the model, fills in its defaults and tokenizes it. It runs in the caller's thread."""

import contextlib
import itertools
import secrets
import sys
from collections.abc import Iterator, Mapping

import attrs
import numpy as np

from omnirun.audio.voices import VoiceFolder
from omnirun.engine.inputs.conditioning import cloned_prompter
from omnirun.engine.inputs.exports import export_params, refuse_large_patterns
from omnirun.engine.inputs.settings import audio_params, sampling_params
from omnirun.engine.inputs.steering import steering_vectors
from omnirun.engine.inputs.unused_fields import refuse_pointless, refuse_unusable, unusable_fields
from omnirun.engine.inputs.warnings import WarningLog, setting_warnings
from omnirun.errors import ConfigError, PromptTooLongError, RequestError
from omnirun.models.api import NO_HEAD, Model, Prompter
from omnirun.models.layers.steering import Offer
from omnirun.request.payload import digest, flatten_information, to_tensor
from omnirun.request.prepared import ABSENT, Export, InputRows, PreparedRequest, Prompt, SamplingParams
from omnirun.request.request import PROMPT_FIELDS, Request, given_fields, with_defaults
from omnirun.request.spoken_text import refuse_silent
from omnirun.request.validation import validated

_PIECE = 16_384  # characters. Tokenizing takes hundreds of bytes for each, so a longer text is first sized up in pieces
_MAX_LOGPROBS = 4_000_000  # about a gigabyte of Python objects
_keys = itertools.count()


def new_key() -> int:
    """A key that no other request has. Later ones are greater, so keys also give the order of arrival."""
    return next(_keys)


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turns any exception into a RequestError. A request can hold any object, and reading one can raise anything."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:120]
        raise RequestError(
            f"the request holds a value that cannot be read ({type(error).__name__}: {reason}). "
            "Give plain lists, mappings and dense tensors."
        ) from error


def default_limit(prompt: Prompt, sampling: SamplingParams) -> int:
    """The output limit of a text request that sets none, before it is cut to the room that there is."""
    limit = max(prompt.max_tokens, sampling.min_tokens)
    if not prompt.may_fill_room:
        return limit
    return max(limit, _MAX_LOGPROBS // sampling.logprobs) if sampling.logprobs else sys.maxsize


@attrs.frozen(kw_only=True)
class InputSettings:
    """What an engine's config means for its requests."""

    defaults: Request
    cache_positions: int  # the positions that the KV cache holds in all
    voices: VoiceFolder
    extra_exports: tuple[str, ...] = ()  # the names that a user's exporter has declared
    offers: Mapping[int, Offer] = attrs.Factory(dict)  # of the layers in `runner.steering.layers`, ascending
    max_steering_vectors: int = 0
    has_stock_sampler: bool = True
    prefill_only: bool = False  # another engine will decode, so requests here sample and export nothing


class InputProcessor:
    """Turns a Request into a PreparedRequest: `accept` adds the engine's defaults, and `prepare` tokenizes.

    Its methods raise RequestError.
    """

    def __init__(self, model: Model, settings: InputSettings) -> None:
        self.model = model
        self.settings = settings
        self.max_len = min(model.max_len, settings.cache_positions + 1)  # the last token needs no place in the cache
        self._template = model.vocabulary.render_chat if model.vocabulary else None
        self.unusable_fields = unusable_fields(model)
        self.log = WarningLog()
        try:
            self._model_defaults = validated(model.defaults)
        except RequestError as error:
            raise ConfigError(f"the checkpoint's generation_config.json has a bad value. Correct {error}") from None

    @property
    def speech_processor(self) -> "InputProcessor":
        """The processor to ask about voices and speech: this one or, in a pipeline, the talker's."""
        return self

    @property
    def probe(self) -> Request:
        """The smallest request that the model can run."""
        return Request(token_ids=[0], max_tokens=0 if self.model.head is None else 1, tool_choice="none")

    def accept(self, request: Request) -> Request:
        """`resolve`, for a request that has its prompt. It also refuses a field that this prompt leaves no use for."""
        resolved = self.resolve(request)
        refuse_pointless(request, resolved, self.model)
        return resolved

    def resolve(self, request: Request) -> Request:
        """Check the fields, and add the engine's defaults and a seed."""
        resolved = with_defaults(validated(request), self.settings.defaults)
        refuse_unusable(resolved, self.unusable_fields)
        return attrs.evolve(resolved, seed=secrets.randbits(32)) if resolved.seed is None else resolved

    def prompter_for(self, request: Request) -> Prompter:
        """The model's own prompter, or one that holds the voice which the request asks to have cloned."""
        speech = self.model.speech
        cloned = cloned_prompter(request, speech, self.settings.voices) if speech else None
        return cloned or self.model.prompter

    @refusing()
    def prepare(
        self, resolved: Request, request_id: str, prompter: Prompter | None = None, *, quiet: bool = False
    ) -> PreparedRequest:
        """Tokenize the prompt, and give the request a new key. `quiet` logs no warnings.

        Whoever makes several prompts in one voice passes its `prompter`, so that the voice is cloned only once.
        """
        prompter = prompter or self.prompter_for(resolved)
        request = self.with_model_defaults(resolved)
        name = self.prompt_field(request)
        if request.audio is None:
            self._refuse_empty(request, name)
        text = (request.text or "") if self.model.speech else ""
        if text and request.max_tokens != 0:
            refuse_silent(text)
        prompt = self.embeds_prompt(request) if name == "prompt_embeds" else prompter(request)
        prepared = self.build(request, prompt, new_key(), request_id)
        warnings = setting_warnings(self.model, resolved, prompter, prepared)
        prepared = attrs.evolve(prepared, text=text, warnings=tuple(warnings))
        if not quiet:
            self.log.request(prepared)
        return prepared

    def with_model_defaults(self, request: Request) -> Request:
        """Fill in the checkpoint's own defaults, which count after the request's fields and the engine's."""
        narrows_the_draw = (request.top_k or 0) > 0 or (request.top_p or 1) < 1 or (request.min_p or 0) > 0
        if narrows_the_draw and request.temperature is None and self._model_defaults.temperature == 0:
            request = attrs.evolve(request, temperature=1.0)  # it asks to sample, where the checkpoint would not
        # A greedy request has a greedy MTP head too, unless it says otherwise.
        if request.temperature == 0 and "mtp" not in self.unusable_fields:
            request = with_defaults(request, Request(mtp={"temperature": 0.0}))
        return with_defaults(request, self._model_defaults)

    def prompt_field(self, request: Request, *, any_length: bool = False) -> str | None:
        """The name of the one field that gives the prompt, if there is one."""
        given = [name for name in given_fields(request) if name in PROMPT_FIELDS]
        if len(given) > 1:
            raise RequestError(
                f"a request needs exactly one of {', '.join(PROMPT_FIELDS)}; this one has {' and '.join(given)}."
            )
        if request.audio is not None and (self.model.speech or not self.model.encoder):
            raise RequestError("this model cannot listen. Remove audio, or use Qwen3-Omni with +runner=ar or omni.")
        if request.audio is not None and request.prompt_embeds is not None:
            raise RequestError("prompt_embeds is the whole input, so audio has no place. Remove either.")
        if not any_length:
            self._refuse_huge(request)
        return given[0] if given else None

    def embeds_prompt(self, request: Request) -> Prompt:
        """The prompt of a request that gives `prompt_embeds`."""
        if self.model.backbone_takes_ids:
            raise RequestError("this model's layers read token ids, which prompt_embeds lacks. Give text or token_ids.")
        backbone = self.model.backbone
        width = backbone.spec.hidden_size
        embeds = to_tensor("prompt_embeds", request.prompt_embeds)
        if embeds.dim() == 3 and len(embeds) == 1:  # a batch of one, as transformers has them
            embeds = embeds[0]
        if embeds.dim() != 2 or embeds.shape[1] != width or not len(embeds):
            raise RequestError(f"prompt_embeds has shape {list(embeds.shape)}. This model takes [length, {width}].")
        if embeds.is_complex() or not (embeds := embeds.to(backbone.dtype)).isfinite().all():
            raise RequestError(f"prompt_embeds must hold real numbers that are finite in {backbone.dtype}.")
        rows = np.full((len(embeds), len(self.model.blank_row)), ABSENT, np.int32)
        max_tokens = self.model.prompter.default_max_tokens(len(rows))
        return Prompt(rows=rows, length=len(rows), max_tokens=max_tokens, embeds=((0, embeds),))

    def build(self, request: Request, prompt: Prompt, key: int, request_id: str) -> PreparedRequest:
        """Join a prompt with the request's settings, and check that they fit the model and the cache."""
        sampling = sampling_params(request, self.model)
        wanted = request.max_tokens
        if wanted is None and self.model.speech:
            wanted = max(prompt.max_tokens, 2 * sampling.min_tokens)  # it needs room to end after `min_tokens`
        elif wanted is None:
            wanted = default_limit(prompt, sampling)
            if (default_len := self.model.default_len or 0) > prompt.length:
                wanted = min(wanted, default_len - prompt.length)
        max_tokens = self._fit(prompt, wanted)
        if request.max_tokens is not None and max_tokens < min(wanted, self.model.max_len - prompt.length):
            raise RequestError(
                f"the request could never fit the KV cache: it may need {prompt.length + wanted - 1} positions, and "
                f"the cache has {self.settings.cache_positions}. Lower max_tokens, or raise cache.num_blocks."
            )
        if (sampling.logprobs or 0) * max_tokens > _MAX_LOGPROBS:
            raise RequestError(f"logprobs times max_tokens may be at most {_MAX_LOGPROBS:,}. Lower either.")
        if (sampling.prompt_logprobs or 0) * prompt.length > _MAX_LOGPROBS:
            raise RequestError(f"prompt_logprobs times the prompt's length may be at most {_MAX_LOGPROBS:,}. Lower it.")
        given = request.additional_information
        information = {} if given is None else flatten_information(given)
        if sampling.processed_logprobs and not self.settings.has_stock_sampler:
            raise RequestError("only omnirun's own sampler tells what it draws from. Remove logprobs_mode.")
        offers = self.settings.offers
        export = export_params(request, self.model, self.settings.extra_exports, offers)
        refuse_large_patterns(export, offers, prompt.length, max_tokens)
        steering = steering_vectors(request, prompt, max_tokens, self.model, offers, self.settings.max_steering_vectors)
        if self.settings.prefill_only:
            max_tokens = 0
            export = Export(names=(), layers={}, positions="all")
            sampling = attrs.evolve(sampling, prompt_logprobs=None)
        if self.model.head is None and (max_tokens or sampling.prompt_logprobs is not None):
            raise RequestError(f"{NO_HEAD} Set max_tokens=0, and export hidden states.")
        return PreparedRequest(
            key=key,
            id=request_id,
            priority=request.priority or 0,
            prompt=prompt,
            max_tokens=max_tokens,
            must_end=self.model.speech is not None and max_tokens not in (0, request.max_tokens),
            sampling=sampling,
            export=export,
            audio=audio_params(request, self.model),
            steering=steering,
            additional_information=information,
            cache_salt=digest(information),
        )

    def splice(self, earlier: PreparedRequest, kept: InputRows, update: PreparedRequest) -> PreparedRequest:
        """A text model's update, with the `kept` rows of its earlier turns in front of its prompt."""
        offset = len(kept)
        new_embeds = ((first + offset, embeds) for first, embeds in update.prompt.embeds)
        new_features = (attrs.evolve(feature, start=feature.start + offset) for feature in update.prompt.features)
        rows = np.concatenate([kept, update.prompt.rows])
        prompt = attrs.evolve(
            update.prompt,
            rows=rows,
            length=len(rows),
            embeds=(*earlier.prompt.embeds, *new_embeds),
            features=(*earlier.prompt.features, *new_features),
            continues=False,
        )
        return attrs.evolve(update, prompt=prompt, max_tokens=self._fit(prompt, update.max_tokens))

    def _refuse_huge(self, request: Request) -> None:
        """Refuse a text that is far too long without tokenizing all of it. `_fit` makes the exact check later."""
        text = request.text or "\n".join(str(x) for message in request.messages or () for x in message.values())
        if self._template and request.chat_template_kwargs:
            text += str(request.chat_template_kwargs)
        if self._template and request.tools and request.tool_choice != "none":
            text += str(request.tools)
        if self.model.speech:
            tokenize = self.model.speech.tokenize
        elif self.model.vocabulary:
            tokenize = self.model.vocabulary.encode_plain
        else:
            return
        if len(text) <= _PIECE:
            return
        total = 0
        for start in range(0, len(text), _PIECE):
            total += max(len(tokenize(text[start : start + _PIECE])), 1)
            if total > 2 * self.max_len:  # with a margin, since cutting a text can add tokens
                raise self._too_long(f"has {len(text)} characters")

    def _refuse_empty(self, request: Request, name: str | None) -> None:
        if name is None:
            raise RequestError(f"a request needs exactly one of {', '.join(PROMPT_FIELDS)}; this one has none.")
        value = given_fields(request)[name]
        if name == "text" and not request.raw:
            value = value.strip()
        if name != "prompt_embeds" and not value:
            raise RequestError(f"{name} is empty. Give something to {'say' if self.model.speech else 'read'}.")

    def _fit(self, prompt: Prompt, wanted: int) -> int:
        """How many of the wanted output tokens there is room for."""
        needed = len(prompt.rows) + min(wanted, 1)
        if needed > self.max_len or prompt.length > self.settings.cache_positions:
            raise self._too_long(f"needs {needed} positions")
        return min(wanted, self.max_len - prompt.length)

    def _too_long(self, size: str) -> RequestError:
        limit = min(self.model.max_len, self.settings.cache_positions)
        key = "model.max_len" if limit == self.model.max_len else "cache.num_blocks"
        return PromptTooLongError(
            f"the prompt is too long: it {size}, and the limit is {limit} positions ({key}). Shorten it or split it."
        )
