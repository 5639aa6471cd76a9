"""What the voice predicts: the amplitudes of 25 harmonics and 15 noise bands, every 20 ms."""

import numpy as np
import scipy.signal

PITCH = 200.0  # Hz; a whole number of periods fits a step, so overlapping steps stay in phase
HARMONICS = PITCH * np.arange(1, 26)
NOISE_EDGES = np.array([600, 1000, 1400, 1800, 2200, 2600, 3000, 3500, 4000, 4500, 5100, 5900, 6800, 8000, 9400, 11000])
BANDS = len(HARMONICS) + len(NOISE_EDGES) - 1
STEPS = 4  # per 80 ms frame


def analyse(samples: np.ndarray, rate: int) -> tuple[np.ndarray, np.ndarray]:
    """Times in seconds [n] and band amplitudes [n, BANDS], every 10 ms."""
    window = scipy.signal.get_window("hann", int(0.03 * rate))
    stft = scipy.signal.ShortTimeFFT(window, rate // 100, rate, mfft=1024, scale_to="psd")
    power, hertz = np.abs(stft.stft(samples).T) ** 2, stft.f  # [n, bins], [bins]

    lags = slice(rate // 400, rate // 120)
    echo = np.fft.irfft(power * (hertz < 3000)) / np.fft.irfft(np.abs(np.fft.rfft(window, 1024)) ** 2).clip(1e-6)
    periodicity = echo[:, lags].max(1) / (echo[:, 0] + 1e-20)
    voiced = ((periodicity - 0.35) / 0.35).clip(0, 1)[:, None]  # [n, 1]

    harmonic = (1 - np.abs(hertz[:, None] - HARMONICS) / PITCH).clip(0)  # [bins, harmonics]
    noise = (hertz[:, None] >= NOISE_EDGES[:-1]) & (hertz[:, None] < NOISE_EDGES[1:])
    hiss = 1 - voiced * (NOISE_EDGES[:-1] < HARMONICS[-1])  # above the last harmonic, all is noise
    return stft.t(len(samples)), np.sqrt(np.hstack([power @ harmonic * voiced, power @ noise * hiss]))
