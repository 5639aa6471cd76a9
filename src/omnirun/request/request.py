"""A request as the user writes it."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import attrs
import msgspec
from msgspec import Meta

from omnirun.errors import RequestError
from omnirun.system.checking import Count, Fraction, conform, unknown

Temperature = Annotated[float, Meta(ge=0, le=1e6)]
TopK = Annotated[int, Meta(ge=-1)]  # 0 and -1 keep every token
ExportPositions = Literal["all", "prompt", "output", "last", "mean"]
TextLayout = Literal["whole", "incremental"]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=1000)]
SomeTokens = Annotated[list[Count], Meta(min_length=1)]
Name = Annotated[str, Meta(max_length=1000)]
Markup = Literal["plain", "markdown", "tags"]
Lexicon = dict[Annotated[str, Meta(min_length=1, max_length=100)], Annotated[str, Meta(max_length=200)]]
PauseSeconds = Annotated[float, Meta(ge=0, le=10)]
Speed = Annotated[float, Meta(ge=0.25, le=4)]
SampleRate = Literal[8000, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000]

PROMPT_FIELDS = ("text", "text_file", "messages", "token_ids", "prompt_embeds")
CLONING_FIELDS = ("ref_audio", "ref_text", "clone", "speaker_embedding")
VOICE_FIELDS = ("voice", "ref_audio", "speaker_embedding")
TALKER_FIELDS = (
    *("mtp", "voice", "language", "instructions", "text_layout", "split", "audio_format", *CLONING_FIELDS),
    *("markup", "lexicon", "paragraph_pause_s", "speed", "sample_rate", "trim_silence", "subtitles"),
)
CHAT_FIELDS = ("chat_template_kwargs", "continue_final_message", "tools", "tool_choice", "parallel_tool_calls")
_FILE_FIELDS = ("text_file", "ref_audio", "audio")
# These fields are checked by the code that reads them, and not against their annotations.
_PAYLOAD_FIELDS = (
    *("prompt_embeds", "audio", "talker", "additional_information"),
    *("ref_audio", "speaker_embedding", "steer"),
)
# These fields hold a user's content, so `repr` shows only their size.
_PRIVATE_FIELDS = (
    *PROMPT_FIELDS,
    *("instructions", "stop", "stop_token_ids", "logit_bias", "allowed_token_ids", "bad_words"),
    *("json_schema", "regex", "ref_audio", "ref_text", "speaker_embedding", "additional_information"),
    *("audio", "talker", "steer", "tools", "tool_choice", "chat_template_kwargs", "lexicon"),
)
_MAX_ENTRIES = {
    # This limit is larger than the vocabulary of any supported family.
    **dict.fromkeys(("stop_token_ids", "logit_bias", "allowed_token_ids", "bad_words"), 300_000),
    "messages": 50_000,
    "lexicon": 10_000,
    "audio": 1000,
    "export": 1000,
    "steer": 1000,
    "tools": 1000,
}
MTP_FIELDS = {"temperature": Temperature, "top_k": TopK, "top_p": Fraction}


@attrs.frozen(kw_only=True, repr=False)
class Request:
    """A prompt and its settings. docs/requests.md has the details of each field.

    A field left at None takes the engine's `request.*` default, then the checkpoint's. Values are checked when the
    request is submitted, so that a bad one becomes an `error` result and its neighbours still run.

    id: The request's name in its result. By default it is its position, from 0.
    priority: A lower one runs first, and may preempt a higher one.

    The prompt is one of these five:

    text: What to speak; or for a text model, a user's turn.
    text_file: The path of a file that holds the text.
    messages: A chat, as [{"role": ..., "content": ...}].
    token_ids: The prompt, tokenized already.
    prompt_embeds: The backbone's whole input, [length, width].

    text_file_encoding: That of a `text_file` that is not UTF-8 and has no byte order mark, such as "windows-1252".
    audio: Recordings, for a model that listens.
    raw: True takes `text` as it stands, without the chat template.
    chat_template_kwargs: Variables for the chat template, such as {"enable_thinking": False}.
    continue_final_message: True goes on from the last message, instead of answering it.
    tools: The functions that the model may call, in OpenAI's shape.
    tool_choice: "auto", "none", "required", or the one function to call.
    parallel_tool_calls: False ends the answer at its first call.

    max_tokens: The most tokens to make, or a talker's steps. 0 only reads the prompt.
    min_tokens: No stop counts before there are this many.
    stop: One or more strings. The text ends before the first that comes.
    stop_token_ids: Tokens that end the output, beside the model's EOS.
    ignore_eos: True goes on past the model's EOS.

    temperature: 0 is greedy, and higher is more varied.
    top_k: Only so many of the most likely tokens can be drawn. 0 or -1 keeps all.
    top_p: Only the most likely tokens can be drawn, as many as it takes to reach this probability.
    min_p: A token must be at least this share as likely as the best.
    seed: Fixes the sampling noise, whatever else is in the batch.
    repetition_penalty: Above 1, it weakens tokens that have occurred.
    frequency_penalty: Subtracted from a token's logit for each time that it is in the output.
    presence_penalty: Subtracted once from the logit of a token that is in the output.
    logit_bias: {token id: amount to add to its logit}.
    allowed_token_ids: Every other token is banned.
    bad_words: Strings, or lists of ids, that the output must not hold.
    logprobs: Reports each output token's logprob, and those of so many of the best. -1 is all.
    logprobs_mode: "raw" takes those from the model's distribution, and "processed" from the one that is drawn from.
    prompt_logprobs: The same for each token of the prompt.
    json_schema: The output must be JSON that matches it.
    regex: The output must match it.
    mtp: {temperature, top_k, top_p} for a talker's codebooks after the first.
    talker: Under +runner=omni, the talker's own fields.

    voice: One of `engine.voices()`.
    language: The language to speak, as a name or a tag such as "en-US", or "auto".
    instructions: A style, or the description of a voice, for a talker that takes one.
    text_layout: Whether Qwen3-TTS reads its text "whole" before it speaks, or "incremental" as it speaks.
    split: How a long text is cut into segments: "auto", "sentence" or "none".
    markup: How the text is written: "plain", "markdown", or with "tags" such as [pause:1.5s] and [voice:NAME].
    lexicon: {word: how to spell it for the talker}.
    paragraph_pause_s: The silence before each paragraph of a long text.
    speed: Above 1 is faster, at the same pitch.
    sample_rate: That of the audio, if it is not to be the codec's.
    trim_silence: True cuts the silence at the start and the end of each segment.
    audio_format: That of the file in a result folder: "wav", "flac", "mp3" or "opus".
    subtitles: "srt" or "vtt" makes each sentence a segment, and writes their times to a result folder.
    ref_audio: A recording of the voice to clone: a path, a file's bytes, or (samples, sample rate).
    ref_text: What that recording says.
    clone: "embedding" takes only the recording's voice, and "in_context" continues the recording.
    speaker_embedding: A voice to clone, as a vector.

    steer: [{layer, site, op, vector, scale, positions}]. By default each adds scale * vector to that layer's input.
    export: The tensors to return: "hidden", "hidden.N", "hidden.*", "logits", "token_ids", "codes", "latents",
        "waveform", and of a layer in `runner.steering.layers` "attention_out.N", "mlp_out.N" and "attention.N".
    export_positions: Their rows: "all", "prompt", "output", "last" or "mean".
    additional_information: Tensors, lists and scalars for your own parts.
    """

    id: str | None = None
    priority: Annotated[int, Meta(gt=-(2**31), lt=2**31)] | None = None

    text: str | None = None
    text_file: str | os.PathLike[str] | None = None
    text_file_encoding: Name | None = None
    messages: list[dict[str, Any]] | None = None
    token_ids: list[Count] | None = None
    prompt_embeds: Any = None
    audio: Any = None
    raw: bool | None = None

    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=256)] | None = None
    stop_token_ids: list[Count] | None = None
    ignore_eos: bool | None = None

    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Fraction | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[Count, Annotated[float, Meta(ge=-1e30, le=1e30)]] | None = None
    allowed_token_ids: SomeTokens | None = None
    bad_words: list[Annotated[str, Meta(min_length=1, max_length=1000)] | SomeTokens] | None = None
    logprobs: Annotated[int, Meta(ge=-1)] | None = None
    logprobs_mode: Literal["raw", "processed"] | None = None
    prompt_logprobs: Annotated[int, Meta(ge=-1)] | None = None
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None
    mtp: dict[str, Any] | None = None
    talker: dict[str, Any] | None = None

    voice: Name | None = None
    language: Name | None = None
    instructions: str | None = None
    text_layout: TextLayout | None = None
    split: Literal["auto", "sentence", "none"] | None = None
    markup: Markup | None = None
    lexicon: Lexicon | None = None
    paragraph_pause_s: PauseSeconds | None = None
    speed: Speed | None = None
    sample_rate: SampleRate | None = None
    trim_silence: bool | None = None
    audio_format: Literal["wav", "flac", "mp3", "opus"] | None = None
    subtitles: Literal["srt", "vtt"] | None = None

    ref_audio: Any = None
    ref_text: str | None = None
    clone: Literal["embedding", "in_context"] | None = None
    speaker_embedding: Any = None

    steer: Any = None
    export: list[Name] | None = None
    export_positions: ExportPositions | None = None
    additional_information: Any = None

    def __new__(cls, /, **fields: Any) -> Self:
        for name in fields:
            if name not in _FIELDS:
                raise RequestError(unknown("request field", name, _FIELDS))
        return object.__new__(cls)

    def __repr__(self) -> str:
        """Shows the length of a user's text and tokens, never their content."""
        shown = []
        for name, value in given_fields(self).items():
            summary = _size(value) if name in _PRIVATE_FIELDS else repr(value)
            shown.append(f"{name}={summary}")
        return f"Request({', '.join(shown)})"


_FIELDS = attrs.fields_dict(Request)
_PLAIN_TYPES = {name: field.type for name, field in _FIELDS.items()} | {"text_file": str}


def given_fields(request: Request) -> dict[str, Any]:
    """Returns the request's fields that are not None."""
    fields = {}
    for name in _FIELDS:
        value = getattr(request, name)
        if value is not None:
            fields[name] = value
    return fields


def validated(request: Request) -> Request:
    """Checks every field, and returns the request in plain Python values of the declared types. Raises RequestError."""
    try:
        fields = lifted(given_fields(request))
        values = {name: _validated_field(name, value) for name, value in fields.items()}
        mtp = _without_none(values.pop("mtp", {}))
        for name in mtp:
            if name not in MTP_FIELDS:
                raise ValueError(unknown("request field", name, MTP_FIELDS, "mtp."))
            mtp[name] = conform(f"mtp.{name}", mtp[name], MTP_FIELDS[name])
    except ValueError as error:
        raise RequestError(str(error)) from None
    audio = values.get("audio")
    if isinstance(audio, list | tuple) and not audio:
        del values["audio"]
    if "talker" in values:
        values["talker"] = _talker_fields(values["talker"])
    return Request(**values, mtp=mtp or None)


def _validated_field(name: str, value: Any) -> Any:
    _check_entries(name, value)  # this comes first, because the work below grows with the number of entries
    if name in _PAYLOAD_FIELDS:
        return value
    if name == "logit_bias":
        # Try without `_plain`, which turns every key into a string. That takes most of the time for a large mapping.
        with contextlib.suppress(ValueError):
            return conform(name, value, _PLAIN_TYPES[name])
    if name == "voice" and type(value) is int:  # a speaker's number
        value = str(value)
    plain = _plain(name, value)
    _check_entries(name, plain)  # check again, because `_plain` may have turned an array into a list
    return conform(name, plain, _PLAIN_TYPES[name])


def _check_entries(name: str, value: object) -> None:
    limit = _MAX_ENTRIES.get(name)
    if limit is not None and isinstance(value, list | tuple | set | dict) and len(value) > limit:
        raise ValueError(f"{name} has {len(value):,} entries, and the limit is {limit:,}. Give fewer.")


def lifted(fields: dict[str, Any]) -> dict[str, Any]:
    """Moves the fields that only a talker has from `talker` to the top level, where they mean the same."""
    talker = fields.get("talker")
    if not isinstance(talker, Mapping):
        return fields
    moved = {name: value for name, value in _without_none(talker).items() if name in TALKER_FIELDS}
    remaining = {name: value for name, value in talker.items() if name not in moved}
    return {**fields, **moved, "talker": remaining}


def _talker_fields(values: object) -> dict[str, Any] | None:
    """Validates the `talker` field. Returns the settings in it, or None if it has none."""
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise RequestError("talker must be a mapping of request fields, such as {'temperature': 0.7}.")
    try:
        fields = given_fields(validated(Request(**values)))
    except RequestError as error:
        raise RequestError(f"talker: {error}") from None
    if forbidden := fields.keys() & {*PROMPT_FIELDS, "id", "audio", "talker"}:
        raise RequestError(f"talker cannot have {min(forbidden)}. It speaks the answer to the request.")
    return fields or None


def with_files(fields: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Returns a copy of the fields in which `change` has been applied to every file path that is a string."""

    def changed(value: object) -> object:
        return change(value) if isinstance(value, str) else value

    result = dict(fields)
    for name, value in fields.items():
        if name in _FILE_FIELDS:
            result[name] = [changed(item) for item in value] if isinstance(value, list) else changed(value)
    return result


def with_defaults(request: Request, defaults: Request) -> Request:
    """Fills the request's unset fields from `defaults`. Those that hold settings are merged key by key."""
    mtp = {**(defaults.mtp or {}), **(request.mtp or {})}
    inherited = given_fields(defaults)
    given = given_fields(request)
    # A grammar of either kind replaces the default grammar of both kinds.
    if request.json_schema is not None or request.regex is not None:
        inherited |= {"json_schema": None, "regex": None}
    # A voice of any kind replaces the default voice, together with the transcript of that voice's recording.
    if given.keys() & VOICE_FIELDS:
        inherited |= dict.fromkeys(VOICE_FIELDS)
        if defaults.ref_audio is not None:
            inherited["ref_text"] = None
    if request.chat_template_kwargs and defaults.chat_template_kwargs:
        given["chat_template_kwargs"] = defaults.chat_template_kwargs | request.chat_template_kwargs
    if request.lexicon and defaults.lexicon:
        given["lexicon"] = defaults.lexicon | request.lexicon
    if request.talker and defaults.talker:
        talker = with_defaults(Request(**request.talker), Request(**defaults.talker))
        given["talker"] = given_fields(talker)
    return Request(**{**inherited, **given, "mtp": mtp or None})


def _size(value: Any) -> str:
    try:
        return f"<length {len(value)}>"
    except TypeError:
        return f"<{type(value).__name__}>"


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _plain(name: str, value: Any) -> Any:
    """Converts paths and NumPy and torch values to Python's built-in types. Raises ValueError."""
    if isinstance(value, bytes):
        raise ValueError(f"{name}: decode the bytes first")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    try:
        plain = msgspec.to_builtins(value, str_keys=True, enc_hook=lambda array: array.tolist())
        msgspec.json.encode(plain)  # raises for a string that is not valid Unicode
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid Unicode. Pass it as UTF-8.") from None
    except (AttributeError, TypeError):
        raise ValueError(f"{name} cannot be a {type(value).__name__}") from None
    return plain
