"""Gives each running request a slot, and keeps its input rows on the device."""

import torch
from torch import Tensor

from omnirun.config.parts import RequestStoreConfig
from omnirun.request.prepared import ABSENT, PreparedRequest
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.transfer import upload


class SlotRequestStore:
    """The default `RequestStore`: gives each running request a slot, and keeps its prompt and output on the device.

    `rows` is [slots, max_len + 1, channels], in int32. `rows[slot, position]` holds the ids that the model embeds at
    that position, and channel 0 is the token that the sampler draws. Whatever is not known yet holds the model's
    `blank_row`. Sampled tokens are appended on the device, so a decode step is a prefill of one stored row.
    """

    Config = RequestStoreConfig

    def __init__(self, config: RequestStoreConfig, context: RunnerContext) -> None:
        device = context.device
        self._blank = torch.tensor(context.model.blank_row, dtype=torch.int32, device=device)
        self.rows = self._blank.new_empty(context.num_slots, context.max_len + 1, len(self._blank))
        self.rows[context.scratch_slot] = self._blank
        self._next_rows = self.rows[:, 1:]  # by the position that a token is drawn at
        self._free = list(reversed(range(context.max_batch)))
        self._held: dict[int, tuple[PreparedRequest, int]] = {}  # request key -> the request and its slot

    def admit(self, request: PreparedRequest) -> int:
        if request.key in self._held:
            _, slot = self._held[request.key]
        else:
            slot = self._free.pop()
        self._held[request.key] = (request, slot)
        known = upload(request.prompt.rows, self.rows.device, self.rows.dtype)
        self.rows[slot, : len(known)] = known.where(known != ABSENT, self._blank)
        self.rows[slot, len(known) : request.max_positions + 1] = self._blank
        return slot

    def find(self, key: int) -> tuple[PreparedRequest, int]:
        return self._held[key]

    def append(self, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
        self._next_rows.narrow(2, 0, tokens.shape[1]).index_put_((slots, positions), tokens.int())

    def release(self, key: int) -> None:
        if key in self._held:
            _, slot = self._held.pop(key)
            self._free.append(slot)
