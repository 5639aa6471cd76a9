"""The two times that every result reports."""

import time

import attrs

from omnirun.request.result import Result


@attrs.define
class Stopwatch:
    """Times one request, from its submission on."""

    submitted: float = attrs.Factory(time.perf_counter)
    first_output_ms: float | None = None

    def elapsed_ms(self) -> float:
        return 1e3 * (time.perf_counter() - self.submitted)

    def note_output(self, at_ms: float | None = None) -> None:
        """There was output, now or `at_ms`. Only the first call counts."""
        if self.first_output_ms is None:
            self.first_output_ms = self.elapsed_ms() if at_ms is None else at_ms

    def stamp(self, result: Result) -> Result:
        total_ms = self.elapsed_ms() if result.finish_reason else None
        return attrs.evolve(result, first_output_ms=self.first_output_ms, total_ms=total_ms)
