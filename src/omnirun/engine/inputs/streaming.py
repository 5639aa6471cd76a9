"""Turns the pieces of an open request's input into updates for the step loop."""

import attrs
import torch

from omnirun.engine.inputs.processor import InputProcessor, refusing
from omnirun.engine.inputs.resolved import ResolvedRequest
from omnirun.engine.inputs.unused_fields import refuse_pointless, refuse_unusable
from omnirun.engine.inputs.warnings import setting_warnings
from omnirun.errors import RequestError
from omnirun.models.api import Prompter, PromptFeed
from omnirun.narrator.text.lexicon import Respeller
from omnirun.narrator.text.segments import refuse_silent
from omnirun.narrator.text.speakable import Unmarked
from omnirun.request.payload import digest
from omnirun.request.prepared import PreparedRequest, Prompt
from omnirun.request.request import PROMPT_FIELDS, TALKER_FIELDS, Request, given_fields, validated, with_defaults

# Each of these is a set of fields, as the changes that clear them.
_FIXED = dict.fromkeys({"id", "priority", "export", "export_positions", "steer", "talker", *TALKER_FIELDS})
_FIXED_IN_A_TALKER = {name: None for name in _FIXED if name != "mtp"}
_PER_PIECE = dict.fromkeys((*PROMPT_FIELDS, "audio", "additional_information", "continue_final_message"))
# An open request's text is not cut again after its lexicon, so a lexicon may make it only so much longer.
_MAX_GROWTH = 4
_MAX_GROWTH_CHARACTERS = 1000


class _Words:
    """An open talker's text, on its way through its markup and its lexicon."""

    def __init__(self, settings: Request) -> None:
        if settings.markup == "tags":
            raise RequestError("text that arrives in pieces cannot have tags. Set markup to plain or markdown.")
        self.num_fed = 0  # characters
        self.written = ""  # all the text so far, without its markup
        self._num_respelled = 0
        self._has_token_ids = False
        self._unmarked = Unmarked(in_reasoning=False) if settings.markup == "markdown" else None
        self._respeller = Respeller(settings.lexicon) if settings.lexicon else None

    def as_spoken(self, piece: Request, *, last: bool) -> Request:
        text = piece.text or ""
        self.num_fed += len(text)
        self._has_token_ids |= bool(piece.token_ids)
        ends_text = last or bool(piece.token_ids)
        if self._unmarked:
            text = self._unmarked.feed(text, last=ends_text)
        self.written += text
        if last and self.written.strip() and not self._has_token_ids:
            refuse_silent(self.written)
        if self._respeller:
            text = self._respeller.feed(text, last=ends_text)
            self._num_respelled += len(text)
            if self._num_respelled > _MAX_GROWTH * self.num_fed + _MAX_GROWTH_CHARACTERS:
                raise RequestError(f"lexicon makes the text over {_MAX_GROWTH} times as long. Shorten its spellings.")
        return piece if text == (piece.text or "") else attrs.evolve(piece, text=text or None)


class StreamingInput:
    """One open request's input so far. A setting stays in force until a later piece gives another value.

    The constructor and each call raise RequestError.
    """

    @refusing()
    def __init__(
        self,
        processor: InputProcessor,
        request: Request,
        request_id: str,
        *,
        prompter: Prompter | None = None,
        feed: PromptFeed | None = None,
    ) -> None:
        """A pipeline gives the `prompter` that it has resolved already, and may `feed` its talker in its own way."""
        if processor.settings.prefill_only:
            raise RequestError("an open request needs an engine with connector.role=decode.")
        resolved = processor.resolve(request, prompter).with_fields(**_PER_PIECE)
        if resolved.fields.prompt_logprobs is not None:
            raise RequestError("an open request has no one prompt to score. Remove prompt_logprobs, or use generate.")
        if processor.model.speech:
            if request.text_layout == "whole":
                raise RequestError("text that arrives in pieces needs text_layout=incremental. Leave the field unset.")
            if "text_layout" not in resolved.prompter.ignored_fields:
                resolved = resolved.with_fields(text_layout="incremental")
        self.request = resolved  # as it was opened, without any input
        self._words = _Words(resolved.fields) if processor.model.speech else None
        self._processor = processor
        self._prompter = resolved.prompter
        self._feed = feed or resolved.prompter.open()
        self._settings = resolved.fields
        self._opened_with = {"priority": 0, **given_fields(resolved.fields), **given_fields(validated(request))}
        # The placeholder stands for the request until there is a prompt. Preparing it checks the settings now.
        self.placeholder = processor.prepare(resolved.with_fields(token_ids=[0]), request_id)
        steering = self.placeholder.steering
        if steering and not processor.model.speech and not torch.equal(*steering.vectors):
            raise RequestError("in an open text request, each answer becomes part of the prompt. Steer all positions.")
        self.latest = self.placeholder  # with all the input so far
        self._started = False

    @refusing()
    def __call__(self, piece: Request, *, last: bool) -> PreparedRequest | None:
        """The update that this piece makes. None while the pieces so far give the model nothing new to do."""
        processor = self._processor
        fields = self.with_settings(piece)
        request = processor.with_model_defaults(fields)
        prompt = self._prompt(request, last)

        earlier = self.latest
        update = processor.build(request, prompt or self.placeholder.prompt, earlier.key, earlier.id)
        information = {**earlier.additional_information, **update.additional_information}
        cache_salt = digest(information) if update.cache_salt else earlier.cache_salt
        self.latest = attrs.evolve(update, additional_information=information, cache_salt=cache_salt)
        if prompt is None:
            if last and not self._started:
                raise RequestError("the text is empty. Feed some before calling end.")
            return None
        self._started = True
        warnings = tuple(setting_warnings(processor.model, ResolvedRequest(fields, self._prompter), update))
        self.latest = attrs.evolve(self.latest, text=self._words.written if self._words else "", warnings=warnings)
        processor.log.request(self.latest)
        return self.latest

    def characters_read(self, num_steps: int) -> int:
        """About how many of the characters that a talker was fed it has read, after this many steps."""
        speech = self._processor.model.speech
        if not (speech and self._words and num_steps):
            return 0
        latest = self.latest
        num_tokens = max(len(speech.tokenize(latest.text)), latest.prompt.num_unread_rows(0), 1)
        return round(self._words.num_fed * (1 - latest.prompt.num_unread_rows(num_steps) / num_tokens))

    def with_settings(self, piece: Request) -> Request:
        """The piece with the settings that are in force, which its own then become."""
        piece = validated(piece)
        refuse_unusable(piece, self._processor.unusable_fields)
        fixed = _FIXED_IN_A_TALKER if self._processor.model.speech else _FIXED
        if piece.text_file is not None:
            raise RequestError("an open request cannot take text_file. Feed its text, or use stream.")
        if self._started and piece.tools not in (None, self._settings.tools or []):
            raise RequestError("tools cannot change after the first turn, whose prompt shows them. Set tool_choice.")
        for name, value in given_fields(piece).items():
            original = self._opened_with.get(name)
            if name in fixed and value is not original and value != original:
                raise RequestError(f"{name} cannot change in an update. Set it when opening the request.")
        fields = with_defaults(attrs.evolve(piece, **fixed), self._settings)
        refuse_pointless(piece, fields, self._processor.settings.defaults, self._processor.model)
        self._settings = attrs.evolve(fields, **_PER_PIECE)
        return fields

    def _prompt(self, request: Request, last: bool) -> Prompt | None:
        speaks = self._processor.model.speech is not None
        if speaks and request.max_tokens == 0:
            raise RequestError("an open speech request cannot only read its text. Give max_tokens of 1 or more.")
        if self._processor.prompt_field(request) != "prompt_embeds":
            if self._words:
                request = self._words.as_spoken(request, last=last)
            return self._feed(request, started=self._started, last=last)
        if speaks:
            raise RequestError("an open speech request takes text or token_ids, not prompt_embeds.")
        return attrs.evolve(self._processor.embeds_prompt(request), continues=self._started)
