"""Gathers one request's output from the steps, and decides when the request has ended."""

import time
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from omnirun.models.model import Model
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import FinishReason, Result, Samples
from omnirun.runner.output import ModelRunnerOutput


class Tracker:
    def __init__(self, request: PreparedRequest, model: Model, request_id: str, index: int, submitted: float) -> None:
        self.request = request
        self.finish_reason: FinishReason | None = None
        self.frames = 0  # tokens so far, not counting a stop token
        self._id, self._index, self._submitted = request_id, index, submitted
        self._decode, self._codec = model.decode, model.speech.codec if model.speech else None
        self._fed = self._samples = 0
        self._first_output_ms: float | None = None
        self._total_ms: float | None = None
        self._error: str | None = None
        self._sampled: list[list[int]] = []
        self._taken = 0  # how many of them `take` has handed out
        self._text_context = self._text_done = 0  # text is decoded from the first of these, and is new from the second
        self._audio: list[Samples] = []
        self._tensors: defaultdict[str, list[Tensor]] = defaultdict(list)

    @property
    def has_news(self) -> bool:
        return bool(self.finish_reason or (self._audio if self._codec else len(self._sampled) > self._taken))

    def absorb(self, output: ModelRunnerOutput, fed: int = 0) -> FinishReason | None:
        """Take this request's share of a step that fed `fed` of its rows. Returns why it ends, if it does."""
        request = self.request
        self._fed += fed
        if (codes := output.sampled.get(request.key)) is not None:
            self._sampled.append(codes)
            self.frames += codes[0] not in request.sampling.stop_token_ids
        for name, rows in output.pooler_output.get(request.key, {}).items():
            self._tensors[name].append(rows)
        if self._codec and (audio := output.audio.get(request.key)) is not None:
            audio = audio[: self.frames * self._codec.samples_per_frame - self._samples]
            self._samples += len(audio)
            self._audio.append(audio)
        if self._first_output_ms is None and (self._samples if self._codec else self._sampled):
            self._first_output_ms = self._elapsed_ms()
        if self.frames < len(self._sampled):
            return "stop"
        return "length" if self._fed == request.max_positions else None

    def end(self, reason: FinishReason, error: str | None = None) -> None:
        self.finish_reason, self._error, self._total_ms = reason, error, self._elapsed_ms()

    def take(self) -> Result:
        """Everything that has come since the last call."""
        names, audio = self.request.export.names, None
        tensors = {name: torch.cat(parts) for name, parts in self._tensors.items()}
        if self._codec:
            audio = np.concatenate([np.empty(0, np.float32), *self._audio])
            if "codes" in names:
                codes = torch.tensor(self._sampled[self._taken : self.frames], dtype=torch.int64)
                tensors["codes"] = codes.view(-1, self._codec.codebooks)
            if "waveform" in names:
                tensors["waveform"] = torch.tensor(audio)
        token_ids = [codes[0] for codes in self._sampled[self._taken :]]
        self._taken, self._audio, self._tensors = len(self._sampled), [], defaultdict(list)
        return Result(
            id=self._id,
            index=self._index,
            seed=self.request.sampling.seed,
            text=self._new_text(),
            token_ids=token_ids,
            audio=audio,
            sample_rate=self._codec.sample_rate if self._codec else None,
            tensors=tensors,
            finish_reason=self.finish_reason,
            error=self._error,
            first_output_ms=self._first_output_ms,
            total_ms=self._total_ms,
        )

    def _new_text(self) -> str | None:
        if self._decode is None:
            return None
        # A token's text can depend on the one before it, and a character can span several.
        token_ids = [codes[0] for codes in self._sampled[self._text_context : self.frames]]
        known = self._decode(token_ids[: self._text_done - self._text_context])
        text = self._decode(token_ids)[len(known) :]
        if not self.finish_reason and (not text or text.endswith("\N{REPLACEMENT CHARACTER}")):
            return ""
        self._text_context, self._text_done = self._text_done, self.frames
        return text

    def _elapsed_ms(self) -> float:
        return 1e3 * (time.perf_counter() - self._submitted)
