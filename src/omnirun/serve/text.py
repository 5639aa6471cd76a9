"""POST /v1/chat/completions and /v1/completions."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import fastapi
import msgspec

from omnirun.request.payload import raw_bytes
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import Result
from omnirun.serve.errors import ApiError, json_object, parse
from omnirun.serve.events import event_stream
from omnirun.serve.logprobs import LogprobsWriter
from omnirun.serve.pacing import then_resting
from omnirun.serve.service import Running, Service
from omnirun.serve.speech_fields import Voicing
from omnirun.serve.text_fields import ChatFields, CompletionFields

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
    fields: Any = await asyncio.to_thread(_read, content, schema)
    requests = await asyncio.to_thread(fields.requests, service)
    voicings = [fields.voicing(service) if isinstance(fields, ChatFields) else None for _ in requests]
    running = await service.start(requests, http.state.cleanup, streams=fields.stream)
    reply = _Reply(service, fields, running, voicings)
    if fields.stream:
        return event_stream(reply.events(), ApiError.body)
    results = sorted([result async for result in running.chunks], key=lambda result: result.index)
    return fastapi.Response(await reply.whole(results), media_type="application/json")


def _read(content: bytes, schema: type[ChatFields] | type[CompletionFields]) -> object:
    with then_resting():
        fields = json_object(content)
    with then_resting():
        return parse(fields, schema)


class _Reply:
    def __init__(
        self, service: Service, fields: ChatFields | CompletionFields, running: Running, voicings: list[Voicing | None]
    ) -> None:
        self._voicings = voicings
        self._fields, self._chunks, self._chat = fields, running.chunks, isinstance(fields, ChatFields)
        self._requests = [plan for plan in running.plans if isinstance(plan, PreparedRequest)]
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": f"chat.completion{'.chunk' * fields.stream}" if self._chat else "text_completion",
            "created": int(time.time()),
            "model": service.model_name,
        }
        self._tokens = 0
        self._logprobs_writers = [LogprobsWriter(request, service.model.vocabulary) for request in self._requests]

    async def whole(self, results: list[Result]) -> bytes:
        sounds = [await self._sound(result) for result in results]
        choices = await asyncio.to_thread(lambda: [*map(self._encoded_choice, results, sounds)])
        return await asyncio.to_thread(msgspec.json.encode, {**self._head, "choices": choices, "usage": self._usage()})

    async def events(self) -> AsyncIterator[Json | str]:
        for index in range(len(self._requests) * self._chat):
            opening = {"index": index, "finish_reason": None, "delta": {"role": "assistant", "content": ""}}
            yield {**self._head, "choices": [opening | {"logprobs": None}]}
        async for chunk in self._chunks:
            yield {**self._head, "choices": [self._choice(chunk, await self._sound(chunk))]}
        if self._fields.stream_options.include_usage:
            yield {**self._head, "choices": [], "usage": self._usage()}
        yield "[DONE]"

    def _usage(self) -> Json:
        read = sum(request.prompt.length for request in self._requests[:: self._fields.n])
        return {"prompt_tokens": read, "completion_tokens": self._tokens, "total_tokens": read + self._tokens}

    async def _sound(self, chunk: Result) -> Json:
        if (voicing := self._voicings[chunk.index]) is None:
            return {}
        audio = {
            "id": f"audio-{self._head['id']}-{chunk.index}",
            "data": await voicing(chunk),
            "transcript": chunk.text or "",
        }
        return {"audio": audio | ({"expires_at": self._head["created"]} if chunk.finish_reason else {})}

    def _encoded_choice(self, result: Result, sound: Json) -> msgspec.Raw:
        """One at a time, since msgspec holds the GIL for all that it is given."""
        with then_resting():
            return msgspec.Raw(msgspec.json.encode(self._choice(result, sound)))

    def _choice(self, chunk: Result, sound: Json) -> Json:
        role = {} if self._fields.stream else {"role": "assistant"}
        self._tokens += len(chunk.token_ids)
        choice: Json = {"index": chunk.index, "finish_reason": chunk.finish_reason, "logprobs": self._logprobs(chunk)}
        if self._chat:
            choice["delta" if self._fields.stream else "message"] = {**role, "content": chunk.text or "", **sound}
        else:
            choice["text"] = chunk.text or ""
        if chunk.text is None:
            choice["token_ids"] = chunk.token_ids
        if chunk.tensors:
            choice["tensors"] = {
                name: {"data": raw_bytes(x), "shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch.")}
                for name, x in chunk.tensors.items()
            }
        return choice

    def _logprobs(self, chunk: Result) -> Json | None:
        if chunk.logprobs is None:
            return None
        writer = self._logprobs_writers[chunk.index]
        return writer.for_chat(chunk) if self._chat else writer.for_completion(chunk)
