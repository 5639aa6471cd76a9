"""One of a text's voices. A talker that would choose a new voice for each segment is kept to its first."""

import logging

import attrs
import torch
from torch import Tensor

from omnirun.engine.inputs.processor import InputProcessor
from omnirun.models.api import Prompter
from omnirun.request.prepared import Prompt
from omnirun.request.request import Request
from omnirun.request.result import FinishReason, Result

logger = logging.getLogger(__name__)

VOICE_MAY_DRIFT = (
    "this text is read in segments, and the voice may change between them. To keep one voice, clone a sample of it "
    "with a model that can, such as a Base checkpoint."
)
_ENOUGH_S = 4.0  # So much speech holds a voice. A book often begins with a heading that is much shorter.
_NOT_KEPT = (
    "an utterance that reaches its length limit, or takes half of model.max_len, cannot set the voice of the others, "
    "so the voice may change after it. To keep one voice, give ref_audio and ref_text"
)


def prompt_without_text(processor: InputProcessor, settings: Request, prompter: Prompter) -> Prompt:
    """What every prompt in this voice has. Raises RequestError."""
    return prompter(attrs.evolve(processor.with_model_defaults(settings), text=None, token_ids=[0]))


def must_stay_whole(processor: InputProcessor, settings: Request, prompter: Prompter) -> bool:
    """Whether the talker would invent another voice after each cut, and the request has not asked for cuts."""
    speech = processor.model.speech
    asks_for_cuts = settings.split or settings.subtitles or settings.paragraph_pause_s or settings.markup == "tags"
    if asks_for_cuts or speech is None or speech.keep_voice or speech.max_letters:
        return False
    return not prompt_without_text(processor, settings, prompter).has_voice


class Speaker:
    """The settings and the prompter of one voice. It `is_settled` once its prompter will not change again.

    If it keeps its voice, it makes its first segments the context of the later ones, through `Speech.keep_voice`.
    Until it is settled, segments must run one at a time, and their chunks must pass through `note_codes` and `end`.
    """

    def __init__(self, processor: InputProcessor, settings: Request, prompter: Prompter, *, keeps_voice: bool) -> None:
        """`settings` have the engine's defaults, and no text. `keeps_voice` counts only for a talker that can."""
        speech = processor.model.speech
        assert speech, "only a talker has speakers"
        self.settings = settings
        self.prompter = prompter
        self.is_settled = not (keeps_voice and speech.keep_voice)
        self.warnings: list[str] = []
        # The positions that the kept segments may take. The other half is left to each later segment.
        self.max_context = 0 if self.is_settled else processor.max_len // 2
        self._speech = speech
        self._exports = settings.export or []
        self._codes: list[Tensor] = []  # The codes of the segment that is being spoken.
        self._kept_steps = 0

    @property
    def exports(self) -> list[str]:
        """What the next segment must export."""
        return self._exports if self.is_settled else [*self._exports, "codes"]

    def note_codes(self, chunk: Result) -> Result:
        """Note the codes in a chunk. Returns the chunk as its caller asked for it."""
        if self.is_settled or "codes" not in chunk.tensors:
            return chunk
        self._codes.append(chunk.tensors["codes"])
        if "codes" in self._exports:
            return chunk
        return attrs.evolve(chunk, tensors={name: x for name, x in chunk.tensors.items() if name != "codes"})

    def end(self, prompt: Prompt, reason: FinishReason) -> Tensor | None:
        """A segment has ended. Returns its codes if it has become part of the context."""
        pieces = self._codes
        self._codes = []
        if prompt.has_voice and not self._kept_steps:  # The request gave a voice of its own.
            self.is_settled = True
        num_steps = sum(map(len, pieces))
        if self.is_settled or not num_steps:
            return None
        # Speech that never ended may be babble, which would spoil all that follows.
        if reason == "length" or prompt.length + num_steps >= self.max_context:
            if not self.warnings and not self._kept_steps:
                self.warnings = [_NOT_KEPT]
                logger.warning(_NOT_KEPT)
            return None
        codes = torch.cat(pieces)
        self.keep(prompt, codes)
        return codes

    def keep(self, prompt: Prompt, codes: Tensor) -> None:
        """Make a segment the context. Its prompt holds those that were kept before it."""
        speech = self._speech
        assert speech.keep_voice
        self.prompter = speech.keep_voice(prompt, codes)
        self._kept_steps += len(codes)
        frames = self._kept_steps // speech.layout.steps_per_frame
        self.is_settled = frames * speech.codec.samples_per_frame >= _ENOUGH_S * speech.codec.sample_rate
