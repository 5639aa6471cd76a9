"""Gathers a request's output from the steps, until it is delivered as a Result."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from omnirun.models.api import Speech
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import Result, Samples, TokenLogprob


class OutputBuffer:
    """The output since the last delivery."""

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.codes: list[list[int]] = []  # a talker's, for each step but that of its stop token
        self.logprobs: list[list[TokenLogprob]] = []
        self.prompt_logprobs: list[list[TokenLogprob] | None] = []
        self.tensors: defaultdict[str, list[Tensor]] = defaultdict(list)
        self.audio: list[Samples] = []
        self.num_sunk_samples = 0  # the first-audio sink took these, so only the `waveform` export has them

    @property
    def has_audio(self) -> bool:
        return sum(map(len, self.audio)) > self.num_sunk_samples

    def to_result(self, request: PreparedRequest, speech: Speech | None, index: int, text: str | None) -> Result:
        tensors = {name: torch.cat(pieces) for name, pieces in self.tensors.items()}
        audio = None
        if speech:
            audio = np.concatenate([np.empty(0, np.float32), *self.audio])
            name = "latents" if speech.is_continuous else "codes"
            if name in request.export.names:
                steps = torch.tensor(self.codes, dtype=torch.int64).view(-1, speech.layout.codes_per_step)
                tensors[name] = speech.layout.gather(steps) if speech.is_continuous else steps
            if "waveform" in request.export.names:
                tensors["waveform"] = torch.tensor(audio)
            audio = audio[self.num_sunk_samples :]
        has_logprobs = request.sampling.logprobs is not None or self.logprobs
        return Result(
            id=request.id,
            index=index,
            seed=request.sampling.seed,
            text=text,
            token_ids=self.token_ids,
            logprobs=self.logprobs if has_logprobs else None,
            prompt_logprobs=self.prompt_logprobs or None,
            audio=audio,
            sample_rate=request.audio.sample_rate if request.audio else None,
            tensors=tensors,
        )
