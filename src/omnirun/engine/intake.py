"""Checks a user's request against the model and fills in its defaults."""

import logging
import re
import secrets

from omnirun.checking import unknown
from omnirun.errors import ConfigError, RequestError
from omnirun.models.model import Model
from omnirun.request.prepared import DrawSettings, Export, PreparedRequest, Prompt, SamplingParams
from omnirun.request.request import PROMPT_FIELDS, Request, given_fields, validated, with_defaults

logger = logging.getLogger(__name__)

# No token is this long, so a text past this many characters a position is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 256


class Intake:
    def __init__(self, model: Model, defaults: Request, cache_positions: int) -> None:
        self.max_len = min(model.max_len, cache_positions)
        self._model, self._defaults = model, defaults
        self._limit = "model.max_len" if model.max_len <= cache_positions else "cache.num_blocks"
        self._warned: set[str] = set()
        try:
            self._model_defaults = validated(model.defaults)
        except RequestError as error:
            raise ConfigError(f"the checkpoint's generation_config.json has a bad value. Correct {error}") from None

    def check(self, request: Request) -> None:
        """Raise what `prepare` would raise, and log nothing."""
        self._prepare(self._merged(request), key=-1)

    def prepare(self, request: Request, key: int) -> PreparedRequest:
        request = self._merged(request)
        prepared = self._prepare(request, key)
        ignored = dict.fromkeys(self._model.prompter.ignored_fields, "")
        if request.temperature is None and prepared.sampling.draw.temperature == 0:
            ignored |= dict.fromkeys(("top_k", "top_p"), " while it is greedy. Set a temperature.")
        for name in sorted(ignored.keys() & given_fields(request).keys() - self._warned):
            self._warned.add(name)
            logger.warning("this model ignores the request field '%s'%s", name, ignored[name])
        if prepared.prompt.warning:
            logger.warning(prepared.prompt.warning)
        return prepared

    def _merged(self, request: Request) -> Request:
        return with_defaults(validated(request), self._defaults)

    def _prepare(self, request: Request, key: int) -> PreparedRequest:
        if request.temperature == 0:
            request = with_defaults(request, Request(mtp={"temperature": 0.0}))
        request = with_defaults(request, self._model_defaults)
        prompt = self._prompt(request)
        wanted = max(prompt.max_tokens, request.min_tokens or 0) if request.max_tokens is None else request.max_tokens
        if (needed := len(prompt.rows) + min(wanted, 1)) > self.max_len:
            raise self._too_long(f"needs {needed} positions")
        max_tokens = min(wanted, self.max_len - prompt.length)
        return PreparedRequest(
            key=key,
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=self._sampling(request, max_tokens),
            export=self._export(request),
        )

    def _prompt(self, request: Request) -> Prompt:
        given = {name: value for name, value in given_fields(request).items() if name in PROMPT_FIELDS}
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise RequestError(f"a request needs exactly one of {', '.join(PROMPT_FIELDS)}; this one has {found}.")
        [(name, value)] = given.items()
        if not (value.strip() if name == "text" and not request.raw else value):
            raise RequestError(f"{name} is empty. Give something to {'say' if self._model.speech else 'read'}.")
        if name == "text" and len(value) > _MAX_CHARACTERS_PER_TOKEN * self.max_len:
            raise self._too_long(f"has {len(value)} characters")
        return self._model.prompter(request)

    def _too_long(self, size: str) -> RequestError:
        return RequestError(
            f"the prompt is too long: it {size}, and the limit is {self.max_len} positions ({self._limit}). "
            "Shorten it or split it."
        )

    def _sampling(self, request: Request, max_tokens: int) -> SamplingParams:
        model, stops, min_tokens = self._model, frozenset(request.stop_token_ids or ()), request.min_tokens or 0
        if max(stops, default=0) >= model.head.outputs:
            raise RequestError(f"stop_token_ids holds an id beyond the vocabulary. Use ids below {model.head.outputs}.")
        if not request.ignore_eos:
            stops |= model.eos_token_ids
        elif model.speech:  # a talker's EOS is no frame, so it cannot be passed over: it is never allowed
            stops, min_tokens = stops | model.eos_token_ids, max_tokens
        if min_tokens and len(stops | model.forbidden_token_ids) == model.head.outputs:
            raise RequestError("stop_token_ids leaves no token to choose before min_tokens. Remove some.")
        return SamplingParams(
            draw=_draw_settings(given_fields(request)),
            mtp=_draw_settings(request.mtp or {}),
            seed=secrets.randbits(32) if request.seed is None else request.seed,
            repetition_penalty=request.repetition_penalty or 1.0,
            min_tokens=min_tokens,
            stop_token_ids=stops,
        )

    def _export(self, request: Request) -> Export:
        depth = self._model.backbone.spec.num_hidden_layers
        offered = ["hidden", "hidden.N", "token_ids", *(["codes", "waveform"] if self._model.speech else [])]
        names, layers = tuple(dict.fromkeys(request.export or ())), {}
        for name in names:
            if match := re.fullmatch(r"hidden(?:\.(\d{1,9}|N))?", name):
                if match[1] == "N" or (layer := int(match[1] or depth)) > depth:
                    raise RequestError(f"this model has no {name}. Export hidden.0 to hidden.{depth}.")
                layers[name] = -1 if layer == depth else layer
            elif name not in offered:
                raise RequestError(unknown("export", name, offered))
        return Export(names=names, layers=layers, positions=request.export_positions or "all")


def _draw_settings(values: dict[str, float]) -> DrawSettings:
    return DrawSettings(
        temperature=values.get("temperature", 1.0), top_k=int(values.get("top_k", 0)), top_p=values.get("top_p", 1.0)
    )
