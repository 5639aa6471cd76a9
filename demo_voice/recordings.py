"""Speech on the script's clock: what the teacher hands to the acoustic model."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

FILE = "recordings.npz"


class Recordings(NamedTuple):
    phones: list[str]  # one for each step
    amplitudes: np.ndarray  # [steps, BANDS]

    def save(self, work: Path) -> None:
        np.savez(work / FILE, phones=self.phones, amplitudes=self.amplitudes)

    @classmethod
    def load(cls, work: Path) -> Self:
        with np.load(work / FILE) as file:
            return cls(file["phones"].tolist(), file["amplitudes"])
