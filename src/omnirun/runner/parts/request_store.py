"""Which request holds which slot, and every input row that it has or will have."""

import attrs
import torch
from torch import Tensor

from omnirun.request.prepared import ABSENT, PreparedRequest
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.transfer import upload


class SlotRequestStore:
    """Sampled tokens are appended on the device, so a decode step is a prefill of one stored row."""

    @attrs.frozen(kw_only=True)
    class Config:
        """Its sizes follow scheduler.max_batch and model.max_len."""

    def __init__(self, config: Config, context: RunnerContext) -> None:
        device = context.device
        self._blank = torch.tensor(context.model.blank_row, dtype=torch.int32, device=device)
        self.rows = self._blank.new_empty(context.num_slots, context.max_len + 1, len(self._blank))
        self.rows[context.scratch_slot] = self._blank
        self._free = list(reversed(range(context.max_batch)))
        self._held: dict[int, tuple[PreparedRequest, int]] = {}

    def admit(self, request: PreparedRequest) -> int:
        slot = self._held[request.key][1] if request.key in self._held else self._free.pop()
        self._held[request.key] = request, slot
        known = upload(request.prompt.rows, self.rows.device, self.rows.dtype)
        self.rows[slot, : len(known)] = known.where(known != ABSENT, self._blank)
        self.rows[slot, len(known) : request.max_positions + 1] = self._blank
        return slot

    def find(self, key: int) -> tuple[PreparedRequest, int]:
        return self._held[key]

    def append(self, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
        self.rows[slots, positions + 1, : tokens.shape[1]] = tokens.int()

    def release(self, key: int) -> None:
        if held := self._held.pop(key, None):
            self._free.append(held[1])
