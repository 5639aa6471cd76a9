"""Decides how many drafts each step has, and offers them to the scheduler."""

import itertools
import time

from omnirun.request.prepared import PreparedRequest
from omnirun.runner.drafting.policy import DraftPolicy, Outcome
from omnirun.runner.drafting.protocols import Drafter, SpanDrafter
from omnirun.runner.output import ModelRunnerOutput
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.scheduler.output import SchedulerOutput
from omnirun.scheduler.sequence import Sequence


class Drafts:
    """A `Drafter` is asked here. For a `SpanDrafter`, the scheduler only reserves positions, which the runner fills."""

    def __init__(
        self, drafter: Drafter | SpanDrafter, context: RunnerContext, *, adaptive: bool, has_processors: bool
    ) -> None:
        self._has_processors = has_processors
        self._lookup = None if isinstance(drafter, SpanDrafter) else drafter
        self._vocab_size = context.vocab_size
        self._policy = DraftPolicy(min(drafter.max_tokens, context.max_step_tokens), context.device, adaptive=adaptive)
        self._length = 0  # of the next step's drafts
        self._plan = SchedulerOutput(finished_keys=[])
        self._started = 0.0

    def begin_step(self, plan: SchedulerOutput) -> None:
        self._plan = plan
        self._started = time.perf_counter()

    def end_step(self, output: ModelRunnerOutput) -> None:
        """Learn from the step, and choose the length of the next one's drafts."""
        plan = self._plan
        batch = len(plan.num_scheduled_tokens)
        num_drafts = sum(map(len, plan.drafts.values()))
        only_decodes = not plan.new_requests and sum(plan.num_scheduled_tokens.values()) == batch + num_drafts
        if only_decodes:
            accepted = {key: max(len(output.sampled.get(key, ())) - 1, 0) for key in plan.drafts}
            rejected = sum(accepted[key] < len(drafts) for key, drafts in plan.drafts.items())
            seconds = time.perf_counter() - self._started
            self._policy.record(batch, Outcome(seconds, 1, num_drafts / batch, sum(accepted.values()), rejected))
        self._length = self._policy.choose(batch)

    def propose(self, sequence: Sequence) -> list[int]:
        """Guesses, up to the first that is no token. It raises whatever a user's drafter raises."""
        if not self._length or not self._can_draft(sequence.request):
            return []
        if self._lookup is None:
            return [0] * self._length
        guesses = itertools.islice(map(int, self._lookup(sequence.rows[: sequence.num_tokens, 0])), self._length)
        return list(itertools.takewhile(lambda token_id: 0 <= token_id < self._vocab_size, guesses))

    def _can_draft(self, request: PreparedRequest) -> bool:
        # A grammar's mask is known for only one token at a time. And the host finds a stop string, or the end of an
        # answer's only call, after the step. By then the drafts beyond it would have been exported, and a user's
        # logits processor would have seen them.
        sampling = request.sampling
        stops_by_text = sampling.stop or (sampling.tools and not sampling.tools.parallel)
        is_watched = self._has_processors or request.export.by_position
        return not sampling.grammar and not (stops_by_text and is_watched)
