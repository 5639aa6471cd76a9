"""POST /v1/audio/speech."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any, Literal

import attrs
import fastapi
import msgspec
from fastapi.responses import Response, StreamingResponse

from omnirun.audio.subtitles import subtitles
from omnirun.request.request import Request
from omnirun.request.result import Result, TimedSegment
from omnirun.request.spoken_text import LONGEST_UNSPLIT, spoken_length
from omnirun.serve.errors import ApiError, json_object, parse
from omnirun.serve.events import UNBUFFERED, event_stream
from omnirun.serve.service import Service
from omnirun.serve.speech.encoding import MEDIA_TYPES, ChunkEncoder
from omnirun.serve.speech.fields import (
    SpeechFields,
    default_format,
    field_warnings,
    new_encoder,
    refused_fields,
    to_request,
)

router = fastapi.APIRouter()

SAMPLE_RATE = "X-Sample-Rate"
WARNINGS = "X-Warnings"
# These keep the header under 2 KB. A proxy may allow only 4 KB for all of a response's headers.
_MAX_HEADER_BYTES = 2000
_MAX_WARNING_LENGTH = 160  # a character takes up to 12 bytes

Json = dict[str, Any]


class SpeechBody(SpeechFields, kw_only=True):
    """The body of POST /v1/audio/speech."""

    input: str
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None
    subtitles: Literal["srt", "vtt"] | None = None

    @property
    def sends_events(self) -> bool:
        return self.stream_format == "sse" or bool(self.stream and not self.stream_format)


@router.post("/v1/audio/speech")
async def create_speech(http: fastapi.Request) -> Response:
    service: Service = http.app.state.service
    content = await http.body()
    body, request, encoder, streams = await asyncio.to_thread(_parse_body, content, service)
    running = await service.start([request], http.state.cleanup, streams=streams, is_speech=True)
    warnings = field_warnings(body)
    # After its headers, a stream of bytes has no place to say that a part of the text is not spoken.
    streams_bytes = streams and not body.sends_events
    known = await service.early_warnings(running) if streams_bytes else running.first.warnings
    headers = {SAMPLE_RATE: str(encoder.sample_rate)} | _warnings_header([*warnings, *known])
    summary = _Summary(body, len(service.speech.tokenize(body.input)), warnings)
    if body.sends_events:
        events = _events(running.chunks, encoder, summary)
        response = event_stream(http, events, lambda error: {"type": "speech.audio.error", **error.body()}, named=True)
        response.headers.update(headers)
        return response
    media_type = MEDIA_TYPES[encoder.format]
    if streams:
        pieces = _audio_bytes(running.chunks, encoder)
        return StreamingResponse(pieces, headers=headers | UNBUFFERED, media_type=media_type)
    audio = await encoder(running.first)
    if not body.subtitles:
        return Response(audio, headers=headers, media_type=media_type)
    summary.add(running.first)
    whole = {"audio": audio, "response_format": encoder.format, "sample_rate": encoder.sample_rate, **summary.fields()}
    return Response(msgspec.json.encode(whole), headers=headers, media_type="application/json")


def _parse_body(content: bytes, service: Service) -> tuple[SpeechBody, Request, ChunkEncoder, bool]:
    """Returns the parsed body, its request, the encoder for its audio, and whether the response is streamed."""
    body = parse(json_object(content), SpeechBody, refused_fields(service))
    audio_format = body.response_format or default_format(service, "mp3")
    if body.sends_events and not body.subtitles:  # a client that expects audio bytes must not get JSON unasked
        body.subtitles = service.speech_defaults.subtitles
    request = attrs.evolve(to_request(body, service, body.input, audio_format), subtitles=body.subtitles)
    if body.subtitles and body.stream_format == "audio":
        raise ApiError(
            400, "a stream of bytes has no place for subtitles. Remove stream_format, or use sse.", "subtitles"
        )
    if body.stream_format:
        streams = True
    elif body.stream is not None:
        streams = body.stream
    else:
        # Many readers cannot open a FLAC file that lacks its length.
        streams = audio_format != "flac" and not body.subtitles
    if not streams and spoken_length(body.input) > LONGEST_UNSPLIT:
        request = attrs.evolve(request, priority=service.priority + 1)  # a long text that is not streamed yields
    encoder = new_encoder(body, service, audio_format, streams=streams)
    return body, request, encoder, streams


def _warnings_header(warnings: list[str]) -> dict[str, str]:
    """The warnings that fit, as a JSON list. They may quote the text, so all but printable ASCII is escaped."""
    kept = [x if len(x) <= _MAX_WARNING_LENGTH else x[:_MAX_WARNING_LENGTH] + "..." for x in warnings]
    while len(json.dumps(kept)) > _MAX_HEADER_BYTES:
        kept.pop()
    return {WARNINGS: json.dumps(kept)} if kept else {}


@attrs.define
class _Summary:
    """What a response says of its audio, gathered from the chunks so far."""

    body: SpeechBody
    input_tokens: int
    warnings: list[str]
    segments: list[TimedSegment] = attrs.Factory(list)
    output_tokens: int = 0
    finish_reason: str | None = None

    def add(self, chunk: Result) -> None:
        self.output_tokens += len(chunk.token_ids)
        self.segments += chunk.segments or ()
        self.warnings += chunk.warnings
        self.finish_reason = chunk.finish_reason

    def fields(self) -> Json:
        total = self.input_tokens + self.output_tokens
        fields: Json = {
            "usage": {"input_tokens": self.input_tokens, "output_tokens": self.output_tokens, "total_tokens": total},
            "finish_reason": self.finish_reason,
            "segments": self.segments,
            "warnings": self.warnings,
        }
        if self.body.subtitles:
            fields["subtitles"] = subtitles(self.segments, self.body.subtitles)
        return fields


async def _audio_bytes(chunks: AsyncIterator[Result], encoder: ChunkEncoder) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        if piece := await encoder(chunk):
            yield piece


async def _events(chunks: AsyncIterator[Result], encoder: ChunkEncoder, summary: _Summary) -> AsyncIterator[Json]:
    """A delta has the segments and warnings that are new since the one before, and the last event has all of them."""
    sent_segments = 0
    sent_warnings = 0
    async for chunk in chunks:
        summary.add(chunk)
        if piece := await encoder(chunk):
            delta: Json = {"type": "speech.audio.delta", "audio": piece, "response_format": encoder.format}
            news = {"segments": summary.segments[sent_segments:], "warnings": summary.warnings[sent_warnings:]}
            sent_segments = len(summary.segments)
            sent_warnings = len(summary.warnings)
            yield delta | {name: items for name, items in news.items() if items}
    yield {"type": "speech.audio.done", **summary.fields()}
