"""The fields that OpenAI's, vLLM-Omni's and sglang-omni's speech clients send, and their conversion to a Request."""

import asyncio
import base64
import string
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from omnirun.request.request import Request, TextLayout, given_fields
from omnirun.request.result import Result
from omnirun.serve.encoder import AudioFormat, Encoder
from omnirun.serve.errors import ApiError
from omnirun.serve.service import Service

_STOCK_VOICES = frozenset(
    ["alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer", "verse"]
) | {"default", ""}
_API_NAMES = {"clone": "x_vector_only_mode"}  # Request fields that clients send under another name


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
    """The speech settings that the speech route, the speech socket and a chat's `audio` field share."""

    model: str | None = None
    voice: str | int | _VoiceId | None = None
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

    # Accepted for compatibility, but only with their default values, which describe what the server does anyway.
    word_timestamps: bool = False
    initial_codec_chunk_frames: Literal[1] = 1
    split_granularity: Literal["none"] = "none"


class ChunkEncoder:
    """Encodes the audio of one request's chunks in the client's format. Slow encoding runs in a worker thread."""

    def __init__(self, service: Service, fields: SpeechFields, audio_format: AudioFormat, *, streams: bool) -> None:
        rate = service.speech.codec.sample_rate
        self.format = audio_format
        self.sample_rate = fields.sample_rate or rate
        if audio_format == "opus" and 48_000 % self.sample_rate:
            raise ApiError(400, "opus has no such sample rate. Use 8000, 16000, 24000 or 48000.", "sample_rate")
        self._encoder = Encoder(audio_format, rate, self.sample_rate, fields.speed, streams=streams)

    async def __call__(self, chunk: Result) -> bytes:
        if chunk.audio is None:
            return b""
        last = bool(chunk.finish_reason)
        if self._encoder.is_quick:
            return self._encoder(chunk.audio, last=last)
        return await asyncio.to_thread(self._encoder, chunk.audio, last=last)


def to_request(fields: SpeechFields, service: Service, text: str | None) -> Request:
    """Checks the fields and converts them to a Request. Raises ApiError.

    Do not call this on the event loop: it reads the voice folder and decodes base64.
    """
    for name, value in ("input", text), ("instructions", fields.instructions), ("ref_text", fields.ref_text):
        check_length(name, len(value or ""), service)
    if fields.word_timestamps:
        raise ApiError(400, "word_timestamps is not supported. Remove it.", "word_timestamps")
    task_type = service.speech.task_type
    if fields.task_type and fields.task_type != task_type:
        message = f"this server's checkpoint is {task_type}. Remove task_type, or serve another."
        raise ApiError(400, message, "task_type")

    ref_audio = fields.ref_audio
    ref_text = fields.ref_text
    if fields.references:
        [reference] = fields.references  # the schema allows at most one
        if ref_audio:
            raise ApiError(400, "references and ref_audio each give a recording. Keep one.", "references")
        check_length("ref_text", len(reference.text or ""), service)
        ref_audio = reference.audio_path
        ref_text = reference.text or ref_text

    text_layout: TextLayout | None = None
    if fields.non_streaming_mode is not None:
        text_layout = "whole" if fields.non_streaming_mode else "incremental"
    request = Request(
        text=text,
        voice=_voice(fields, service),
        language=fields.language or None,
        instructions=fields.instructions or None,
        ref_audio=inline_audio(ref_audio, "ref_audio") if ref_audio else None,
        ref_text=ref_text or None,
        clone="embedding" if fields.x_vector_only_mode else None,
        speaker_embedding=fields.speaker_embedding,
        seed=fields.seed,
        max_tokens=fields.max_new_tokens,
        text_layout=text_layout,
        **_sampling_fields(fields),
    )
    if unsupported := given_fields(request).keys() & service.speaker.prompter.ignored_fields:
        first = min(unsupported)
        name = _API_NAMES.get(first, first)
        raise ApiError(400, f"this server's checkpoint cannot honour {name}. Remove it, or serve another.", name)
    return request


def check_length(name: str, characters: int, service: Service) -> None:
    """Raises ApiError if the text that `name` refers to is longer than `server.max_text`."""
    limit = service.config.max_text
    if characters > limit:
        raise ApiError(400, f"{name} has {characters:,} characters, and the limit is {limit:,}. Shorten it.", name)


def _sampling_fields(fields: SpeechFields) -> dict[str, Any]:
    """Returns the sampling settings that the client gave. A top-level field overrides the one in `extra_params`."""
    sampling = {}
    for name in _Sampling.__struct_fields__:
        value = getattr(fields, name)
        if value is None and fields.extra_params is not None:
            value = getattr(fields.extra_params, name)
        if value is not None:
            sampling[name] = value
    return sampling


def _voice(fields: SpeechFields, service: Service) -> str | None:
    """Returns the name of the voice to use, or None to leave the field unset.

    One of OpenAI's stock names counts as unset, unless the server has a voice of that name and the request clones none.
    """
    voice = fields.voice.id if isinstance(fields.voice, _VoiceId) else fields.voice
    requested = fields.speaker or ("" if voice is None else str(voice))  # a speaker may be given as a number
    name = requested.lower()
    if name not in _STOCK_VOICES:
        return requested
    cloning = fields.ref_audio or fields.references or fields.speaker_embedding
    if name and not cloning and name in map(str.lower, service.engine.voices()):
        return requested
    return None


def inline_audio(value: str, name: str) -> bytes:
    """Decodes audio that is given as base64 or as a data URL. `name` is the field to blame in an ApiError."""
    try:
        encoded = value.partition(";base64,")[2] if value.startswith("data:") else value
        without_whitespace = encoded.encode("ascii").translate(None, string.whitespace.encode())
        return base64.b64decode(without_whitespace, validate=True)
    except ValueError:
        message = f"{name} must be base64 or a data URL. This server fetches no URL and opens no path."
        raise ApiError(400, message, name) from None
