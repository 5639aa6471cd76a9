"""Checks of settings against their type annotations, shared by configs and requests."""

import difflib
import inspect
import pkgutil
import types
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
    if name in names:
        return f"the {kind} {prefix + name!r} is missing, or cannot be used here."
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


def structure(cls: type[T], values: object, key: str, *, check_types: bool = False) -> T:
    """Build the attrs config `cls` from the plain values found under `key`.

    Our own configs check their fields themselves. With `check_types`, a user's are checked in the same way.
    """
    prefix = f"{key}." if key else ""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{key} is a group of keys, not a value. Set one of them, as in {key}.<key>=<value>.")
    # The keys are the parameters of `__init__`, where the field `_size` is `size`.
    fields = {field.alias: field for field in attrs.fields(cls) if field.init}  # type: ignore[arg-type]
    if check_types:
        fields = {name: field.evolve(type=_resolved_type(cls, field)) for name, field in fields.items()}
    for name in values:
        if name not in fields:
            raise ConfigError(unknown("key", name, fields, prefix))
    for name, field in fields.items():
        if name not in values and field.default is attrs.NOTHING:
            raise ConfigError(f"{prefix}{name} has no default. Add +{prefix}{name}=<value>.")
    nested = {
        name: structure(field.type, values[name], prefix + name, check_types=check_types)
        for name, field in fields.items()
        if name in values and isinstance(field.type, type) and attrs.has(field.type)
    }
    try:
        plain = {name: value for name, value in values.items() if name not in nested}
        if check_types:
            plain = {name: _conform_field(fields[name], value) for name, value in plain.items()}
        return cls(**plain, **nested)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{prefix}{error}") from None


def resolve_target(key: str, values: object) -> tuple[str, Any, dict[str, Any]]:
    """The `_target_` under `key` as it is written, the object that it names, and the keys beside it."""
    if not isinstance(values, Mapping) or "_target_" not in values:
        raise ConfigError(f"{key} needs a _target_. Write {key}._target_=my_module.MyClass.")
    settings = dict(values)
    path = str(settings.pop("_target_"))
    try:
        return path, pkgutil.resolve_name(path), settings
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{key}._target_: cannot import '{path}' ({error}). Give a class or a function by its dotted name, "
            "in a module that is installed or on PYTHONPATH."
        ) from None


def _resolved_type(cls: type, field: "attrs.Attribute[Any]") -> Any:
    """The field's type, which `from __future__ import annotations` leaves as a string. None if it cannot be found.

    Each field is resolved by itself, so that a name imported only under `TYPE_CHECKING` leaves the others checked.
    """
    if field.type is None:
        return None
    owner = next((base for base in cls.__mro__ if field.name in inspect.get_annotations(base)), cls)
    module = inspect.getmodule(owner)
    names = {**vars(owner), **(vars(module) if module else {})}
    alone = types.SimpleNamespace(__annotations__={field.name: field.type})
    try:
        return typing.get_type_hints(alone, names, include_extras=True)[field.name]
    except (NameError, AttributeError, TypeError):
        return None


def _conform_field(field: "attrs.Attribute[Any]", value: object) -> object:
    """Checks a field of a user's config as `checked` does ours. A field that has a converter checks itself."""
    if field.converter is not None or value is field.default or not _is_plain(field.type):
        return value
    return conform(field.alias or field.name, value, field.type)


def _is_plain(annotation: Any) -> bool:
    """Whether YAML can spell a value of this type. It cannot spell a tensor or a function, for example."""
    if annotation is None:
        return False
    try:
        msgspec.json.schema(annotation)
    except (TypeError, NameError):
        return False
    return True
