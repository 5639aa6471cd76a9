"""The WebSocket /v1/audio/speech/stream: text goes in piece by piece, and audio comes out meanwhile."""

import asyncio
import contextlib
import time
from typing import Any

import attrs
import fastapi
import msgspec

from omnirun.api.live import LiveRequest
from omnirun.audio.audio_file import AudioFormat
from omnirun.request.request import Request
from omnirun.request.result import TimedSegment
from omnirun.serve.errors import ApiError, json_object, parse
from omnirun.serve.pacing import MessageRate, then_resting
from omnirun.serve.service import Service
from omnirun.serve.speech.encoding import ChunkEncoder
from omnirun.serve.speech.fields import (
    SpeechFields,
    check_length,
    default_format,
    field_warnings,
    new_encoder,
    refused_fields,
    to_request,
    unasked_rate,
)

router = fastapi.APIRouter()

_MAX_UTTERANCES = 16  # the most that can wait to be spoken on one socket
_MAX_INLINE_JSON = 2**16  # a longer message is parsed in a worker thread
_COMMAND_COST = 20  # any message but an accepted `input.text` counts as so many against the rate
_POLICY_VIOLATION = 1008  # a WebSocket close code


class _Config(SpeechFields, kw_only=True):
    stream_audio: bool | None = None

    def audio_format(self, service: Service) -> AudioFormat:
        return self.response_format or default_format(service, "pcm" if self.stream_audio else "wav")


class _Text(msgspec.Struct):
    text: str


@attrs.define
class _Sent:
    """How much of an utterance has been sent, as `audio.done` reports it."""

    total_bytes: int = 0
    audio_s: float = 0.0
    characters_read: int = 0
    segments: list[TimedSegment] = attrs.Factory(list)
    warnings: list[str] = attrs.Factory(list)


@attrs.define
class _Utterance:
    """The text that a client sends up to one `input.done`, with the settings that were in force when it began."""

    index: int
    config: _Config
    request: Request
    text: str = ""
    ended: bool = False
    sent: _Sent = attrs.Factory(_Sent)
    changed: asyncio.Event = attrs.Factory(asyncio.Event)

    def end(self) -> None:
        self.ended = True
        self.changed.set()

    async def wait_for_change(self) -> None:
        await self.changed.wait()
        self.changed.clear()


@router.websocket("/v1/audio/speech/stream")
async def stream_speech(socket: fastapi.WebSocket) -> None:
    await socket.accept()
    session = _Session(socket, socket.app.state.service)
    with contextlib.suppress(fastapi.WebSocketDisconnect):
        try:
            await session.run()
        finally:
            await session.drop_utterances()


class _Session:
    """One open socket. `run` reads the client's messages, while a speaker task speaks its utterances in order."""

    def __init__(self, socket: fastapi.WebSocket, service: Service) -> None:
        self._socket = socket
        self._service = service
        self._config = _Config()
        self._request = Request(sample_rate=unasked_rate(service, self._config.audio_format(service)))
        self._utterances: list[_Utterance] = []  # the first is being spoken, and the last may still take text
        self._speaker: asyncio.Task[None] | None = None
        self._next_index = 0
        self._rate = MessageRate()
        socket.state.active_at = time.monotonic()  # SocketProtocol also sets this, when a ping frame arrives

    async def run(self) -> None:
        while (content := await self._receive()) is not None:
            is_text = False
            try:
                if len(content) > _MAX_INLINE_JSON:
                    fields = await asyncio.to_thread(json_object, content)
                else:
                    fields = json_object(content)
                kind = fields.pop("type", None)
                keep_open = await self._handle(kind, fields)
                if not keep_open:
                    await self.drop_utterances()
                    await self._socket.close()
                    return
                is_text = kind == "input.text"
            except ApiError as error:
                await self._send("error", message=error.message, **error.body())
            self._rate.count(1 if is_text else _COMMAND_COST)
            # Receiving a message that has already arrived does not yield to other tasks, so a burst is read at once.
            if delay_s := self._rate.delay_s():
                await asyncio.sleep(delay_s)

    async def drop_utterances(self) -> None:
        """Discards every utterance, and waits for the speaker task to stop."""
        speaker = self._speaker
        self._speaker = None
        self._service.busy -= len(self._utterances)
        self._utterances = []
        if speaker:
            speaker.cancel()
            await asyncio.gather(speaker, return_exceptions=True)

    async def _receive(self) -> str | bytes | None:
        """Returns the next message, or None once the socket is closed. Closes a socket that stays idle too long."""
        socket = self._socket
        timeout = self._service.config.idle_timeout_s
        while True:
            if self._speaker and self._speaker.done():
                self._speaker.result()  # raises the speaker task's exception, if any
            try:
                async with asyncio.timeout(min(timeout / 4, 1)):
                    message = await socket.receive()
            except TimeoutError:
                if self._utterances and self._utterances[0].ended:  # a client that waits for its audio is not idle
                    socket.state.active_at = time.monotonic()
                if time.monotonic() - socket.state.active_at < timeout:
                    continue
                await self.drop_utterances()
                await self._send("error", message=f"nothing came for {timeout:g} s. Send pings to keep a socket open.")
                await socket.close(_POLICY_VIOLATION)
                return None
            socket.state.active_at = time.monotonic()
            if message["type"] == "websocket.disconnect":
                return None
            return message.get("text") or message.get("bytes") or ""

    async def _handle(self, kind: object, fields: dict[str, Any]) -> bool:
        """Acts on one message from the client. Returns whether the session stays open."""
        match kind:
            case "session.config":
                self._config, self._request = await asyncio.to_thread(self._read_config, fields)
            case "input.text":
                text = parse(fields, _Text).text
                earlier_text = self._utterances[-1].text if self._has_open_utterance() else ""
                check_length("the utterance", len(earlier_text) + len(text), self._service)
                utterance = self._open_utterance()
                utterance.text += text
                utterance.changed.set()
            case "input.done":
                self._open_utterance().end()
            case "input.cancel":
                spoken = self._utterances[0] if self._utterances else None
                await self.drop_utterances()
                await self._send_done(spoken, "abort")
            case "ping":
                await self._send("pong")
            case "session.close":
                if self._speaker and self._utterances:
                    self._utterances[-1].end()
                    await self._wait_for_speaker(self._speaker)
                return False
            case _:
                known = "session.config, input.text, input.done, input.cancel, ping or session.close"
                raise ApiError(400, f"a message's type must be {known}.", "type")
        return True

    async def _wait_for_speaker(self, speaker: asyncio.Task[None]) -> None:
        """Waits until every utterance has been spoken. Raises WebSocketDisconnect if the client leaves first."""

        async def listen() -> None:
            while (await self._socket.receive())["type"] != "websocket.disconnect":
                pass

        listener = asyncio.create_task(listen())
        try:
            await asyncio.wait([speaker, listener], return_when=asyncio.FIRST_COMPLETED)
        finally:
            listener.cancel()
        if not speaker.done():
            raise fastapi.WebSocketDisconnect
        speaker.result()

    def _read_config(self, fields: dict[str, Any]) -> tuple[_Config, Request]:
        config = parse(fields, _Config, refused_fields(self._service))
        request = to_request(config, self._service, None, config.audio_format(self._service))
        self._service.check_open(request)
        return config, request

    def _new_encoder(self, config: _Config) -> ChunkEncoder:
        audio_format = config.audio_format(self._service)
        streams = config.stream_audio
        if streams is None:
            streams = audio_format != "flac"  # many readers cannot open a FLAC file that lacks its length
        return new_encoder(config, self._service, audio_format, streams=streams)

    def _has_open_utterance(self) -> bool:
        return bool(self._utterances) and not self._utterances[-1].ended

    def _open_utterance(self) -> _Utterance:
        """Returns the utterance that still takes text, and starts a new one if there is none."""
        if not self._has_open_utterance():
            if self._service.draining:
                raise ApiError(503, "the server is shutting down.")
            if len(self._utterances) >= _MAX_UTTERANCES:
                raise ApiError(429, f"{_MAX_UTTERANCES} utterances wait to be spoken. Send more after session.done.")
            self._utterances.append(_Utterance(self._next_index, self._config, self._request))
            self._next_index += 1
            self._service.busy += 1
            if len(self._utterances) == 1:
                self._speaker = asyncio.create_task(self._speak_all())
        return self._utterances[-1]

    async def _speak_all(self) -> None:
        while self._utterances:
            utterance = self._utterances[0]
            while not (utterance.text.strip() or utterance.ended):
                await utterance.wait_for_change()
            has_text = bool(utterance.text.strip())
            if has_text:
                await self._speak(utterance)
            while not utterance.ended:  # after a failure or the length limit, the rest of the text is ignored
                await utterance.wait_for_change()
            await self._send("session.done", utterance_index=utterance.index, total_sentences=1 if has_text else 0)
            del self._utterances[0]
            self._service.busy -= 1

    async def _speak(self, utterance: _Utterance) -> None:
        encoder = self._new_encoder(utterance.config)
        indices = {"utterance_index": utterance.index, "sentence_index": 0}
        encoding = {"format": encoder.format, "sample_rate": encoder.sample_rate}
        sent = utterance.sent
        sent.warnings += field_warnings(utterance.config)
        await self._send("audio.start", **indices, sentence_text=utterance.text, **encoding, warnings=sent.warnings)
        with await asyncio.to_thread(self._service.speech_engine.open, utterance.request) as live:
            feeder = asyncio.create_task(_feed(live, utterance))
            try:
                async for chunk in live:
                    self._service.metrics.observe(chunk)
                    sent.warnings += chunk.warnings
                    sent.segments += chunk.segments or ()
                    if piece := await encoder(chunk):
                        await self._socket.send_bytes(piece)
                        sent.total_bytes += len(piece)
                        sent.audio_s = encoder.seconds
                        sent.characters_read = live.characters_read
                        self._socket.state.active_at = time.monotonic()
            finally:
                feeder.cancel()
        if chunk.error:
            await self._send("error", message=chunk.error)
        elif sent.total_bytes:
            sent.characters_read = live.characters_read  # the last chunk may have held no audio
        await self._send_done(utterance, chunk.finish_reason)

    async def _send_done(self, utterance: _Utterance | None, reason: str | None) -> None:
        indices = {"utterance_index": utterance.index if utterance else None, "sentence_index": 0}
        sent = attrs.asdict(utterance.sent if utterance else _Sent())
        await self._send("audio.done", **indices, **sent, finish_reason=reason, error=reason == "error")

    async def _send(self, kind: str, /, **fields: object) -> None:
        await self._socket.send_text(msgspec.json.encode({"type": kind, **fields}).decode())


def _feed_piece(live: LiveRequest, piece: str) -> None:
    """Feeds text from a worker thread. Text that arrives while the thread rests is then fed as one piece."""
    with then_resting():
        live.feed(piece)


async def _feed(live: LiveRequest, utterance: _Utterance) -> None:
    """Passes the utterance's text to the open request as it arrives, and then ends the request's input."""
    fed = 0
    while fed < len(utterance.text) or not utterance.ended:
        if piece := utterance.text[fed:]:
            fed += len(piece)
            await asyncio.to_thread(_feed_piece, live, piece)
        else:
            await utterance.wait_for_change()
    await asyncio.to_thread(live.end)
