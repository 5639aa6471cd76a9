"""Gathers one request's output from the steps, and decides when it has stopped."""

import time
from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from omnirun.engine.step.detokenizer import Detokenizer, prompt_context
from omnirun.models.api import Model
from omnirun.models.text.grammar import Matcher
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import FinishReason, Result, Samples, TokenLogprob
from omnirun.runner.output import ModelRunnerOutput
from omnirun.runner.user_code import blame

GRAMMAR_FAILED = "the grammar cannot be completed, or grew too complex to follow. Simplify it."


class RequestState:
    """A segment is what a request generates between two updates. Most requests have one."""

    def __init__(
        self, request: PreparedRequest, model: Model, index: int, deliver: Callable[[Result], None], *, streams: bool
    ) -> None:
        self.key, self.streams = request.key, streams
        self.updates: deque[PreparedRequest] = deque()
        self.opened, self.input_ended = False, True
        self.skips_sink = False  # its first audio is not a request's
        self.segment_end: FinishReason | None = None  # set while it waits for an update
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.frames = 0  # tokens so far, not counting a stop token; a text model counts from its last update
        self.samples = self._decoded_samples = 0  # the second counts the codec's delay too
        self._model, self.index, self.deliver = model, index, deliver
        self._codec = model.speech.codec if model.speech else None
        self._submitted = time.perf_counter()
        self._first_output_ms: float | None = None
        self._sunk_samples = 0
        self._clear()
        self.begin_segment(request)

    def begin_segment(self, request: PreparedRequest) -> None:
        model, sampling = self._model, request.sampling
        self.request, self.segment_end = request, None
        self.frames = self.frames if self._codec else 0
        self._stream = None
        if model.vocabulary:
            decode = model.vocabulary.decode
            self._stream = Detokenizer(decode, sampling.stop, prompt_context(request, decode))
        self.matcher: Matcher | None = None
        if model.vocabulary and sampling.grammar and request.max_tokens:
            self.matcher = model.vocabulary.grammars.matcher(sampling.grammar)

    @property
    def has_news(self) -> bool:
        return sum(map(len, self._audio)) > self._sunk_samples if self._codec else bool(self._token_ids)

    def absorb(self, output: ModelRunnerOutput) -> tuple[list[list[int]], FinishReason | None]:
        """Take this request's share of a step. Returns the tokens that count, and why its segment ends, if it does."""
        request, reason, count = self.request, None, 0
        sampled = output.sampled.get(self.key)
        for codes in sampled or ():
            count += 1
            if reason := self._add(codes):
                break
        if count:
            self._logprobs += output.logprobs.get(self.key, [])[:count]
        for name, rows in output.pooler_output.get(self.key, {}).items():
            self._tensors[name].append(rows)
        if self._codec and (audio := output.audio.get(self.key)) is not None:
            audio = audio[: self.frames * self._codec.samples_per_frame - self._decoded_samples]
            unheard = max(self._codec.delay - self._decoded_samples, 0)
            self._decoded_samples += len(audio)
            audio = audio[unheard:]
            self.samples += len(audio)
            self._audio.append(audio)
        if self._first_output_ms is None and (self.samples if self._codec else count):
            self._first_output_ms = self._elapsed_ms()

        self.error = self.error or output.errors.get(self.key)
        if self.error:
            reason = "error"
        elif sampled is not None and request.prompt.length + self.frames >= request.max_positions + bool(count):
            reason = reason or "length"
        return (sampled or [])[:count], reason

    def offer_first_audio(self, sink: Callable[[str, Samples, int], bool]) -> None:
        try:
            if self._codec and sink(self.request.id, self._audio[-1].copy(), self._codec.sample_rate):
                self._sunk_samples = len(self._audio[-1])
        except BaseException as error:
            self.error = blame("the first-audio sink", error)

    def end_segment(self, reason: FinishReason) -> None:
        self.segment_end = reason
        if self._stream:
            self._text += self._stream.take(last=True)

    def emit(self) -> None:
        """Deliver everything that has come since the last call."""
        request, audio = self.request, None
        tensors = {name: torch.cat(parts) for name, parts in self._tensors.items()}
        if self._codec:
            audio = np.concatenate([np.empty(0, np.float32), *self._audio])
            if "codes" in request.export.names:
                tensors["codes"] = torch.tensor(self._codes, dtype=torch.int64).view(-1, self._codec.codebooks)
            if "waveform" in request.export.names:
                tensors["waveform"] = torch.tensor(audio)
            audio, self._sunk_samples = audio[self._sunk_samples :], 0
        result = Result(
            id=request.id,
            index=self.index,
            seed=request.sampling.seed,
            text=self._text + self._stream.take(last=bool(self.finish_reason)) if self._stream else None,
            token_ids=self._token_ids,
            logprobs=None if request.sampling.logprobs is None and not self._logprobs else self._logprobs,
            audio=audio,
            sample_rate=self._codec.sample_rate if self._codec else None,
            tensors=tensors,
            segment_end=None if self._codec or self.finish_reason else self.segment_end,
            finish_reason=self.finish_reason,
            error=self.error,
            first_output_ms=self._first_output_ms,
            total_ms=self._elapsed_ms() if self.finish_reason else None,
        )
        self._clear()
        self.deliver(result)

    def _add(self, codes: list[int]) -> FinishReason | None:
        sampling, token_id = self.request.sampling, codes[0]
        self._token_ids.append(token_id)
        # A matcher that has failed allows only EOS.
        if self.matcher and token_id in self._model.eos_token_ids and not self.matcher.has_matched():
            self.error = GRAMMAR_FAILED
        if token_id in sampling.stop_token_ids:
            return "stop"
        self.frames += 1
        if self._codec:
            self._codes.append(codes)
        if self._stream and self._stream.add(token_id, may_stop=self.frames >= sampling.min_tokens):
            return "stop"
        if self.matcher and not self.matcher.consume(token_id):
            if not self.matcher.has_matched():
                self.error = GRAMMAR_FAILED
            return "stop"
        return None

    def _clear(self) -> None:
        self._text = ""
        self._token_ids: list[int] = []
        self._codes: list[list[int]] = []
        self._logprobs: list[list[TokenLogprob]] = []
        self._audio: list[Samples] = []
        self._tensors: defaultdict[str, list[Tensor]] = defaultdict(list)

    def _elapsed_ms(self) -> float:
        return 1e3 * (time.perf_counter() - self._submitted)
