"""The engine as its users see it."""

import asyncio
import sys
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from typing import Any, Self

from torch import Tensor

from omnirun.api import inspection
from omnirun.api.call import Call, Delivery, Narrations, checked, id_of, refusal
from omnirun.api.live import LiveRequest
from omnirun.audio.recordings import read_reference
from omnirun.audio.voices import Voice
from omnirun.engine.channel import Channel
from omnirun.engine.driver import Driver
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.engine.started import Started
from omnirun.engine.step.protocols import FirstAudioSink, Loop, abort
from omnirun.errors import RequestError
from omnirun.narrator.narration import Progress, listener_of
from omnirun.narrator.recital import Recital, needs_recital
from omnirun.request.request import Request, validated
from omnirun.request.result import Result, Samples


class _FirstAudio:
    """The sink that requests are submitted with. It forwards to the user's, which may change while they wait."""

    def __init__(self) -> None:
        self.sink: FirstAudioSink | None = None

    def __call__(self, request_id: str, samples: Samples, sample_rate: int) -> bool:
        sink = self.sink
        return sink is not None and sink(request_id, samples, sample_rate)


class Engine:
    """Made by `omnirun.load`. It may be used from any threads and coroutines, whose requests share batches."""

    def __init__(self, loop: Loop, *, forkable: bool = True, description: str = "") -> None:
        self._description = description
        self._driver = Driver(loop, forkable=forkable)
        self._max_batch = loop.max_batch
        self._narrations: Narrations = weakref.WeakValueDictionary()
        self._first_audio = _FirstAudio()

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        """One result for each request, in order. A request that cannot run gets `finish_reason="error"`."""
        return sorted(self._run(requests, sys.maxsize, ordered=False), key=lambda result: result.index)

    def generate_iter(self, requests: Iterable[Request], *, ordered: bool = True) -> Generator[Result, None, None]:
        """Like `generate`, but takes requests only as the batch has room. Unless `ordered`, yields as they finish."""
        return self._run(requests, self._max_batch, ordered=ordered)

    def stream(self, request: Request) -> Generator[Result, None, None]:
        """Yield output as it comes. The last chunk has the `finish_reason`. Leaving early aborts the request."""
        call = new_call(self, "chunks")
        try:
            call.add(0, request)
            while not (chunk := call.get(in_background=True)).finish_reason:
                yield chunk
            yield chunk
        finally:
            call.abandon()

    async def agenerate(self, requests: Iterable[Request]) -> list[Result]:
        """Like `generate`. Cancelling it aborts its requests."""
        call = new_call(self, "whole")
        requests = list(_iterable(requests))
        await asyncio.to_thread(lambda: [call.add(*numbered) for numbered in enumerate(requests)])
        try:
            return sorted([await call.aget() for _ in requests], key=lambda result: result.index)
        finally:
            call.abandon()

    async def astream(self, request: Request) -> AsyncGenerator[Result, None]:
        """Like `stream`."""
        call = new_call(self, "chunks")
        await asyncio.to_thread(call.add, 0, request)
        try:
            while not (chunk := await call.aget()).finish_reason:
                yield chunk
            yield chunk
        finally:
            call.abandon()

    def open(self, request: Request | None = None) -> LiveRequest:
        """Start a request that takes more input as it runs. It needs no prompt yet."""
        processor = self._driver.loop.input_processor
        request = checked(Request() if request is None else request)
        channel = Channel[Result]()
        try:
            with self._driver.preparing():
                streaming_input = StreamingInput(processor, request, id_of(request, 0))
        except RequestError as error:
            channel.put(refusal(request, 0, error))
            return LiveRequest(channel, None)
        started: Started | Recital
        if needs_recital(processor, streaming_input.request.fields):
            started = Recital(self._driver, streaming_input, channel.put, self._first_audio)
            self._narrations[id(started)] = started
        else:
            listener = listener_of(streaming_input.placeholder.audio)
            started = Started.submit(self._driver, streaming_input, channel.put, self._first_audio, listener)
        live = LiveRequest(channel, started)
        live.feed(request)
        return live

    def abort(self, request_id: str) -> None:
        """End the requests that have this id, queued or running, with `finish_reason="abort"`."""
        request_id = str(request_id)
        for reference in self._narrations.valuerefs():
            narration = reference()
            if narration and narration.id == request_id:
                narration.interrupt()
        self._driver.post(lambda loop: abort(loop, loop.keys(request_id)))
        self._driver.wake()

    def tokenize(self, prompt: str | Request) -> list[int]:
        """A text's ids, as a raw prompt has them. For a Request, those of its whole prompt. Raises ValueError."""
        with self._driver.preparing():
            return inspection.tokenize(self._driver.loop.input_processor, prompt)

    def detokenize(self, token_ids: Sequence[int] | Tensor, *, skip_special_tokens: bool = False) -> str:
        """The text of a text model's tokens. Raises ValueError."""
        return inspection.detokenize(self._driver.loop.input_processor.model, token_ids, skip_special_tokens)

    def unembed(self, hidden: Any, *, norm: bool = True) -> Tensor:
        """A logit lens: hidden states [..., width] of any layer -> float32 logits [..., vocab]. Raises ValueError.

        They pass through the final norm and the head. The last state is normed already, and needs `norm=False`: that is
        `hidden`, `hidden.-1`, and the last of `hidden.*`.
        """
        loop = self._driver.loop
        return inspection.unembed(loop.input_processor.model, loop.device, hidden, norm=norm)

    def info(self) -> dict[str, Any]:
        """The model's sizes, and how it is run. Under `+runner=omni`, they are the thinker's."""
        loop = self._driver.loop
        return inspection.info(loop.input_processor, loop.device) | {"parts": loop.describe_parts()}

    def voices(self) -> list[str]:
        """What `voice` can be: the checkpoint's own and, if it can clone, the saved ones."""
        processor = self._driver.loop.input_processor.speaker
        speech = processor.model.speech
        if speech is None:
            return []
        saved = processor.settings.voices.names() if speech.conditioner else []
        return [*speech.voices, *(name for name in saved if not speech.is_own_voice(name))]

    def save_voice(self, name: str, ref_audio: object, ref_text: str | None = None, *, overwrite: bool = False) -> None:
        """Keep a recording, for any model that clones to speak with as `voice=name`. Raises ValueError."""
        voice = Voice(read_reference(ref_audio), validated(Request(ref_text=ref_text)).ref_text)
        processor = self._driver.loop.input_processor
        inspection.refuse_own_voice(name, processor.speaker.model.speech)
        processor.settings.voices.save(name, voice, overwrite=overwrite)

    def delete_voice(self, name: str) -> None:
        """Raises ValueError if no saved voice has this name."""
        self._driver.loop.input_processor.settings.voices.delete(name)

    def set_first_audio_sink(self, sink: FirstAudioSink | None) -> None:
        """`sink(id, samples, sample_rate)` is offered each request's first audio, in the thread that runs the steps.

        If it returns True, those samples are left out of the request's own output. If it raises, the request fails.
        """
        _ = self._driver.loop  # raises if the engine is closed
        self._first_audio.sink = sink

    def close(self) -> None:
        """Abort what is running, and let go of the model."""
        self._driver.close()

    def __repr__(self) -> str:
        if self._driver.closed:
            return "<omnirun.Engine: closed>"
        info = self.info()
        facts = [*filter(None, [self._description]), *(info[key] for key in ("implementation", "dtype", "device"))]
        return f"<omnirun.Engine: {', '.join(facts)}, max_len={info['max_len']}, max_batch={self._max_batch}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, requests: Iterable[Request], window: int, *, ordered: bool) -> Generator[Result, None, None]:
        from_the_start = ((request, Progress()) for request in _iterable(requests))
        return new_call(self, "whole").run(from_the_start, window, ordered=ordered)


def new_call(engine: Engine, delivery: Delivery) -> Call:
    return Call(engine._driver, engine._narrations, engine._first_audio, delivery)


def generate_by_segment(engine: Engine, requests: Iterable[tuple[Request, Progress]]) -> Generator[Result, None, None]:
    """`generate_iter` in finishing order. A long text comes a segment at a time, from its Progress on."""
    return new_call(engine, "segments").run(requests, engine._max_batch, ordered=False)


def _iterable(requests: Iterable[Request]) -> Iterable[Request]:
    if isinstance(requests, Request | str):
        raise TypeError("expected an iterable of omnirun.Request, such as [Request(text=...)]")
    return requests
