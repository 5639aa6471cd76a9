"""Mimi with its published weights, against transformers, on half a minute of speech."""

import numpy as np
import pytest
import torch

from omnirun import Request, Result
from omnirun.config.schema import CompileConfig, ModelConfig
from omnirun.kernels import PYTORCH
from omnirun.models import Backend, CodecBatch, Reader
from omnirun.models.codecs.mimi.decoder import MimiDecoder
from omnirun.models.codecs.mimi.encoder import CodecEncoder
from omnirun.models.codecs.mimi.spec import MimiSpec
from omnirun.models.loading.checkpoint import find_checkpoint
from omnirun.runner.compile.kernel_choice import choose_kernels
from omnirun.runner.compile.policy import BuildPolicy
from tests.helpers.support import DATA, download, load
from tests.helpers.tiny_talkers import MIMI, real_mimi

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def speech():
    """Sentences and the demo voice's recordings of them, 30 seconds in all."""
    lines = (DATA / "sentences.txt").read_text().splitlines()[:16]
    engine = load("ar_mtp", "bundled:demo_voice", mode="kernels")
    results = engine.generate(Request(text=line, seed=seed) for seed, line in enumerate(lines))
    count = 1 + np.searchsorted(np.cumsum([len(result.audio) for result in results]), 30 * 24_000)
    assert count <= len(lines)
    return lines[:count], [result.audio for result in results[:count]]


@pytest.fixture(scope="module")
def native():
    kernels = choose_kernels(BuildPolicy(CompileConfig(mode="eager"), torch.device("cpu")), torch.float32)
    assert kernels.fuses
    return kernels


def read(kernels=PYTORCH, matrix_dtype=None):
    checkpoint = find_checkpoint(ModelConfig(path=str(download(MIMI))), with_weights=True)
    backend = Backend(device=torch.device("cpu"), dtype=torch.float32, kernels=kernels, matrix_dtype=matrix_dtype)
    return checkpoint.read("config", MimiSpec), Reader(checkpoint.weights(), backend)


@pytest.fixture(scope="module")
def codes(speech):
    with torch.inference_mode():
        return CodecEncoder(*read(), codebooks=32)(torch.from_numpy(np.concatenate(speech[1])))


@pytest.fixture(scope="module")
def whole(codes):
    with torch.inference_mode():
        return real_mimi().decode(codes.T[None]).audio_values[0, 0]


@torch.inference_mode()
def streamed(codes, chunk, *backend):
    decoder = MimiDecoder(*read(*backend), codebooks=32, max_frames=len(codes))
    state = decoder.new_state(2, chunk)
    for tensor in state.per_slot():
        tensor.fill_(torch.nan)
    one = torch.tensor([1])
    batches = (CodecBatch(codes[None, n : n + chunk], one, one * n, one) for n in range(0, len(codes), chunk))
    return torch.cat([decoder.decode(batch, state)[0] for batch in batches])


def test_the_encoder_gives_transformers_codes(speech, codes):
    with torch.inference_mode():
        expected = real_mimi().encode(torch.from_numpy(np.concatenate(speech[1]))[None, None]).audio_codes[0].T
    assert len(codes) >= 375
    assert codes.tolist() == expected.tolist()


@pytest.mark.parametrize(("kernels", "chunk"), [("native", 1), ("native", 3), ("native", 8), ("pytorch", 8)])
def test_chunks_add_up_to_transformers_one_pass(codes, whole, native, kernels, chunk):
    audio = streamed(codes, chunk, PYTORCH if kernels == "pytorch" else native)
    assert whole.abs().max() > 0.1
    torch.testing.assert_close(audio, whole, atol=1e-4, rtol=0)


def test_16_bit_integers_stay_within_60_db_of_transformers(codes, whole, native):
    noise = streamed(codes, 8, native, torch.int16) - whole
    assert 60 < 20 * (whole.norm() / noise.norm()).log10() < 100


@pytest.mark.slow
def test_whisper_understands_what_it_streams(speech, codes, native):
    from benchmarks.helpers.listening import Listener

    lines, recordings = speech
    audio = streamed(codes, 3, native).numpy()
    pieces = np.split(audio, np.cumsum([len(recording) for recording in recordings]))[:-1]
    listener = Listener()
    (before, _), (after, words) = (
        listener.word_error_rate(lines, [Result(id="", audio=clip, sample_rate=24_000) for clip in clips])
        for clips in (recordings, pieces)
    )
    print(f"word error rate on {words} words: {before:.1%} before Mimi, {after:.1%} after")
    assert after < 0.25
