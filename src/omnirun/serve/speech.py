"""POST /v1/audio/speech."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Literal

import attrs
import fastapi
from fastapi.responses import Response, StreamingResponse

from omnirun.request.request import Request
from omnirun.request.result import Result
from omnirun.request.segments import LONGEST_UNSPLIT, spoken_length
from omnirun.serve.encoder import MEDIA_TYPES
from omnirun.serve.errors import json_object, parse
from omnirun.serve.events import UNBUFFERED, event_stream
from omnirun.serve.service import Service
from omnirun.serve.speech_fields import SpeechFields, Voicing, to_request

router = fastapi.APIRouter()


class _Body(SpeechFields, kw_only=True):
    input: str
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None


@router.post("/v1/audio/speech")
async def create_speech(http: fastapi.Request) -> Response:
    service: Service = http.app.state.service
    body, request, voicing, streams = await asyncio.to_thread(_read, await http.body(), service)
    chunks = (await service.start([request], http.state.cleanup, streams=streams)).chunks
    pieces = (piece async for chunk in chunks if (piece := await voicing(chunk)))
    headers, media_type = {"X-Sample-Rate": str(voicing.sample_rate)}, MEDIA_TYPES[voicing.format]
    if body.stream_format == "sse" or (body.stream and not body.stream_format):
        events = _events(chunks, voicing, len(service.speech.tokenize(body.input)))
        return event_stream(events, lambda error: {"type": "speech.audio.error", **error.body()})
    if streams:
        return StreamingResponse(pieces, headers=headers | UNBUFFERED, media_type=media_type)
    return Response(b"".join([piece async for piece in pieces]), headers=headers, media_type=media_type)


def _read(content: bytes, service: Service) -> tuple[_Body, Request, Voicing, bool]:
    body = parse(json_object(content), _Body)
    request, audio_format = to_request(body, service, body.input), body.response_format or "mp3"
    # Many readers cannot open a FLAC file that lacks its length.
    streams = bool(body.stream_format) or (audio_format != "flac" if body.stream is None else body.stream)
    if not streams and spoken_length(body.input) > LONGEST_UNSPLIT:
        request = attrs.evolve(request, priority=1)
    return body, request, Voicing(service, body, audio_format, streams=streams), streams


async def _events(chunks: AsyncIterator[Result], voicing: Voicing, input_tokens: int) -> AsyncIterator[dict[str, Any]]:
    frames = 0
    async for chunk in chunks:
        frames += len(chunk.token_ids)
        if piece := await voicing(chunk):
            yield {"type": "speech.audio.delta", "audio": piece}
    usage = {"input_tokens": input_tokens, "output_tokens": frames, "total_tokens": input_tokens + frames}
    yield {"type": "speech.audio.done", "usage": usage, "finish_reason": chunk.finish_reason}
