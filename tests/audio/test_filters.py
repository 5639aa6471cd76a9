"""Speed, sample rate and trimmed silence."""

import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.filtering import RATE, filtered

TONE = (0.5 * np.cos(2 * np.pi * 440 * np.arange(RATE) / RATE)).astype(np.float32)


@pytest.mark.parametrize(("speed", "rate"), [(0.25, RATE), (1.5, 16_000), (4, 44_100), (1, 8000)])
def test_speed_and_rate_change_the_length_and_not_the_pitch(speed, rate):
    output = filtered([TONE], speed=speed, sample_rate=rate)
    assert len(output) / rate == pytest.approx(1 / speed, rel=0.05)
    frequencies, power = scipy.signal.periodogram(output, rate)
    assert frequencies[power.argmax()] == pytest.approx(440, abs=5)


@given(st.lists(st.integers(0, 20_000), max_size=6), st.sampled_from([1, 1.3]))
def test_trimming_keeps_a_margin_and_inner_silence_wherever_chunks_are_cut(cuts, speed):
    quiet = np.full(4000, 0.005, np.float32)
    loud = np.full(2000, 0.5, np.float32)
    audio = np.concatenate([quiet, loud, quiet, loud, quiet, quiet])
    expected = filtered([audio[2800:13_200]], speed=speed)
    np.testing.assert_array_equal(filtered(np.split(audio, sorted(cuts)), trim_silence=True, speed=speed), expected)
