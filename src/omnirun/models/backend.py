"""Where and how a model's arithmetic runs."""

from collections.abc import Callable
from typing import Annotated, Protocol, TypeVar

import attrs
import torch
from torch import Tensor

from omnirun.kernels import PYTORCH, Kernels

Function = TypeVar("Function", bound=Callable[..., object])

# A fused function's annotations name the leading dimensions that differ between calls or between engines.
# Dimensions with one name are equal; all others are fixed.
Rows = Annotated[Tensor, "rows"]
PerSlot = Annotated[Tensor, "slots"]


class Fuse(Protocol):
    def __call__(self, function: Function, /) -> Function:
        """Return an equivalent of a tensor-only, module-level function, for one set of fixed dimensions."""


@attrs.frozen(kw_only=True)
class Backend:
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels = PYTORCH
    fuse: Fuse = lambda function: function
