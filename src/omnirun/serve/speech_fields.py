"""The fields that OpenAI's, vLLM-Omni's and sglang-omni's speech clients send, as a Request."""

import asyncio
import base64
import string
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from omnirun.request.request import Request, given_fields
from omnirun.request.result import Result
from omnirun.serve.encoder import AudioFormat, Encoder
from omnirun.serve.errors import ApiError
from omnirun.serve.service import Service

_STOCK_VOICES = frozenset(
    ["alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer", "verse"]
) | {"default", ""}
_SENT_AS = {"clone": "x_vector_only_mode"}


class _VoiceId(msgspec.Struct, forbid_unknown_fields=True):
    id: str


class _Reference(msgspec.Struct, forbid_unknown_fields=True):
    audio_path: str
    text: str | None = None


class _Sampling(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None


class SpeechFields(_Sampling, kw_only=True):
    model: str | None = None
    voice: str | _VoiceId | None = None
    speaker: str | None = None
    language: str | None = None
    instructions: str | None = None
    task_type: Literal["CustomVoice", "VoiceDesign", "Base"] | None = None

    ref_audio: str | None = None
    ref_text: str | None = None
    references: Annotated[list[_Reference], Meta(max_length=1)] = []
    x_vector_only_mode: bool | None = None
    speaker_embedding: Annotated[list[float], Meta(max_length=8192)] | None = None

    seed: int | None = None
    max_new_tokens: Annotated[int, Meta(ge=1, le=8192)] | None = None
    non_streaming_mode: bool | None = None
    extra_params: _Sampling | None = None

    response_format: AudioFormat | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1.0
    sample_rate: Literal[8000, 16000, 22050, 24000, 44100, 48000] | None = None

    # Each is taken only with the value that says what happens anyway.
    word_timestamps: bool = False
    initial_codec_chunk_frames: Literal[1] = 1
    split_granularity: Literal["none"] = "none"


class Voicing:
    """Encodes one request's chunks."""

    def __init__(self, service: Service, fields: SpeechFields, audio_format: AudioFormat, *, streams: bool) -> None:
        rate = service.speech.codec.sample_rate
        self.format, self.sample_rate = audio_format, fields.sample_rate or rate
        if audio_format == "opus" and 48_000 % self.sample_rate:
            raise ApiError(400, "opus has no such sample rate. Use 8000, 16000, 24000 or 48000.", "sample_rate")
        self._encoder = Encoder(audio_format, rate, self.sample_rate, fields.speed, streams=streams)

    async def __call__(self, chunk: Result) -> bytes:
        if chunk.audio is None:
            return b""
        if self._encoder.is_quick:
            return self._encoder(chunk.audio, last=bool(chunk.finish_reason))
        return await asyncio.to_thread(self._encoder, chunk.audio, last=bool(chunk.finish_reason))


def to_request(fields: SpeechFields, service: Service, text: str | None) -> Request:
    """It reads the voice folder and decodes base64, so it is not for the event loop."""
    for name, value in ("input", text), ("instructions", fields.instructions), ("ref_text", fields.ref_text):
        check_length(name, len(value or ""), service)
    if fields.word_timestamps:
        raise ApiError(400, "word_timestamps is not supported. Remove it.", "word_timestamps")
    if fields.task_type and fields.task_type != (own := service.speech.task_type):
        raise ApiError(400, f"this server's checkpoint is {own}. Remove task_type, or serve another.", "task_type")
    recording, words = fields.ref_audio, fields.ref_text
    for reference in fields.references:
        if recording:
            raise ApiError(400, "references and ref_audio each give a recording. Keep one.", "references")
        check_length("ref_text", len(reference.text or ""), service)
        recording, words = reference.audio_path, reference.text or words

    sampling: dict[str, Any] = {}
    for source in filter(None, (fields.extra_params, fields)):
        sampling |= {name: x for name in _Sampling.__struct_fields__ if (x := getattr(source, name)) is not None}
    layout = fields.non_streaming_mode
    request = Request(
        text=text,
        voice=_voice(fields, service),
        language=fields.language or None,
        instructions=fields.instructions or None,
        ref_audio=inline_audio(recording, "ref_audio") if recording else None,
        ref_text=words or None,
        clone="embedding" if fields.x_vector_only_mode else None,
        speaker_embedding=fields.speaker_embedding,
        seed=fields.seed,
        max_tokens=fields.max_new_tokens,
        text_layout=None if layout is None else "whole" if layout else "incremental",
        **sampling,
    )
    for name in sorted(given_fields(request).keys() & service.speaker.prompter.ignored_fields):
        name = _SENT_AS.get(name, name)
        raise ApiError(400, f"this server's checkpoint cannot honour {name}. Remove it, or serve another.", name)
    return request


def check_length(name: str, characters: int, service: Service) -> None:
    if characters > (limit := service.config.max_text):
        raise ApiError(400, f"{name} has {characters:,} characters, and the limit is {limit:,}. Shorten it.", name)


def _voice(fields: SpeechFields, service: Service) -> str | None:
    """One of OpenAI's names means the default voice, unless there is a voice of that name."""
    asked = fields.speaker or (fields.voice.id if isinstance(fields.voice, _VoiceId) else fields.voice) or ""
    cloning = fields.ref_audio or fields.references or fields.speaker_embedding
    if (name := asked.lower()) in _STOCK_VOICES and (cloning or not name or name not in service.engine.voices()):
        return None
    return asked


def inline_audio(value: str, name: str) -> bytes:
    try:
        encoded = value.partition(";base64,")[2] if value.startswith("data:") else value
        return base64.b64decode(encoded.encode("ascii").translate(None, string.whitespace.encode()), validate=True)
    except ValueError:
        message = f"{name} must be base64 or a data URL. This server fetches no URL and opens no path."
        raise ApiError(400, message, name) from None
