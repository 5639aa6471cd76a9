"""A user's own parts, one of which reads a file that its settings name."""

import attrs
from safetensors.torch import load_file

from omnirun.parts import ChunkedAudioStreamer


class Bias:
    def __init__(self, weights):
        self.bias = load_file(weights)["bias"]

    def __call__(self, logits, token_ids, request):
        return logits + self.bias


class Streamer(ChunkedAudioStreamer):
    @attrs.frozen(kw_only=True)
    class Config(ChunkedAudioStreamer.Config):
        label: str = "mine"
