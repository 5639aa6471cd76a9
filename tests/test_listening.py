"""Speech that Whisper-base has to understand."""

import jiwer
import pytest
import soxr
import transformers
from support import DATA, download

import omnirun
from omnirun import Request

SENTENCES = (DATA / "sentences.txt").read_text().splitlines()


@pytest.fixture(scope="module")
def word_error_rate():
    whisper = transformers.pipeline("automatic-speech-recognition", str(download("openai/whisper-base")), device="cpu")

    def measure(texts, results):
        wrong = words = 0
        for text, result in zip(texts, results, strict=True):
            audio = soxr.resample(result.audio, result.sample_rate, 16_000)
            heard = whisper(audio, generate_kwargs={"language": "en", "max_length": 64})["text"]
            said, heard = whisper.tokenizer.normalize(text), whisper.tokenizer.normalize(heard)
            wrong += min(jiwer.wer(said, heard), 1) * len(said.split())  # Whisper sometimes loops
            words += len(said.split())
        print(f"word error rate: {wrong / words:.1%} of {words} words")
        return wrong / words

    return measure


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
