"""Checks of settings against their type annotations, shared by configs and requests."""

import difflib
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import attrs
import msgspec
from msgspec import Meta

from omnirun.errors import ConfigError

T = TypeVar("T")

_LONGEST_NAME = 200  # the search for a near name takes time for each character

Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Fraction = Annotated[float, Meta(gt=0, le=1)]


def unknown(kind: str, name: object, known: Iterable[str], prefix: str = "") -> str:
    """Say that `name` is not a known `kind`, and name the nearest one or, failing that, all."""
    name = str(name)[:_LONGEST_NAME]
    names = sorted(known)
    nested = [known for known in names if known.endswith(f".{name}")]
    nearest = sorted(nested, key=len) or difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean '{prefix}{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names) or '(none)'}."
    return f"unknown {kind} {prefix + name!r}. {hint}"


def conform(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the annotated type, or raise a ValueError that names the field."""
    try:
        return msgspec.convert(value, annotation, str_keys=True)
    except msgspec.ValidationError as error:
        options = [
            str(option)
            for part in (annotation, *typing.get_args(annotation))
            if typing.get_origin(part) is Literal
            for option in typing.get_args(part)
        ]
        if options and type(None) in typing.get_args(annotation):
            options.append("null")
        problem = f"{value!r} is not one of {', '.join(options)}" if options else str(error).replace("$", name)
        if "Expected `array" in problem and " at " not in problem and isinstance(value, str | int):
            problem += ". Put even a single value in brackets, as in [hidden] or [2]."
        raise ValueError(f"{name}: {problem}") from None


def checked(_cls: type, fields: list[Any]) -> list[Any]:
    """An attrs field transformer: every field is converted to its annotation and held to its bounds."""
    converter: Any = attrs.Converter(lambda value, field: conform(field.name, value, field.type), takes_field=True)
    return [field.evolve(converter=converter) for field in fields]


def structure(cls: type[T], values: object, key: str) -> T:
    """Build the attrs config `cls` from the plain values found under `key`."""
    prefix = f"{key}." if key else ""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{key} is a group of keys, not a value. Set one of them, as in {key}.<key>=<value>.")
    fields = attrs.fields_dict(cls)  # type: ignore[arg-type]
    for name in values:
        if name not in fields:
            raise ConfigError(unknown("key", name, fields, prefix))
    nested = {
        name: structure(field.type, values[name], prefix + name)
        for name, field in fields.items()
        if name in values and isinstance(field.type, type) and attrs.has(field.type)
    }
    try:
        return cls(**{**values, **nested})
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{prefix}{error}") from None
