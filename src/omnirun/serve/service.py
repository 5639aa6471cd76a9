"""The engine as the routes see it."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import attrs

from omnirun.api.assemble import Assembly
from omnirun.api.call import Call
from omnirun.api.engine import new_call
from omnirun.api.routing import Prepared
from omnirun.config.schema import ServerConfig
from omnirun.errors import RequestError
from omnirun.models.api import Speech
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import Request
from omnirun.request.result import Result
from omnirun.serve.budget import SMALL_CALL, ResponseBudget
from omnirun.serve.errors import ApiError, refusal
from omnirun.serve.metrics import Metrics
from omnirun.serve.pacing import then_resting
from omnirun.serve.speech.aliases import VoiceAliases

_PROBE_S = 2
# A step takes the GIL back after each of its hundreds of ops, and by default a busy thread keeps it 5 ms each time.
_SWITCH_INTERVAL_S = 5e-5


@attrs.frozen
class Running:
    """The requests of one HTTP call, once their first output has come."""

    processed: list[Prepared]
    first: Result
    chunks: AsyncIterator[Result]  # it begins with `first`, and raises ApiError for a request that fails


class Service:
    """One engine, its limits, and the counts that the gate keeps of its clients."""

    def __init__(self, assembly: Assembly, config: ServerConfig, model_name: str) -> None:
        self.engine = assembly.engine
        self.input_processor = assembly.root.input_processor
        self.config = config
        self.model = self.input_processor.model
        self.model_name = model_name
        # The speech routes use these three. In a pipeline, they are the talker's.
        self.speech_engine = assembly.speech_engine()
        self.speech_processor = self.input_processor.speech_processor
        self.speech_model = self.speech_processor.model
        self.aliases = VoiceAliases(config, self.engine, self.speech_model.speech)
        self.defaults = self.input_processor.settings.defaults  # the server's `request.*`
        self.speech_defaults = self.speech_processor.settings.defaults  # in a pipeline, the talker's share of those
        self.voice_folder = self.input_processor.settings.voices
        self.max_len = self.input_processor.max_len
        self.capacity = assembly.root.max_batch + config.max_queue
        self.priority = self.defaults.priority or 0  # of a request that gives none
        self.admitted = 0  # requests and sockets
        self.busy = 0  # requests and utterances, which a drain waits for
        self.draining = False
        self.metrics = Metrics(assembly, lambda: self.admitted)
        self._loop = assembly.root
        if self.model.vocabulary:
            with contextlib.suppress(Exception):  # a request that needs it will say why it cannot be built
                self.model.vocabulary.token_bytes(0)  # builds the grammars' tokenizer, which takes seconds

    @property
    def speech(self) -> Speech:
        assert self.speech_model.speech, "only a server that speaks has speech routes"
        return self.speech_model.speech

    @property
    def takes_instructions(self) -> bool:
        return self.speech_model.speech is not None and "instructions" not in self.speech_model.prompter.ignored_fields

    def add_threads(self) -> None:
        """Give the event loop a thread for every request, so that a slow recording or grammar holds up no other."""
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * self.capacity))
        sys.setswitchinterval(_SWITCH_INTERVAL_S)

    async def trouble(self) -> str | None:
        """Why it cannot serve, if so. After a failed step, a small request shows whether the engine has recovered."""
        if self._loop.failure:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.engine.agenerate([self.input_processor.probe]), _PROBE_S)
        if self._loop.failure:
            return f"the engine has failed with {self._loop.failure}. See the server's log, and restart it."
        return "the server is shutting down." if self.draining else None

    def check_open(self, request: Request) -> None:
        """Raises ApiError if the speech engine would refuse to open this request. Nothing is run."""
        opened = new_call(self.speech_engine, streams=True).open(request)
        if isinstance(opened, RequestError):
            raise refusal(opened)

    async def start(
        self, requests: Sequence[Request], cleanup: contextlib.ExitStack, *, streams: bool, is_speech: bool = False
    ) -> Running:
        """Returns at the first output, so that an early failure can still decide the response's status."""
        call = new_call(self.speech_engine if is_speech else self.engine, streams=streams)
        processor = self.speech_processor if is_speech else self.input_processor
        budget = ResponseBudget(processor, self.config.max_export_mb, len(requests))
        if len(requests) > SMALL_CALL:
            requests = self._admit_batch(requests, cleanup)

        def add(index: int, request: Request) -> Prepared:
            is_last = index == len(requests) - 1
            with contextlib.nullcontext() if is_last else then_resting():
                added = call.add(index, request)
                if isinstance(added, RequestError):
                    raise refusal(added)
                if isinstance(added, PreparedRequest):
                    budget.add(added)
            return added

        processed = await asyncio.to_thread(lambda: [add(*numbered) for numbered in enumerate(requests)])
        cleanup.callback(call.abandon)
        first = await self._next(call)
        return Running(processed, first, self._chunks(call, first, len(requests)))

    async def early_warnings(self, speech: Running) -> list[str]:
        """The warnings that are known at a stream's first audio. They include all the text that will be skipped."""
        [processed] = speech.processed
        if isinstance(processed, PreparedRequest):
            return speech.first.warnings
        try:
            return await asyncio.to_thread(processed.foreseen_warnings)
        except RequestError as error:
            raise refusal(error) from None

    def _admit_batch(self, requests: Sequence[Request], cleanup: contextlib.ExitStack) -> list[Request]:
        """A batch takes a place in the queue for each small call that it amounts to, and yields to other clients."""
        places = min((len(requests) - 1) // SMALL_CALL, self.capacity - 1)  # besides the one that the gate gave it
        if self.admitted + places > self.capacity:
            raise ApiError(429, "the server has no room for so many prompts now. Try again shortly.")

        def count(change: int) -> None:
            self.admitted += change

        count(places)
        cleanup.callback(count, -places)
        asked = requests[0].priority
        priority = self.priority if asked is None else asked
        return [attrs.evolve(request, priority=priority + 1) for request in requests]

    async def _chunks(self, call: Call, chunk: Result, unfinished: int) -> AsyncIterator[Result]:
        yield chunk
        while True:
            if chunk.finish_reason:
                unfinished -= 1
            if not unfinished:
                return
            await asyncio.sleep(0)  # chunks that have piled up would otherwise go out without a turn for anyone else
            chunk = await self._next(call)
            yield chunk

    async def _next(self, call: Call) -> Result:
        chunk = await call.aget()
        self.metrics.observe(chunk)
        if chunk.finish_reason in ("error", "abort"):
            raise ApiError(400 if chunk.error_kind == "request" else 500, chunk.error or "the request was aborted.")
        return chunk
