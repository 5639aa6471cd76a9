"""What the scheduler knows of one request."""

import hashlib
from collections.abc import Iterator

import attrs
import numpy as np

from omnirun.request.prepared import ABSENT, InputRows, PreparedRequest


class Sequence:
    """The host's copy of a request's rows is all that is needed to rebuild its KV, in any slot."""

    def __init__(self, request: PreparedRequest) -> None:
        self.key, self.rank = request.key, (request.priority, request.key)
        self.request, self.limit = request, request.max_positions
        self.num_known = request.prompt.length  # rows, with the sampled ones that have been read back
        self.num_computed = 0  # rows scheduled; one more than are known while a step is unread
        self.num_exported = 0  # the most that were computed before a preemption
        self.block_ids: list[int] = []
        self.num_sent_blocks = self.num_remembered_blocks = 0
        self.running = self.paused = False
        self.held = False  # it keeps its place, and is not fed
        self.deferred = False  # the same, until its grammar's mask has come
        self.drafts: list[int] = []
        self._rows: InputRows | None = None  # made when needed, so that a long queue stays small
        self._hashes: list[bytes] = []

    @property
    def rows(self) -> InputRows:
        if self._rows is None:
            known = self.request.prompt.rows
            self._rows = np.full((max(len(known), self.limit + 1), known.shape[1]), ABSENT, np.int32)
            self._rows[: len(known)] = known
        return self._rows

    @property
    def num_kept(self) -> int:
        """The rows before the last sampled one, which has not been fed."""
        return max(self.num_known - 1, self.request.prompt.length)

    @property
    def reusable(self) -> int:
        """The first rows, whose KV may come from elsewhere: nothing is sampled or exported from them."""
        return min(self.num_known - 1, max(self.request.first_export, self.num_exported))

    def append(self, codes: list[int]) -> None:
        self.rows[self.num_known, : len(codes)] = codes
        self.num_known += 1

    def update(self, request: PreparedRequest) -> None:
        """Output that lies past the new prompt is kept: that is a talker's, whose prompt never grows."""
        output, earlier = slice(request.prompt.length, self.num_known), self.rows
        self.request, self.limit, self._rows = request, request.max_positions, None
        self.rows[output] = np.maximum(self.rows[output], earlier[output])
        self.num_known = max(self.num_known, request.prompt.length)

    def snapshot(self) -> PreparedRequest:
        """The request with its history, as the runner takes it into a slot."""
        request = self.request
        if self.num_known == request.prompt.length and not self.num_exported:
            return request
        return attrs.evolve(
            request,
            prompt=attrs.evolve(request.prompt, rows=self.rows.copy()),
            num_output=self.num_known - request.prompt.length,
            num_exported=self.num_exported,
        )

    def block_hashes(self, start: int, stop: int, block_size: int) -> Iterator[bytes]:
        """Each covers all that decides the block's KV: its rows, embeddings, conditioning, and the blocks before."""
        for index in range(start, stop):
            if index == len(self._hashes):
                first, end = index * block_size, (index + 1) * block_size
                content = self.rows[first:end].tobytes() + self.request.prompt.embeds_bytes(first, end)
                before = self._hashes[-1] if index else b""
                self._hashes.append(hashlib.blake2b(before + content, key=self.request.salt, digest_size=32).digest())
            yield self._hashes[index]
