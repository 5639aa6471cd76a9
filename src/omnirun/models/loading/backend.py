"""Where and how a model's arithmetic runs."""

from collections.abc import Callable
from typing import Annotated, Protocol, TypeVar

import attrs
import torch
from torch import Tensor

from omnirun.kernels import PYTORCH, Kernels
from omnirun.models.loading.places import WeightPlaces
from omnirun.models.loading.quantizer import Quantizer
from omnirun.models.loading.weight_cache import WeightCache

Function = TypeVar("Function", bound=Callable[..., tuple[Tensor, ...]])

# A compiled function's annotations name the leading dimensions that differ between calls or between engines.
# Dimensions with one name are equal; all others are fixed.
Rows = Annotated[Tensor, "rows"]
PerSlot = Annotated[Tensor, "slots"]


class Compile(Protocol):
    def __call__(self, function: Function, /, *, is_kernel: bool = False, is_fixed: bool = False) -> Function:
        """Return an equivalent of a function that returns tensors. Warm-up must call it in each fixed shape.

        A tensor that differs between calls is an argument of its own. Any other argument, such as a module or a tuple
        of weights, is the same object in every call, and the function may write to its tensors.
        With `is_kernel`, our kernels do all the work, so the function is left as it is.
        With `is_fixed`, nobody can replace what those other arguments hold, so a call does not check for that.
        """


def _uncompiled(function: Function, /, *, is_kernel: bool = False, is_fixed: bool = False) -> Function:
    return function


@attrs.frozen(kw_only=True)
class Backend:
    """The device, dtype and kernels that a model is loaded for. A `Reader` puts weights on it."""

    device: torch.device
    dtype: torch.dtype
    matrix_dtype: torch.dtype | None = None  # of the weights and inputs of matrix products, if it is not `dtype`
    quantizer: Quantizer | None = None
    kernels: Kernels = PYTORCH
    weight_cache: WeightCache | None = None
    weight_places: WeightPlaces | None = None  # notes where the tensors go, for `engine.update_weights`
    compile: Compile = _uncompiled
    shard: "LayerShard | None" = None
    make_layer: Callable[..., torch.nn.Module] | None = None  # `model.layer`: it builds each layer of the backbone


@attrs.frozen
class LayerShard:
    """The backbone layers that one rank runs. The rest of its model may be on the meta device."""

    layers: Callable[[int], range]  # takes the backbone's depth
    backend: Backend


HOST = Backend(device=torch.device("cpu"), dtype=torch.float32)  # Voices are encoded here, whatever the model's device.
