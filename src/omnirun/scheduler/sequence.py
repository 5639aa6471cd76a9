"""What the scheduler knows of one request."""

import hashlib
from collections.abc import Iterator

import attrs
import numpy as np

from omnirun.request.prepared import ABSENT, InputRows, PreparedRequest
from omnirun.scheduler.pacing import Urgency
from omnirun.scheduler.status import RequestStatus


class Sequence:
    """A request's status, its blocks, and the host's copy of its rows, from which its KV can be rebuilt in any slot.

    Others may read it, and only the scheduler and its KVCacheManager write to it.
    """

    def __init__(self, request: PreparedRequest, arrival: int) -> None:
        self.key = request.key
        self.arrival = arrival  # the number of steps that had been planned when it was added
        self.waits_since = arrival  # the number of planned steps when it last ran or was given input
        self.urgency = Urgency.NORMAL
        self.order = request.priority, self.urgency, request.key  # the lowest runs first
        self.status = RequestStatus.WAITING_FOR_PROMPT
        self.request = request
        self.num_tokens = request.prompt.length  # the prompt, and the sampled tokens that have reached the host
        self.num_computed = 0  # the positions scheduled so far; it reaches past `num_tokens` while a step is in flight
        self.num_fed_before = 0  # the most positions that it had computed before a preemption
        self.block_ids: list[int] = []
        self.num_sent_blocks = 0  # those that the runner has been told of
        self.num_cached_blocks = 0  # those that the prefix cache has been told of
        self.drafts: list[int] = []  # guesses at the tokens after the last sampled one
        self._rows: InputRows | None = None  # made when needed, so that a long queue stays small
        self._hashes: list[bytes] = []

    @property
    def rows(self) -> InputRows:
        """[positions, channels], with room for all of the output."""
        if self._rows is None:
            known = self.request.prompt.rows
            length = max(len(known), self.request.max_positions + 1)
            self._rows = np.full((length, known.shape[1]), ABSENT, np.int32)
            self._rows[: len(known)] = known
        return self._rows

    @property
    def num_kept(self) -> int:
        """The positions that an update builds on: all but the last sampled token, which has not been fed."""
        return max(self.num_tokens - 1, self.request.prompt.length)

    @property
    def num_reusable(self) -> int:
        """The first positions, whose hidden states nobody needs, so that their KV may come from a cache."""
        return min(self.num_tokens - 1, max(self.request.first_read, self.num_fed_before))

    @property
    def can_run(self) -> bool:
        """Whether it has a slot and work to do. It has none left while its last step is in flight."""
        return self.status is RequestStatus.RUNNING and self.num_computed < self.request.max_positions

    @property
    def in_prefill(self) -> bool:
        return self.num_tokens - self.num_computed > 1 or self.num_computed < self.request.first_captured

    @property
    def has_least_share(self) -> bool:
        """Whether the least share applies to it. The other requests become urgent as their listeners play."""
        return self.urgency in (Urgency.URGENT, Urgency.NORMAL)

    def yields_to(self, waiting: "Sequence") -> bool:
        """Whether it must give up its slot and its blocks, if that is what `waiting` lacks."""
        if self.status.is_paused:
            return True
        # Two streams that took a slot from each other in turn would spend their time on prefills.
        urgency = max(waiting.urgency, Urgency.AHEAD)
        return (self.request.priority, self.urgency) > (waiting.request.priority, urgency)

    def set_urgency(self, urgency: Urgency) -> None:
        self.urgency = urgency
        self.order = self.order[0], urgency, self.key

    def append(self, codes: list[int]) -> None:
        self.rows[self.num_tokens, : len(codes)] = codes
        self.num_tokens += 1

    def start(self, request: PreparedRequest) -> None:
        """Take the first real prompt, in place of the one that an open request was added with."""
        self.request = request
        self.num_tokens = request.prompt.length
        self._rows = None

    def update(self, request: PreparedRequest) -> None:
        """Take more input. A talker's prompt keeps its length, so the codes that it has sampled stay in their rows."""
        output = slice(request.prompt.length, self.num_tokens)
        earlier = self.rows
        self.request = request
        self._rows = None
        given = self.rows[output]
        # The bits of a latent may be below ABSENT.
        self.rows[output] = np.where(given == ABSENT, earlier[output], np.maximum(given, earlier[output]))
        self.num_tokens = max(self.num_tokens, request.prompt.length)

    def snapshot(self) -> PreparedRequest:
        """The request with its output so far, as the runner takes it into a slot."""
        request = self.request
        if self.num_tokens == request.prompt.length and not self.num_fed_before:
            return request
        return attrs.evolve(
            request,
            prompt=attrs.evolve(request.prompt, rows=self.rows.copy()),
            num_output=self.num_tokens - request.prompt.length,
            num_fed_before=self.num_fed_before,
        )

    def block_hashes(self, start: int, stop: int, block_size: int) -> Iterator[bytes]:
        """A hash covers all that decides a block's KV: its rows and embeddings, the salt, and what comes before it."""
        for index in range(start, stop):
            if index == len(self._hashes):
                first = index * block_size
                end = first + block_size
                before = (self._hashes[-1] if index else b"") + self.request.steering_key_before(end)
                content = before + self.rows[first:end].tobytes() + self.request.prompt.embeds_bytes(first, end)
                self._hashes.append(hashlib.blake2b(content, key=self.request.cache_salt, digest_size=32).digest())
            yield self._hashes[index]
