"""A user's parts whose output depends on a file or on a setting."""

from pathlib import Path

import attrs

from omnirun.parts import ChunkedAudioStreamer


class Favour:
    """A logits processor that forces the token whose id is in a file, and keeps a trace of its calls."""

    def __init__(self, files, trace):
        path = Path(files[0])
        self.token_id = int((path / "weights.bin" if path.is_dir() else path).read_text())
        self.trace = trace

    def __call__(self, logits, token_ids, request):
        with open(self.trace, "a") as file:
            file.write("called\n")
        logits[self.token_id] += 1000
        return logits


class Streamer(ChunkedAudioStreamer):
    @attrs.frozen(kw_only=True)
    class Config(ChunkedAudioStreamer.Config):
        gain: float = 1.0
