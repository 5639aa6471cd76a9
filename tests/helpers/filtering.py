"""Runs the audio filters without an engine."""

import numpy as np

from omnirun.audio.filters import audio_filters
from omnirun.request.prepared import AudioParams

RATE = 24_000


def filtered(pieces, **params):
    filters = audio_filters(AudioParams(**{"speed": 1, "sample_rate": RATE, "trim_silence": False, **params}), RATE)
    output = []
    for number, piece in enumerate(pieces, start=1):
        for audio_filter in filters:
            piece = audio_filter(piece, last=number == len(pieces))
        output.append(piece)
    return np.concatenate(output)
