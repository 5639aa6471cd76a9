"""Compiles a chat template in a sandbox like transformers', without the seconds that importing it would take.

A template is a program that comes with a checkpoint, so it gets nothing through which it could reach Python's classes.
"""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.exceptions import SecurityError
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


def compile_template(source: str) -> jinja2.Template:
    extensions = [_GenerationTag, jinja2.ext.loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    environment.globals["dict"] = _DictMaker()
    environment.globals["namespace"] = _PublicNamespace
    return environment.from_string(source)


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training, and adds nothing to the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Scope:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _DictMaker:
    """Stands in for the class `dict`, whose unbound methods could change a mapping that the sandbox keeps constant."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **items: Any) -> dict[Any, Any]:
        return dict(*args, **items)


class _PublicNamespace(Namespace):
    """Refuses names that begin with an underscore, since Python gives such attributes a meaning of its own."""

    def __init__(self, /, *args: Any, **items: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **items).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}, which begins with an underscore")
        Namespace.__setitem__(self, name, value)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own `tojson` filter, which would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
