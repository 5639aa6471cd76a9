"""Rewrites omnirun's overrides in Hydra's grammar, which would otherwise reject, sweep or expand free text."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from omnirun.config.parts import PARTS
from omnirun.errors import ConfigError

# The values of "literal" keys are taken as they are written. In a sweep, those in the first set are split at commas.
_SWEPT_LITERAL_KEYS = frozenset(
    {"model.path", "model.adapter", "model.revision", "request.voice", "request.talker.voice"}
)
_LITERAL_KEYS = _SWEPT_LITERAL_KEYS.union(
    ("text", "input", "output", "output_file", "voices_dir", "connector.path", "ray.address"),
    (f"request.{name}" for name in ("id", "text", "text_file", "ref_audio", "ref_text", "instructions")),
    ("request.regex", "request.json_schema"),
)
_STRING_OR_LIST_KEYS = frozenset({"request.stop", "request.audio", "input_columns.metadata"})
_STAGE_PREFIX = re.compile(r"stages\.(?:thinker|talker)\.(?=model\b)")
_PART_GROUP = f"runner/(?:{'|'.join(PARTS)})"
_STAGE_GROUP = re.compile(rf"stages\.(?:thinker|talker)\.(model|{_PART_GROUP})")


def for_hydra(overrides: Sequence[str], *, sweep: bool = False) -> list[str]:
    """Raises ConfigError for an argument that is no override."""
    return [_rewritten(override, sweep) for override in overrides]


def split(override: str) -> tuple[str, str]:
    """The key, without its plus signs, and the value."""
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise ConfigError(f"'{override}' is not key=value. Quote a value that has spaces, as in text=\"Hello there\".")
    return key.lstrip("+"), value


def hydra_key(key: str) -> str:
    """Hydra's spelling of a key. It differs for a stage's group, such as stages.talker.runner/sampler."""
    match = _STAGE_GROUP.fullmatch(key)
    return f"{match[1]}@{key.replace('/', '.')}" if match else key


def written_key(key: str) -> str:
    """The reverse of `hydra_key`."""
    group, _, package = key.partition("@")
    written = package.removesuffix(group.replace("/", ".")) + group
    return written if hydra_key(written) == key else key


def is_nested_group(key: str) -> bool:
    """Whether this key, as a user writes it, chooses a part or a stage's model."""
    return bool(re.fullmatch(_PART_GROUP, key) or _STAGE_GROUP.fullmatch(key))


def is_literal_key(key: str) -> bool:
    return _STAGE_PREFIX.sub("", key) in _LITERAL_KEYS or key.startswith("input_columns.")


def escaped(value: Any) -> Any:
    """The form of a plain value that OmegaConf resolves to that very value, whatever its strings hold."""
    if isinstance(value, Mapping):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        return value
    if value == "???":  # OmegaConf's mark of a missing value has no escape, so it is put together from pieces.
        return '??${oc.decode:"?"}'
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)


def quoted(text: str) -> str:
    """An override's value that stands for this text."""
    if re.fullmatch(r"(?!(?i:null|true|false|nan|inf)\Z)[A-Za-z/][\w./-]*", text, re.ASCII):
        return text  # Hydra names folders after overrides, so it gets no quotes that it does not need.
    return QuotedString(escaped(text), Quote.single).with_quotes()


def _rewritten(override: str, sweep: bool) -> str:
    key, value = split(override)
    if is_nested_group(key):  # The runner has made a choice already, so a plus sign is dropped.
        return f"{hydra_key(key)}={value}"
    if key.startswith("~") and "/" in key:
        return override.replace(key[1:], hydra_key(key[1:]), 1)
    is_literal = not value.startswith("[") if key in _STRING_OR_LIST_KEYS else is_literal_key(key)
    if not is_literal:
        return override
    is_swept = sweep and _STAGE_PREFIX.sub("", key) in _SWEPT_LITERAL_KEYS
    choices = value.split(",") if is_swept else [value]
    takes_null = key.endswith("model.adapter")  # so that a sweep can compare adapters with their base
    values = [choice if takes_null and choice == "null" else quoted(choice) for choice in choices]
    prefix = "++" if key.startswith("input_columns.") else ""
    return f"{prefix}{key}={','.join(values)}"
