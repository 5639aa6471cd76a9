"""Keeps each slot's edits on the device, and picks each row's for a step."""

import torch
from torch import Tensor

from omnirun.models.layers.steering import NO_EDIT, SITES, Steering
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.transfer import write


class SteeringTable:
    """A SlotOwner. Only an engine with `runner.steering.layers` has one. Its tensors hold `SteeringVectors`."""

    def __init__(self, context: RunnerContext, layers: tuple[int, ...], max_vectors: int) -> None:
        device = context.device
        self._layers = layers
        self._max_vectors = max_vectors
        depth = context.model.backbone.spec.num_hidden_layers
        columns = [layers.index(layer) if layer in layers else -1 for layer in range(depth + 1)]
        self._columns = torch.tensor(columns, device=device)
        # Only what a request brings is written and read, so the rest of these two takes no memory on a CPU.
        num_vectors = 1 + context.max_batch * max_vectors
        self._vectors = torch.empty(num_vectors, context.hidden_size, dtype=context.dtype, device=device)
        self._vectors[0] = 0
        num_plans = 2 + max_vectors  # for the prompt, for the output, and for each position that has its own
        shape = context.num_slots, num_plans, len(layers), len(SITES), len(NO_EDIT)
        self._plans = torch.empty(shape, dtype=torch.int64, device=device)
        self._no_edit = torch.tensor(NO_EDIT, device=device)
        self._plans[:, 0] = self._no_edit
        self._plan_of = torch.zeros(context.num_slots, context.max_len, dtype=torch.int16, device=device)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        steering = request.steering
        if steering is None:
            self._plans[slot, 0] = self._no_edit
            self._plan_of[slot].zero_()
            return
        before = slot * self._max_vectors  # the vectors of the slots before this one
        write(self._vectors[1 + before : 1 + before + len(steering.vectors)], steering.vectors)
        plans = steering.plans.clone()
        numbers = plans[..., 1:]  # of vectors, of which the first is every slot's
        numbers += before * (numbers > 0)
        write(self._plans[slot, : len(plans)], plans)
        self._plan_of[slot].fill_(1)
        write(self._plan_of[slot, : len(steering.plan_of)], steering.plan_of)

    def gather(self, slots: Tensor, positions: Tensor, *, reads: bool) -> Steering:
        """`slots` and `positions` are [rows]. It runs inside a captured unit."""
        edits = self._plans[slots, self._plan_of[slots, positions].long()]
        return Steering(self._layers, self._columns, self._vectors, edits, [] if reads else None)
