"""The fields that OpenAI's, vLLM-Omni's and sglang-omni's speech clients send, and their conversion to a Request."""

import base64
import string
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from omnirun.audio.audio_file import AudioFormat, rate_problem
from omnirun.narrator.text.lexicon import Respeller
from omnirun.request.request import Lexicon, Markup, PauseSeconds, Request, SampleRate, Speed, TextLayout
from omnirun.serve.errors import API_NAMES, ApiError
from omnirun.serve.service import Service
from omnirun.serve.speech.encoding import ChunkEncoder

_STOCK_VOICES = frozenset(
    ["alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer", "verse"]
) | {"default", ""}
_TELEPHONE_RATE = 8000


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
    speed: Speed | None = None
    sample_rate: SampleRate | None = None
    trim_silence: bool | None = None
    markup: Markup | None = None
    lexicon: Lexicon | None = None
    paragraph_pause_s: PauseSeconds | None = None

    initial_codec_chunk_frames: Annotated[int, Meta(ge=0)] = 1  # any other value gets a warning
    # Accepted for compatibility, but only with their default values, which describe what the server does anyway.
    word_timestamps: bool = False
    split_granularity: Literal["none"] = "none"


def new_encoder(fields: SpeechFields, service: Service, audio_format: AudioFormat, *, streams: bool) -> ChunkEncoder:
    return ChunkEncoder(audio_format, _sample_rate(fields, service, audio_format), streams=streams)


def to_request(fields: SpeechFields, service: Service, text: str | None, audio_format: AudioFormat) -> Request:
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
    sample_rate = _sample_rate(fields, service, audio_format)
    return Request(
        text=text and _text(text, fields, service),
        voice=_voice(fields, service),
        language=fields.language or None,
        instructions=fields.instructions or None,
        ref_audio=inline_audio(ref_audio, "ref_audio") if ref_audio else None,
        ref_text=ref_text or None,
        clone="embedding" if fields.x_vector_only_mode else None,
        speaker_embedding=fields.speaker_embedding,
        seed=_seed(fields.seed),
        max_tokens=fields.max_new_tokens,
        text_layout=text_layout,
        markup=fields.markup,
        lexicon=fields.lexicon,
        paragraph_pause_s=fields.paragraph_pause_s,
        trim_silence=fields.trim_silence,
        speed=fields.speed,
        sample_rate=None if sample_rate == _default_rate(service) else sample_rate,
        **_sampling_fields(fields),
    )


def field_warnings(fields: SpeechFields) -> list[str]:
    """Says which fields `to_request` leaves out. Ordinary clients send these unasked, so they are not refused."""
    warnings = []
    if fields.initial_codec_chunk_frames != 1:
        warnings.append("initial_codec_chunk_frames was ignored. The first audio is always sent as soon as it is made.")
    return warnings


def refused_fields(service: Service) -> set[str]:
    """The fields that this server's checkpoint cannot honour, as clients name them."""
    names = {API_NAMES.get(name, name) for name in service.speech_model.prompter.ignored_fields}
    return names | {"references"} if "ref_audio" in names else names


def check_length(name: str, characters: int, service: Service) -> None:
    """Raises ApiError if the text that `name` refers to is longer than `server.max_text`."""
    limit = service.config.max_text
    if characters > limit:
        raise ApiError(400, f"{name} has {characters:,} characters, and the limit is {limit:,}. Shorten it.", name)


def _text(text: str, fields: SpeechFields, service: Service) -> str:
    """Returns the text to speak. Raises ApiError if a lexicon would take it far past `server.max_text`."""
    limit = 2 * service.config.max_text
    if fields.lexicon and len(Respeller(fields.lexicon).feed(text, last=True)) > limit:
        raise ApiError(400, f"lexicon makes the input longer than {limit:,} characters. Shorten either.", "lexicon")
    markup = fields.markup or service.speech_defaults.markup
    return service.aliases.resolve_tags(text) if markup == "tags" else text


def default_format(service: Service, otherwise: AudioFormat) -> AudioFormat:
    """The format for a client that names none: the server's `request.audio_format`, or else the route's own."""
    return service.speech_defaults.audio_format or otherwise


def unasked_rate(service: Service, audio_format: AudioFormat) -> Any:
    """The `sample_rate` of a request without settings. It is None unless the format cannot hold the default rate."""
    rate = _sample_rate(SpeechFields(), service, audio_format)
    return None if rate == _default_rate(service) else rate


def _default_rate(service: Service) -> int:
    return service.speech_defaults.sample_rate or service.speech.codec.sample_rate


def _sample_rate(fields: SpeechFields, service: Service, audio_format: AudioFormat) -> Any:
    """The rate of the response's audio. The server's default gives way to a format that cannot hold it."""
    asked = fields.sample_rate
    if audio_format in ("ulaw", "alaw"):
        if asked not in (None, _TELEPHONE_RATE):
            raise ApiError(400, f"{audio_format} is always at {_TELEPHONE_RATE} Hz. Remove sample_rate.", "sample_rate")
        return _TELEPHONE_RATE
    rate = asked or _default_rate(service)
    if problem := rate_problem(audio_format, rate):
        if asked:
            raise ApiError(400, problem, "sample_rate")
        return 48_000
    return rate


def _seed(seed: int | None) -> int | None:
    """A request's seed cannot be negative. Clients send -1 for none, and any other stands for a positive one."""
    if seed is None or seed == -1:
        return None
    return seed % 2**63 if seed < 0 else seed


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

    One of OpenAI's stock names counts as unset if the request clones a voice, or if it is neither an alias nor a voice.
    """
    voice = fields.voice.id if isinstance(fields.voice, _VoiceId) else fields.voice
    requested = "" if voice is None else str(voice)  # a speaker may be given as a number
    if fields.speaker and requested.lower() in _STOCK_VOICES:  # OpenAI's client sends a voice in any case
        requested = fields.speaker
    name = requested.lower()
    is_stock = name in _STOCK_VOICES
    if is_stock and (fields.ref_audio or fields.references or fields.speaker_embedding):
        return None
    if aliased := service.aliases.resolve(name):
        return aliased
    if not is_stock or (name and name in map(str.lower, service.engine.voices())):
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
