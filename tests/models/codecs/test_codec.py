"""The codec is stateful and exact: any chunking equals one whole decode."""

import pytest
import torch
from safetensors.torch import load_file

from omnirun import Request
from omnirun.models import CodecBatch
from tests.helpers.support import TINY_TTS, build, load


@pytest.fixture(scope="module", params=["pytorch", "kernels"])
def codec(request):
    return build("ar_mtp", TINY_TTS, mode=request.param).loop.runner.context.model.speech.codec


def decode(codec, codes, chunk, state=None):
    state = state or codec.new_state(slots=2, max_chunk=chunk)
    one = torch.tensor([1])
    pieces = [
        codec.decode(CodecBatch(codes[None, start : start + chunk], one, torch.tensor([start]), one), state)[0]
        for start in range(0, len(codes), chunk)
    ]
    return torch.cat(pieces)


@pytest.fixture(scope="module")
def golden():
    return load_file(TINY_TTS.parent / "goldens" / "codec_only.safetensors")


@pytest.mark.parametrize("chunk", [8, 310])
def test_long_audio_equals_the_makers_whole_decode(codec, golden, chunk):
    tail = decode(codec, golden["codes"].long(), chunk)[298 * 1920 :]
    torch.testing.assert_close(tail, golden["tail_whole"], atol=1e-5, rtol=0)


def test_chunks_add_up_to_one_decode_in_a_used_slot(codec, golden):
    codes = golden["codes"].long().repeat(2, 1)[:400]
    whole, state = decode(codec, codes, 400), codec.new_state(slots=2, max_chunk=25)
    for chunk in (1, 7, 25):
        torch.testing.assert_close(decode(codec, codes, chunk, state), whole, atol=1e-5, rtol=0)


def test_every_frame_gives_1920_samples(speech_engine):
    lengths = [1, 299, 300, 301]
    results = speech_engine.generate(Request(text="Hi.", max_tokens=n, ignore_eos=True, seed=1) for n in lengths)
    assert [len(result.audio) for result in results] == [1920 * n for n in lengths]
    for result in results:
        assert abs(result.audio - results[-1].audio[: len(result.audio)]).max() < 1e-5


def test_a_stream_starts_with_one_frame_and_adds_up_to_the_result(speech_engine):
    request = Request(text="Hello there.", max_tokens=26, ignore_eos=True, seed=3, export=["codes", "waveform"])
    [whole], chunks = speech_engine.generate([request]), list(speech_engine.stream(request))
    assert [len(chunk.audio) // 1920 for chunk in chunks] == [1, 1, 1, 1, 1, 2, 2, 2, 4, 4, 7]
    assert [chunk.finish_reason for chunk in chunks] == [None] * 10 + ["length"]
    for name in ("codes", "waveform"):
        assert torch.equal(torch.cat([chunk.tensors[name] for chunk in chunks]), whole.tensors[name])

    [other] = load("ar_mtp", TINY_TTS, "runner.audio_streamer.chunk_frames=[25]").generate([request])
    assert abs(other.audio - whole.audio).max() < 1e-5
