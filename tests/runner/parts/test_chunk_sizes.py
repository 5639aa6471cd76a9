"""The sizes of the chunks that the audio streamer sends through the codec."""

import numpy as np

from omnirun import Request, parts
from tests.helpers.support import TINY_TTS, load

SIZES = []


class NotingStreamer(parts.ChunkedAudioStreamer):
    def step(self, keys):
        chunks = super().step(keys)
        SIZES.extend(len(chunk.samples) for chunk in chunks.values())
        return chunks


def test_a_request_that_is_not_streamed_gets_the_same_samples_from_larger_chunks():
    streamer = f"runner.audio_streamer._target_={__name__}.NotingStreamer"
    engine = load("ar_mtp", TINY_TTS, streamer, "runner.audio_streamer.chunk_frames=[1,1,2,4]", mode="kernels")
    request = Request(text="Hello there.", seed=0, max_tokens=9, ignore_eos=True)

    def frames():
        counts = [size // SIZES[0] for size in SIZES]
        SIZES.clear()
        return counts

    streamed = np.concatenate([chunk.audio for chunk in engine.stream(request)])
    assert frames() == [1, 1, 2, 4]
    [whole] = engine.generate([request])
    assert frames() == [1, 4, 4]
    np.testing.assert_array_equal(whole.audio, streamed)
