"""Writing audio files. libsndfile is the reference."""

import inspect
import io
import runpy
import sys

import numpy as np
import pytest
import soundfile

from omnirun.audio.audio_file import write_audio

# From far below one step of 16 bits to beyond full scale.
NOISE = (np.random.default_rng(0).normal(0, 1, 50_000) * np.logspace(-9, 0, 50_000)).astype(np.float32)


@pytest.mark.parametrize(
    ("audio_format", "declared", "container"), [("wav", 0, "WAV"), ("flac", 0, "FLAC"), ("wav", 2**31, "RF64")]
)
@pytest.mark.parametrize("length", [1, len(NOISE)])
def test_a_lossless_file_holds_the_samples_that_libsndfile_writes(tmp_path, audio_format, declared, container, length):
    audio = NOISE[-length:]
    write_audio(tmp_path / "a", np.array_split(audio, 7), declared or length, 22_050, audio_format)
    reference = io.BytesIO()
    soundfile.write(reference, audio, 22_050, "PCM_16", format=container)
    reference.seek(0)
    assert soundfile.info(tmp_path / "a").format == container
    np.testing.assert_equal(soundfile.read(tmp_path / "a", dtype="int16"), soundfile.read(reference, dtype="int16"))


@pytest.mark.parametrize(("audio_format", "rate"), [("mp3", 12_000), ("mp3", 44_100), ("opus", 8000), ("opus", 24_000)])
@pytest.mark.parametrize("length", [1920, 11_521, 30_001])
def test_a_lossy_file_keeps_its_length_and_has_no_delay(tmp_path, audio_format, rate, length):
    seconds = np.arange(length) / rate
    audio = 0.5 * np.sin(2 * np.pi * (200 + 100 * seconds) * seconds).astype(np.float32)
    write_audio(tmp_path / "a", np.array_split(audio, 7), length, rate, audio_format)
    decoded, decoded_rate = soundfile.read(tmp_path / "a")
    # FFmpeg cannot declare a last MP3 frame of fewer than 47 samples.
    padding = 46 if audio_format == "mp3" and length % 576 == 1 else 0
    assert (len(decoded), decoded_rate) == (length + padding, rate)
    assert np.corrcoef(decoded[:length], audio)[0, 1] > 0.98


def test_a_rate_that_the_codec_lacks_is_an_os_error(tmp_path):
    with pytest.raises(OSError, match="cannot be written"):
        write_audio(tmp_path / "a", [NOISE], len(NOISE), 40_000, "mp3")


def test_a_wav_file_needs_no_ffmpeg(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    write = runpy.run_path(inspect.getfile(write_audio))["write_audio"]
    write(tmp_path / "a", [NOISE], len(NOISE), 8000, "wav")
    assert soundfile.info(tmp_path / "a").frames == len(NOISE)
