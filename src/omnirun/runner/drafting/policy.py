"""Chooses how many tokens to draft, from the acceptance and the times that it has measured."""

from collections import defaultdict
from typing import NamedTuple

import attrs
import torch

# A step with more rows than this is bound by arithmetic, and a draft's rows would cost as much as steps of their own.
_MOST_ROWS = {"cpu": 16, "cuda": 256}
_FIRST_PLAIN_STEPS = 2  # these are timed before anything is drafted
_PLAIN_EVERY = 32  # one step in so many has no drafts, since a step's time changes with its context
_COMPARED_STEPS = 4  # after a plain one. A machine's speed drifts, so later steps tell nothing of a draft's cost.
_TRIAL_SHARE = 0.015  # of the time without drafts, which may be lost on trying them again
_MOST_SETUP = 0.2  # in plain steps
_MEMORY = 0.97  # what the earlier counts are multiplied by with each step that has drafts


class Outcome(NamedTuple):
    """What one or more steps did, none of which had a prefill."""

    seconds: float
    num_steps: int = 1
    length: float = 0  # the drafts of an average request, over all these steps
    accepted: int = 0
    rejected: int = 0  # at most one for each request and step: the drafts after it were never tested


@attrs.define
class _Record:
    """What is known of one batch size. It begins with a guess, which a few steps outweigh."""

    accepted: float = 2.25
    rejected: float = 0.75
    plain_s: float = 0  # the latest step without drafts
    cost: float = 0.3  # of one more draft for each request, in such steps
    num_plain: int = 0
    since_plain: int = 0
    debt_s: float = 0  # what drafts have lost lately, less what later plain steps have made up for

    @property
    def setup(self) -> float:
        """What a step's first draft costs beyond a later one, since the drafter's weights have left the cache."""
        return min(self.cost / 2, _MOST_SETUP)

    def speedup(self, length: int) -> float:
        acceptance = self.accepted / (self.accepted + self.rejected)
        tokens = sum(acceptance**n for n in range(length + 1))
        return tokens / (1 + self.setup + length * self.cost) if length else 1


class DraftPolicy:
    """Takes the length with the most tokens a second. If that is none, it tries a draft again now and then."""

    def __init__(self, longest: int, device: torch.device, *, adaptive: bool) -> None:
        self._longest = longest
        self._most_rows = _MOST_ROWS.get(device.type, _MOST_ROWS["cpu"])
        self._adaptive = adaptive
        self._records: defaultdict[int, _Record] = defaultdict(_Record)  # by the bit length of the batch size

    def choose(self, batch: int) -> int:
        if not self._adaptive:
            return self._longest
        longest = min(self._longest, self._most_rows // batch - 1)
        record = self._records[batch.bit_length()]
        if longest < 1 or record.num_plain < _FIRST_PLAIN_STEPS or record.since_plain >= _PLAIN_EVERY:
            return 0
        best = max(range(longest + 1), key=record.speedup)
        return best or int(record.debt_s <= 0)

    def record(self, batch: int, outcome: Outcome) -> None:
        record = self._records[batch.bit_length()]
        if not outcome.length:
            record.plain_s = outcome.seconds / outcome.num_steps
            record.num_plain += 1
            record.since_plain = 0
            record.debt_s -= _TRIAL_SHARE * outcome.seconds
        elif record.num_plain:
            # Until the next plain step after the first ones, even an old one tells more than the guess.
            if record.since_plain < _COMPARED_STEPS or record.num_plain <= _FIRST_PLAIN_STEPS:
                in_plain_steps = outcome.seconds / record.plain_s
                drafting = in_plain_steps - outcome.num_steps * (1 + record.setup)
                record.cost = _moved(record.cost, drafting / outcome.length)
            record.accepted = _MEMORY * record.accepted + outcome.accepted
            record.rejected = _MEMORY * record.rejected + outcome.rejected
            record.since_plain += 1
            tokens = outcome.num_steps + min(outcome.accepted / batch, outcome.length)
            record.debt_s = outcome.seconds - tokens * record.plain_s


def _moved(average: float, value: float) -> float:
    """A moving average that one stall cannot spoil."""
    bounded = min(max(value, average / 2, 0.02), 2 * average)
    return average + (bounded - average) / 6
