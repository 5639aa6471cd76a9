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
from omnirun.serve.speech_fields import ChunkEncoder, SpeechFields, to_request

router = fastapi.APIRouter()


class _Body(SpeechFields, kw_only=True):
    input: str
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None


@router.post("/v1/audio/speech")
async def create_speech(http: fastapi.Request) -> Response:
    service: Service = http.app.state.service
    content = await http.body()
    body, request, encoder, streams = await asyncio.to_thread(_parse_body, content, service)
    running = await service.start([request], http.state.cleanup, streams=streams, is_speech=True)
    if body.stream_format == "sse" or (body.stream and not body.stream_format):
        input_tokens = len(service.speech.tokenize(body.input))
        events = _events(running.chunks, encoder, input_tokens)
        return event_stream(events, lambda error: {"type": "speech.audio.error", **error.body()})
    pieces = _audio_bytes(running.chunks, encoder)
    headers = {"X-Sample-Rate": str(encoder.sample_rate)}
    media_type = MEDIA_TYPES[encoder.format]
    if streams:
        return StreamingResponse(pieces, headers=headers | UNBUFFERED, media_type=media_type)
    return Response(b"".join([piece async for piece in pieces]), headers=headers, media_type=media_type)


def _parse_body(content: bytes, service: Service) -> tuple[_Body, Request, ChunkEncoder, bool]:
    """Returns the parsed body, its request, the encoder for its audio, and whether the response is streamed."""
    body = parse(json_object(content), _Body)
    request = to_request(body, service, body.input)
    audio_format = body.response_format or "mp3"
    if body.stream_format:
        streams = True
    elif body.stream is not None:
        streams = body.stream
    else:
        streams = audio_format != "flac"  # many readers cannot open a FLAC file that lacks its length
    if not streams and spoken_length(body.input) > LONGEST_UNSPLIT:
        request = attrs.evolve(request, priority=1)  # a long text that is not streamed runs after other requests
    encoder = ChunkEncoder(service, body, audio_format, streams=streams)
    return body, request, encoder, streams


async def _audio_bytes(chunks: AsyncIterator[Result], encoder: ChunkEncoder) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        if piece := await encoder(chunk):
            yield piece


async def _events(
    chunks: AsyncIterator[Result], encoder: ChunkEncoder, input_tokens: int
) -> AsyncIterator[dict[str, Any]]:
    frames = 0
    async for chunk in chunks:
        frames += len(chunk.token_ids)
        if piece := await encoder(chunk):
            yield {"type": "speech.audio.delta", "audio": piece}
    usage = {"input_tokens": input_tokens, "output_tokens": frames, "total_tokens": input_tokens + frames}
    yield {"type": "speech.audio.done", "usage": usage, "finish_reason": chunk.finish_reason}
