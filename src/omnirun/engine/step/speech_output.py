"""A talker's audio on its way out of the step: its filters, its length, and what its last chunk says about it."""

import functools

import attrs

from omnirun.audio.filters import AudioFilter, audio_filters
from omnirun.errors import Failure
from omnirun.request.prepared import AudioParams, PreparedRequest
from omnirun.request.result import Result, Samples, TimedSegment

CUT_OFF = "the speech reached its length limit (max_tokens), and may be cut off or babble"
NEVER_ENDED = Failure(
    "engine",
    "the speech did not end within its length limit, so it is cut off or babble. Try another seed, a lower "
    "temperature or a shorter text. To allow more, set max_tokens, and raise model.max_len if it leaves no room.",
)
DROPPED_TEXT = Failure(
    "engine",
    "the voice stopped before it had read all its text, so the rest is not spoken. Try another seed, a lower "
    "temperature or a shorter text.",
)
FLAWS = NEVER_ENDED, DROPPED_TEXT  # the failures that another seed may avoid
STOPPED_EARLY = "a stop that the request asked for ended the speech before the voice had read all its text"


class SpeechOutput:
    """Passes one request's audio through its filters, and counts the samples that come out."""

    def __init__(self, params: AudioParams, codec_rate: int) -> None:
        self.num_samples = 0
        self.sample_rate = params.sample_rate
        self._params = params
        self._codec_rate = codec_rate

    @functools.cached_property
    def _filters(self) -> list[AudioFilter]:
        """They are made with the first audio, so that a long queue stays small."""
        return audio_filters(self._params, self._codec_rate)

    def filtered(self, samples: Samples, *, last: bool = False) -> Samples:
        for audio_filter in self._filters:
            samples = audio_filter(samples, last=last)
        self.num_samples += len(samples)
        return samples

    def described(self, last_chunk: Result, request: PreparedRequest, num_steps: int) -> Result:
        """The last chunk with the request's one segment, and a warning if it asked for a stop that cut it off."""
        if last_chunk.finish_reason not in ("stop", "length") or not num_steps:
            return last_chunk
        warnings = list(last_chunk.warnings)
        if last_chunk.finish_reason == "length":
            warnings.append(CUT_OFF)
        elif request.prompt.num_unread_rows(num_steps):
            warnings.append(STOPPED_EARLY)
        if self._params.trim_silence and not self.num_samples:
            warnings.append("the speech was all silence, so trim_silence left nothing of it")
        segment = TimedSegment(text=request.text, start_s=0.0, end_s=self.num_samples / self.sample_rate)
        return attrs.evolve(last_chunk, segments=[segment], warnings=warnings)
