"""The ops that decide speed. Each is defined in plain PyTorch; cpu/ holds faster versions for the CPU."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from omnirun.kernels.attention import attend
from omnirun.kernels.draw import draw


class Kernels(NamedTuple):
    """One engine's choice of implementations."""

    pack: Callable[[Tensor, int], Tensor]  # a weight [outputs, taps * inputs] and its taps, to what `linear` reads
    attend: Callable[..., Tensor]
    draw: Callable[..., Tensor]


PYTORCH = Kernels(pack=lambda weight, taps: weight.contiguous(), attend=attend, draw=draw)
