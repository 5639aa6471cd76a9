"""Checks a request's fields against their annotations, and turns them into plain Python values."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

from omnirun.errors import RequestError
from omnirun.request.request import MTP_FIELDS, PROMPT_FIELDS, TALKER_FIELDS, Request, given_fields
from omnirun.system.checking import conform, unknown

MAX_ENTRIES = {
    # This limit is larger than the vocabulary of any supported family.
    **dict.fromkeys(("stop_token_ids", "logit_bias", "allowed_token_ids", "bad_words"), 300_000),
    "messages": 50_000,
    "lexicon": 10_000,
    "audio": 1000,
    "export": 1000,
    "steer": 1000,
    "tools": 1000,
}
# These fields are checked by the code that reads them, and not against their annotations.
_PAYLOAD_FIELDS = (
    *("prompt_embeds", "audio", "talker", "additional_information"),
    *("ref_audio", "speaker_embedding", "steer"),
)
_PLAIN_TYPES = {field.name: field.type for field in attrs.fields(Request)} | {"text_file": str}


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
    limit = MAX_ENTRIES.get(name)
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
