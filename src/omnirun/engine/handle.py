"""A request in the loop, as the code that waits for its output sees it."""

import functools
import hashlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

import attrs

from omnirun.engine.inputs.processor import new_key
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.engine.step.protocols import FirstAudioSink, Inbox, Listener, Stop, Submission
from omnirun.engine.step.speech_output import FLAWS
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import Request
from omnirun.request.result import Result, Samples

MAX_ATTEMPTS = 3


@attrs.frozen(kw_only=True)
class Caller:
    """What a handle knows of its reader: where to submit requests, whom to wake, and how the output is wanted."""

    inbox: Inbox  # It is the loop itself in the thread that runs the steps, and an Outbox in any other.
    wake: Callable[[], object]  # It is called, from any thread, at least once for each chunk that can be taken.
    max_batch: int = 1  # So many requests can run together.
    index: int = 0  # It becomes `Result.index`.
    streams: bool = False
    first_audio_sink: FirstAudioSink | None = None
    waiting_since: float | None = None  # A result's times count from this, and without it from the first attempt.


class Handle(Protocol):
    """A running request. It may be one request of the loop, or a client that makes several, as the narrator does."""

    @property
    def id(self) -> str: ...

    def take(self) -> Result | None:
        """The next chunk, if it has come. Only one thread may take chunks."""

    def finish(self, stop: Stop) -> None:
        """End it early. Its last chunk is still to be taken. This takes no lock, so it is safe in a finalizer."""


class OpenHandle(Handle, Protocol):
    """A running request whose input arrives in pieces."""

    @property
    def characters_read(self) -> int:
        """About how many of the characters fed so far a talker had read, when it made the last chunk taken."""

    def feed(self, piece: Request, *, last: bool) -> None:
        """Add a piece that has all the settings in force. It is safe in any thread. Raises RequestError."""


def derived_seed(seed: int, utterance: int, attempt: int) -> int:
    """The seed for one attempt at one of a client's utterances. The very first one keeps the given seed."""
    digest = hashlib.sha256(f"{seed} {utterance} {attempt}".encode()).digest()
    return int.from_bytes(digest[:4]) if utterance or attempt else seed


def is_flawed(chunk: Result) -> bool:
    """Whether this is the last chunk of speech that never ended, or that dropped text. Another seed may avoid that."""
    stop = Stop.of(chunk)
    return stop is not None and stop.failure in FLAWS


class _Attempt:
    """One try at a request, and the chunks that it has delivered. The loop calls its methods."""

    def __init__(self, number: int, caller: Caller) -> None:
        self.number = number
        self.chunks: deque[Result] = deque()
        self.was_heard = False  # Some of its output has reached the user, and cannot be taken back.
        self._caller = caller

    def deliver(self, chunk: Result) -> None:
        self.chunks.append(chunk)
        self._caller.wake()

    def offer_first_audio(self, request_id: str, samples: Samples, sample_rate: int) -> bool:
        sink = self._caller.first_audio_sink
        is_taken = sink is not None and sink(request_id, samples, sample_rate)
        if is_taken:
            self.was_heard = True
        return is_taken


class RequestHandle:
    """The Handle of one request of the loop. Speech that fails before any of it was heard is tried with other seeds."""

    def __init__(
        self,
        caller: Caller,
        request: PreparedRequest,
        *,
        is_open: bool = False,
        listener: Listener | None = None,
        seeds: Callable[[int], int] | None = None,
        should_retry: Callable[[Result], bool] = is_flawed,
    ) -> None:
        """Submits the request. A stream of speech gets a `listener` of its own, unless it is given one to share.

        `seeds` gives the seed of a later attempt from its number, and `should_retry` judges an attempt's last chunk.
        """
        self.id = request.id
        self.request = request  # This is the latest attempt's, with its key and its seed.
        self._caller = caller
        self._is_open = is_open
        self._seed = request.sampling.seed
        self._seeds = seeds or functools.partial(derived_seed, self._seed, 0)
        self._should_retry = should_retry
        self._submitted = caller.waiting_since or time.perf_counter()
        self._early_stop: Stop | None = None
        self._attempt = self._submit(0, listener)

    def take(self) -> Result | None:
        attempt = self._attempt
        if not attempt.chunks or (attempt.chunks[0].finish_reason and self.retry_if_failed()):
            return None
        attempt.was_heard = True
        chunk = attempt.chunks.popleft()
        return attrs.evolve(chunk, seed=self._seed) if attempt.number else chunk

    def finish(self, stop: Stop) -> None:
        self._early_stop = self._early_stop or stop
        self._caller.inbox.finish(self.request.key, stop)

    def retry_if_failed(self) -> bool:
        """If the attempt has failed unheard, drop its chunks and start the next one. Returns whether it did."""
        attempt = self._attempt
        if attempt.was_heard or not attempt.chunks or not self._should_retry(attempt.chunks[-1]):
            return False
        is_greedy = self.request.sampling.draw.temperature == 0  # It would only do the same again.
        if is_greedy or self._early_stop or attempt.number + 1 == MAX_ATTEMPTS:
            return False
        self._retry(attempt.number + 1)
        if self._early_stop:  # Another thread has just finished the earlier attempt's key.
            self.finish(self._early_stop)
        return True

    def _retry(self, number: int) -> None:
        self.request = _reseeded(self.request, self._seeds(number), new_key())
        # A listener hears its requests in the order in which they were added, so a later attempt needs its own.
        self._attempt = self._submit(number, listener=None)

    def _submit(self, number: int, listener: Listener | None) -> _Attempt:
        caller = self._caller
        attempt = _Attempt(number, caller)
        request = self.request
        audio = request.audio
        if audio and caller.streams:
            listener = listener or Listener(audio.speed)
        elif audio and audio.speed == 1 and not audio.trim_silence:  # A filter would hold the first chunk back.
            request = attrs.evolve(request, wants_whole_chunks=True)
        submission = Submission(
            request=request,
            deliver=attempt.deliver,
            index=caller.index,
            streams=caller.streams,
            is_open=self._is_open,
            first_audio_sink=None if number else attempt.offer_first_audio,
            listener=listener,
            submitted=self._submitted,
        )
        caller.inbox.add(submission)
        return attempt


class OpenRequestHandle(RequestHandle):
    """The OpenHandle of one open request of the loop."""

    def __init__(
        self,
        caller: Caller,
        streaming_input: StreamingInput,
        *,
        listener: Listener | None = None,
        seeds: Callable[[int], int] | None = None,
    ) -> None:
        super().__init__(caller, streaming_input.placeholder, is_open=True, listener=listener, seeds=seeds)
        self.input = streaming_input
        self._lock = threading.Lock()  # It keeps a piece from going to an attempt that is being replaced.
        self._has_input_ended = False
        self._num_steps = 0  # in the chunks that have been taken

    @property
    def characters_read(self) -> int:
        return self.input.characters_read(self._num_steps)

    def take(self) -> Result | None:
        chunk = super().take()
        if chunk:
            self._num_steps += len(chunk.token_ids)
        return chunk

    def feed(self, piece: Request, *, last: bool) -> None:
        with self._lock:
            update = self.input.add(piece, last=last)
            self._has_input_ended = last
            self._send(update)

    def _retry(self, number: int) -> None:
        """Only a talker is retried, and its latest update holds all its input so far."""
        with self._lock:
            super()._retry(number)
            self._send(self.input.latest)

    def _send(self, update: PreparedRequest | None) -> None:
        key = self.request.key
        if update and self._attempt.number:
            update = _reseeded(update, self.request.sampling.seed, key)
        self._caller.inbox.update(key, update, last=self._has_input_ended)


def _reseeded(request: PreparedRequest, seed: int, key: int) -> PreparedRequest:
    return attrs.evolve(request, key=key, sampling=attrs.evolve(request.sampling, seed=seed))
