"""The sizes of the chunks that the audio streamer sends through the codec."""

import numpy as np

from omnirun import Request, parts
from omnirun.models.families.pocket_tts.codec import PocketDecoder
from tests.helpers.support import TINY_TTS, load
from tests.helpers.tiny_pocket import TinyPocket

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


def test_a_small_codec_gets_larger_chunks_and_no_frame_beyond_the_last(tmp_path, monkeypatch):
    engine = load("ar_mtp", TinyPocket(tmp_path).folder, mode="kernels")
    sizes = []
    decode = PocketDecoder.decode
    monkeypatch.setattr(PocketDecoder, "decode", lambda *x: sizes.append(x[1].codes.shape[1]) or decode(*x))
    request = Request(text="Hello there.", seed=0, max_tokens=38, ignore_eos=True)
    [whole] = engine.generate([request])
    assert sizes == [1, 16, 16, 5]
    sizes.clear()
    streamed = np.concatenate([chunk.audio for chunk in engine.stream(request)])
    assert sizes == [1, 1, 1, 1, 1, 2, 2, 2, 4, 4, 8, 8, 3]
    np.testing.assert_array_equal(whole.audio, streamed)
