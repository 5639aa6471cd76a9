"""Keeps steps short while a listener is close to running out of audio."""

import math
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import attrs

from omnirun.engine.step.protocols import Listener
from omnirun.engine.step.request_state import RequestState
from omnirun.scheduler.output import SchedulerOutput
from omnirun.scheduler.pacing import StepLimit, Urgency
from omnirun.scheduler.scheduler import Scheduler, StepLimits
from omnirun.scheduler.sequence import Sequence
from omnirun.scheduler.status import RequestStatus

_URGENT_S = 1.0  # with less slack than this, a listener's request is urgent
_URGENT_WITHOUT_SLOT_S = 3.0  # the same for one that still has a prefill to do
_HANDOVER_S = 0.2  # how long a listener whose requests have all ended is expected to submit another
_HARMLESS_RTF = 0.2  # a step this fast starves no listener, however little slack it has
# Beyond that, a step may spend these shares of the slack. Decodes get the least, since their cost comes late and in
# bursts: a request's frames go through the codec eight at a time.
_DECODE_SHARE = 1 / 50
_PREFILL_SHARE = 1 / 16
_URGENT_PREFILL_SHARE = 1 / 8
_TIGHT_STEPS = 3  # a listener whose last chunk came less than so many steps early has no time to spare
# Nor has one whose audio then lasted less than so many steps. Chunks grow, and the next may take eight steps to make.
_TIGHT_LEAD_STEPS = 9
_LEAST_SEAT = 1 / 2  # of a step's time, which a prefill may take for its seat
_MAX_GROWTH = 1.25  # of the batch from one step to the next
_SMOOTHING = 1 / 8  # the weight of the last step in the mean, which so spans about one chunk
_UNLIMITED = sys.maxsize


@attrs.define
class _Playback:
    """A listener's buffer, if playing starts with the first audio and goes on whenever there is some."""

    samples_per_s: float
    priority: int
    requests: deque[RequestState] = attrs.Factory(deque)  # the first is being heard, and the others follow it
    num_counted: int = 0  # of the first request's samples
    dry_at: float = -math.inf  # when the buffer runs out
    margin_s: float = 0.0  # how long before it ran out the last audio came; negative if that was late
    lead_s: float = 0.0  # the audio that the buffer held just after that
    ended_at: float = -math.inf  # when a request was last seen to have ended

    @property
    def has_begun(self) -> bool:
        return self.dry_at > -math.inf

    def catch_up(self, now: float) -> None:
        """Count new audio. That of a later request is of no use until all before it have ended."""
        while self.requests:
            state = self.requests[0]
            if num_new := state.num_samples - self.num_counted:
                self.margin_s = self.dry_at - now if self.has_begun else 0
                self.dry_at = max(self.dry_at, now) + num_new / self.samples_per_s
                self.lead_s = self.dry_at - now
                self.num_counted = state.num_samples
            if state.status is not RequestStatus.FINISHED:
                return
            self.requests.popleft()
            self.num_counted = 0
            self.ended_at = now


class _Need(NamedTuple):
    """What one listener asks of the next step."""

    priority: int
    slack_s: float  # the audio that it has left to play
    harmless_s: float  # a step of this length is short enough even without slack
    is_decoding: bool  # the request that it hears is past its prefill
    margin_s: float  # these two are those of its playback
    lead_s: float


class Pacer:
    """Tells the scheduler which requests listeners need soon, and how much other work may share a step with those.

    It has no model of what a step costs. The batch grows while steps are short beside every listener's slack, and
    shrinks in proportion when they are not. A listener never limits a request with a lower priority number,
    and the scheduler's least share comes on top of any limit.
    """

    def __init__(
        self, scheduler: Scheduler, sample_rate: int, samples_per_step: float, clock: Callable[[], float]
    ) -> None:
        self._scheduler = scheduler
        self._sample_rate = sample_rate
        self._samples_per_step = samples_per_step
        self._clock = clock
        self._step_began = 0.0
        self._mean_step_s = 0.0
        self._last_batch = 0  # the requests in the last step
        self._most_tokens_per_s = 0.0  # in any step so far, which is about the speed of a prefill
        self.clear()

    def clear(self) -> None:
        # A playback outlives its requests, because its listener may submit more.
        self._playbacks: weakref.WeakKeyDictionary[Listener, _Playback] = weakref.WeakKeyDictionary()
        # Those that each step looks at. One that queues for its first slot is left out, so a long queue costs nothing.
        self._watched: weakref.WeakKeyDictionary[Listener, _Playback] = weakref.WeakKeyDictionary()

    def add(self, state: RequestState) -> None:
        listener = state.submission.listener
        if listener is None:
            return
        if listener not in self._playbacks:
            self._playbacks[listener] = _Playback(self._sample_rate * listener.speed, state.request.priority)
        playback = self._playbacks[listener]
        if playback.requests:
            self._scheduler.set_urgency(state.key, Urgency.LATER)
        playback.requests.append(state)
        self.watch(state)

    def watch(self, state: RequestState) -> None:
        """Call it when a request has got a slot, or has ended."""
        if listener := state.submission.listener:
            self._watched[listener] = self._playbacks[listener]

    def begin_step(self) -> StepLimits | None:
        """Set the urgency of the requests that are being heard. Returns the limits for this step's plan, if any."""
        now = self._clock()
        self._step_began = now
        if not self._watched:
            return None
        needs = []
        for listener, playback in list(self._watched.items()):
            playback.catch_up(now)
            slack_s = max(playback.dry_at - now, 0)
            if playback.requests:
                sequence = playback.requests[0].sequence
                self._scheduler.set_urgency(sequence.key, _urgency(sequence, slack_s))
                wants_steps = sequence.status in (RequestStatus.WAITING, RequestStatus.RUNNING)
                is_decoding = sequence.status is RequestStatus.RUNNING and playback.num_counted > 0
                stays_watched = playback.has_begun or sequence.status.has_slot
            else:
                wants_steps = stays_watched = slack_s > 0 and now < playback.ended_at + _HANDOVER_S
                is_decoding = False
            if wants_steps:
                harmless_s = _HARMLESS_RTF * self._samples_per_step / playback.samples_per_s
                needs.append(
                    _Need(playback.priority, slack_s, harmless_s, is_decoding, playback.margin_s, playback.lead_s)
                )
            if not stays_watched:
                del self._watched[listener]
        return self._limits(needs) if needs else None

    def end_step(self, plan: SchedulerOutput) -> None:
        """Steps are timed even while nobody listens, so that a new stream need not slow a fast batch to find out."""
        now = self._clock()
        step_s = now - self._step_began
        if plan.num_scheduled_tokens and step_s > 0:
            weight = _SMOOTHING if self._last_batch else 1
            self._mean_step_s += weight * (step_s - self._mean_step_s)
            self._last_batch = len(plan.num_scheduled_tokens)
            self._most_tokens_per_s = max(self._most_tokens_per_s, sum(plan.num_scheduled_tokens.values()) / step_s)
        if self._watched:
            for playback in self._watched.values():
                playback.catch_up(now)

    def _limits(self, needs: list[_Need]) -> StepLimits:
        known: dict[tuple[int, bool], StepLimit] = {}

        def limit_of(sequence: Sequence) -> StepLimit:
            priority = sequence.request.priority
            is_urgent = sequence.urgency is Urgency.URGENT
            if (priority, is_urgent) not in known:
                binding = [need for need in needs if need.priority <= priority]
                known[priority, is_urgent] = self._limit(binding, is_urgent)
            return known[priority, is_urgent]

        return limit_of

    def _limit(self, needs: list[_Need], is_urgent: bool) -> StepLimit:
        """An urgent request always runs. Only its prefill is spread out, for the sake of those that are decoding."""
        is_tight = self._is_tight(needs)
        if is_urgent:
            decoding = [need for need in needs if need.is_decoding]
            return StepLimit(_UNLIMITED, self._num_prefill_tokens(decoding, _URGENT_PREFILL_SHARE), is_tight)
        # A seat is worth as much time to a prefill as to a decode, or long prompts would get less than their share.
        seat_s = 0 if is_tight else self._mean_step_s * max(1 / (self._last_batch or 1), _LEAST_SEAT)
        return StepLimit(self._num_requests(needs), self._num_prefill_tokens(needs, _PREFILL_SHARE, seat_s), is_tight)

    def _is_tight(self, needs: list[_Need]) -> bool:
        """Whether a listener's audio comes only just in time. Once steps are too slow for real time, that is moot."""
        step_s = self._mean_step_s
        if any(need.margin_s < 0 and need.harmless_s < _HARMLESS_RTF * step_s for need in needs):
            return False
        return any(need.margin_s < _TIGHT_STEPS * step_s or need.lead_s < _TIGHT_LEAD_STEPS * step_s for need in needs)

    def _num_requests(self, needs: list[_Need]) -> int:
        if not needs:
            return _UNLIMITED
        if not self._last_batch:
            return 1
        headroom = _affordable_s(needs, _DECODE_SHARE) / self._mean_step_s
        if headroom < 1:
            return max(int(self._last_batch * headroom), 1)
        return int(self._last_batch * min(headroom, _MAX_GROWTH)) + 1

    def _num_prefill_tokens(self, needs: list[_Need], share: float, least_s: float = 0) -> int:
        if not needs:
            return _UNLIMITED
        return max(int(max(_affordable_s(needs, share), least_s) * self._most_tokens_per_s), 1)


def _affordable_s(needs: list[_Need], share: float) -> float:
    return min(need.harmless_s + share * need.slack_s for need in needs)


def _urgency(sequence: Sequence, slack_s: float) -> Urgency:
    """Of a request that is being heard. While its listener has plenty to play, it takes its turn in the queue."""
    if sequence.status.has_slot:
        return Urgency.URGENT if slack_s < _URGENT_S else Urgency.AHEAD
    return Urgency.URGENT if slack_s < _URGENT_WITHOUT_SLOT_S else Urgency.NORMAL
