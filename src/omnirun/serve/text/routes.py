"""POST /v1/chat/completions and /v1/completions."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import fastapi
import msgspec
from torch import Tensor

from omnirun.request.payload import raw_bytes
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import Request
from omnirun.request.result import Result
from omnirun.serve.errors import ApiError, parse_body
from omnirun.serve.events import event_stream
from omnirun.serve.pacing import then_resting
from omnirun.serve.service import Running, Service
from omnirun.serve.speech.encoding import ChunkEncoder
from omnirun.serve.text.choices import ChatChoice, CompletionChoice
from omnirun.serve.text.fields import ChatFields, CompletionFields

router = fastapi.APIRouter()

Json = dict[str, Any]


@router.post("/v1/chat/completions")
async def create_chat_completion(http: fastapi.Request) -> fastapi.Response:
    return await _complete(http, ChatFields)


@router.post("/v1/completions")
async def create_completion(http: fastapi.Request) -> fastapi.Response:
    return await _complete(http, CompletionFields)


async def _complete(http: fastapi.Request, schema: type[ChatFields] | type[CompletionFields]) -> fastapi.Response:
    service: Service = http.app.state.service
    content = await http.body()
    fields: Any = await asyncio.to_thread(lambda: parse_body(content, schema))
    requests = await asyncio.to_thread(fields.requests, service)
    encoders = [fields.audio_encoder(service) if isinstance(fields, ChatFields) else None for _ in requests]
    running = await service.start(requests, http.state.cleanup, streams=fields.stream)
    reply = _Reply(service, fields, requests, running, encoders)
    if fields.stream:
        return event_stream(http, reply.events(), ApiError.body)
    results = [result async for result in running.chunks]
    results.sort(key=lambda result: result.index)
    return fastapi.Response(await reply.whole(results), media_type="application/json")


class _Reply:
    """Formats the output of one HTTP request as OpenAI's response, whole or as events. Each Request is one choice."""

    def __init__(
        self,
        service: Service,
        fields: ChatFields | CompletionFields,
        given: list[Request],
        running: Running,
        encoders: list[ChunkEncoder | None],
    ) -> None:
        self._encoders = encoders
        self._fields = fields
        self._chunks = running.chunks
        self._is_chat = isinstance(fields, ChatFields)
        self._requests = [request for request in running.processed if isinstance(request, PreparedRequest)]
        self._choices: list[ChatChoice | CompletionChoice]
        if isinstance(fields, ChatFields):
            self._choices = [ChatChoice(request, service, streams=fields.stream) for request in self._requests]
            id_prefix = "chatcmpl"
            object_type = "chat.completion.chunk" if fields.stream else "chat.completion"
        else:
            self._choices = [
                CompletionChoice(request, original.text, service, echoes=fields.echo)
                for request, original in zip(self._requests, given, strict=True)
            ]
            id_prefix = "cmpl"
            object_type = "text_completion"
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": object_type,
            "created": int(time.time()),
            "model": service.model_name,
        }
        warnings = fields.warnings(service) if isinstance(fields, ChatFields) else []
        self._unsent_warnings = dict.fromkeys(range(len(given)), warnings)  # by the choice's index
        self._completion_tokens = 0
        self._begun: set[int] = set()  # the indexes of the choices whose prompts have been sent

    async def whole(self, results: list[Result]) -> bytes:
        audio_fields = [await self._audio_fields(result) for result in results]
        choices = await asyncio.to_thread(lambda: list(map(self._encoded_choice, results, audio_fields)))
        return await asyncio.to_thread(msgspec.json.encode, {**self._head, "choices": choices, "usage": self._usage()})

    async def events(self) -> AsyncIterator[Json | str]:
        if self._is_chat:
            for index in range(len(self._requests)):
                delta = {"role": "assistant", "content": ""}
                opening = {"index": index, "finish_reason": None, "delta": delta, "logprobs": None}
                yield self._event(opening)
        async for chunk in self._chunks:
            yield self._event(await self._streamed_choice(chunk))
        if self._fields.stream_options.include_usage:
            yield {**self._head, "choices": [], "usage": self._usage()}
        yield "[DONE]"

    def _event(self, choice: Json | msgspec.Raw) -> Json:
        event = {**self._head, "choices": [choice]}
        if self._fields.stream_options.continuous_usage_stats:
            event["usage"] = self._usage()
        return event

    async def _streamed_choice(self, chunk: Result) -> Json | msgspec.Raw:
        """A first chunk may cover the whole prompt, which is too much work for the event loop."""
        audio = await self._audio_fields(chunk)
        echoes = isinstance(self._fields, CompletionFields) and self._fields.echo
        if chunk.prompt_logprobs or (echoes and chunk.index not in self._begun):
            self._begun.add(chunk.index)
            return await asyncio.to_thread(self._encoded_choice, chunk, audio)
        return self._choice(chunk, audio)

    def _usage(self) -> Json:
        one_per_prompt = self._requests[:: self._fields.n]  # a prompt counts once, however many choices it has
        prompt_tokens = sum(request.prompt.length for request in one_per_prompt)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
        }

    async def _audio_fields(self, chunk: Result) -> Json:
        """Returns the fields of a chat message's `audio`, or none if the answer is not spoken."""
        encoder = self._encoders[chunk.index]
        if encoder is None:
            return {}
        audio: Json = {"id": f"audio-{self._head['id']}-{chunk.index}", "data": await encoder(chunk)}
        if chunk.segments:
            audio["segments"] = chunk.segments
        if chunk.finish_reason:
            audio["expires_at"] = self._head["created"]
        return audio

    def _encoded_choice(self, chunk: Result, audio: Json) -> msgspec.Raw:
        """Encodes one choice as JSON. Choices are encoded one at a time, because msgspec holds the GIL throughout."""
        with then_resting():
            return msgspec.Raw(msgspec.json.encode(self._choice(chunk, audio)))

    def _choice(self, chunk: Result, audio: Json) -> Json:
        """Formats a chunk as a choice, and adds its tokens to the usage."""
        self._completion_tokens += len(chunk.token_ids)
        choice: Json = {"index": chunk.index, "finish_reason": chunk.finish_reason}
        choice |= self._choices[chunk.index].fields(chunk, audio)
        if warnings := [*self._unsent_warnings.pop(chunk.index, ()), *chunk.warnings]:
            choice["warnings"] = warnings
        if chunk.text is None:
            choice["token_ids"] = chunk.token_ids
        if chunk.prompt_logprobs and self._fields.prompt_logprobs is not None:
            choice["prompt_logprobs"] = chunk.prompt_logprobs
        if chunk.tensors:
            choice["tensors"] = {name: _serialize(tensor) for name, tensor in chunk.tensors.items()}
        return choice


def _serialize(tensor: Tensor) -> Json:
    return {"data": raw_bytes(tensor), "shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
