"""The requests of one call to the engine, as its caller's thread sees them."""

import functools
import weakref
from collections import deque
from collections.abc import Generator, Iterable
from typing import Literal

import attrs

from omnirun.engine.attempts import Attempt, derived_seed, flaw_of
from omnirun.engine.channel import Channel
from omnirun.engine.driver import Driver
from omnirun.engine.inputs.resolved import LongText, ProcessedRequest
from omnirun.engine.step.protocols import ABORT, FirstAudioSink, Stop, Submission, abort
from omnirun.errors import Failure, RequestError
from omnirun.narrator.narration import Narration, Progress, listener_of
from omnirun.narrator.recital import Recital
from omnirun.request.request import Request
from omnirun.request.result import Result, join
from omnirun.system import machine

# "whole": one result for each request. "segments": the same, but a long text gives one for each segment.
# "chunks": every chunk, as it comes.
Delivery = Literal["whole", "segments", "chunks"]
Narrations = weakref.WeakValueDictionary[int, Narration | Recital]

_MAX_WAITING_BATCHES = 64  # of finished results that wait for an earlier request


@attrs.define
class _Running:
    """A request that is not a long text, until its last chunk has come."""

    submission: Submission  # of its latest attempt
    attempt: Attempt
    seed: int  # the request's own, from which those of later attempts are derived


class Call:
    """Prepares requests, submits them to the step loop, and hands their results to one reader."""

    def __init__(self, driver: Driver, all_narrations: Narrations, sink: FirstAudioSink, delivery: Delivery) -> None:
        """The call enters its narrations in the engine's `all_narrations`, where `Engine.abort` finds them."""
        self._driver = driver
        self._all_narrations = all_narrations
        self._sink = sink
        self._delivery = delivery
        self._channel: Channel[tuple[Narration | None, Result]] = Channel()
        self._running: dict[int, _Running] = {}  # by index
        self._narrations: dict[Narration, list[Result]] = {}  # each with its chunks that wait to be joined
        self._unblocked: list[Narration] = []  # those that can go on without the step, when the reader wants more
        self._unsubmitted: list[Submission] = []
        self._ready: deque[Result] = deque()

    def add(self, index: int, request: Request, progress: Progress | None = None) -> ProcessedRequest | RequestError:
        """`progress` is how far an earlier run got in a long text. A request that cannot run gets an error result."""
        loop = self._driver.loop
        progress = progress or Progress()
        rules = progress.rules_for(loop.input_processor.model.speech)
        try:
            with self._driver.preparing():
                processed = loop.input_processor.process(checked(request), id_of(request, index), rules=rules)
        except RequestError as error:
            self._ready.append(refusal(request, index, error))
            return error

        streams = self._delivery == "chunks"
        deliver = functools.partial(_put, self._channel)
        if isinstance(processed, LongText):
            narration = Narration(
                loop.input_processor,
                processed,
                index,
                deliver,
                max_batch=loop.max_batch,
                streams=streams,
                is_stored=self._delivery == "segments",
                progress=progress,
            )
            self._narrations[narration] = []
            self._all_narrations[id(narration)] = narration
            self._advance(narration)
        else:
            attempt = Attempt()
            submission = Submission(
                request=processed,
                deliver=functools.partial(deliver, None),
                index=index,
                streams=streams,
                first_audio_sink=attempt.watching(self._sink),
                listener=listener_of(processed.audio) if streams else None,
            )
            self._running[index] = _Running(submission, attempt, processed.sampling.seed)
            self._unsubmitted.append(submission)
        return processed

    def get(self, *, in_background: bool = False) -> Result:
        """The next result or chunk. Unless `in_background`, this thread may run the steps."""
        self._submit(wake=in_background)
        while not self._ready:
            if self._unblocked:
                self._advance(self._unblocked[0])
            else:
                self._route(*(self._channel.get() if in_background else self._driver.wait(self._channel)))
            self._submit(wake=in_background)
        return self._ready.popleft()

    def poll(self) -> Result | None:
        """The next result or chunk, if it has come."""
        while not self._ready and (self._unblocked or not self._channel.empty):
            if self._unblocked:
                self._advance(self._unblocked[0])
            else:
                self._route(*self._channel.get())
        self._submit(wake=True)
        return self._ready.popleft() if self._ready else None

    async def aget(self) -> Result:
        self._submit(wake=True)
        while not self._ready:
            if self._unblocked:
                self._advance(self._unblocked[0])
            else:
                self._route(*await self._channel.aget())
            self._submit(wake=True)
        return self._ready.popleft()

    def run(
        self, requests: Iterable[tuple[Request, Progress]], window: int, *, ordered: bool
    ) -> Generator[Result, None, None]:
        """Keeps `window` requests going, and takes the next only when there is room."""
        source = enumerate(requests)
        num_running = 0
        num_yielded = 0
        waiting: dict[int, Result] = {}  # results by their place in the output, until all before it are yielded
        try:
            while True:
                while num_running < window and len(waiting) < _MAX_WAITING_BATCHES * window:
                    entry = next(source, None)
                    if entry is None:
                        break
                    index, (request, progress) = entry
                    self.add(index, request, progress)
                    num_running += 1
                if not num_running:
                    return
                result = self.get()
                if result.finish_reason:
                    num_running -= 1
                place = result.index if ordered else num_yielded
                waiting[place] = result
                while num_yielded in waiting:
                    yield waiting.pop(num_yielded)
                    num_yielded += 1
        finally:
            self.abandon()
            machine.release_worker_threads()

    def abandon(self) -> None:
        """Abort whatever is still running."""
        keys = [running.submission.key for running in self._running.values()]
        self._abort([*keys, *(key for narration in self._narrations for key in narration.keys)])

    def _submit(self, *, wake: bool) -> None:
        """All new requests go in one command, so that no step sees only some of them."""
        self._driver.check_process()
        submissions = self._unsubmitted
        self._unsubmitted = []
        if not submissions:
            return
        if self._driver.closed:  # a long text was being spoken when the engine closed
            for submission in submissions:
                submission.deliver(ABORT.applied_to(Result(id=submission.request.id, index=submission.index)))
            return
        self._driver.submit(lambda loop: loop.add(submissions))
        if wake:
            self._driver.wake()

    def _route(self, narration: Narration | None, result: Result) -> None:
        if narration is None:
            self._receive(self._running[result.index], result)
        elif not narration.finished:
            narration.receive(result)
            self._advance(narration)

    def _receive(self, running: _Running, chunk: Result) -> None:
        if flaw_of(chunk) and running.attempt.can_repeat(running.submission.request) and not self._driver.closed:
            self._repeat(running)
            return
        if running.attempt.number:
            chunk = attrs.evolve(chunk, seed=running.seed)
        running.attempt.was_heard = True
        self._ready.append(chunk)
        if chunk.finish_reason:
            del self._running[chunk.index]

    def _repeat(self, running: _Running) -> None:
        running.attempt = Attempt(running.attempt.number + 1)
        seed = derived_seed(running.seed, 0, running.attempt.number)
        request = self._driver.loop.input_processor.reseeded(running.submission.request, seed)
        sink = running.attempt.watching(self._sink)
        running.submission = attrs.evolve(running.submission, request=request, first_audio_sink=sink)
        self._unsubmitted.append(running.submission)

    def _advance(self, narration: Narration) -> None:
        """Take the chunks that a narration has ready, and start the segments for which that makes room."""
        unjoined = self._narrations[narration]
        unjoined += narration.chunks()
        if not narration.finished:
            self._unsubmitted += narration.due()
        if narration in self._unblocked:
            self._unblocked.remove(narration)
        if not (narration.finished or narration.is_waiting):
            self._unblocked.append(narration)
        if narration.finished:
            del self._narrations[narration]
            unwanted = narration.keys
            self._unsubmitted = [submission for submission in self._unsubmitted if submission.key not in unwanted]
            self._abort(unwanted)
        if self._delivery != "whole":
            self._ready += unjoined
            unjoined.clear()
        elif narration.finished:
            self._ready.append(join(unjoined))

    def _abort(self, keys: list[int]) -> None:
        if keys:
            self._driver.post(lambda loop: abort(loop, keys))


def _put(channel: Channel[tuple[Narration | None, Result]], narration: Narration | None, result: Result) -> None:
    channel.put((narration, result))


def checked(request: Request) -> Request:
    if not isinstance(request, Request):
        raise TypeError(f"expected an omnirun.Request, not {type(request).__name__}")
    return request


def id_of(request: Request, index: int) -> str:
    return str(index if request.id is None else request.id)


def refusal(request: Request, index: int, error: RequestError) -> Result:
    return Stop.error(Failure("request", str(error))).applied_to(Result(id=id_of(request, index), index=index))
