"""What the narrator asks of a store that keeps a text's segments from one run to the next."""

import hashlib
from collections.abc import Sequence
from typing import Protocol

import attrs
from torch import Tensor

from omnirun.engine.step.speech_output import CUT_OFF
from omnirun.narrator.text.script import Line
from omnirun.request.prepared import PreparedRequest, Prompt
from omnirun.request.result import Result


@attrs.frozen
class Take:
    """One segment as it was spoken, without the pause before it."""

    key: str  # a digest of its text and its voice, and of no sampling setting
    speech: Result  # with its audio, tokens and exports, its text in `segments`, and the whole text's seed
    voice_codes: Tensor | None = None  # [steps, codes per step], if the later segments took their voice from this one


@attrs.frozen
class SpokenSegment:
    """A take in its place in a text."""

    take: Take
    pause_samples: int  # the silence before it
    is_reused: bool  # whether it came from the store


class TakeStore(Protocol):
    """The takes of one text, all made with the same settings. Its methods run in the thread that reads the results."""

    @property
    def lines(self) -> Sequence[Line] | None:
        """The text as an earlier run cut it, if it must be cut in the same way again."""

    @property
    def has_takes(self) -> bool:
        """Whether an earlier run has spoken the text in segments, and left any."""

    def get(self, key: str, number: int) -> Take | None:
        """An earlier take with this key, for the segment that has this number."""

    def put(self, segment: SpokenSegment) -> None:
        """Called for every segment in order, reused or not, just before the reader gets its chunk."""


def take_key(prompt: Prompt | None, line: Line) -> str:
    """A digest of a line and of its prompt, which holds the respelled text and the voice, but no sampling setting."""
    digest = hashlib.sha256(ascii((line.text, line.voice, line.repeat)).encode())
    if prompt:
        digest.update(prompt.rows.tobytes())
        digest.update(prompt.embeds_key or prompt.embeds_bytes(0, prompt.length))
    return digest.hexdigest()[:32]


def usable_speech(take: Take, request: PreparedRequest) -> Result | None:
    """A take's speech as the engine would deliver it for this request, or None if the engine would fail it."""
    prompt = request.prompt
    warnings = [prompt.warning] if prompt.warning else []
    speech = attrs.evolve(take.speech, id=request.id, segments=None, first_output_ms=None)
    if speech.capped_segments:
        return None if request.must_end else attrs.evolve(speech, finish_reason="length", warnings=[*warnings, CUT_OFF])
    stopped_unasked = speech.token_ids and speech.token_ids[-1] not in request.sampling.asked_stop_ids
    if stopped_unasked and prompt.has_text_left(len(speech.token_ids) - 1):
        return None
    return attrs.evolve(speech, finish_reason="stop", warnings=warnings)
