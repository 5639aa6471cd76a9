"""Asks the drafter for guesses, and keeps those that a step can verify."""

import itertools

from omnirun.request.prepared import PreparedRequest
from omnirun.runner.parts.protocols import Drafter
from omnirun.scheduler.sequence import Sequence


def can_draft(request: PreparedRequest) -> bool:
    # A grammar's mask is known for only one token at a time. And the host finds a stop string, or the end of an
    # answer's only call, after the step has exported the drafts' positions, which would then be too many.
    sampling = request.sampling
    stops_by_text = sampling.stop or (sampling.tools and not sampling.tools.parallel)
    return not sampling.grammar and not (stops_by_text and request.export.by_position)


def propose(drafter: Drafter, sequence: Sequence, vocab_size: int, limit: int) -> list[int]:
    """At most `limit` guesses, up to the first that is no token. It raises whatever a user's drafter raises."""
    guesses = map(int, drafter(sequence.rows[: sequence.num_tokens, 0]))
    return list(itertools.takewhile(lambda token_id: 0 <= token_id < vocab_size, itertools.islice(guesses, limit)))
