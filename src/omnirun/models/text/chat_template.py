"""Renders a checkpoint's chat template as transformers does, without the seconds that importing it would take."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from omnirun.errors import RequestError


class ChatTemplate:
    """Calling it gives the chat's text, up to where the assistant's answer begins. Raises RequestError."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens
        # Compiled on first use, so that a model with a broken template can still run raw prompts.
        self._template: jinja2.Template | None = None

    def __call__(self, messages: list[dict[str, Any]]) -> str:
        try:
            if self._template is None:
                self._template = _environment().from_string(self._source)
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **self._special_tokens
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the model's chat template refused the messages: {error}") from None


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training, and adds nothing to the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Scope:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _environment() -> jinja2.Environment:
    extensions = [_GenerationTag, jinja2.ext.loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own `tojson` filter, which would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
