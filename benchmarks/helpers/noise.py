"""How far a waveform is from the exact one."""

import numpy as np


def signal_to_noise_db(exact: np.ndarray, rounded: np.ndarray) -> float:
    return float(20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(rounded - exact)))
