"""Runs a backbone that has recurrent layers, and moves their state as each plan says."""

import itertools

import torch
from torch import Tensor

from omnirun.kernels.recurrent import NOWHERE
from omnirun.models.api import Model
from omnirun.models.layers.recurrent import HybridCache, RecurrentStates, StateSizes, state_shapes
from omnirun.runner.forward import LocalForward
from omnirun.runner.parts.protocols import Batch, RequestStore
from omnirun.runner.transfer import upload
from omnirun.scheduler.output import SchedulerOutput


class RecurrentForward(LocalForward):
    """It cannot run until `allocate_states`, whose sizes depend on the drafter.

    received: By request key, a state that the connector has fetched for the next plan, as `states.read` gave it.
    """

    def __init__(self, model: Model, block_size: int) -> None:
        self.received: dict[int, list[Tensor]] = {}
        self._states: RecurrentStates | None = None
        self._has_saves = False
        super().__init__(model, block_size)

    @property
    def states(self) -> RecurrentStates:
        assert self._states is not None
        return self._states

    def allocate_states(self, sizes: StateSizes, most_blocks: int, device: torch.device) -> None:
        shapes = state_shapes(self._model.backbone)
        self._states = RecurrentStates(shapes, sizes, most_blocks + 1, self._block_size, device)
        self.allocate_cache(0)

    def allocate_cache(self, num_blocks: int) -> None:
        super().allocate_cache(num_blocks)
        if self._states is not None:
            self.cache = HybridCache(self.cache, self._states)

    def prepare(self, plan: SchedulerOutput, batch: Batch, store: RequestStore) -> Batch:
        """Give each new request its first state, and mark the blocks at whose end one is saved. Regroups the batch."""
        states = self.states
        for new in plan.new_requests:
            if new.num_computed_tokens:
                _, slot = store.find(new.request.key)
                values = self.received.get(new.request.key)
                if values is None:
                    assert new.saved_state is not None
                    values = states.read(states.saved_entry(new.saved_state))
                states.write(states.entry_before(slot, new.num_computed_tokens), values)
        self.received.clear()

        if self._has_saves:
            states.saves.fill_(NOWHERE)
        self._has_saves = bool(plan.boundary_state_offloads)
        if self._has_saves:
            offloads = plan.boundary_state_offloads
            blocks, entries = upload([[*offloads], [*map(states.saved_entry, offloads.values())]], states.saves.device)
            states.saves[blocks] = entries
        return _with_whole_spans(batch)


def _with_whole_spans(batch: Batch) -> Batch:
    """Make each span of several rows a group. Attention can take such rows one by one, but a recurrence cannot."""
    if all(span.length == 1 for span in batch.spans):
        return batch
    groups: list[tuple[int, int, int]] = []
    for length, run in itertools.groupby(batch.spans, key=lambda span: span.length):
        ends = [span.start + length for span in run]
        groups += [(len(ends), 1, max(ends))] if length == 1 else [(1, length, end) for end in ends]
    placement = batch.placement._replace(groups=torch.tensor(groups, device="cpu"))
    return batch._replace(placement=placement, capturable=False)
