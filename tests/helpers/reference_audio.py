"""Recordings to clone, and what the makers' package computes for the tiny Base checkpoint."""

import io

import numpy as np
import soundfile

from tests.helpers.support import golden_cases

GOLDENS = {name: golden for name, _, golden, _ in golden_cases("base")}


def recording(seed, seconds=1.0, rate=24_000):
    """Tones below 3 kHz that swell and fade, which every rate and format can hold."""
    rng, time = np.random.default_rng(seed), np.arange(round(seconds * rate))[:, None] / rate
    tones = np.sin(2 * np.pi * time * rng.uniform(100, 3000, 20)) * np.sin(time * rng.uniform(1, 20, 20))
    return (tones.sum(1) / 20).astype(np.float32), rate


def wav_bytes(samples, rate):
    soundfile.write(file := io.BytesIO(), samples, rate, format="WAV")
    return file.getvalue()
