"""The WebSocket /v1/audio/speech/stream: text goes in piece by piece, and audio comes out meanwhile."""

import asyncio
import contextlib
import time
from typing import Any

import attrs
import fastapi
import msgspec

from omnirun.engine.frontend.live import LiveRequest
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.errors import RequestError
from omnirun.request.request import Request
from omnirun.serve.errors import ApiError, json_object, parse
from omnirun.serve.pacing import MessageRate, then_resting
from omnirun.serve.service import Service
from omnirun.serve.speech_fields import SpeechFields, Voicing, check_length, to_request

router = fastapi.APIRouter()

_MAX_UTTERANCES = 16  # that wait to be spoken
_POLICY = 1008  # a close code


class _Config(SpeechFields, kw_only=True):
    stream_audio: bool | None = None


class _Text(msgspec.Struct):
    text: str


@attrs.define
class _Utterance:
    index: int
    config: _Config
    request: Request
    text: str = ""
    ended: bool = False
    changed: asyncio.Event = attrs.Factory(asyncio.Event)

    async def change(self) -> None:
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
    def __init__(self, socket: fastapi.WebSocket, service: Service) -> None:
        self._socket, self._service = socket, service
        self._config, self._request = _Config(), Request()
        self._utterances: list[_Utterance] = []  # the first is being spoken, and the last may still take text
        self._speaker: asyncio.Task[None] | None = None
        self._count = 0
        self._rate = MessageRate()
        socket.state.active_at = time.monotonic()  # the server's protocol sets it too, at a ping

    async def run(self) -> None:
        while (content := await self._receive()) is not None:
            # A message that is already there is received without a turn for anyone else, so this sleeps even for 0 s.
            self._rate.count(1)
            await asyncio.sleep(self._rate.delay_s())
            try:
                fields = await asyncio.to_thread(json_object, content) if len(content) > 2**16 else json_object(content)
                if not await self._handle(fields.pop("type", None), fields):
                    await self.drop_utterances()
                    return await self._socket.close()
            except ApiError as error:
                await self._send("error", message=error.message, **error.body())

    async def drop_utterances(self) -> None:
        speaker, self._speaker = self._speaker, None
        self._service.busy -= len(self._utterances)
        self._utterances = []
        if speaker:
            speaker.cancel()
            await asyncio.gather(speaker, return_exceptions=True)

    async def _receive(self) -> str | bytes | None:
        """None once the socket is closed."""
        socket, patience = self._socket, self._service.config.idle_timeout_s
        while True:
            if self._speaker and self._speaker.done():
                self._speaker.result()
            try:
                async with asyncio.timeout(min(patience / 4, 1)):
                    message = await socket.receive()
            except TimeoutError:
                if self._utterances and self._utterances[0].ended:  # it is the client that waits
                    socket.state.active_at = time.monotonic()
                if time.monotonic() - socket.state.active_at < patience:
                    continue
                await self.drop_utterances()
                await self._send("error", message=f"nothing came for {patience:g} s. Send pings to keep a socket open.")
                await socket.close(_POLICY)
                return None
            socket.state.active_at = time.monotonic()
            return (
                None if message["type"] == "websocket.disconnect" else message.get("text") or message.get("bytes") or ""
            )

    async def _handle(self, kind: object, fields: dict[str, Any]) -> bool:
        """Whether the session goes on."""
        match kind:
            case "session.config":
                self._config, self._request = await asyncio.to_thread(self._read_config, fields)
            case "input.text":
                text = parse(fields, _Text).text
                taken = self._utterances[-1].text if self._utterances and not self._utterances[-1].ended else ""
                check_length("the utterance", len(taken) + len(text), self._service)
                (utterance := self._open_utterance()).text += text
                utterance.changed.set()
            case "input.done":
                (utterance := self._open_utterance()).ended = True
                utterance.changed.set()
            case "input.cancel":
                index = self._utterances[0].index if self._utterances else None
                await self.drop_utterances()
                await self._send("audio.done", utterance_index=index, sentence_index=0, finish_reason="abort")
            case "ping":
                await self._send("pong")
            case "session.close":
                if self._speaker and self._utterances and self._utterances[-1].ended:
                    await self._speak_unless_left(self._speaker)
                return False
            case _:
                known = "session.config, input.text, input.done, input.cancel, ping or session.close"
                raise ApiError(400, f"a message's type must be {known}.", "type")
        return True

    async def _speak_unless_left(self, speaker: asyncio.Task[None]) -> None:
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
        config = parse(fields, _Config)
        request = to_request(config, self._service, None)
        self._voicing(config)
        try:
            StreamingInput(self._service.input_processor, request, "")
        except RequestError as error:
            raise ApiError(400, str(error)) from None
        return config, request

    def _voicing(self, config: _Config) -> Voicing:
        audio_format = config.response_format or ("pcm" if config.stream_audio else "wav")
        streams = audio_format != "flac" if config.stream_audio is None else config.stream_audio
        return Voicing(self._service, config, audio_format, streams=streams)

    def _open_utterance(self) -> _Utterance:
        if not self._utterances or self._utterances[-1].ended:
            if self._service.draining:
                raise ApiError(503, "the server is shutting down.")
            if len(self._utterances) >= _MAX_UTTERANCES:
                raise ApiError(429, f"{_MAX_UTTERANCES} utterances wait to be spoken. Send more after session.done.")
            self._utterances.append(_Utterance(self._count, self._config, self._request))
            self._count += 1
            self._service.busy += 1
            if len(self._utterances) == 1:
                self._speaker = asyncio.create_task(self._speak_all())
        return self._utterances[-1]

    async def _speak_all(self) -> None:
        while self._utterances:
            utterance = self._utterances[0]
            while not (utterance.text.strip() or utterance.ended):
                await utterance.change()
            if spoken := bool(utterance.text.strip()):
                await self._speak(utterance)
            while not utterance.ended:  # after a failure or the length limit, the rest of its text is passed over
                await utterance.change()
            await self._send("session.done", utterance_index=utterance.index, total_sentences=int(spoken))
            del self._utterances[0]
            self._service.busy -= 1

    async def _speak(self, utterance: _Utterance) -> None:
        voicing, size = self._voicing(utterance.config), 0
        place = {"utterance_index": utterance.index, "sentence_index": 0}
        form = {"format": voicing.format, "sample_rate": voicing.sample_rate}
        await self._send("audio.start", **place, sentence_text=utterance.text, **form)
        with await asyncio.to_thread(self._service.engine.open, utterance.request) as live:
            feeder = asyncio.create_task(_feed(live, utterance))
            try:
                async for chunk in live:
                    self._service.metrics.observe(chunk)
                    if piece := await voicing(chunk):
                        await self._socket.send_bytes(piece)
                        size, self._socket.state.active_at = size + len(piece), time.monotonic()
            finally:
                feeder.cancel()
        if chunk.error:
            await self._send("error", message=chunk.error)
        await self._send("audio.done", **place, total_bytes=size, finish_reason=chunk.finish_reason)

    async def _send(self, kind: str, /, **fields: object) -> None:
        await self._socket.send_text(msgspec.json.encode({"type": kind, **fields}).decode())


def _feed_piece(live: LiveRequest, piece: str) -> None:
    """The text that comes during a rest goes in as one piece."""
    with then_resting():
        live.feed(piece)


async def _feed(live: LiveRequest, utterance: _Utterance) -> None:
    fed = 0
    while fed < len(utterance.text) or not utterance.ended:
        if piece := utterance.text[fed:]:
            fed += len(piece)
            await asyncio.to_thread(_feed_piece, live, piece)
        else:
            await utterance.change()
    await asyncio.to_thread(live.end)
