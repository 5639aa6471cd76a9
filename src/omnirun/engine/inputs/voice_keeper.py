"""Keeps one voice through several utterances, for a talker that would choose a new one for each."""

import attrs
import torch
from torch import Tensor

from omnirun.engine.inputs.resolved import ResolvedRequest
from omnirun.models.api import Speech
from omnirun.request.prepared import Prompt
from omnirun.request.result import Result


class VoiceKeeper:
    """Collects the codes of the first utterance, and has `Speech.keep_voice` make them the context of later ones."""

    def __init__(self, speech: Speech, request: ResolvedRequest, codes: Tensor | None = None) -> None:
        """`codes` are those of a first utterance that an earlier run has spoken."""
        self.codes = torch.empty(0, speech.layout.codes_per_step, dtype=torch.int64) if codes is None else codes
        self._keep_voice = speech.keep_voice
        self._request = request
        self._exports = request.fields.export or []

    def first_request(self) -> ResolvedRequest:
        return self._request.with_fields(export=[*self._exports, "codes"])

    def take(self, chunk: Result) -> Result:
        """Note the codes in a chunk of the first utterance. Returns the chunk as its caller asked for it."""
        tensors = dict(chunk.tensors)
        if "codes" in tensors:
            self.codes = torch.cat([self.codes, tensors["codes"]])
            if "codes" not in self._exports:
                del tensors["codes"]
        return attrs.evolve(chunk, tensors=tensors)

    def later_request(self, first_prompt: Prompt) -> ResolvedRequest:
        if self._keep_voice is None or first_prompt.has_voice or not len(self.codes):
            return self._request
        return ResolvedRequest(self._request.fields, self._keep_voice(first_prompt, self.codes))
