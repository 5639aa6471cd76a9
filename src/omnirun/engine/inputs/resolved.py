"""The forms that a request has between the user's Request and the step's PreparedRequest."""

from typing import Any

import attrs

from omnirun.models.api import Prompter
from omnirun.narrator.text.script import Line
from omnirun.request.prepared import AudioParams, PreparedRequest
from omnirun.request.request import Request


@attrs.frozen
class ResolvedRequest:
    """A request with the engine's defaults, a seed, and its voice. Several prompts can be made from one."""

    fields: Request
    prompter: Prompter  # the model's own, or one that holds a cloned voice, which a later change to a file cannot touch

    def with_fields(self, **changes: Any) -> "ResolvedRequest":
        return ResolvedRequest(attrs.evolve(self.fields, **changes), self.prompter)


@attrs.frozen
class Speaker:
    """One of the voices of a long text."""

    request: ResolvedRequest  # without the text
    keeps_voice: bool  # whether its first segments are to set the voice of its others


@attrs.frozen
class LongText:
    """A text that is spoken as one request for each of its segments."""

    id: str
    request: ResolvedRequest  # without the text
    segments: list[Line]
    speakers: dict[str | None, Speaker]  # by the lines' voices
    audio: AudioParams
    warnings: tuple[str, ...]  # about the settings


ProcessedRequest = PreparedRequest | LongText
