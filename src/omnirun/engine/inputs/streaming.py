"""Turns the pieces of an open request's input into updates."""

from collections.abc import Callable

import attrs

from omnirun.engine.inputs.processor import InputProcessor, refusing
from omnirun.engine.step.request_state import RequestState
from omnirun.errors import RequestError
from omnirun.models.api import PromptFeed
from omnirun.request.payload import digest
from omnirun.request.prepared import PreparedRequest, Prompt
from omnirun.request.request import PROMPT_FIELDS, TALKER_FIELDS, Request, given_fields, validated, with_defaults
from omnirun.request.result import Result

_FIXED = dict.fromkeys({"id", "priority", "export", "export_positions", "talker", *TALKER_FIELDS})
_FIXED_IN_A_TALKER = {name: None for name in _FIXED if name != "mtp"}
_PER_PIECE = dict.fromkeys((*PROMPT_FIELDS, "audio", "additional_information"))


class StreamingInput:
    """A setting stays in force until a later piece gives another value. Raises RequestError."""

    @refusing()
    def __init__(
        self, intake: InputProcessor, request: Request, request_id: str, feed: PromptFeed | None = None
    ) -> None:
        self._intake, self._feed = intake, feed or intake.model.prompter.open()
        self._settings = attrs.evolve(intake.merge(request), **_PER_PIECE)
        if intake.model.speech:
            if request.text_layout == "whole":
                raise RequestError("text that arrives in pieces needs text_layout=incremental. Leave the field unset.")
            self._settings = attrs.evolve(self._settings, text_layout="incremental")
        self._fixed = {"priority": 0, **given_fields(self._settings), **given_fields(validated(request))}
        # It stands for the request until there is a prompt, and has its settings checked now.
        self._placeholder = intake.prepare_merged(attrs.evolve(self._settings, token_ids=[0]), request_id)
        self._latest, self._started = self._placeholder, False

    def track(self, deliver: Callable[[Result], None]) -> RequestState:
        tracker = RequestState(self._placeholder, self._intake.model, 0, deliver, streams=True)
        tracker.opened, tracker.input_ended = True, False
        return tracker

    @refusing()
    def __call__(self, more: Request, *, last: bool) -> PreparedRequest | None:
        """None while the pieces so far give the model nothing new to do."""
        intake, more = self._intake, validated(more)
        fixed = _FIXED_IN_A_TALKER if intake.model.speech else _FIXED
        if more.text_file is not None:
            raise RequestError("an open request cannot take text_file. Feed its text, or use stream.")
        for name, value in given_fields(more).items():
            if name in fixed and value is not self._fixed.get(name) and value != self._fixed.get(name):
                raise RequestError(f"{name} cannot change in an update. Set it when opening the request.")
        merged = with_defaults(attrs.evolve(more, **fixed), self._settings)
        self._settings, request = attrs.evolve(merged, **_PER_PIECE), intake.complete(merged)
        prompt: Prompt | None
        if intake.model.speech and request.max_tokens == 0:
            raise RequestError("an open speech request cannot only read its text. Give max_tokens of 1 or more.")
        if intake.prompt_field(request) == "prompt_embeds":
            if intake.model.speech:
                raise RequestError("an open speech request takes text or token_ids, not prompt_embeds.")
            prompt = attrs.evolve(intake.embedded(request), continues=self._started)
        else:
            prompt = self._feed(request, started=self._started, last=last)

        earlier = self._latest
        update = intake.build(request, prompt or self._placeholder.prompt, earlier.key, earlier.id)
        information = {**earlier.additional_information, **update.additional_information}
        salt = digest(information) if update.salt else earlier.salt
        self._latest = attrs.evolve(update, additional_information=information, salt=salt)
        self._started |= prompt is not None
        if last and not self._started:
            raise RequestError("the text is empty. Feed some before calling end.")
        if prompt:
            intake.warn(merged, update)
        return self._latest if prompt else None
