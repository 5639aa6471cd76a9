"""Speech that Whisper-base has to understand."""

import pytest

import omnirun
from benchmarks.helpers.listening import WHISPER, Listener
from omnirun import Request
from tests.helpers.support import DATA, download

SENTENCES = (DATA / "sentences.txt").read_text().splitlines()


@pytest.fixture(scope="module")
def word_error_rate():
    listener = Listener(str(download(WHISPER)))

    def measure(texts, results):
        rate, words = listener.word_error_rate(texts, results)
        print(f"word error rate: {rate:.1%} of {words} words")
        return rate

    return measure


@pytest.mark.extended
def test_the_bundled_voice_is_understood_and_stops_on_time(word_error_rate):
    with omnirun.load("ar_mtp", "compile=eager", "compile.cpu_kernels=true") as engine:
        results = engine.generate(Request(text=text, seed=seed) for seed, text in enumerate(SENTENCES))
    assert [(r.finish_reason, len(r.audio)) for r in results] == [("stop", 1920 * (len(t) + 8)) for t in SENTENCES]
    # Run by the makers' package, this voice scores 12.7%. One standard error on 259 words is 2 points.
    assert word_error_rate(SENTENCES, results) < 0.17


@pytest.mark.published
def test_the_published_model_is_understood(word_error_rate):
    from huggingface_hub import snapshot_download

    name, texts = "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice", SENTENCES[:6]
    try:
        snapshot_download(name)
    except Exception as error:
        pytest.skip(f"{name} could not be downloaded: {' '.join(str(error).split())[:200]}")
    with omnirun.load("ar_mtp", "model=qwen3_tts_0_6b") as engine:
        results = engine.generate(Request(text=text, voice="ryan", language="english", seed=0) for text in texts)
    assert {result.finish_reason for result in results} == {"stop"}
    assert word_error_rate(texts, results) < 0.1
