"""Turns a recording into what a Base talker is prompted with, and remembers the result by the recording's content."""

import functools
import threading
from collections import OrderedDict

import attrs
import soxr
import torch
from torch import Tensor

from omnirun import machine
from omnirun.errors import RequestError
from omnirun.models.codecs.mimi.encoder import CodecEncoder
from omnirun.models.families.qwen3_speech.tts.speaker_encoder import SpeakerEncoder
from omnirun.request.reference import Reference

_REMEMBERED = 1024  # of at most 100 kB each


@attrs.frozen(eq=False)
class Conditioning:
    speaker: Tensor  # [1, width]: the prompt's row that says who speaks
    codes: Tensor | None  # [frames, codebooks], for cloning in context
    origin: bytes = b""  # the digest of the recording, if there is one


class Cloner:
    """It runs in the caller's thread, on the CPU and in float32, so a recording gives the same voice on any device."""

    def __init__(self, speaker_encoder: SpeakerEncoder, codec_encoder: CodecEncoder, blank: Tensor) -> None:
        """`blank` is the talker's embedding of a row without text or codes."""
        self._speaker_encoder, self._codec_encoder, self._blank = speaker_encoder, codec_encoder, blank
        self._known: OrderedDict[tuple[object, bytes], Tensor] = OrderedDict()
        self._known_lock, self._encoding = threading.Lock(), threading.Lock()

    def __call__(self, reference: Reference, *, in_context: bool) -> Conditioning:
        speaker = self.speaker_row(self._encode(self._speaker_encoder, reference))
        codes = self._encode(self._codec_encoder, reference) if in_context else None
        return Conditioning(speaker, codes, reference.digest)

    def speaker_row(self, embedding: Tensor) -> Tensor:
        """Raises RequestError."""
        blank = self._host_blank
        if embedding.shape != blank.shape or embedding.is_complex() or not embedding.to(blank.dtype).isfinite().all():
            raise RequestError(
                f"this checkpoint's speaker embedding is {len(blank)} finite numbers. Give one of its own."
            )
        return (blank + embedding.to(blank.dtype))[None]

    @functools.cached_property
    def _host_blank(self) -> Tensor:
        return self._blank.cpu()

    def _encode(self, encoder: SpeakerEncoder | CodecEncoder, reference: Reference) -> Tensor:
        key = encoder, reference.digest
        if (known := self._recall(key)) is not None:
            return known
        with self._encoding, machine.own_modes(torch.device("cpu")):  # one at a time: a minute of audio takes 2 GB
            if (known := self._recall(key)) is not None:
                return known
            samples, rate = reference.samples, encoder.sample_rate
            samples = samples if reference.rate == rate else soxr.resample(samples, reference.rate, rate)
            encoded = encoder(torch.from_numpy(samples))
            machine.release_worker_threads()
            with self._known_lock:
                self._known[key] = encoded
                if len(self._known) > _REMEMBERED:
                    self._known.popitem(last=False)
            return encoded

    def _recall(self, key: tuple[object, bytes]) -> Tensor | None:
        with self._known_lock:
            if key in self._known:
                self._known.move_to_end(key)
            return self._known.get(key)
