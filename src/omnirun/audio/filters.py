"""Trims a request's audio, and changes its speed and its sample rate, a chunk at a time."""

from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from omnirun.request.prepared import AudioParams
from omnirun.request.result import Samples

QUIET = 0.01  # 40 dB below full scale
_MARGIN_S = 0.05  # of quiet that stays at each end, since a soft consonant may lie in it


class AudioFilter(Protocol):
    """The outputs add up to the same audio, wherever the input is cut into chunks."""

    def __call__(self, samples: Samples, *, last: bool) -> Samples: ...


def audio_filters(params: AudioParams, codec_rate: int) -> list[AudioFilter]:
    """The filters that a request asks for, in order."""
    filters: list[AudioFilter] = []
    if params.trim_silence:
        filters.append(_Trimmer(round(_MARGIN_S * codec_rate)))
    if params.speed != 1 or params.sample_rate != codec_rate:
        filters.append(_Stretcher(codec_rate, params.sample_rate, params.speed))
    return filters


class _Trimmer:
    """Drops the silence at both ends. A silence is held back until it is known whether more speech follows."""

    def __init__(self, margin: int) -> None:
        self._margin = margin
        self._held: Samples = np.empty(0, np.float32)
        self._has_spoken = False
        self._margin_due = 0  # how much of the margin after the latest loud sample has yet to be given

    def __call__(self, samples: Samples, *, last: bool) -> Samples:
        loud = len(self._held) + np.flatnonzero(np.abs(samples) > QUIET)
        samples = np.concatenate([self._held, samples])
        start = 0
        end = self._margin_due
        if len(loud):
            start = 0 if self._has_spoken else max(loud[0] - self._margin, 0)
            end = loud[-1] + 1 + self._margin
            self._has_spoken = True
        self._margin_due = max(end - len(samples), 0)
        self._held = samples[end:] if self._has_spoken else samples[-self._margin :]
        return samples[start:end]


class _Stretcher:
    """An FFmpeg graph that changes the speed without changing the pitch, and then resamples."""

    def __init__(self, rate: int, out_rate: int, speed: float) -> None:
        import av

        if speed == 1:
            tempos = []
        elif 0.5 <= speed <= 2:
            tempos = [speed]
        else:  # atempo sounds best from 0.5 to 2, so two filters share a larger change
            tempos = [speed**0.5] * 2
        self._rate = rate
        self._num_pushed = 0
        self._graph = graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate)),
            *(graph.add("atempo", str(tempo)) for tempo in tempos),
            graph.add("aformat", f"sample_fmts=flt:sample_rates={out_rate}"),
            graph.add("abuffersink"),
        ).configure()

    def __call__(self, samples: Samples, *, last: bool) -> Samples:
        import av

        if len(samples):
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), "flt", "mono")
            frame.sample_rate = self._rate
            frame.time_base = Fraction(1, self._rate)
            frame.pts = self._num_pushed
            self._num_pushed += len(samples)
            self._graph.push(frame)
        if last:
            self._graph.push(None)
        pieces = [samples[:0]]
        try:
            while True:
                output: Any = self._graph.pull()
                pieces.append(output.to_ndarray()[0])
        except (BlockingIOError, EOFError):  # the graph needs more input, or has ended
            return np.concatenate(pieces)
