"""Runs encoders on users' recordings, and remembers each result by the recording's content."""

import threading
from collections import OrderedDict
from typing import Protocol

import soxr
import torch
from torch import Tensor

from omnirun.audio.recordings import Reference
from omnirun.system import machine

_CACHED_ENCODINGS = 1024  # each takes at most 200 kB


class Encoder(Protocol):
    """It runs on the CPU in float32, so a voice is the same on any device."""

    sample_rate: int

    def __call__(self, samples: Tensor, /) -> Tensor: ...


class EncodingCache:
    """Several threads may call it at once."""

    def __init__(self) -> None:
        self._cache: OrderedDict[tuple[Encoder, bytes], Tensor] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._encoder_lock = threading.Lock()  # one recording at a time, since a minute of audio takes 2 GB

    def __call__(self, encoder: Encoder, reference: Reference) -> Tensor:
        key = encoder, reference.digest
        if (cached := self._cached(key)) is not None:
            return cached
        with self._encoder_lock, machine.own_modes(torch.device("cpu")):
            if (cached := self._cached(key)) is not None:  # another thread encoded it while this one waited
                return cached
            samples = reference.samples
            if reference.rate != encoder.sample_rate:
                samples = soxr.resample(samples, reference.rate, encoder.sample_rate)
            encoded = encoder(torch.from_numpy(samples))
            machine.release_worker_threads()
            with self._cache_lock:
                self._cache[key] = encoded
                if len(self._cache) > _CACHED_ENCODINGS:
                    self._cache.popitem(last=False)
            return encoded

    def _cached(self, key: tuple[Encoder, bytes]) -> Tensor | None:
        with self._cache_lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)
