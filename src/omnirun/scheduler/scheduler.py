"""Continuous batching with chunked prefill, by priority, urgency and arrival, with a least share for all."""

import bisect
import itertools
from collections.abc import Callable, Set

import attrs

from omnirun.config.schema import SchedulerConfig
from omnirun.request.prepared import PreparedRequest
from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.boundaries import RecurrentCacheManager
from omnirun.scheduler.encoder_budget import EncoderBudget
from omnirun.scheduler.kv_cache_manager import KVCacheManager
from omnirun.scheduler.output import NewRequestData, SchedulerOutput
from omnirun.scheduler.pacing import StepLimit, Urgency
from omnirun.scheduler.queue import WaitingQueue
from omnirun.scheduler.sequence import Sequence
from omnirun.scheduler.share import LeastShare
from omnirun.scheduler.status import Event, RequestStatus

# Takes a sequence that is about to be admitted and the positions that the prefix cache has of it. Returns how many
# further positions will have their KV put in place before the step runs.
ExternalTokens = Callable[[Sequence, int], int]
StepLimits = Callable[[Sequence], StepLimit]


@attrs.define
class Counts:
    """What the scheduler reports in the metrics."""

    preemptions: int = 0
    prefix_hit_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


class Scheduler:
    """Owns each request's status and blocks, and plans the steps.

    It plans from lengths alone, so it can plan a step while the one before is in flight, unless it `may_preempt`.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        pool: BlockPool,
        encoder_cache_tokens: int = 0,
        external_tokens: ExternalTokens | None = None,
    ) -> None:
        self.config = config
        self.pool = pool
        self.counts = Counts()
        self.encoder = EncoderBudget(config.max_encoder_tokens, encoder_cache_tokens)
        self._external_tokens = external_tokens
        self.clear()

    def clear(self) -> None:
        """Drop every request and the prefix cache, whatever state an interrupted call left."""
        self.pool = BlockPool(self.pool.size, self.pool.block_size, self.pool.max_idle, self.pool.num_states)
        self._cache = KVCacheManager(self.pool) if self.pool.num_states is None else RecurrentCacheManager(self.pool)
        self.encoder.clear()
        self.sequences: dict[int, Sequence] = {}
        self._waiting = WaitingQueue()
        self._running: list[Sequence] = []  # all that have a slot, paused ones too, by their order
        self._paused: dict[int, Sequence] = {}  # those among them that are paused, the longest paused first
        self._updated: dict[int, Sequence] = {}  # resumed in their slots since the last plan
        self._finished: list[int] = []  # since the last plan
        self._share = LeastShare(self._waiting)
        self._num_steps = 0

    @property
    def has_work(self) -> bool:
        return bool(self._finished or len(self._running) > len(self._paused) or self._waiting.first)

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def may_preempt(self) -> bool:
        return sum(map(self._cache.num_lacking, self._running)) > self.pool.num_free or self._displaced() is not None

    def add(self, request: PreparedRequest, *, has_prompt: bool = True) -> Sequence:
        """A request that has no prompt yet waits for `start`."""
        sequence = Sequence(request, self._num_steps)
        self.sequences[request.key] = sequence
        if has_prompt:
            self.start(request)
        return sequence

    def start(self, request: PreparedRequest) -> None:
        sequence = self.sequences[request.key]
        sequence.start(request)
        sequence.waits_since = self._num_steps
        self._move(sequence, Event.START)

    def pause(self, key: int) -> None:
        """Have a running request wait for input. A position that was scheduled ahead of its last token is forgotten."""
        sequence = self.sequences[key]
        sequence.num_computed = min(sequence.num_computed, sequence.num_kept)
        self._move(sequence, Event.PAUSE)

    def resume(self, request: PreparedRequest) -> None:
        """Let a paused request go on, with more input."""
        sequence = self.sequences[request.key]
        sequence.update(request)
        sequence.waits_since = self._num_steps
        self._move(sequence, Event.RESUME)
        if sequence.status.has_slot:
            self._updated[sequence.key] = sequence

    def finish(self, key: int) -> None:
        """Drop a request, wherever it is. The runner hears of it in the next plan."""
        if sequence := self.sequences.pop(key, None):
            self._finished.append(key)
            self._move(sequence, Event.FINISH)

    def record(self, key: int, sampled: list[list[int]]) -> None:
        """Take the tokens that a step gave, each as its list of codes."""
        sequence = self.sequences[key]
        for codes in sampled:
            sequence.append(codes)
        if sequence.drafts:
            self.counts.accepted_draft_tokens += max(len(sampled) - 1, 0)
            sequence.drafts = []
            sequence.num_computed = sequence.num_tokens - 1  # the rejected drafts' positions are computed again

    def set_drafts(self, key: int, drafts: list[int]) -> None:
        """Offer guesses at what follows the token just recorded. The next decode takes as many as it has room for."""
        self.sequences[key].drafts = drafts

    def set_urgency(self, key: int, urgency: Urgency) -> None:
        """Move a request within its priority. Like `add`, it can change `may_preempt`."""
        sequence = self.sequences[key]
        if urgency is sequence.urgency:
            return
        sequence.set_urgency(urgency)
        if sequence.status.has_slot:
            self._running.sort(key=lambda other: other.order)
        elif sequence.status is RequestStatus.WAITING:
            self._waiting.put(sequence)

    def rewind(self, key: int, plan: SchedulerOutput) -> None:
        """Take back a request's positions in `plan`, because nothing was sampled from them. They will be fed again."""
        self._cache.rewind(self.sequences[key], plan.num_scheduled_tokens[key])

    def schedule(self, held: Set[int] = frozenset(), limits: StepLimits | None = None) -> SchedulerOutput:
        """Plan the next step. Decodes come first, then prefills under way, then new requests, then drafts.

        The running requests whose keys are `held` keep their slots, and sit this step out. So do those for which
        `limits` leaves no room after the ones before them in order, unless they are owed a seat.
        """
        plan = SchedulerOutput(finished_keys=self._finished)
        self._finished = []
        self.encoder.evict(plan)
        for key in sorted(self._cache.begin_plan() - held):
            self._preempt(self.sequences[key], plan)
        while victim := self._displaced():
            self._preempt(victim, plan)

        ready = [sequence for sequence in self._running if sequence.can_run and sequence.key not in held]
        over_limit = self._over_limit(ready, limits) if limits else set()
        passed_over = self._passed_over(ready, over_limit)
        self._num_steps += 1
        defers = limits is not None and bool(ready) and any(limits(sequence).is_tight for sequence in passed_over)
        owed = self._share.choose(passed_over, self._num_steps, defers=defers)
        joining = [sequence for sequence in ready if sequence not in over_limit or sequence in owed]
        decodes, prefills = self._runnable(joining, plan)
        plan.updated_requests.extend(sequence.snapshot() for sequence in self._updated.values())
        self._updated.clear()

        budget = self.config.max_step_tokens
        owed_prefills = [sequence for sequence in owed if sequence not in decodes]
        if owed:
            decodes.sort(key=lambda sequence: sequence not in owed)
        decodes = decodes[: budget - bool(owed_prefills)]
        for sequence in decodes:
            self._advance(sequence, 1, plan)
        budget -= len(decodes)
        budget -= self._schedule_prefills(owed_prefills, prefills, budget, plan, limits)
        for index, sequence in enumerate(decodes):
            if sequence.drafts:
                budget -= self._add_drafts(sequence, budget, plan, plan.cached_requests.new_block_ids[index])
        self._cache.end_plan(plan)
        scheduled = plan.num_scheduled_tokens.keys()
        self._share.count_seats(scheduled, owed, passed_over=bool(passed_over), is_limited=bool(limits))
        return plan

    def _move(self, sequence: Sequence, event: Event) -> None:
        """The one place where a status changes. It also moves the sequence to the lists that go with the new one."""
        had_slot = sequence.status.has_slot
        was_waiting = sequence.status is RequestStatus.WAITING
        status = sequence.status.after(event)
        sequence.status = status
        if status.has_slot and not had_slot:
            bisect.insort(self._running, sequence, key=lambda other: other.order)
        elif had_slot and not status.has_slot:
            self._running.remove(sequence)
            self._updated.pop(sequence.key, None)
            self._cache.free(sequence)
            sequence.drafts = []
        if status is RequestStatus.PAUSED:
            self._paused[sequence.key] = sequence
        else:
            self._paused.pop(sequence.key, None)
        if status is RequestStatus.WAITING:
            self._waiting.put(sequence)
        elif was_waiting:
            self._waiting.remove(sequence)
        if had_slot and sequence is self._share.guest:
            self._share.guest = None

    def _over_limit(self, ready: list[Sequence], limits: StepLimits) -> set[Sequence]:
        """Those that a limited step has no room for. The first waiting request has its place among the running."""
        contenders = ready.copy()
        waiting = self._waiting.first
        if waiting and self._fits(waiting):
            bisect.insort(contenders, waiting, key=lambda other: other.order)
        return {sequence for place, sequence in enumerate(contenders) if place >= limits(sequence).num_requests}

    def _passed_over(self, ready: list[Sequence], over_limit: set[Sequence]) -> list[Sequence]:
        """Those with a slot that this step or the last has no room for, and the waiting one that could start now."""
        passed = [sequence for sequence in ready if sequence in over_limit or sequence.waits_since < self._num_steps]
        if (next_guest := self._share.next_guest) and self._fits(next_guest):
            passed.append(next_guest)
        elif (first := self._waiting.first) and first in over_limit:
            passed.append(first)
        return [sequence for sequence in passed if sequence.has_least_share]

    def _runnable(self, joining: list[Sequence], plan: SchedulerOutput) -> tuple[list[Sequence], list[Sequence]]:
        """Those that can decode, and those in a prefill. Each is given the blocks that it needs, or is preempted."""
        for sequence in joining:
            room = len(sequence.block_ids) * self.pool.block_size
            if (sequence.num_tokens > room or sequence.num_computed == room) and sequence.status.has_slot:
                self._grow(sequence, plan)
        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        for sequence in joining:
            if sequence.status is RequestStatus.RUNNING:
                (prefills if sequence.in_prefill else decodes).append(sequence)
        return decodes, prefills

    def _schedule_prefills(
        self,
        owed: list[Sequence],
        under_way: list[Sequence],
        budget: int,
        plan: SchedulerOutput,
        limits: StepLimits | None,
    ) -> int:
        """Prefill for those owed a seat, then those under way, then waiting ones. Returns the positions taken."""
        spent = 0

        def room_for(sequence: Sequence) -> int:
            allowed = min(budget, limits(sequence).num_prefill_tokens) if limits else budget
            return max(allowed - spent, 0)

        for sequence in dict.fromkeys(owed + under_way):
            if sequence.status.has_slot:
                if count := self._chunk_size(sequence, sequence.num_computed, room_for(sequence), plan):
                    self._advance(sequence, count, plan)
                    spent += count
            elif sequence.key not in plan.preempted_keys and (room := room_for(sequence)):
                spent += self._admit(sequence, room, plan)
        while (waiting := self._waiting.first) and (room := room_for(waiting)):
            if limits and len(plan.num_scheduled_tokens) >= limits(waiting).num_requests:
                break
            count = self._admit(waiting, room, plan)
            if not count:
                break
            spent += count
        return spent

    def _admit(self, sequence: Sequence, budget: int, plan: SchedulerOutput) -> int:
        """Start a waiting request, if it fits. Returns the positions that it takes of the budget, or 0."""
        hits = self._cached_blocks_if_fits(sequence)
        if hits is None:
            return 0
        num_cached = len(hits) * self.pool.block_size
        computed = num_cached
        if self._external_tokens:
            computed += self._external_tokens(sequence, num_cached)
        computed = max(computed, sequence.request.prompt.num_kv_rows)
        count = self._chunk_size(sequence, computed, budget, plan)
        if not count:
            return 0

        self._share.admit(sequence)
        self._move(sequence, Event.ADMIT)
        saved_state = self._cache.admit(sequence, hits)
        sequence.num_computed = computed
        self.counts.prefix_hit_tokens += max(num_cached - sequence.num_fed_before, 0)
        new = NewRequestData(sequence.snapshot(), sequence.block_ids.copy(), computed, saved_state, num_cached)
        plan.new_requests.append(new)
        self._feed(sequence, count, plan)
        return count

    def _add_drafts(self, sequence: Sequence, budget: int, plan: SchedulerOutput, new_block_ids: list[int]) -> int:
        """Extend a decode by as many of its drafts as the step and the cache have room for. Returns their number."""
        pool = self.pool
        end = min(sequence.request.max_positions, (len(sequence.block_ids) + pool.num_free) * pool.block_size)
        sequence.drafts = sequence.drafts[: min(end - sequence.num_computed, budget)]
        count = len(sequence.drafts)
        if count:
            plan.drafts[sequence.key] = sequence.drafts
            plan.num_scheduled_tokens[sequence.key] += count
            sequence.num_computed += count
            self.counts.draft_tokens += count
            taken = pool.take(max(pool.blocks_for(sequence.num_computed) - len(sequence.block_ids), 0))
            sequence.block_ids += taken
            sequence.num_sent_blocks += len(taken)
            new_block_ids += taken
        return count

    def _next_victim(self) -> Sequence | None:
        """The request to preempt first: the longest paused one, or else the last in order.

        It is never the guest, which is the request that the least share has admitted out of its order.
        """
        candidates = itertools.chain(self._paused.values(), reversed(self._running))
        return next((sequence for sequence in candidates if sequence is not self._share.guest), None)

    def _displaced(self) -> Sequence | None:
        """The running request that must make way for the first waiting one, if any must."""
        waiting = self._waiting.first
        if waiting and (victim := self._next_victim()) and victim.yields_to(waiting) and not self._fits(waiting):
            return victim
        return None

    def _fits(self, sequence: Sequence) -> bool:
        return self._cached_blocks_if_fits(sequence) is not None

    def _cached_blocks_if_fits(self, sequence: Sequence) -> list[int] | None:
        """A waiting request's hits in the prefix cache. None if there is no slot for it, or too few blocks."""
        pool = self.pool
        free_slots = self.config.max_batch - len(self._running)
        free_blocks = pool.num_free
        if (next_guest := self._share.next_guest) and next_guest is not sequence:
            free_slots -= 1
            free_blocks -= pool.blocks_for(next_guest.num_tokens)
        if free_slots < 1:
            return None
        hits = self._cache.find(sequence)
        needed = pool.blocks_for(sequence.num_tokens) - pool.num_held(hits)
        return hits if needed <= free_blocks else None

    def _grow(self, sequence: Sequence, plan: SchedulerOutput) -> None:
        """Give a request the blocks that it lacks, preempting others if need be, or else the request itself."""
        count = self._cache.num_lacking(sequence)
        while count > self.pool.num_free:
            victim = self._next_victim() or sequence
            self._preempt(victim, plan)
            if victim is sequence:
                return
        sequence.block_ids += self.pool.take(count)

    def _preempt(self, sequence: Sequence, plan: SchedulerOutput) -> None:
        self.counts.preemptions += 1
        plan.preempted_keys.append(sequence.key)
        sequence.num_fed_before = max(sequence.num_fed_before, sequence.num_computed)
        if sequence.in_prefill:  # this slot has gained it nothing
            sequence.waits_since = sequence.arrival
        self._move(sequence, Event.PREEMPT)

    def _chunk_size(self, sequence: Sequence, computed: int, budget: int, plan: SchedulerOutput) -> int:
        """How many positions of a prefill fit in this step. The features among them are added to the plan."""
        count = min(sequence.num_tokens - computed, budget)
        return self.encoder.fit(sequence.request.prompt, computed, count, plan) if count else 0

    def _advance(self, sequence: Sequence, count: int, plan: SchedulerOutput) -> None:
        """Schedule `count` positions of a request that the runner already holds."""
        cached = plan.cached_requests
        cached.keys.append(sequence.key)
        cached.num_computed_tokens.append(sequence.num_computed)
        cached.new_block_ids.append(sequence.block_ids[sequence.num_sent_blocks :])
        self._feed(sequence, count, plan)

    def _feed(self, sequence: Sequence, count: int, plan: SchedulerOutput) -> None:
        """Put a request's next `count` positions in the plan, and the blocks that they fill in the prefix cache."""
        plan.num_scheduled_tokens[sequence.key] = count
        sequence.waits_since = self._num_steps
        sequence.num_sent_blocks = len(sequence.block_ids)
        sequence.num_computed += count
        self._cache.remember(sequence)
