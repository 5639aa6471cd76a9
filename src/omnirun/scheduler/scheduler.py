"""Continuous batching with chunked prefill, first come first served."""

from collections import OrderedDict

import attrs

from omnirun.checking import Positive, checked
from omnirun.request.prepared import PreparedRequest
from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.output import NewRequestData, SchedulerOutput


@attrs.frozen(kw_only=True, field_transformer=checked)
class SchedulerConfig:
    max_batch: Positive = 32
    max_step_tokens: Positive = 512


@attrs.define
class _Running:
    request: PreparedRequest
    block_ids: list[int] = attrs.Factory(list)
    num_computed: int = 0


class Scheduler:
    """Plans from lengths alone: it never needs a step's tokens to plan the next one.

    A request starts only when the cache could hold it at its longest, so a running one never lacks a block.
    """

    def __init__(self, config: SchedulerConfig, pool: BlockPool) -> None:
        self.config = config
        self.pool = pool
        self._waiting: OrderedDict[int, PreparedRequest] = OrderedDict()
        self._running: dict[int, _Running] = {}
        self._finished: list[int] = []
        self._last_finished: list[int] = []
        self._promised_blocks = 0

    def add(self, request: PreparedRequest) -> None:
        self._waiting[request.key] = request

    def finish(self, key: int) -> None:
        """Drop a request, waiting or running. The runner hears of it in the next plan."""
        if self._waiting.pop(key, None) is None:
            running = self._running.pop(key)
            self.pool.free(running.block_ids)
            self._promised_blocks -= self.pool.blocks_for(running.request.max_positions)
            self._finished.append(key)

    def clear(self) -> list[int]:
        """Drop every request, whatever state an interrupted call left. Returns the keys that the runner may hold."""
        keys = [*self._running, *self._finished, *self._last_finished]
        self.pool = BlockPool(self.pool.size, self.pool.block_size)
        self._waiting, self._running, self._finished, self._promised_blocks = OrderedDict(), {}, [], 0
        return keys

    def schedule(self) -> SchedulerOutput:
        plan = SchedulerOutput(finished_keys=self._finished)
        self._last_finished, self._finished = self._finished, []
        budget = self.config.max_step_tokens
        # Only the newest running request can be part-way through its prompt, so decodes are served first.
        for key, running in self._running.items():
            if count := self._wanted(running, budget):
                plan.cached_requests.keys.append(key)
                plan.cached_requests.num_computed_tokens.append(running.num_computed)
                plan.cached_requests.new_block_ids.append(self._advance(running, count))
                plan.num_scheduled_tokens[key] = count
                budget -= count
        while budget and (admitted := self._admit()):
            count = self._wanted(admitted, budget)
            plan.new_requests.append(NewRequestData(admitted.request, self._advance(admitted, count)))
            plan.num_scheduled_tokens[admitted.request.key] = count
            budget -= count
        return plan

    def _admit(self) -> _Running | None:
        if not self._waiting or len(self._running) == self.config.max_batch:
            return None
        request = next(iter(self._waiting.values()))
        promised = self._promised_blocks + self.pool.blocks_for(request.max_positions)
        if promised > self.pool.size:
            return None
        self._promised_blocks = promised
        running = self._running[request.key] = _Running(self._waiting.pop(request.key))
        return running

    @staticmethod
    def _wanted(running: _Running, budget: int) -> int:
        request, done = running.request, running.num_computed
        return min(max(request.prompt.length - done, 1), request.max_positions - done, budget)

    def _advance(self, running: _Running, count: int) -> list[int]:
        running.num_computed += count
        new_block_ids = self.pool.take(self.pool.blocks_for(running.num_computed) - len(running.block_ids))
        running.block_ids += new_block_ids
        return new_block_ids
