"""Keeps the layers' inputs of a replayed forward, in the steps in which a request exports one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from omnirun.kernels import StatesShape
from omnirun.runner.parts.protocols import RunnerContext


class LayerInputs:
    """A buffer outside the graphs' pool, which a graph fills or not, as one of its inputs says.

    A graph copies out all that its unit returns, in every replay. So the forward returns only its final state, and
    hands the others to `keep`. The same graph then serves the steps that export and those that do not.
    """

    def __init__(self, shape: StatesShape, max_rows: int, device: torch.device, copy_rows: Callable[..., None]) -> None:
        self._copy_rows = copy_rows
        self._buffer = torch.empty(shape.layers, max_rows, shape.width, dtype=shape.dtype, device=device)
        self._own_rows = torch.arange(max_rows, device=device)
        self._no_rows = torch.full_like(self._own_rows, -1)

    @classmethod
    def of(cls, context: RunnerContext, max_rows: int) -> "LayerInputs | None":
        """None without graphs, where nothing is copied anyway, and without the Triton kernel that can skip a copy."""
        backbone = context.model.backbone
        # The kernel trusts that all states have one width and dtype, which transformers' layers do not promise.
        if not context.cuda_graphs or backbone.implementation != "native":
            return None
        shape = StatesShape(backbone.spec.num_hidden_layers, context.hidden_size, backbone.dtype)
        copy_rows = context.backend.kernels.copy_rows(shape)
        return cls(shape, max_rows, context.device, copy_rows) if copy_rows else None

    def target_rows(self, num_rows: int, *, wanted: bool) -> Tensor:
        """The unit's input [rows] for `keep`: each row's place in the buffer, or -1 if it is not to be kept."""
        return (self._own_rows if wanted else self._no_rows)[:num_rows]

    def keep(self, states: Sequence[Tensor], target_rows: Tensor) -> None:
        """`states` are each layer's input [rows, width]. It runs inside a captured unit."""
        self._copy_rows(states, self._buffer, target_rows)

    def read(self, num_rows: int) -> Sequence[Tensor]:
        """Each layer's input [rows, width], from the last forward in which they were wanted."""
        return self._buffer[:, :num_rows].unbind()
