"""Checks a user's request against the model and fills in its defaults. It runs in the caller's thread."""

import contextlib
import itertools
import logging
import secrets
from collections.abc import Iterator

import attrs
import numpy as np

from omnirun.engine.inputs.conditioning import conditioned
from omnirun.engine.inputs.settings import export_params, sampling_params
from omnirun.errors import ConfigError, RequestError
from omnirun.models.api import Model
from omnirun.request.paragraphs import paragraphs
from omnirun.request.payload import digest, flatten_information, to_tensor
from omnirun.request.prepared import ABSENT, InputRows, PreparedRequest, Prompt
from omnirun.request.request import PROMPT_FIELDS, Request, given_fields, validated, with_defaults
from omnirun.request.segments import LONGEST_UNSPLIT, Segment, split, spoken_length
from omnirun.request.text_file import MAX_CHARACTERS, read_text_file, spoken_text
from omnirun.request.voices import VoiceFolder

logger = logging.getLogger(__name__)

_PIECE = 16_384  # characters. Tokenizing takes hundreds of bytes for each, so a longer text is first sized up in pieces
_MAX_LOGPROBS = 4_000_000  # about a gigabyte of Python objects
_DRIFTS = (
    "this text is read in segments, and the voice may change between them. To keep one voice, clone a sample of it "
    "with a Base checkpoint."
)


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """A request can hold any object, and reading one can raise anything. That must fail only its own request."""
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


@attrs.frozen
class LongText:
    """A long text, cut up."""

    id: str
    request: Request  # merged, without the text
    segments: list[Segment]
    sample_rate: int


Plan = PreparedRequest | LongText


class InputProcessor:
    """Its methods raise RequestError."""

    def __init__(self, model: Model, defaults: Request, cache_positions: int, voices: VoiceFolder) -> None:
        self.model, self.voices, self.defaults, self.cache_positions = model, voices, defaults, cache_positions
        self.max_len = min(model.max_len, cache_positions + 1)  # the last token needs no place in the cache
        self.speaker: InputProcessor = self  # the intake whose model speaks, if any does
        self._keys = itertools.count()
        self._warned: set[str] = set()
        try:
            self._model_defaults = validated(model.defaults)
        except RequestError as error:
            raise ConfigError(f"the checkpoint's generation_config.json has a bad value. Correct {error}") from None

    @refusing()
    def plan(self, request: Request, request_id: str, *, quiet: bool = False, rules: int = 2) -> Plan:
        """`rules` is the version of the rules that cut a long text."""
        asked, speech = self.merge(request), self.model.speech
        if from_file := self.prompt_field(asked, any_length=True) == "text_file":
            text = read_text_file(str(asked.text_file))
            if speech and rules > 1:
                text = spoken_text(str(asked.text_file), text)
            asked = attrs.evolve(asked, text=text if speech or asked.raw else text.strip(), text_file=None)
        if not (speech and (segments := self._segments(asked, from_file, rules))):
            if speech and from_file:
                asked = attrs.evolve(asked, text="\n".join(paragraphs(text)))
            return self.prepare_merged(asked, request_id, quiet=quiet)
        first = self.prepare_merged(attrs.evolve(asked, text=segments[0].text), request_id, quiet=quiet)
        if len(segments) > 1 and not first.prompt.voiced and not quiet:
            self._warn_once(_DRIFTS)
        return LongText(request_id, attrs.evolve(asked, text=None), segments, speech.codec.sample_rate)

    @refusing()
    def prepare_merged(self, asked: Request, request_id: str, *, quiet: bool = False) -> PreparedRequest:
        full = self.complete(asked)
        name = self.prompt_field(full)
        if name is None and full.audio is None:
            raise RequestError(f"a request needs exactly one of {', '.join(PROMPT_FIELDS)}; this one has none.")
        if name and name != "prompt_embeds" and full.audio is None:
            self._refuse_empty(full, name)
        prompt = self.embedded(full) if name == "prompt_embeds" else self.model.prompter(full)
        prepared = self.build(full, prompt, next(self._keys), request_id)
        if not quiet:
            self.warn(asked, prepared)
        return prepared

    def merge(self, request: Request) -> Request:
        """With the engine's defaults, a seed, and a voice to clone as Conditioning in `ref_audio`."""
        merged = with_defaults(validated(request), self.defaults)
        if self.model.speech and self.model.speech.cloner:
            merged = conditioned(merged, self.model.speech.cloner, self.voices)
        return attrs.evolve(merged, seed=secrets.randbits(32)) if merged.seed is None else merged

    def complete(self, request: Request) -> Request:
        """With the checkpoint's defaults."""
        if request.temperature == 0:
            request = with_defaults(request, Request(mtp={"temperature": 0.0}))
        return with_defaults(request, self._model_defaults)

    def prompt_field(self, request: Request, *, any_length: bool = False) -> str | None:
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

    def embedded(self, request: Request) -> Prompt:
        embeds, width = to_tensor("prompt_embeds", request.prompt_embeds), self.model.backbone.spec.hidden_size
        if embeds.dim() == 3 and len(embeds) == 1:  # as transformers has them
            embeds = embeds[0]
        if embeds.dim() != 2 or embeds.shape[1] != width or not len(embeds):
            raise RequestError(f"prompt_embeds has shape {list(embeds.shape)}. This model takes [length, {width}].")
        if embeds.is_complex() or not (embeds := embeds.to(self.model.backbone.dtype)).isfinite().all():
            raise RequestError(f"prompt_embeds must hold real numbers that are finite in {self.model.backbone.dtype}.")
        rows = np.full((len(embeds), len(self.model.blank_row)), ABSENT, np.int32)
        limit = self.model.prompter.default_max_tokens(len(rows))
        return Prompt(rows=rows, length=len(rows), max_tokens=limit, embeds=((0, embeds),))

    def build(self, request: Request, prompt: Prompt, key: int, request_id: str) -> PreparedRequest:
        wanted = max(prompt.max_tokens, request.min_tokens or 0) if request.max_tokens is None else request.max_tokens
        max_tokens = self._fit(prompt, wanted)
        if request.max_tokens is not None and max_tokens < min(wanted, self.model.max_len - prompt.length):
            raise RequestError(
                f"the request could never fit the KV cache: it may need {prompt.length + wanted - 1} positions, and "
                f"the cache has {self.cache_positions}. Lower max_tokens, or raise cache.num_blocks."
            )
        sampling = sampling_params(request, self.model)
        if (sampling.logprobs or 0) * max_tokens > _MAX_LOGPROBS:
            raise RequestError(f"logprobs times max_tokens may be at most {_MAX_LOGPROBS:,}. Lower either.")
        given = request.additional_information
        information = {} if given is None else flatten_information(given)
        return PreparedRequest(
            key=key,
            id=request_id,
            priority=request.priority or 0,
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=sampling,
            export=export_params(request, self.model),
            additional_information=information,
            salt=digest(information),
        )

    def splice(self, earlier: PreparedRequest, kept: InputRows, update: PreparedRequest) -> PreparedRequest:
        """A text model's update, with the rows that came before it in front of its prompt."""
        embeds = *earlier.prompt.embeds, *((first + len(kept), x) for first, x in update.prompt.embeds)
        features = (
            *earlier.prompt.features,
            *(attrs.evolve(x, start=x.start + len(kept)) for x in update.prompt.features),
        )
        rows = np.concatenate([kept, update.prompt.rows])
        prompt = attrs.evolve(
            update.prompt, rows=rows, length=len(rows), embeds=embeds, features=features, continues=False
        )
        return attrs.evolve(update, prompt=prompt, max_tokens=self._fit(prompt, update.max_tokens))

    def warn(self, asked: Request, prepared: PreparedRequest) -> None:
        ignored = dict.fromkeys(self.model.prompter.ignored_fields, "")
        if asked.temperature is None and prepared.sampling.draw.temperature == 0:
            ignored |= dict.fromkeys(("top_k", "top_p", "min_p"), " while it is greedy. Set a temperature.")
        for name in sorted(ignored.keys() & given_fields(asked).keys()):
            self._warn_once(f"this model ignores the request field '{name}'{ignored[name]}")
        if self.model.speech and self.model.speech.cloner and asked.ref_audio is None and asked.text:
            self._warn_once("without ref_audio or a saved voice, a Base checkpoint speaks in a voice of its choosing")
        if prepared.prompt.warning:
            logger.warning(prepared.prompt.warning)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def _segments(self, request: Request, from_file: bool, rules: int) -> list[Segment]:
        """Empty for a text that is spoken in one go."""
        text, mode = request.text or "", request.split or "auto"
        if len(text) > MAX_CHARACTERS:
            raise RequestError(f"text has more than {MAX_CHARACTERS:,} characters. Split it into several requests.")
        if mode == "auto":
            analysed = request.max_tokens == 0 or export_params(request, self.model).by_position
            if analysed or not (from_file or spoken_length(text) > LONGEST_UNSPLIT):
                return []
        return [] if mode == "none" else split(text, pack=mode == "auto", language=request.language, rules=rules)

    def _refuse_huge(self, request: Request) -> None:
        """With a margin, since a cut can add tokens. `_fit` makes the exact check."""
        text = request.text or "\n".join(str(x) for message in request.messages or () for x in message.values())
        speech, vocabulary = self.model.speech, self.model.vocabulary
        tokenize = speech.tokenize if speech else vocabulary and vocabulary.encode_plain
        if tokenize and len(text) > _PIECE:
            counts = (len(tokenize(text[start : start + _PIECE])) for start in range(0, len(text), _PIECE))
            if any(count > 2 * self.max_len for count in itertools.accumulate(max(n, 1) for n in counts)):
                raise self._too_long(f"has {len(text)} characters")

    def _refuse_empty(self, request: Request, name: str) -> None:
        value = given_fields(request)[name]
        if not (value.strip() if name == "text" and not request.raw else value):
            raise RequestError(f"{name} is empty. Give something to {'say' if self.model.speech else 'read'}.")

    def _fit(self, prompt: Prompt, wanted: int) -> int:
        """How many of the wanted tokens there is room for."""
        if (needed := len(prompt.rows) + min(wanted, 1)) > self.max_len or prompt.length > self.cache_positions:
            raise self._too_long(f"needs {needed} positions")
        return min(wanted, self.max_len - prompt.length)

    def _too_long(self, size: str) -> RequestError:
        limit = min(self.model.max_len, self.cache_positions)
        key = "model.max_len" if limit == self.model.max_len else "cache.num_blocks"
        return RequestError(
            f"the prompt is too long: it {size}, and the limit is {limit} positions ({key}). Shorten it or split it."
        )
