"""The engine as its users see it."""

import asyncio
import sys
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from omnirun.api import inspection
from omnirun.api.call import Call
from omnirun.api.live import LiveRequest
from omnirun.audio.recordings import read_reference
from omnirun.audio.voices import Voice
from omnirun.engine.driver import Driver
from omnirun.engine.step.protocols import FirstAudioSink, Loop
from omnirun.request.request import Request
from omnirun.request.result import Result, Samples
from omnirun.request.validation import validated
from omnirun.system import machine

if TYPE_CHECKING:
    from omnirun.narrator.takes import TakeStore


class _FirstAudio:
    """The sink that requests are submitted with. It forwards to the user's, which may change while they wait."""

    def __init__(self) -> None:
        self.sink: FirstAudioSink | None = None

    def __call__(self, request_id: str, samples: Samples, sample_rate: int) -> bool:
        sink = self.sink
        return sink is not None and sink(request_id, samples, sample_rate)


class Engine:
    """Made by `omnirun.load`. It may be used from any threads and coroutines, whose requests share batches."""

    def __init__(self, driver: Driver, loop: Loop, description: str = "") -> None:
        """Requests go to `loop`, which is the one that the driver steps, or a stage of that."""
        self._driver = driver
        self._weak_loop = weakref.ref(loop)  # The driver lets go of it on `close`, and with it of the model.
        self._description = description
        self._max_batch = loop.max_batch
        self._first_audio = _FirstAudio()

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        """One result for each request, in order. A request that cannot run gets `finish_reason="error"`."""
        return sorted(self._run(requests, sys.maxsize, ordered=False), key=lambda result: result.index)

    def generate_iter(self, requests: Iterable[Request], *, ordered: bool = True) -> Generator[Result, None, None]:
        """Like `generate`, but lazy: it reads any iterable one batch ahead. Unless `ordered`, yields as they finish."""
        return self._run(requests, self._max_batch, ordered=ordered)

    def stream(self, request: Request) -> Generator[Result, None, None]:
        """Yield output as it comes. The last chunk has the `finish_reason`.

        The request starts when you first iterate, and leaving early aborts it.
        """
        call = new_call(self, streams=True)
        try:
            call.add(0, request)
            while not (chunk := call.get(in_background=True)).finish_reason:
                yield chunk
            yield chunk
        finally:
            call.abandon()

    async def agenerate(self, requests: Iterable[Request]) -> list[Result]:
        """Like `generate`, for asyncio. Cancelling it aborts its requests."""
        call = new_call(self, streams=False)
        requests = list(_iterable(requests))
        await asyncio.to_thread(lambda: [call.add(*numbered) for numbered in enumerate(requests)])
        try:
            return sorted([await call.aget() for _ in requests], key=lambda result: result.index)
        finally:
            call.abandon()

    async def astream(self, request: Request) -> AsyncGenerator[Result, None]:
        """Like `stream`, for asyncio."""
        call = new_call(self, streams=True)
        await asyncio.to_thread(call.add, 0, request)
        try:
            while not (chunk := await call.aget()).finish_reason:
                yield chunk
            yield chunk
        finally:
            call.abandon()

    def open(self, request: Request | None = None) -> LiveRequest:
        """Start a request that takes more input as it runs. It needs no prompt yet."""
        return LiveRequest(new_call(self, streams=True), Request() if request is None else request)

    def abort(self, request_id: str) -> None:
        """End the requests that have this id, queued or running, with `finish_reason="abort"`.

        Each keeps its output so far, except for frames that are not yet decoded and any `last` or `mean` export.
        """
        self._driver.abort(str(request_id))
        self._driver.wake()

    def tokenize(self, prompt: str | Request) -> list[int]:
        """A text's ids, as a raw prompt has them. For a Request, those of its whole prompt. Raises ValueError."""
        with self._driver.preparing():
            return inspection.tokenize(self._loop.input_processor, prompt)

    def detokenize(self, token_ids: Sequence[int] | Tensor, *, skip_special_tokens: bool = False) -> str:
        """The text of a text model's tokens. Raises ValueError."""
        return inspection.detokenize(self._loop.input_processor.model, token_ids, skip_special_tokens)

    def unembed(self, hidden: Any, *, norm: bool = True) -> Any:
        """A logit lens: a result's `tensors` -> the float32 logits of each hidden state, by name. Raises ValueError.

        Each passes through the final norm, unless it is the last state and has had it, and then through the head.
        One tensor [..., width] gives one tensor [..., vocab]. It has no name to tell its layer by, so `norm` decides.
        """
        loop = self._loop
        if isinstance(hidden, Mapping) and "data" not in hidden:  # With that key, it is one tensor in its wire format.
            return inspection.unembed_exports(loop.input_processor.model, loop.device, hidden, norm=norm)
        return inspection.unembed(loop.input_processor.model, loop.device, hidden, norm=norm)

    def update_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """Replace some or all of the model's weights, by their names in its checkpoint, and empty the prefix cache.

        Running requests finish first, and later ones wait. Raises ValueError for a bad tensor, and RuntimeError while
        an open request waits for input. Nothing has changed then.
        """
        places = self._loop.input_processor.model.weight_places
        if places is None:
            raise RuntimeError("weights cannot be updated under model.loader, model.layer or several ranks.")
        update = places.check(tensors)
        self._driver.run_when_idle(lambda: self._loop.update_weights(update))
        machine.release_worker_threads()

    def info(self) -> dict[str, Any]:
        """The model's sizes, and how it is run. Under `+runner=omni`, they are the thinker's.

        The keys are `implementation`, `device`, `dtype`, `num_layers`, `hidden_size`, `vocab_size`, `max_len`,
        `eos_token_ids`, `has_chat_template`, `steering_layers`, `sample_rate` and `parts`.
        """
        loop = self._loop
        return inspection.info(loop.input_processor, loop.device) | {"parts": loop.describe_parts()}

    def voices(self) -> list[str]:
        """What `voice` can be: the checkpoint's own and, if it can clone, the saved ones."""
        processor = self._loop.input_processor.speech_processor
        speech = processor.model.speech
        if speech is None:
            return []
        saved = processor.settings.voices.names() if speech.conditioner else []
        return [*speech.voices, *(name for name in saved if not speech.is_own_voice(name))]

    def save_voice(self, name: str, ref_audio: object, ref_text: str | None = None, *, overwrite: bool = False) -> None:
        """Keep a recording, for any model that clones to speak with as `voice=name`. Raises ValueError."""
        voice = Voice(read_reference(ref_audio), validated(Request(ref_text=ref_text)).ref_text)
        processor = self._loop.input_processor
        inspection.refuse_own_voice(name, processor.speech_processor.model.speech)
        processor.settings.voices.save(name, voice, overwrite=overwrite)

    def delete_voice(self, name: str) -> None:
        """Delete a saved voice. Raises ValueError if none has this name."""
        self._loop.input_processor.settings.voices.delete(name)

    def set_first_audio_sink(self, sink: FirstAudioSink | None) -> None:
        """`sink(id, samples, sample_rate)` is offered each request's first audio, in the thread that runs the steps.

        If it returns True, those samples are left out of the request's own output. If it raises, the request fails. It
        gets the audio after `speed`, `sample_rate` and `trim_silence`, and is not called for a long text.
        """
        self._driver.check_open()
        self._first_audio.sink = sink

    def close(self) -> None:
        """Abort what is running, and let go of the model. Leaving a `with` block does the same."""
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

    @property
    def _loop(self) -> Loop:
        return self._driver.open_loop(self._weak_loop)

    def _run(self, requests: Iterable[Request], window: int, *, ordered: bool) -> Generator[Result, None, None]:
        without_takes = ((request, None) for request in _iterable(requests))
        return new_call(self, streams=False).run(without_takes, window, ordered=ordered)


def new_call(engine: Engine, *, streams: bool) -> Call:
    """This is not a method, since every method of an Engine is public, and a Call is not."""
    return Call(engine._driver, engine._weak_loop, engine._first_audio, streams=streams)


def generate_stored(engine: Engine, requests: "Iterable[tuple[Request, TakeStore]]") -> Generator[Result, None, None]:
    """`generate_iter` in finishing order. A long text comes a segment at a time, and uses the takes in its store."""
    return new_call(engine, streams=False).run(requests, engine._max_batch, ordered=False)


def _iterable(requests: Iterable[Request]) -> Iterable[Request]:
    if isinstance(requests, Request | str):
        raise TypeError("expected an iterable of omnirun.Request, such as [Request(text=...)]")
    return requests
