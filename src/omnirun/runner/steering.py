"""Keeps each slot's steering vectors on the device, and picks each row's for a step."""

import torch
from torch import Tensor

from omnirun.models.layers.backbone import Steering
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.transfer import write


class SteeringTable:
    """A SlotOwner. Only an engine with `runner.steering.layers` has one."""

    def __init__(self, context: RunnerContext, layers: tuple[int, ...]) -> None:
        device = context.device
        self._layers = layers
        depth = context.model.backbone.spec.num_hidden_layers
        columns = [layers.index(layer) if layer in layers else -1 for layer in range(depth + 1)]
        self._columns = torch.tensor(columns, device=device)
        shape = context.num_slots, 2, len(layers), context.hidden_size  # the 2 are the prompt and the output
        self._vectors = torch.zeros(shape, dtype=context.dtype, device=device)
        self._prompt_lengths = torch.zeros(context.num_slots, dtype=torch.int64, device=device)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._prompt_lengths[slot].fill_(request.prompt.length)
        if request.steering:
            write(self._vectors[slot], request.steering.vectors)
        else:
            self._vectors[slot].zero_()

    def gather(self, slots: Tensor, positions: Tensor) -> Steering:
        """`slots` and `positions` are [rows]. It runs inside a captured unit."""
        is_output = positions >= self._prompt_lengths[slots]
        return Steering(self._layers, self._columns, self._vectors[slots, is_output.long()])
