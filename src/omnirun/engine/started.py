"""One open request of the step loop, as the threads that feed it see it."""

import threading
from collections.abc import Callable
from typing import Self

import attrs

from omnirun.engine.driver import Driver
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.engine.step.protocols import ABORT, FirstAudioSink, Listener, Loop, Stop, Submission
from omnirun.request.request import Request
from omnirun.request.result import Result


@attrs.define
class Started:
    """An open request that the engine has accepted."""

    driver: Driver
    input: StreamingInput
    _finished: threading.Event  # set as soon as the last chunk is delivered, which may be long before it is read
    _num_steps: int = 0  # in the chunks that have been taken

    @classmethod
    def submit(
        cls,
        driver: Driver,
        streaming_input: StreamingInput,
        put: Callable[[Result], None],
        sink: FirstAudioSink | None,
        listener: Listener | None,
    ) -> Self:
        finished = threading.Event()

        def deliver(chunk: Result) -> None:
            if chunk.finish_reason:
                finished.set()
            put(chunk)

        submission = Submission(
            request=streaming_input.placeholder,
            deliver=deliver,
            streams=True,
            is_open=True,
            first_audio_sink=sink,
            listener=listener,
        )
        driver.submit(lambda loop: loop.add([submission]))
        return cls(driver, streaming_input, finished)

    @property
    def characters_read(self) -> int:
        return self.input.characters_read(self._num_steps)

    def feed(self, more: Request, *, last: bool) -> None:
        """Raises RequestError."""
        if not self._finished.is_set():
            update = self.input(more, last=last)
            self.driver.post(lambda loop: loop.update(self.input.placeholder.key, update, last=last))
            self.driver.wake()

    def take(self, chunk: Result) -> Result:
        """Note a chunk that the reader is about to get."""
        self._num_steps += len(chunk.token_ids)
        return chunk

    def finish(self, stop: Stop) -> None:
        self.driver.post(lambda loop: loop.finish(self.input.placeholder.key, stop))
        self.driver.wake()

    def abort(self, loop: Loop) -> None:
        loop.finish(self.input.placeholder.key, ABORT)
