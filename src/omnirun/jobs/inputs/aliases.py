"""Reads the server's names for request fields, so that a row means what it would as the body of an HTTP request."""

from typing import Any

from omnirun.request.request import PROMPT_FIELDS, VOICE_FIELDS
from omnirun.request.validation import lifted

# Data sets use these words too. In a table they describe the data, and set nothing.
EVERYDAY_ALIASES = frozenset({"input", "speaker", "reasoning_effort", "verbosity"})
ALIASES = EVERYDAY_ALIASES | {
    *("max_new_tokens", "max_completion_tokens", "top_logprobs", "response_format"),
    *("x_vector_only_mode", "non_streaming_mode", "references", "extra_params"),
}
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "repetition_penalty")


def aliased_fields(name: str, value: Any, fields: dict[str, Any], *, speaks: bool) -> dict[str, Any]:
    """The fields that a key adds to a row's `fields`. A value that the server would not take is data."""
    given = {field: setting for field, setting in lifted(fields).items() if setting is not None}
    match name, value:
        case _, None | "":
            return {}
        case "max_new_tokens" | "max_completion_tokens", _:
            return {"max_tokens": value}
        case "top_logprobs", int() | float() | str():
            return {"logprobs": value}
        case "response_format", {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case "response_format", {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"json_schema": schema}
        case "reasoning_effort" | "verbosity", str() if "messages" in given:
            variables = given.get("chat_template_kwargs", {})
            return {"chat_template_kwargs": {name: value} | variables} if isinstance(variables, dict) else {}
    return _speech_fields(name, value, given) if speaks else {}


def _speech_fields(name: str, value: Any, given: dict[str, Any]) -> dict[str, Any]:
    has_voice = not given.keys().isdisjoint(VOICE_FIELDS)
    is_true = str(value).lower() in ("true", "1")  # A table's cell is text.
    match name, value:
        case "input", str() if given.keys().isdisjoint((*PROMPT_FIELDS, "audio")):
            return {"text": value}
        case "speaker", str() | int() if not has_voice:  # Beside a voice or a recording, it is only their label.
            return {"voice": value}
        case "response_format", "wav" | "flac" | "mp3" | "opus" | "aac" | "pcm" | "ulaw" | "alaw":
            return {"audio_format": value}
        case "x_vector_only_mode", _ if is_true:
            return {"clone": "embedding"}
        case "non_streaming_mode", _:
            return {"text_layout": "whole" if is_true else "incremental"}
        case "references", [{"audio_path": path} as reference] if "ref_audio" not in given:
            return {"ref_audio": path, "ref_text": reference.get("text") or given.get("ref_text")}
        case "extra_params", dict():
            return {field: value[field] for field in _SAMPLING_FIELDS if field in value and field not in given}
    return {}
