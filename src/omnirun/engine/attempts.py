"""When speech that never ended, or that dropped text, is made again, and with which seed."""

import hashlib

import attrs

from omnirun.engine.step.protocols import FirstAudioSink, Stop
from omnirun.engine.step.speech_output import FLAWS
from omnirun.errors import Failure
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import Result, Samples

_MAX_ATTEMPTS = 3


@attrs.define
class Attempt:
    """One try at an utterance."""

    number: int = 0
    was_heard: bool = False  # some of its output has reached the caller, and cannot be taken back

    def can_repeat(self, request: PreparedRequest) -> bool:
        """Whether another seed may be tried. A greedy request would only do the same again."""
        is_random = request.sampling.draw.temperature > 0
        return is_random and not self.was_heard and self.number + 1 < _MAX_ATTEMPTS

    def watching(self, sink: FirstAudioSink | None) -> FirstAudioSink | None:
        """The sink for this attempt. Audio that it takes counts as heard, and it is offered only one attempt's."""
        if sink is None or self.number:
            return None

        def offer(request_id: str, samples: Samples, sample_rate: int) -> bool:
            is_taken = sink(request_id, samples, sample_rate)
            if is_taken:
                self.was_heard = True
            return is_taken

        return offer


def flaw_of(chunk: Result) -> Failure | None:
    """The failure that this chunk reports, if another seed may avoid it."""
    stop = Stop.of(chunk)
    return stop.failure if stop and stop.failure in FLAWS else None


def derived_seed(seed: int, segment: int, attempt: int) -> int:
    """The first attempt at the first segment keeps the seed, so a text that needs no cut sounds as it would uncut."""
    digest = hashlib.sha256(f"{seed} {segment} {attempt}".encode()).digest()
    return int.from_bytes(digest[:4]) if segment or attempt else seed
