"""Continuous batching with chunked prefill, by priority and then by arrival."""

import bisect
import heapq
from collections.abc import Callable
from typing import Literal

import attrs

from omnirun.checking import Positive, checked
from omnirun.request.prepared import PreparedRequest
from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.encoder_budget import EncoderBudget
from omnirun.scheduler.output import NewRequestData, SchedulerOutput
from omnirun.scheduler.sequence import Sequence


@attrs.frozen(kw_only=True, field_transformer=checked)
class SchedulerConfig:
    max_batch: Positive = 32
    max_step_tokens: Positive = 512
    max_encoder_tokens: Positive = 512
    overlap: bool | None = None  # launch a step before reading the one before; None: on a GPU


@attrs.define
class Counts:
    preemptions: int = 0
    prefix_hit_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


class Scheduler:
    """Plans from lengths alone, so it can plan while the previous step is unread, unless it `may_preempt`.

    A paused request, which waits for input, keeps its slot and its blocks only until another needs them.
    """

    def __init__(self, config: SchedulerConfig, pool: BlockPool, encoder_cache_tokens: int = 0) -> None:
        self.config, self.pool, self.counts = config, pool, Counts()
        self.encoder = EncoderBudget(config.max_encoder_tokens, encoder_cache_tokens)
        # The positions that a request starts with, given those in the prefix cache. A connector may bring more.
        self.head_start: Callable[[Sequence, int], int] = lambda sequence, known: known
        self.clear()

    def clear(self) -> None:
        """Drop every request and the prefix cache, whatever state an interrupted call left."""
        self.pool = BlockPool(self.pool.size, self.pool.block_size, self.pool.max_idle)
        self.encoder.clear()
        self.sequences: dict[int, Sequence] = {}
        self._waiting: list[tuple[tuple[int, int], Sequence]] = []  # a heap; finished ones are dropped from its top
        self._running: list[Sequence] = []  # by rank
        self._paused: dict[int, Sequence] = {}  # those among the running, the longest paused first
        self._updated: dict[int, Sequence] = {}
        self._finished: list[int] = []

    @property
    def has_work(self) -> bool:
        return bool(self._finished or len(self._running) > len(self._paused) or self._next_waiting())

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def may_preempt(self) -> bool:
        return sum(map(self._blocks_lacking, self._running)) > self.pool.num_free or self._displaced() is not None

    def add(self, request: PreparedRequest) -> None:
        sequence = self.sequences[request.key] = Sequence(request)
        heapq.heappush(self._waiting, (sequence.rank, sequence))

    def record(self, key: int, sampled: list[list[int]]) -> None:
        """Take the tokens that a step gave."""
        sequence = self.sequences[key]
        for codes in sampled:
            sequence.append(codes)
        if sequence.drafts:
            self.counts.accepted_draft_tokens += max(len(sampled) - 1, 0)
            sequence.drafts, sequence.num_computed = [], sequence.num_known - 1

    def pause(self, key: int) -> None:
        """For a running request. A row that was scheduled ahead of the last `record` is forgotten."""
        sequence = self._paused[key] = self.sequences[key]
        sequence.paused, sequence.num_computed = True, min(sequence.num_computed, sequence.num_kept)

    def update(self, request: PreparedRequest) -> None:
        """Let a paused request go on, with more input."""
        sequence = self.sequences[request.key]
        sequence.update(request)
        sequence.paused = False
        if self._paused.pop(request.key, None):
            self._updated[request.key] = sequence
        else:
            heapq.heappush(self._waiting, (sequence.rank, sequence))

    def hold(self, key: int, held: bool) -> None:
        """Back-pressure. Whoever holds a request must have work of their own, since it still counts as work here."""
        if sequence := self.sequences.get(key):
            sequence.held = held

    def defer(self, key: int, plan: SchedulerOutput) -> None:
        """Take back a request's rows in `plan`, from which nothing was sampled. They are fed again after `recall`."""
        sequence = self.sequences[key]
        sequence.num_computed -= plan.num_scheduled_tokens[key]
        sequence.deferred = True

    def recall(self, key: int) -> None:
        self.sequences[key].deferred = False

    def finish(self, key: int) -> None:
        """Drop a request, wherever it is. The runner hears of it in the next plan."""
        if sequence := self.sequences.pop(key, None):
            self._finished.append(key)
            if sequence.running:
                self._stop_running(sequence)

    def schedule(self) -> SchedulerOutput:
        plan = SchedulerOutput(finished_keys=self._finished)
        self._finished = []
        self.encoder.evict(plan)
        while victim := self._displaced():
            self._preempt(victim, plan)

        budget, block_size, prefills = self.config.max_step_tokens, self.pool.block_size, []
        for sequence in self._running.copy():
            done, known = sequence.num_computed, sequence.num_known
            waits = sequence.paused or sequence.held or sequence.deferred
            if waits or not sequence.running or done == sequence.limit:
                continue
            room = len(sequence.block_ids) * block_size
            if (known > room or done == room) and not self._grow(sequence, plan):
                continue
            if known - done > 1 or done < sequence.request.first_captured:
                prefills.append(sequence)
            elif budget:
                budget -= self._advance(sequence, 1, plan)
        plan.updated_requests.extend(sequence.snapshot() for sequence in self._updated.values())
        self._updated.clear()

        for sequence in prefills:
            if count := self._chunk(sequence, sequence.num_computed, budget, plan):
                budget -= self._advance(sequence, count, plan)
        while budget and (waiting := self._next_waiting()) and (hits := self._room_for(waiting)) is not False:
            done = self.head_start(waiting, len(hits) * block_size)
            if not (count := self._chunk(waiting, done, budget, plan)):
                break
            budget -= self._admit(waiting, hits, done, count, plan)
        return plan

    def add_drafts(self, key: int, drafts: list[int], plan: SchedulerOutput) -> None:
        """Extend a request's one row in `plan` by as many guesses as the step and the cache have room for."""
        sequence, pool, scheduled = self.sequences[key], self.pool, plan.num_scheduled_tokens
        end = min(sequence.limit, (len(sequence.block_ids) + pool.num_free) * pool.block_size)
        count = min(len(drafts), end - sequence.num_computed, self.config.max_step_tokens - sum(scheduled.values()))
        if count > 0:
            sequence.drafts = plan.drafts[key] = drafts[:count]
            sequence.num_computed += count
            scheduled[key] += count
            self.counts.draft_tokens += count
            block_ids = pool.take(max(pool.blocks_for(sequence.num_computed) - len(sequence.block_ids), 0))
            sequence.block_ids += block_ids
            sequence.num_sent_blocks += len(block_ids)
            plan.cached_requests.new_block_ids[plan.cached_requests.keys.index(key)].extend(block_ids)

    def _next_waiting(self) -> Sequence | None:
        while self._waiting and self._waiting[0][1].key not in self.sequences:
            heapq.heappop(self._waiting)
        return self._waiting[0][1] if self._waiting else None

    def _least_needed(self) -> Sequence:
        return next(iter(self._paused.values()), self._running[-1])

    def _displaced(self) -> Sequence | None:
        """The running request that must make way for the first waiting one, if any must."""
        if self._running and (waiting := self._next_waiting()):
            victim = self._least_needed()
            if (victim.paused or victim.rank[0] > waiting.rank[0]) and self._room_for(waiting) is False:
                return victim
        return None

    def _room_for(self, sequence: Sequence) -> list[int] | Literal[False]:
        """The cached blocks that it would start from, or False if it lacks a slot or blocks for its known rows."""
        if len(self._running) == self.config.max_batch:
            return False
        pool, hits = self.pool, []
        if pool.max_idle:
            hits = pool.find(sequence.block_hashes(0, sequence.reusable // pool.block_size, pool.block_size))
        return pool.blocks_for(sequence.num_known) - pool.num_held(hits) <= pool.num_free and hits

    def _blocks_lacking(self, sequence: Sequence) -> int:
        if sequence.paused or sequence.num_computed == sequence.limit:
            return 0
        return max(
            self.pool.blocks_for(max(sequence.num_known, sequence.num_computed + 1)) - len(sequence.block_ids), 0
        )

    def _grow(self, sequence: Sequence, plan: SchedulerOutput) -> bool:
        """False if the request had to make way itself."""
        count = self._blocks_lacking(sequence)
        while sequence.running and count > self.pool.num_free:
            self._preempt(self._least_needed(), plan)
        if sequence.running:
            sequence.block_ids += self.pool.take(count)
        return sequence.running

    def _chunk(self, sequence: Sequence, done: int, budget: int, plan: SchedulerOutput) -> int:
        count = min(sequence.num_known - done, budget)
        return count and self.encoder.fit(sequence.request.prompt, done, count, plan)

    def _advance(self, sequence: Sequence, count: int, plan: SchedulerOutput) -> int:
        cached = plan.cached_requests
        cached.keys.append(sequence.key)
        cached.num_computed_tokens.append(sequence.num_computed)
        cached.new_block_ids.append(sequence.block_ids[sequence.num_sent_blocks :])
        return self._feed(sequence, count, plan)

    def _admit(self, sequence: Sequence, hits: list[int], done: int, count: int, plan: SchedulerOutput) -> int:
        heapq.heappop(self._waiting)
        bisect.insort(self._running, sequence, key=lambda other: other.rank)
        self.pool.share(hits)
        sequence.block_ids = hits + self.pool.take(self.pool.blocks_for(sequence.num_known) - len(hits))
        sequence.running, sequence.num_remembered_blocks = True, len(hits)
        sequence.num_computed = done
        self.counts.prefix_hit_tokens += max(len(hits) * self.pool.block_size - sequence.num_exported, 0)
        plan.new_requests.append(NewRequestData(sequence.snapshot(), sequence.block_ids.copy(), done))
        return self._feed(sequence, count, plan)

    def _feed(self, sequence: Sequence, count: int, plan: SchedulerOutput) -> int:
        plan.num_scheduled_tokens[sequence.key] = count
        sequence.num_sent_blocks = len(sequence.block_ids)
        sequence.num_computed = done = sequence.num_computed + count
        # A layer writes every row's KV before any row attends, so a block can be shared in the step that fills it.
        pool, first = self.pool, sequence.num_remembered_blocks
        if pool.max_idle and done // pool.block_size > first:
            sequence.num_remembered_blocks = full = min(done, sequence.num_known) // pool.block_size
            for index, content_hash in enumerate(sequence.block_hashes(first, full, pool.block_size), start=first):
                pool.remember(sequence.block_ids[index], content_hash)
        return count

    def _preempt(self, sequence: Sequence, plan: SchedulerOutput) -> None:
        self.counts.preemptions += 1
        plan.preempted_keys.append(sequence.key)
        sequence.num_exported = max(sequence.num_exported, sequence.num_computed)
        self._stop_running(sequence)
        if not sequence.paused:
            heapq.heappush(self._waiting, (sequence.rank, sequence))

    def _stop_running(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._paused.pop(sequence.key, None)
        self._updated.pop(sequence.key, None)
        self.pool.free(sequence.block_ids)
        sequence.running, sequence.block_ids, sequence.num_computed = False, [], 0
