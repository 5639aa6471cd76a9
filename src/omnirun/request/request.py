"""A request as the user writes it."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import attrs
import msgspec
from msgspec import Meta

from omnirun.checking import Count, Fraction, conform, unknown
from omnirun.errors import RequestError

Temperature = Annotated[float, Meta(ge=0, le=1e6)]
TopK = Annotated[int, Meta(ge=-1)]  # 0 and -1 keep every token
ExportPositions = Literal["all", "prompt", "output", "last", "mean"]
TextLayout = Literal["whole", "incremental"]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=1000)]
SomeTokens = Annotated[list[Count], Meta(min_length=1)]
Name = Annotated[str, Meta(max_length=1000)]

PROMPT_FIELDS = ("text", "text_file", "messages", "token_ids", "prompt_embeds")
CLONING_FIELDS = ("ref_audio", "ref_text", "clone", "speaker_embedding")
VOICE_FIELDS = ("voice", "ref_audio", "speaker_embedding")
TALKER_FIELDS = ("mtp", "voice", "language", "instructions", "text_layout", "split", "audio_format", *CLONING_FIELDS)
_FILE_FIELDS = ("text_file", "ref_audio", "audio")
_PAYLOAD_FIELDS = (
    "prompt_embeds",
    "audio",
    "talker",
    "additional_information",
    "ref_audio",
    "speaker_embedding",
)  # checked where they are read
_PRIVATE_FIELDS = (
    *PROMPT_FIELDS,
    *("instructions", "stop", "stop_token_ids", "logit_bias", "allowed_token_ids", "bad_words"),
    *("json_schema", "regex", "ref_audio", "ref_text", "speaker_embedding", "additional_information"),
    *("audio", "talker"),
)
_MOST_ENTRIES = {
    # More than any vocabulary of the supported families holds.
    **dict.fromkeys(("stop_token_ids", "logit_bias", "allowed_token_ids", "bad_words"), 300_000),
    "messages": 50_000,
    "audio": 1000,
    "export": 1000,
}
_MTP_FIELDS = {"temperature": Temperature, "top_k": TopK, "top_p": Fraction}


@attrs.frozen(kw_only=True, repr=False)
class Request:
    """A prompt and its settings; docs/requests.md describes each field.

    A field left at None takes the engine's `request.*` default, then the checkpoint's. Values are checked when the
    request is submitted, so that a bad one becomes an `error` result and its neighbours still run.
    """

    id: str | None = None
    priority: Annotated[int, Meta(gt=-(2**31), lt=2**31)] | None = None

    text: str | None = None
    text_file: str | os.PathLike[str] | None = None
    messages: list[dict[str, Any]] | None = None
    token_ids: list[Count] | None = None
    prompt_embeds: Any = None
    audio: Any = None
    raw: bool | None = None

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
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None
    mtp: dict[str, Any] | None = None
    talker: dict[str, Any] | None = None

    voice: Name | None = None
    language: Name | None = None
    instructions: str | None = None
    text_layout: TextLayout | None = None
    split: Literal["auto", "sentence", "none"] | None = None
    audio_format: Literal["wav", "flac", "mp3", "opus"] | None = None

    ref_audio: Any = None
    ref_text: str | None = None
    clone: Literal["embedding", "in_context"] | None = None
    speaker_embedding: Any = None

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
        shown = (
            f"{name}={_size(value) if name in _PRIVATE_FIELDS else repr(value)}"
            for name, value in given_fields(self).items()
        )
        return f"Request({', '.join(shown)})"


_FIELDS = attrs.fields_dict(Request)
_PLAIN_TYPES = {name: field.type for name, field in _FIELDS.items()} | {"text_file": str}
PROBE = Request(token_ids=[0], max_tokens=1)  # the least that any model can run


def given_fields(request: Request) -> dict[str, Any]:
    return {name: value for name in _FIELDS if (value := getattr(request, name)) is not None}


def validated(request: Request) -> Request:
    """The same request in plain Python values of the declared types."""
    try:
        values = {name: _validated_field(name, value) for name, value in lifted(given_fields(request)).items()}
        mtp = _without_none(values.pop("mtp", {}))
        for name in mtp:
            if name not in _MTP_FIELDS:
                raise ValueError(unknown("request field", name, _MTP_FIELDS, "mtp."))
            mtp[name] = conform(f"mtp.{name}", mtp[name], _MTP_FIELDS[name])
    except ValueError as error:
        raise RequestError(str(error)) from None
    if isinstance(audio := values.get("audio"), list | tuple) and not audio:
        del values["audio"]
    if "talker" in values:
        values["talker"] = _talker_fields(values["talker"])
    return Request(**values, mtp=mtp or None)


def _validated_field(name: str, value: Any) -> Any:
    _check_entries(name, value)  # before the work that grows with them
    if name in _PAYLOAD_FIELDS:
        return value
    if name == "logit_bias":  # `_plain` would spell out every key, which is most of the time for a large one
        with contextlib.suppress(ValueError):
            return conform(name, value, _PLAIN_TYPES[name])
    plain = _plain(name, value)
    _check_entries(name, plain)  # an array has only now become a list
    return conform(name, plain, _PLAIN_TYPES[name])


def _check_entries(name: str, value: object) -> None:
    if name in _MOST_ENTRIES and isinstance(value, list | tuple | set | dict) and len(value) > _MOST_ENTRIES[name]:
        raise ValueError(f"{name} has {len(value):,} entries, and the limit is {_MOST_ENTRIES[name]:,}. Give fewer.")


def lifted(fields: dict[str, Any]) -> dict[str, Any]:
    """A field that only a talker has means the same inside `talker` as beside it."""
    if not isinstance(talker := fields.get("talker"), Mapping):
        return fields
    own = {name: value for name, value in _without_none(talker).items() if name in TALKER_FIELDS}
    return {**fields, **own, "talker": {name: value for name, value in talker.items() if name not in own}}


def _talker_fields(values: object) -> dict[str, Any] | None:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise RequestError("talker must be a mapping of request fields, such as {'temperature': 0.7}.")
    try:
        fields = given_fields(validated(Request(**values)))
    except RequestError as error:
        raise RequestError(f"talker: {error}") from None
    for name in sorted(fields.keys() & {*PROMPT_FIELDS, "id", "audio", "talker"}):
        raise RequestError(f"talker cannot have {name}. It speaks the answer to the request.")
    return fields or None


def with_files(fields: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """With each path among them changed."""

    def changed(value: object) -> object:
        return change(value) if isinstance(value, str) else value

    files = {name: value for name, value in fields.items() if name in _FILE_FIELDS}
    return fields | {name: [*map(changed, x)] if isinstance(x, list) else changed(x) for name, x in files.items()}


def with_defaults(request: Request, defaults: Request) -> Request:
    mtp = {**(defaults.mtp or {}), **(request.mtp or {})}
    inherited, given = given_fields(defaults), given_fields(request)
    if request.json_schema is not None or request.regex is not None:  # a grammar of either kind replaces the other
        inherited |= {"json_schema": None, "regex": None}
    if given.keys() & VOICE_FIELDS:  # and so does a voice, with its recording's words
        inherited |= dict.fromkeys(VOICE_FIELDS) | ({} if defaults.ref_audio is None else {"ref_text": None})
    if request.talker and defaults.talker:
        given["talker"] = given_fields(with_defaults(Request(**request.talker), Request(**defaults.talker)))
    return Request(**{**inherited, **given, "mtp": mtp or None})


def _size(value: Any) -> str:
    try:
        return f"<length {len(value)}>"
    except TypeError:
        return f"<{type(value).__name__}>"


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _plain(name: str, value: Any) -> Any:
    """Turns NumPy and torch values into Python's own."""
    if isinstance(value, bytes):
        raise ValueError(f"{name}: decode the bytes first")
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        plain = msgspec.to_builtins(value, str_keys=True, enc_hook=lambda array: array.tolist())
        msgspec.json.encode(plain)
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid Unicode. Pass it as UTF-8.") from None
    except (AttributeError, TypeError):
        raise ValueError(f"{name} cannot be a {type(value).__name__}") from None
    return plain
