"""The statistics: when a benchmark has been timed enough, and what its ratio is."""

import dataclasses
import math
import statistics
from typing import NamedTuple

_LEAD = 4  # One side of the limit must have this many more runs than the other.
_MAX_RUNS = 24  # in one pair of processes
MAX_PAIRS = 3


class Run(NamedTuple):
    """The mean seconds of a call on each side, over one run of a test in which the sides took turns.

    It is a mean because work that comes only on some calls, as a codec's does, must count.
    """

    tree_s: float
    ref_s: float

    @property
    def ratio(self) -> float:
        return self.tree_s / self.ref_s


@dataclasses.dataclass
class Verdict:
    """What is known of one benchmark."""

    limit: float
    pairs: list[list[Run]] = dataclasses.field(default_factory=list)  # the runs in each pair of processes
    problem: str | None = None  # why there is no comparison
    problem_fails: bool = False

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.pairs for run in runs]

    @property
    def ratio(self) -> float:
        return statistics.median(self._pair_ratios())

    @property
    def slower(self) -> bool:
        return self.ratio > self.limit

    def needs_run(self) -> bool:
        """A sequential sign test on the latest pair's runs. However far off one run is, it has only one vote."""
        runs = self.pairs[-1]
        lead = sum(1 if run.ratio > self.limit else -1 for run in runs)
        return abs(lead) < _LEAD and len(runs) < _MAX_RUNS

    def needs_pair(self) -> bool:
        """A process can be slow for its whole life, through its memory's layout, and more runs would not show that.

        So one pair of processes decides only for a ratio that is well below the limit. Otherwise two must agree.
        """
        if self.problem:
            return False
        ratios = self._pair_ratios()
        if len(ratios) == 1 and ratios[0] <= math.sqrt(self.limit):
            return False
        above = sum(ratio > self.limit for ratio in ratios)
        return max(above, len(ratios) - above) <= MAX_PAIRS // 2

    def _pair_ratios(self) -> list[float]:
        return [statistics.median(run.ratio for run in runs) for runs in self.pairs]
