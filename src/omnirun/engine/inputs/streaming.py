"""Turns the pieces of an open request's input into updates for the step loop."""

from typing import Protocol

import attrs

from omnirun.engine.inputs.processor import InputProcessor, refusing
from omnirun.engine.inputs.warnings import setting_warnings
from omnirun.errors import RequestError
from omnirun.models.api import Prompter, PromptFeed
from omnirun.request.payload import digest
from omnirun.request.prepared import PreparedRequest, Prompt
from omnirun.request.request import Request
from omnirun.request.spoken_text import refuse_silent


class Rewriter(Protocol):
    """Changes an open talker's text on its way to the prompt. It may hold some text back until the `last` piece."""

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """Returns the new text as the result reports it, and as the talker reads it. Raises RequestError."""


class StreamingInput:
    """One open request's input so far. The constructor and `add` raise RequestError."""

    @refusing()
    def __init__(
        self,
        processor: InputProcessor,
        settings: Request,
        prompter: Prompter,
        request_id: str,
        *,
        feed: PromptFeed | None = None,
        rewriter: Rewriter | None = None,
    ) -> None:
        """`settings` are those of an `OpenSettings`. A talker that follows its own thinker has a `feed` for that."""
        self._processor = processor
        self._prompter = prompter
        self._feed = feed or prompter.open()
        self._rewriter = rewriter
        # The placeholder stands for the request until there is a prompt. Preparing it checks the settings now.
        self.placeholder = processor.prepare(attrs.evolve(settings, token_ids=[0]), request_id, prompter)
        steering = self.placeholder.steering
        if steering and not processor.model.speech and not steering.is_uniform:
            raise RequestError("in an open text request, each answer becomes part of the prompt. Steer all positions.")
        if self.placeholder.export.patterns:
            raise RequestError("an open request's attention patterns could grow without limit. Use generate or stream.")
        self.latest = self.placeholder  # with all the input so far
        self._started = False
        # These three are kept only for a talker.
        self._text = ""
        self._num_characters_fed = 0
        self._has_token_ids = False

    @refusing()
    def add(self, piece: Request, *, last: bool) -> PreparedRequest | None:
        """The update that a piece makes. None while the pieces so far give the model nothing new to do."""
        processor = self._processor
        request = processor.with_model_defaults(piece)
        prompt = self._prompt(request, last)

        earlier = self.latest
        update = processor.build(request, prompt or self.placeholder.prompt, earlier.key, earlier.id)
        information = {**earlier.additional_information, **update.additional_information}
        cache_salt = digest(information) if update.cache_salt else earlier.cache_salt
        update = attrs.evolve(
            update, additional_information=information, cache_salt=cache_salt, warnings=earlier.warnings, is_open=True
        )
        if prompt is None:
            if last and not self._started:
                raise RequestError("the text is empty. Feed some before calling end.")
            self.latest = attrs.evolve(update, prompt=earlier.prompt, max_tokens=earlier.max_tokens, text=earlier.text)
            return None
        self._started = True
        # The earlier warnings stay, since another attempt is given only the latest update.
        warnings = [*earlier.warnings, *setting_warnings(processor.model, piece, self._prompter, update)]
        self.latest = attrs.evolve(update, text=self._text, warnings=tuple(dict.fromkeys(warnings)))
        processor.log.request(self.latest)
        return self.latest

    def characters_read(self, num_steps: int) -> int:
        """About how many of the characters that a talker was fed it has read, after this many steps."""
        speech = self._processor.model.speech
        if not (speech and num_steps):
            return 0
        latest = self.latest
        num_tokens = max(len(speech.tokenize(latest.text)), latest.prompt.num_unread_rows(0), 1)
        return round(self._num_characters_fed * (1 - latest.prompt.num_unread_rows(num_steps) / num_tokens))

    def _prompt(self, request: Request, last: bool) -> Prompt | None:
        speaks = self._processor.model.speech is not None
        if speaks and request.max_tokens == 0:
            raise RequestError("an open speech request cannot only read its text. Give max_tokens of 1 or more.")
        if self._processor.prompt_field(request) != "prompt_embeds":
            if speaks:
                request = self._as_spoken(request, last)
            return self._feed(request, started=self._started, last=last)
        if speaks:
            raise RequestError("an open speech request takes text or token_ids, not prompt_embeds.")
        return attrs.evolve(self._processor.embeds_prompt(request), continues=self._started)

    def _as_spoken(self, piece: Request, last: bool) -> Request:
        """Note a talker's new text. Returns the piece with the text that its prompt is to get."""
        written = piece.text or ""
        self._num_characters_fed += len(written)
        self._has_token_ids |= bool(piece.token_ids)
        if self._rewriter:
            written, spoken = self._rewriter.feed(written, last=last or bool(piece.token_ids))
            piece = attrs.evolve(piece, text=spoken or None)
        self._text += written
        if last and self._text.strip() and not self._has_token_ids:
            refuse_silent(self._text)
        return piece
