"""Keeps one voice through several utterances, for a talker that would choose a new one for each."""

import logging

import attrs
import torch
from torch import Tensor

from omnirun.engine.inputs.resolved import ResolvedRequest
from omnirun.models.api import Speech
from omnirun.request.prepared import Prompt
from omnirun.request.result import FinishReason, Result

logger = logging.getLogger(__name__)

_ENOUGH_S = 4.0  # of speech to hold a voice; a book often begins with a heading that is much shorter
_NOT_KEPT = (
    "an utterance that reaches its length limit, or takes half of model.max_len, cannot set the voice of the others, "
    "so the voice may change after it. To keep one voice, give ref_audio and ref_text"
)


class VoiceKeeper:
    """Makes the first utterances the context of the later ones, through `Speech.keep_voice`.

    Until it `is_settled`, utterances must run one at a time, and their chunks must pass through `take` and `end`.
    """

    def __init__(self, speech: Speech, request: ResolvedRequest, max_len: int) -> None:
        self.is_settled = False
        self.warnings: list[str] = []
        self.max_context = max_len // 2  # in positions; the other half is left to each later utterance
        self._speech = speech
        self._request = request
        self._exports = request.fields.export or []
        self._codes: list[Tensor] = []  # of the utterance that is being spoken
        self._kept_steps = 0

    @property
    def request(self) -> ResolvedRequest:
        """The request for the next utterance."""
        return self._request if self.is_settled else self._request.with_fields(export=[*self._exports, "codes"])

    def take(self, chunk: Result) -> Result:
        """Note the codes in a chunk. Returns the chunk as its caller asked for it."""
        if self.is_settled or "codes" not in chunk.tensors:
            return chunk
        self._codes.append(chunk.tensors["codes"])
        if "codes" in self._exports:
            return chunk
        return attrs.evolve(chunk, tensors={name: x for name, x in chunk.tensors.items() if name != "codes"})

    def end(self, prompt: Prompt, reason: FinishReason) -> Tensor | None:
        """An utterance has ended. Returns its codes if it has become part of the context."""
        pieces = self._codes
        self._codes = []
        if prompt.has_voice and not self._kept_steps:  # the request gave a voice of its own
            self.is_settled = True
        num_steps = sum(map(len, pieces))
        if self.is_settled or not num_steps or reason not in ("stop", "length"):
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
        """Make an utterance the context. Its prompt holds those that were kept before it."""
        speech = self._speech
        assert speech.keep_voice
        self._request = ResolvedRequest(self._request.fields, speech.keep_voice(prompt, codes))
        self._kept_steps += len(codes)
        frames = self._kept_steps // speech.layout.steps_per_frame
        self.is_settled = frames * speech.codec.samples_per_frame >= _ENOUGH_S * speech.codec.sample_rate
